"""Chooses the gap of each comparison, and writes its step function out as a chain of series.

    %1 = pointwise[A comparison] %0    becomes    %1 = pointwise[sign] %0, and further stages
                                                  %2 = multiply %1, %1
                                                  %3 = pointwise[sign] %2, which is 1 / (2·√%2)
                                                  %4 = multiply %1, %3
                                                  %5 = sum[1] %4, which adds 1/2

%3 makes the sign exact. It is valid only where %1 is near ±1, so its check of range flags the rows within the gap.
"""

from dataclasses import replace

import numpy as np
import torch

from hemm_torch.approx.activation import Activation
from hemm_torch.approx.series import Series
from hemm_torch.approx.sign import REACH
from hemm_torch.approx.step import CompositeStep, clean_step, half_over_root
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.core import Interval
from hemm_torch.ir.graph import Graph, Node, Pointwise, Product, Sum

# The square of a sure sign lies in this range. Up to this reach its series errs by less than 2⁻¹¹.
_SQUARES, _REACH, _DEGREE = (0.5, 1.02), 1.3, 7


def with_gaps(graph: Graph, ranges: Ranges, tolerance: float, precision: float) -> Ranges:
    """A gap is a share of half the range of its input: `tolerance` after any approximation, or else `2**-precision`."""
    inexact, gaps = set[Node](), dict[Node, float]()
    for node in graph.nodes:
        if isinstance(node, Pointwise) and (decision := node.activation.decision):
            share = max(2.0**-precision, tolerance * (node.sources[0] in inexact))
            gaps[node] = decision.gap or float(f"{share * ranges.domain(node).magnitude / 2:.2g}")
        elif (isinstance(node, Pointwise) and not node.exact) or not inexact.isdisjoint(node.sources):
            inexact.add(node)
    return replace(ranges, gaps=gaps)


def expanded_decision(
    node: Pointwise, gap: float, high: float, series: dict[Node, Series], within: dict[Node, Interval]
) -> Node:
    """Returns the node that takes the place of a step function. It adds the `series` and the ranges of its parts."""
    assert node.activation.decision
    decision, x = replace(node.activation.decision, gap=gap), node.sources[0]

    def added(part: Node, low: float = -1.0, high: float = 1.0) -> Node:
        part.names, within[part] = node.names, Interval(low, high)
        return part

    def through(source: Node, own: Series, activation: Activation) -> Node:
        result = added(Pointwise(node.shape, (source,), activation=replace(activation, domain=(own.low, own.high))))
        series[result] = own
        return result

    for number, stage in enumerate(CompositeStep(decision, high).signs):
        x = through(x, stage, Activation("sign", torch.sign, reach=REACH, decision=None if number else decision))
    if not decision.flags:
        return through(x, clean_step(), Activation("sign", node.activation.function, reach=REACH))
    root = Series.interpolate(half_over_root, *_SQUARES, _DEGREE)
    factor = through(
        added(Product(node.shape, (x, x)), 0.0), root, Activation("sign", half_over_root, reach=_REACH, flags_ties=True)
    )
    half = added(Product(node.shape, (x, factor)), -0.5, 0.5)
    return added(Sum(node.shape, (half,), factors=(1.0,), bias=np.full(node.features, 0.5)), 0.0)
