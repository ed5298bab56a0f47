"""Gives the features of an input sizes of their own, where one unit for all would drown the small ones in noise."""

from dataclasses import replace

import numpy as np

from hemm_torch.compiler.graph import Graph, Linear, Node
from hemm_torch.core.sparse import Floats

# Sizes are used once a common unit would raise the noise by this much.
_WORTHWHILE_GAIN = 2**8
# Few inputs say less about one feature than about all, so each gets this much more room.
_ROOM = 16
# Sizes differ from group to group, so a layer has to be written out in full.
_LARGEST_LAYER = 2**22


def find_sizes(graph: Graph, node: Node, rows: Floats) -> Floats | None:
    """Powers of two to divide the input `node` by. Only an input that linear layers alone read can have them."""
    readers = [reader for reader in graph.nodes if node in reader.sources]
    layers = [reader for reader in readers if isinstance(reader, Linear) and reader.entries <= _LARGEST_LAYER]
    if len(layers) != graph.uses[node] or not layers:
        return None
    peaks, gains = np.abs(rows).max(0), np.zeros(node.features)
    for layer in layers:
        np.maximum.at(gains, layer.matrix.columns, np.abs(layer.matrix.values))
    if not 0 < _WORTHWHILE_GAIN * (gains * peaks).max() < gains.max() * peaks.max():
        return None
    # A feature that was always zero may be as large as makes it count like the others.
    reaches = np.where(peaks > 0, _ROOM * peaks, (gains * peaks).max() / np.maximum(gains, 1e-300))
    sizes: Floats = 2.0 ** np.ceil(np.log2(np.minimum(reaches / peaks.max(), 1)))
    return sizes


def with_sizes(graph: Graph, sizes: dict[Node, Floats]) -> Graph:
    """The graph on inputs that were divided by their sizes."""

    def rewrite(_: Node, node: Node) -> Node:
        if isinstance(node, Linear) and node.sources[0] in sizes:
            matrix = node.matrix
            return replace(
                node, weights=matrix.with_values(matrix.values * sizes[node.sources[0]][matrix.columns]), groups=None
            )
        return node

    return graph.rewritten(rewrite) if sizes else graph
