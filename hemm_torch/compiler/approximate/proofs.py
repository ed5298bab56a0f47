"""Proves ranges through the polynomials that were chosen, and finds those polynomials that need a check instead."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from hemm_torch.approx.series import Series
from hemm_torch.approx.sign import REACH
from hemm_torch.compiler.calibrate.intervals import proved_ranges
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.core import Floats, Interval
from hemm_torch.ir.graph import Graph, Node, Pointwise

# Past its interval, a polynomial is trusted until it errs by this many times as much as within.
_TRUSTED_ERROR = 3
_STEPS_OUTWARD = 32
# A fit that is exact on its interval may still err by this share of the tolerance outside.
_SHARE_OF_TOLERANCE = 0.25
# This leaves room for noise, and for peaks between the samples.
_ROOM = 1 + 2**-11


def prove_ranges(
    graph: Graph, ranges: Ranges, series: Mapping[Node, Series], tolerance: float, *, checked: bool
) -> tuple[Ranges, dict[Node, float]]:
    """Returns the ranges with their final proofs, and the nodes that the server must check if `checked`.

    Each of those comes with its reach: how many radii from its centre its polynomial may be trusted.
    """
    approximated = [node for node in graph.nodes if isinstance(node, Pointwise) and not node.exact]
    if not approximated:
        return ranges, {}

    def image(node: Pointwise, source: Interval) -> Interval | None:
        own = series[node]
        if not node.exact and not own.interval.covers(source):
            if not checked:
                return None
            source = own.interval.stretched(_reach(node, own, tolerance))
        samples = own(torch.from_numpy(_chebyshev_nodes(source, own)))
        return Interval(float(samples.min()), float(samples.max())).stretched(_ROOM)

    inputs = {node: ranges.allowed[node] for node in graph.inputs}
    ranges = replace(ranges, proved=inputs | dict(proved_ranges(graph, inputs, image)))
    unproved = (
        node for node in approximated if checked and not ranges.is_proved(node.sources[0], series[node].interval)
    )
    return ranges, {node: _reach(node, series[node], tolerance) for node in unproved}


def _reach(node: Pointwise, series: Series, tolerance: float) -> float:
    """A smooth function's error grows like the first term that its series lacks. A kink or a pole may come sooner."""
    if node.activation.reach:
        return node.activation.reach

    def errors(x: Floats) -> Floats:
        # Where the function is not defined, PyTorch has no result to differ from.
        points = torch.from_numpy(x)
        return (series(points) - node.activation.function(points.clone())).abs().nan_to_num(0, math.inf).numpy()

    inside = _chebyshev_nodes(series.interval, series)
    largest = float(series(torch.from_numpy(inside)).abs().max())
    allowed = _TRUSTED_ERROR * errors(inside).max() + _SHARE_OF_TOLERANCE * tolerance * largest
    reaches = np.linspace(1, math.cosh(math.acosh(_TRUSTED_ERROR) / (2 * series.giant)), _STEPS_OUTWARD + 1)
    outside = errors(series.centre + series.radius * np.outer(reaches, [-1, 1])).max(1)
    return max(float(reaches[np.maximum.accumulate(outside) <= allowed].max(initial=1)), min(REACH, reaches[-1]))


def _chebyshev_nodes(interval: Interval, series: Series) -> Floats:
    return np.interp(np.cos(np.linspace(0, np.pi, 16 * series.degree + 513)), (-1, 1), interval)
