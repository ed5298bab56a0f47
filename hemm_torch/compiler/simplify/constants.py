"""Moves every constant of a model into the weights and biases of its layers, where it can be encrypted.

%2 = sum[1, 3] %0, %1    becomes    %2 = scale %1
                                    %3 = sum[1, 1] %0, %2
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from hemm_torch.core import HemmError, Matrix
from hemm_torch.ir.graph import Graph, Linear, Node, Sum
from hemm_torch.ir.weights import Sparse
from hemm_torch.model.plain_program import PlainProgram


def factors_as_layers(graph: Graph) -> Graph:
    """Returns a graph whose sums only add and subtract. The exact schemes need that too, as factors add noise."""

    def scaled(source: Node, factor: float, like: Node) -> Node:
        weights = Sparse(Matrix.diagonal(np.full(source.features, factor)), "scale")
        return Linear.of(source, weights, source.shape, names=like.names)

    def rewrite(_: Node, node: Node) -> Node:
        if not isinstance(node, Sum):
            return node
        terms = [
            (source, factor) if abs(factor) == 1 else (scaled(source, factor, node), 1.0)
            for source, factor in zip(node.sources, node.factors, strict=True)
        ]
        return replace(node, sources=tuple(x for x, _ in terms), factors=tuple(factor for _, factor in terms))

    return graph.rewritten(rewrite)


def require_no_plain_constants(plain_program: PlainProgram, tables: Collection[str]) -> None:
    """`tables` names the layers whose tables the client would look up."""
    if tables:
        raise HemmError(
            f"The spec, which the server has, would hold the table of {', '.join(tables)} in the clear. Pass "
            "lookup='server', or leave encrypt_weights=False."
        )
    for name, arguments in plain_program.calls:
        if any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in tree_leaves(arguments)):
            raise HemmError(
                f"{name} applies a tensor of the model to a plain input, which the server could do only with that "
                "tensor in the clear. Encrypt that input too, or leave encrypt_weights=False."
            )
