"""Gives each channel of an image the whole range of its ReLU, so that small channels suffer less from its error.

A positive factor passes through sums and ReLUs, so the layers before and after them take it in for free.

    %1 = conv2d %0             becomes    %1 = conv2d → scale %0
    %2 = pointwise[ReLU] %1               %2 = pointwise[ReLU] %1
    %3 = conv2d %2                        %3 = scale → conv2d %2
"""

from dataclasses import replace

import numpy as np
import torch

from hemm_torch.compiler.calibrate.inputs import FEW_ROWS, chunks
from hemm_torch.compiler.layout.groups import LayoutGroup, find_groups
from hemm_torch.compiler.layout.images import find_images
from hemm_torch.compiler.simplify.fusion import fuse
from hemm_torch.core import Floats, Indices, Matrix
from hemm_torch.ir.convolution import convolution_in
from hemm_torch.ir.graph import Graph, Linear, MatMul, Node, Pointwise, Sum
from hemm_torch.ir.weights import Sparse

# The calibration says less about one channel than about all, so each keeps this many times the room that it used.
_ROOM = 2
# A channel that the calibration hardly excites may wake up on other inputs.
_MOST_GAIN = 8
_LEAST_PIXELS = 16


def equalize_channels(graph: Graph, inputs: list[Floats]) -> Graph:
    """Returns the graph with a gain for each channel, wherever only sums and ReLUs lie between two layers."""
    groups = find_groups(graph)
    images = find_images(graph, groups) if len(inputs[0]) >= FEW_ROWS else {}
    channels = {x: own.features() for x, own in images.items() if _passes_gains(graph, x)}
    channels = {group: own for group, own in channels.items() if len(own) > 1 and own.shape[1] >= _LEAST_PIXELS}
    sources = (node.sources[0] for group in channels for node in group.members if isinstance(node, Pointwise))
    gains: dict[LayoutGroup, Floats] = {}
    for node, own in _gains_by_node(graph, inputs, {node: channels[groups[node]] for node in sources}).items():
        gains[groups[node]] = np.minimum(own, gains.get(groups[node], own))
    factors = {group: np.empty(group.features) for group, own in gains.items() if own.max() > 1}
    for group, own in factors.items():
        own[channels[group]] = gains[group][:, None]

    def rewrite(original: Node, node: Node) -> Node:
        if isinstance(node, Linear) and (before := factors.get(groups[original.sources[0]])) is not None:
            node = replace(node, sources=(_scaled(node.sources[0], 1 / before, node.names),))
        if (after := factors.get(groups[original])) is None or isinstance(node, Pointwise):
            return node
        return replace(node, bias=node.bias * after) if isinstance(node, Sum) else _scaled(node, after, node.names)

    return fuse(graph.rewritten(rewrite)) if factors else graph


def _passes_gains(graph: Graph, group: LayoutGroup) -> bool:
    def is_calibrated_relu(node: Node) -> bool:
        own = node.activation if isinstance(node, Pointwise) else None
        return bool(own and own.function is torch.relu and not (own.input_range or own.domain))

    def takes_gains(layer: Linear) -> bool:
        return len(layer.groups) == 1 or isinstance(layer.weights, Sparse) or bool(convolution_in(layer.weights))

    others = {*graph.outputs, *(x for node in graph.nodes if isinstance(node, MatMul) for x in node.sources)}
    is_homogeneous = all(isinstance(node, Linear | Sum) or is_calibrated_relu(node) for node in group.members)
    return is_homogeneous and others.isdisjoint(group.members) and all(map(takes_gains, group.layers))


def _gains_by_node(graph: Graph, inputs: list[Floats], channels: dict[Node, Indices]) -> dict[Node, Floats]:
    """Returns the factor by which each of these `(channels, pixels)` could grow within the range of its node."""
    ends = {node: np.zeros((2, len(own))) for node, own in channels.items()}
    for chunk in chunks(graph, inputs) if channels else ():
        for node, values in graph.values(chunk):
            if node in channels:
                own = [-values.min(0)[channels[node]].min(1), values.max(0)[channels[node]].max(1)]
                ends[node] = np.fmax(ends[node], own)
    # Both ends move out, since a channel that stayed on one side of zero may yet cross it.
    rooms = {node: own + (_ROOM - 1) * own.mean(0) for node, own in ends.items()}
    with np.errstate(all="ignore"):
        ratios = {node: (own.max(1, keepdims=True) / rooms[node]).min(0) for node, own in ends.items()}
    return {node: np.nan_to_num(own, nan=1).clip(1, _MOST_GAIN) for node, own in ratios.items()}


def _scaled(source: Node, factors: Floats, names: tuple[str, ...]) -> Node:
    return Linear.of(source, Sparse(Matrix.diagonal(factors), "scale"), source.shape, names=names, axes=source.axes)
