"""Moves every constant of a model into the weights and biases of its layers, where it can be encrypted."""

from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.compiler.graph import Graph, Linear, Node, Sum
from hemm_torch.compiler.tape import Tape
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Matrix


def factors_as_layers(graph: Graph) -> Graph:
    """Afterwards sums only add and subtract. The exact schemes need that too, as any other factor adds noise."""

    def scaled(source: Node, factor: float, like: Node) -> Node:
        weights, bias = Matrix.diagonal(np.full(source.features, factor)), np.zeros(source.features)
        return Linear(source.features, (source,), weights=weights, bias=bias, weighted=False, names=like.names)

    def rewrite(_: Node, node: Node) -> Node:
        if not isinstance(node, Sum):
            return node
        terms = [
            (source, factor) if abs(factor) == 1 else (scaled(source, factor, node), 1.0)
            for source, factor in zip(node.sources, node.factors, strict=True)
        ]
        return replace(node, sources=tuple(x for x, _ in terms), factors=tuple(factor for _, factor in terms))

    return graph.rewritten(rewrite)


def require_no_tape_constants(tape: Tape) -> None:
    for name, arguments in tape.calls:
        if any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in tree_leaves(arguments)):
            raise HemmError(
                f"{name} applies a tensor of the model to a plain input, which the server could do only with that "
                "tensor in the clear. Encrypt that input too, or leave encrypt_weights=False."
            )
