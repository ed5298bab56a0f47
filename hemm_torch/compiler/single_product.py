"""Recognizes a graph that is one matrix product, with its scalar factors and its bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hemm_torch.compiler.graph import Graph, Linear, MatMul, Node, Sum, stacked_product
from hemm_torch.core.sparse import Floats, Indices
from hemm_torch.layouts.window import Window


class Source(NamedTuple):
    position: int
    """Among the graph's inputs."""
    window: Window

    def transposed(self) -> Source:
        return Source(self.position, replace(self.window, transposed=True))


@dataclass(frozen=True, eq=False)
class SingleProduct:
    """`factor · (left @ right) + bias`"""

    names: tuple[str, ...]
    sources: tuple[Source, ...]
    """The left factor, and the right one unless it is `weights`."""
    weights: Floats | None
    result: Window
    factor: float
    bias: Floats
    """For each feature of the result."""

    @staticmethod
    def of(graph: Graph) -> SingleProduct | None:
        if len(set(graph.outputs)) > 1:
            return None
        node, factor, bias = _unscaled(graph.outputs[0])
        names = tuple(dict.fromkeys(name for x in (node, *graph.nodes) for name in x.names))
        if isinstance(node, Linear):
            groups = np.arange(node.sources[0].features)[None] if node.groups is None else node.groups
            indices, shape = [groups[None]], (1, len(groups), node.weights.shape[0])
            bias = bias + factor * node.bias
        elif isinstance(node, MatMul):
            indices, shape = [node.left, node.right], (*node.left.shape[:2], node.right.shape[2])
        else:
            return None
        found = [_source(graph, x, index, node) for x, index in zip(node.sources, indices, strict=True)]
        sources = tuple(source for source, _ in found if source)
        factor *= float(np.prod([own for _, own in found]))
        if not factor or len(sources) < len(found) or len({x.position for x in sources}) < len(graph.inputs):
            return None
        weights = node.weights.dense().T if isinstance(node, Linear) else None
        result = Window.whole(shape, joins_rows=isinstance(node, Linear))
        return SingleProduct(names, sources, weights, result, factor, bias if bias.any() else np.zeros(1))

    def mirrored(self) -> SingleProduct:
        """The same, as the transpose of the product of the transposes."""
        sources = tuple(source.transposed() for source in reversed(self.sources))
        return replace(self, sources=sources, result=replace(self.result, transposed=True))

    def factors(self, inputs: Sequence[Floats]) -> list[Floats]:
        """Both, as stacks of matrices."""
        stacks = [window.take(inputs[position]) for position, window in self.sources]
        return stacks if self.weights is None else [*stacks, self.weights[None]]

    def evaluate(self, inputs: Sequence[Floats]) -> Floats:
        left, right = self.factors(inputs)
        rows = self.result.put(stacked_product(left, right).reshape(len(left), left.shape[1], -1))
        return self.factor * rows + self.bias


def _unscaled(node: Node) -> tuple[Node, float, Floats]:
    """The node as `factor · inner + bias`."""
    if isinstance(node, Sum) and len(node.sources) == 1:
        return node.sources[0], node.factors[0], node.bias
    return node, 1.0, np.zeros(1)


def _source(graph: Graph, node: Node, index: Indices, reader: Node) -> tuple[Source | None, float]:
    """The input that `node` is a multiple of, and the factor."""
    node, factor, bias = _unscaled(node)
    if node.sources or bias.any():
        return None, factor
    window = Window.of(index, node.features, joins_rows=isinstance(reader, Linear))
    return Source(graph.inputs.index(node), window) if window else None, factor
