"""Gives the features of an input sizes of their own, where one unit for all would drown the small ones in noise."""

from dataclasses import replace

import numpy as np

from hemm_torch.core import Floats, Matrix
from hemm_torch.ir.graph import Graph, Linear, Node, PlainInput
from hemm_torch.ir.weights import Sparse

# Sizes are used once a common unit would raise the noise by this much.
_WORTHWHILE_GAIN = 2**8
# Few inputs say less about one feature than about all, so each gets this much more room.
_ROOM = 16
# Sizes differ from group to group, so a layer has to be written out in full.
_LARGEST_LAYER = 2**22


def _find_sizes(graph: Graph, node: Node, rows: Floats) -> Floats | None:
    """Returns powers of two to divide the features of an input by, if only linear layers read it and need them."""
    readers = [reader for reader in graph.nodes if node in reader.sources]
    layers = [reader for reader in readers if isinstance(reader, Linear) and reader.entries <= _LARGEST_LAYER]
    peaks, gains = np.abs(rows).max(0), np.zeros(node.features)
    if len(layers) != graph.uses[node] or not layers or _WORTHWHILE_GAIN * peaks.min() >= peaks.max():
        return None
    for layer in layers:
        np.maximum.at(gains, layer.whole.matrix.columns, np.abs(layer.whole.matrix.values))
    if not 0 < _WORTHWHILE_GAIN * (gains * peaks).max() < gains.max() * peaks.max():
        return None
    # A feature that was always zero may be as large as makes it count like the others.
    reaches = np.where(peaks > 0, _ROOM * peaks, (gains * peaks).max() / np.maximum(gains, 1e-300))
    sizes: Floats = 2.0 ** np.ceil(np.log2(np.minimum(reaches / peaks.max(), 1)))
    return sizes


def equalize_features(graph: Graph, inputs: list[Floats]) -> tuple[Graph, list[Floats], dict[Node, Floats]]:
    """Returns the graph and its inputs with some encrypted inputs divided feature by feature, and the divisors."""
    pairs = list(zip(graph.inputs, inputs, strict=True))
    found = {node: _find_sizes(graph, node, rows) for node, rows in pairs if not isinstance(node, PlainInput)}
    sizes = {node: own for node, own in found.items() if own is not None}

    def rewrite(_: Node, node: Node) -> Node:
        if isinstance(node, Linear) and (source := node.sources[0]) in sizes:
            weights = node.whole.after(Sparse(Matrix.diagonal(sizes[source]), "scale"))
            return replace(node, weights=weights, groups=np.arange(source.features)[None])
        return node

    return graph.rewritten(rewrite), [rows / sizes[node] if node in sizes else rows for node, rows in pairs], sizes
