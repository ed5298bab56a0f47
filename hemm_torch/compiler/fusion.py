"""Folds batch norm, pooling, padding, scaling and biases into neighbouring layers, where they cost no level."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from hemm_torch.compiler.graph import Graph, Linear, Node, Sum
from hemm_torch.core.sparse import Floats, Indices, Matrix
from hemm_torch.tensor.statistics import SMALL_GROUP

_LARGEST_WRITTEN_OUT = 2**23


def fuse(graph: Graph) -> Graph:
    uses = {node: graph.uses[node] for node in graph.inputs}

    def rewrite(original: Node, node: Node) -> Node:
        if isinstance(node, Sum):
            node = _fuse_sum(node, uses)
        elif isinstance(node, Linear):
            node = _fuse_linear(node, uses)
        uses[node] = graph.uses[original]
        return node

    return graph.rewritten(rewrite)


def _names(*nodes: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in node.names))


def _fuse_sum(node: Sum, uses: dict[Node, int]) -> Node:
    terms: defaultdict[Node, float] = defaultdict(float)
    bias = node.bias
    for source, factor in zip(node.sources, node.factors, strict=True):
        if isinstance(source, Sum) and (uses[source] == 1 or len(source.sources) == 1):
            bias = bias + factor * source.bias
            for inner, inner_factor in zip(source.sources, source.factors, strict=True):
                terms[inner] += factor * inner_factor
        else:
            terms[source] += factor
    only = node.sources[0]
    if len(node.sources) == 1 and isinstance(only, Linear) and uses[only] == 1:
        factor = node.factors[0]
        return replace(
            only, weights=only.weights.scaled(factor), bias=factor * only.bias + bias, names=_names(only, node)
        )
    return replace(node, sources=tuple(terms), factors=tuple(terms.values()), bias=bias)


def _fuse_linear(node: Linear, uses: dict[Node, int]) -> Linear:
    while True:
        source = node.sources[0]
        if isinstance(source, Sum) and len(source.sources) == 1:
            merged, weighted = (node.weights.scaled(source.factors[0]), node.groups), False
        elif (
            isinstance(source, Linear)
            and _should_merge(node, source, uses[source])
            and (both := _composed(node, source))
        ):
            merged, weighted = both, source.weighted
        else:
            return node
        node = Linear(
            node.features,
            source.sources,
            weights=merged[0],
            groups=merged[1],
            bias=node.evaluate(source.bias[None])[0],
            weighted=node.weighted or weighted,
            names=_names(source, node) if weighted else _names(node, source),
            algorithm=node.algorithm or source.algorithm,
        )


def _composed(outer: Linear, inner: Linear) -> tuple[Matrix, Indices | None] | None:
    """The weights and groups of both in one. A large layer on groups merges only if it stays one."""
    if outer.weighted and outer.groups is not None and len(outer.groups) > 1 and (picks := _picks(inner)):
        sources, factors = picks[0][outer.groups], picks[1][outer.groups]
        if (factors == factors[0]).all():
            return outer.weights.with_values(outer.weights.values * factors[0][outer.weights.columns]), sources
    if inner.weighted and inner.groups is not None and len(inner.groups) > 1 and (picks := _picks(outer)):
        count, height = len(inner.groups), inner.weights.shape[0]
        if outer.features % count == 0:
            rows, factors = picks[0].reshape(count, -1), picks[1].reshape(count, -1)
            rows = rows - height * np.arange(count)[:, None]
            if (rows == rows[0]).all() and rows[0].max() < height and (factors == factors[0]).all():
                picked = inner.weights.rows_at(rows[0])
                return picked.with_values(picked.values * factors[0][picked.rows]), inner.groups
    if any(x.group_count > 1 and x.entries > _LARGEST_WRITTEN_OUT for x in (outer, inner)):
        return None
    return outer.matrix.after(inner.matrix), None


def _picks(node: Linear) -> tuple[Indices, Floats] | None:
    """If each feature is a multiple of one input: which, and by what."""
    if node.entries != node.features or not np.array_equal(node.matrix.rows, np.arange(node.features)):
        return None
    return node.matrix.columns, node.matrix.values


def _should_merge(outer: Linear, inner: Linear, inner_uses: int) -> bool:
    """Two layers with weights stay apart, as their product may be far denser. So does a layer that would run twice."""
    if not inner.weighted:
        # A sum and its broadcast make a dense block for each group.
        return outer.weighted or outer.features <= inner.features or _is_narrow(inner)
    return not outer.weighted and (inner_uses == 1 or inner_uses * outer.features <= inner.features)


def _is_narrow(node: Linear) -> bool:
    return len(node.weights.values) <= SMALL_GROUP * node.weights.shape[0]
