"""Spends on a wider range the precision that a polynomial has to spare, so that fewer rows leave it.

Degrees come in whole levels, and a smooth function's error falls by orders of magnitude with each.
"""

from collections.abc import Mapping

import numpy as np
import torch

from hemm_torch.approx.activation import Approximation
from hemm_torch.approx.series import Series
from hemm_torch.compiler.approximate.degrees import fitted_nodes
from hemm_torch.compiler.approximate.error_meter import Target, errors_on
from hemm_torch.compiler.calibrate.inputs import row_ranges
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.core import Floats, Interval
from hemm_torch.ir.graph import Graph, Node, Pointwise

_FACTORS = 2 ** np.arange(0.25, 2.1, 0.25)
# A wider polynomial may err by this share of the tolerance. The second is tried if the outputs then err too much.
_SHARES_OF_TOLERANCE = (1 / 4, 1 / 32)
_ROOM_IN_A_PROOF = 0.05


def widen_polynomials(
    graph: Graph,
    inputs: list[Floats],
    ranges: Ranges,
    chosen: Mapping[Node, Approximation],
    largest: list[float],
    tolerance: float,
) -> dict[Node, Approximation]:
    """Returns the polynomials at the same degrees, on ranges up to four times as wide that still meet the tolerance."""
    calibrated = fitted_nodes(graph)
    free = [x for x in calibrated if not (x.activation.singular or x.activation.domain or x.activation.degree)]
    target, batches = Target.of(graph, calibrated, ranges, largest, tolerance), row_ranges(graph, len(inputs[0]))
    for share in _SHARES_OF_TOLERANCE:
        found: dict[Node, Approximation] = {
            node: _widest(node, chosen[node], ranges, share * tolerance) for node in free
        }
        if all(series is chosen[node] for node, series in found.items()):
            break
        tried: dict[Node, Approximation] = {node: found.get(node, chosen[node]) for node in calibrated}
        if all(errors_on(rows, graph, inputs, target, tried).max() <= tolerance for rows in batches):
            return {**chosen, **found}
    return dict(chosen)


def _widest(node: Pointwise, series: Approximation, ranges: Ranges, error: float) -> Approximation:
    """Returns the widest fit whose error is within that share of the largest calibrated value, or else `series`."""
    source, activation = node.sources[0], node.activation
    if not isinstance(series, Series) or ranges.is_proved(source, series.interval):
        return series
    # Room past the proved range would be wasted.
    most = ranges.proved[source].widened(_ROOM_IN_A_PROOF) if source in ranges.proved else Interval(-np.inf, np.inf)
    widest: Approximation = series
    degree = 2 ** series.degree.bit_length() - 1
    for factor in _FACTORS:
        low, high = series.interval.stretched(factor).widened(0)
        wider = activation.fit(*Interval(max(low, most.low), min(high, most.high)).hull(series.interval), degree)
        points = torch.linspace(wider.low, wider.high, 4 * degree + 129, dtype=torch.float64)
        if not (wider(points) - activation.function(points.clone())).abs().max() <= error * ranges.seen[node].magnitude:
            break
        widest = wider
    return widest
