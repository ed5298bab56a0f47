"""Expands each softmax into polynomials, sums and products, once calibration has shown how wide its scores are.

%1 = softmax[8] %0    becomes    %1 = pointwise[Softmax] %0, an exponential
                                 %2 = reduce %1
                                 %3 = pointwise[Softmax] %2, a reciprocal
                                 %4 = multiply %1, %3
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from hemm_torch.approx.softmax import TEMPERATURES, Stages, choose_stages
from hemm_torch.compiler.calibrate.inputs import chunks
from hemm_torch.compiler.simplify.fusion import fuse
from hemm_torch.compiler.trace.recorder import NodeStore, Recorder
from hemm_torch.core import LARGEST, Floats, HemmError, Interval
from hemm_torch.ir.graph import Graph, Linear, Node, Softmax
from hemm_torch.ir.masked_softmax import Mask
from hemm_torch.nn.softmax import softmax_in_stages
from hemm_torch.tensor import Operand, Rows, View
from hemm_torch.tensor.statistics import SMALL_GROUP


class _Seen(NamedTuple):
    scores: Interval
    log_sums: list[Interval]
    """The range of `log Σ exp(score / temperature)` over a row, for each temperature."""
    log_means: list[Interval]

    def merged(self, other: _Seen) -> _Seen:
        sums, means = (list(map(Interval.hull, a, b)) for a, b in zip(self[1:], other[1:], strict=True))
        return _Seen(self.scores.hull(other.scores), sums, means)


def expand_softmaxes(graph: Graph, inputs: list[Floats], margin: float, tolerance: float) -> Graph:
    softmaxes = [node for node in graph.nodes if isinstance(node, Softmax)]
    if not softmaxes:
        return graph
    seen: dict[Node, _Seen] = {}
    needed, operands = Graph(graph.inputs, tuple(softmaxes)), {x for node in softmaxes for x in node.sources}
    for chunk in chunks(graph, inputs):
        values: dict[Node, Floats] = {}
        for node, own in needed.values(chunk):
            values |= {node: own} if node in operands else {}
            if isinstance(node, Softmax):
                found = _observe(node, [values[source] for source in node.sources])
                seen[node] = found.merged(seen.get(node, found))

    def rewrite(original: Node, node: Node) -> Node:
        return _expanded(node, _stages(node, seen[original], margin, tolerance)) if isinstance(node, Softmax) else node

    return fuse(graph.rewritten(rewrite))


def _is_centred(node: Softmax) -> bool:
    """A softmax ignores a shift, so its scores lose their mean where that is cheap: after a layer, or at an input."""
    source, length = node.sources[0], node.groups.shape[1]
    cheap = not source.sources or (isinstance(source, Linear) and source.weights.is_dense)
    in_order = np.array_equal(node.groups.ravel(), np.arange(node.features))
    return cheap and in_order and 1 < length <= SMALL_GROUP and not (node.places or node.constants)


def _observe(node: Softmax, values: list[Floats]) -> _Seen:
    scores, mask = node.operands([node.grouped(x).double() for x in values])
    if not scores.abs().max() < LARGEST:
        raise HemmError(f"{node.names[0]}: the scores are not finite on the calibration inputs. Scale the values down.")
    if _is_centred(node):
        scores = scores - scores.mean(-1, keepdim=True)
    keep = (torch.tensor(True) if mask.keep is None else _checked(node, mask)).expand(scores.shape)
    alive = keep.any(-1)
    kept = scores.masked_fill(~keep, -torch.inf)[alive] if alive.any() else scores
    log_sums = [(kept / temperature).logsumexp(-1) for temperature in TEMPERATURES]
    log_counts = kept.isfinite().sum(-1).log()
    return _Seen(_range(scores), [_range(x) for x in log_sums], [_range(x - log_counts) for x in log_sums])


def _range(values: torch.Tensor) -> Interval:
    return Interval(float(values.min()), float(values.max()))


def _checked(node: Softmax, mask: Mask) -> torch.Tensor:
    keep: torch.Tensor = mask.keep > 0.5
    if not torch.allclose(mask.keep, keep.double(), atol=1e-6):
        raise HemmError(f"{node.names[0]}: the mask holds values other than 0 and 1. Give one of only those.")
    if not (keep.any(-1) if mask.fallback is None else keep.any(-1) | mask.fallback.any(-1)).all():
        raise HemmError(
            f"{node.names[0]}: an encrypted mask leaves a row without any score. Keep one in each row, or pass "
            "the mask through hemm.plain."
        )
    return keep


def _stages(node: Softmax, seen: _Seen, margin: float, tolerance: float) -> Stages:
    length = node.groups.shape[1]
    log_sums = [interval.widened_logarithm(margin) for interval in seen.log_sums]
    if len(node.sources) > 1:
        # A later mask may keep any number of scores, whatever those of the calibration kept.
        log_sums = [
            sums.hull(Interval(means.low, means.high + math.log(length)).widened_logarithm(0))
            for sums, means in zip(log_sums, seen.log_means, strict=True)
        ]
    if _is_centred(node):
        # Scores with a mean of zero have the least sum when they are equal.
        log_sums = [Interval(math.log(length), sums.high).widened_logarithm(0) for sums in log_sums]
    low, high = seen.scores.widened(margin)
    # A score far past the largest takes the sum out of its range anyway, and room for it would cost precision.
    scores = [
        (low, min(high, math.ceil(seen.scores.high + temperature * max(1.0, wide.high - narrow.high))))
        for temperature, narrow, wide in zip(TEMPERATURES, seen.log_sums, log_sums, strict=True)
    ]
    try:
        exponential, *reciprocals = choose_stages(scores, log_sums, length, tolerance / 2)
    except HemmError as error:
        raise HemmError(f"{node.names[0]}: {error}") from None
    return replace(exponential, centred=_is_centred(node)), *reciprocals


def _expanded(node: Softmax, stages: Stages) -> Node:
    recorder = Recorder(Rows(1, lanes=0), name=node.names[0])
    index = torch.from_numpy(node.groups)
    sources = [Operand(View(NodeStore(recorder, source), index), torch.float64) for source in node.sources]
    result = softmax_in_stages(*node.operands(sources), stages).contents
    assert isinstance(result.store, NodeStore)
    assert result.index.equal(index)
    return result.store.node
