"""Finds functions of one value that are written out in steps, and makes each a single polynomial.

GPT-2's GELU takes the tanh of a cubic, whose range no polynomial could span, while the whole is as mild as any GELU.

    %1 = pointwise[Sigmoid] %0    becomes    %1 = pointwise[Sigmoid] %0, whose function is x · sigmoid(x)
    %2 = multiply %0, %1
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from hemm_torch.approx.activation import Activation
from hemm_torch.ir.graph import Graph, Node, Pointwise, Product, Sum

_VARIABLE = Node((1,))


@dataclass(frozen=True)
class _Formula:
    base: Node
    scalar: Node
    """The node as a function of `_VARIABLE`, which stands for one feature of `base`."""
    activations: tuple[Activation, ...] = ()

    @property
    def singular(self) -> bool:
        return any(activation.singular for activation in self.activations)


def gather_formulas(graph: Graph) -> Graph:
    formulas: dict[Node, _Formula] = {}

    def rewrite(original: Node, node: Node) -> Node:
        sources = [formulas.get(source, _Formula(source, _VARIABLE)) for source in node.sources]
        if isinstance(node, Pointwise) and node.activation.singular and not sources[0].singular:
            # A range has to keep clear of the singularity, so it must be that of this function's own input.
            sources = [_Formula(node.sources[0], _VARIABLE)]
        if (formula := _formula(node, sources)) is None:
            return node
        if _saves_levels(node, formula):
            function = partial(apply_formula, Graph((_VARIABLE,), (formula.scalar,)))
            activation = Activation(formula.activations[-1].name, function, singular=formula.singular)
            node = Pointwise(node.shape, (formula.base,), activation=activation, names=node.names)
        # An activation with a second reader has to run anyway, and so would run twice.
        if not formula.activations or graph.uses[original] == 1:
            formulas[node] = formula
        return node

    return graph.rewritten(rewrite)


def apply_formula(formula: Graph, x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(formula.evaluate([x.numpy()])[formula.outputs[0]])


def _formula(node: Node, sources: list[_Formula]) -> _Formula | None:
    if len({source.base for source in sources}) != 1:
        return None
    activations = tuple(dict.fromkeys(activation for source in sources for activation in source.activations))
    scalar = replace(node, shape=(1,), sources=tuple(source.scalar for source in sources))
    if isinstance(scalar, Sum) and np.ptp(scalar.bias) == 0:
        scalar.bias = scalar.bias[:1]
    elif isinstance(node, Pointwise) and not any(
        (node.activation.input_range, node.activation.degree, node.activation.decision)
    ):
        activations += (node.activation,)
    elif not isinstance(node, Product):
        return None
    return _Formula(sources[0].base, scalar, activations)


def _saves_levels(node: Node, formula: _Formula) -> bool:
    """Tells whether one polynomial is shallower, as for `x * sigmoid(x)` and for `1 / (sqrt(x) + eps)`."""
    if isinstance(node, Product):
        return bool(formula.activations)
    return isinstance(node, Pointwise) and node.activation.singular and len(formula.activations) > 1
