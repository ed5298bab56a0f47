"""Leaves out the work for tokens that no output reads, such as all but the first in a classifier's last block.

%1 = 32 × linear[768, 768] %0    becomes    %1 = linear[768, 768] %0
%2 = pointwise[GELU] %1                     %2 = pointwise[GELU] %1, on 768 features
%3 = gather %2, of one token                %3 = gather %2
"""

from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from hemm_torch.core import Indices, Matrix
from hemm_torch.ir.graph import Graph, Linear, MatMul, Node, Softmax, Sum
from hemm_torch.ir.weights import Sparse

# Gathering the live features takes a level, which a smaller saving would not pay for.
_MOST_LIVE = 0.5


def drop_dead_rows(graph: Graph) -> Graph:
    """Narrows each layer that mostly works on dead groups, and all that follows from it and is not read in full."""
    live = _live_features(graph)
    kept: dict[Node, Indices] = {}

    def rewrite(original: Node, node: Node) -> Node:
        own, is_downstream = live[original], any(source in kept for source in node.sources)
        if isinstance(node, Linear) and not isinstance(node.weights, Sparse):
            groups = own.reshape(len(node.groups), -1).any(1)
            if not (is_downstream or groups.mean() <= _MOST_LIVE):
                return node
            own = groups.repeat(node.weights.shape[0])
            node = replace(node, groups=positions(node.sources[0], node.groups[groups]))
        elif not is_downstream:
            return node
        elif isinstance(node, Linear):
            rows = cast(Linear, original).whole.matrix.rows_at(np.flatnonzero(own))
            columns, width = positions(node.sources[0], rows.columns), node.sources[0].features
            listed = Matrix((rows.shape[0], width), rows.rows, columns, rows.values)
            node = replace(node, weights=Sparse(listed, str(node.weights)), groups=np.arange(width)[None])
        else:
            gathered = {source: gather(source, np.flatnonzero(own), node) for source in node.sources}
            node = replace(node, sources=tuple(gathered[source] for source in node.sources))
        if not own.all():
            node = replace(node, shape=(int(own.sum()),))
            node = replace(node, bias=node.bias[own]) if isinstance(node, Linear | Sum) else node
            kept[node] = np.flatnonzero(own)
        return node

    def positions(source: Node, features: Indices) -> Indices:
        return np.searchsorted(kept[source], features) if source in kept else features

    def gather(source: Node, features: Indices, reader: Node) -> Node:
        if len(features) == source.features:
            return source
        weights = Sparse(Matrix.selection(positions(source, features), source.features))
        return Linear.of(source, weights, features.shape, names=reader.names)

    return graph.rewritten(rewrite)


def _live_features(graph: Graph) -> dict[Node, NDArray[np.bool_]]:
    live = {node: np.full(node.features, node in graph.outputs) for node in (*graph.inputs, *graph.nodes)}
    for node in reversed(graph.nodes):
        # A node that only zeros are taken from still has to give something.
        own = live[node] = live[node] if live[node].any() else ~live[node]
        for source in node.sources:
            if isinstance(node, MatMul | Softmax):
                live[source][:] = True
            elif not isinstance(node, Linear):
                live[source] |= own
            elif isinstance(node.weights, Sparse) and not own.all():
                live[source][node.whole.matrix.columns[own[node.whole.matrix.rows]]] = True
            else:
                columns = node.weights.listed.columns if isinstance(node.weights, Sparse) else slice(None)
                live[source][node.groups[own.reshape(len(node.groups), -1).any(1)][:, columns]] = True
    return live
