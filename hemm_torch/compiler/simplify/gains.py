"""Moves the gain of a norm behind its product, where the layers that read it can take it in for free.

%2 = scale %0           becomes    %2 = multiply %0, %1
%3 = multiply %2, %1               %3 = scale → linear[64, 16] %2
%4 = linear[64, 16] %3
"""

from dataclasses import replace

import numpy as np

from hemm_torch.compiler.simplify.fusion import fuse
from hemm_torch.ir.graph import Graph, Linear, Node, Product
from hemm_torch.ir.weights import Sparse


def fold_gains(graph: Graph) -> Graph:
    others = [node for node in graph.nodes if not (isinstance(node, Linear) and _is_dense_layer(node))]
    read_as_it_is = {*graph.outputs, *(source for node in others for source in node.sources)}

    def rewrite(original: Node, node: Node) -> Node:
        if not isinstance(node, Product) or len(node.sources) != 2 or original in read_as_it_is:
            return node
        gain, factor = node.sources
        if not (isinstance(gain, Linear) and graph.uses[original.sources[0]] == 1 and _only_scales(gain)):
            return node
        return replace(gain, sources=(replace(node, sources=(*gain.sources, factor)),))

    return fuse(graph.rewritten(rewrite))


def _is_dense_layer(node: Linear) -> bool:
    return node.weights.is_layer and node.weights.is_dense


def _only_scales(node: Linear) -> bool:
    if not isinstance(node.weights, Sparse) or node.bias.any() or node.sources[0].features != node.features:
        return False
    picks = node.whole.matrix.picks
    return picks is not None and np.array_equal(picks[0], np.arange(node.features))
