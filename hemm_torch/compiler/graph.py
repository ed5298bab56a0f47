"""The traced computation on one row, in real numbers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from hemm_torch.approx.activation import Activation, Approximation
from hemm_torch.core.sparse import Floats, Indices, Matrix
from hemm_torch.nn.softmax import exact_softmax
from hemm_torch.tensor.masks import Mask


@dataclass(eq=False, repr=False)
class Node:
    """A vector of `features` for each row. A node without sources is an input."""

    features: int
    sources: tuple[Node, ...] = ()
    names: tuple[str, ...] = field(default=(), kw_only=True)
    """The layer that it stands for, then any that were folded into it."""
    algorithm: str | None = field(default=None, kw_only=True)
    """What `hemm.matmul` forced on it."""

    def evaluate(self, *values: Floats) -> Floats:
        raise NotImplementedError


class PlainInput(Node):
    """What a call computes from its plain inputs."""


@dataclass(eq=False, repr=False, kw_only=True)
class Linear(Node):
    weights: Matrix
    groups: Indices | None = None
    """The groups of features that `weights` applies to, if not to all as one."""
    bias: Floats
    weighted: bool

    @cached_property
    def matrix(self) -> Matrix:
        return self.weights if self.groups is None else self.weights.over_groups(self.groups, self.sources[0].features)

    @property
    def group_count(self) -> int:
        return 1 if self.groups is None else len(self.groups)

    @property
    def entries(self) -> int:
        """Those of `matrix`, which may be too many to write out."""
        return self.group_count * len(self.weights.values)

    @property
    def is_dense(self) -> bool:
        return len(self.weights.values) == math.prod(self.weights.shape)

    def evaluate(self, *values: Floats) -> Floats:
        return self.weights.apply(values[0], self.groups) + self.bias


@dataclass(eq=False, repr=False, kw_only=True)
class MatMul(Node):
    """A stack of matrix products. `left` and `right` give each element's feature in the two sources."""

    left: Indices
    right: Indices

    def evaluate(self, *values: Floats) -> Floats:
        return stacked_product(values[0].take(self.left, axis=1), values[1].take(self.right, axis=1))


def stacked_product(left: Floats, right: Floats) -> Floats:
    # NumPy's own BLAS would leave a second pool of threads spinning.
    return (torch.from_numpy(left) @ torch.from_numpy(right)).reshape(len(left), -1).numpy()


@dataclass(eq=False, repr=False, kw_only=True)
class Sum(Node):
    factors: tuple[float, ...]
    bias: Floats

    def evaluate(self, *values: Floats) -> Floats:
        return sum((factor * x for factor, x in zip(self.factors, values, strict=True)), self.bias)


class Product(Node):
    """The sum of the products of consecutive pairs of sources."""

    def evaluate(self, *values: Floats) -> Floats:
        return sum((x * y for x, y in zip(values[::2], values[1::2], strict=True)), np.zeros(1))


@dataclass(eq=False, repr=False, kw_only=True)
class Pointwise(Node):
    """A function that runs as a Chebyshev series."""

    activation: Activation
    exact: bool = False
    """Whether the function is a polynomial already, and so right outside its range too."""

    def evaluate(self, *values: Floats) -> Floats:
        return (self.activation.series or self.activation.function)(torch.tensor(values[0])).numpy()


@dataclass(eq=False, repr=False, kw_only=True)
class Softmax(Node):
    """Over each group of features, until calibration expands it. The first source holds the scores."""

    groups: Indices
    places: tuple[int, ...]
    """Which part of its `Mask` each further source is."""
    constants: dict[int, Floats]
    """The constant parts, by place."""

    def grouped(self, values: Floats) -> torch.Tensor:
        return torch.from_numpy(values[..., self.groups])

    def operands(self, sources: Sequence[Any]) -> tuple[Any, Mask]:
        """The scores and the mask, from the grouped sources."""
        parts = dict(zip(self.places, sources[1:], strict=True))
        parts |= {place: self.grouped(values) for place, values in self.constants.items()}
        return sources[0], Mask(*map(parts.get, range(len(Mask._fields))))

    def evaluate(self, *values: Floats) -> Floats:
        result = np.empty_like(values[0])
        result[:, self.groups] = exact_softmax(*self.operands([self.grouped(x) for x in values])).numpy()
        return result


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that an output needs, after its sources; the inputs are left out."""
        ordered = dict.fromkeys(self.inputs)
        pending = list(reversed(self.outputs))
        while pending:
            if missing := [source for source in pending[-1].sources if source not in ordered]:
                pending.extend(reversed(missing))
            else:
                ordered.setdefault(pending.pop())
        return list(ordered)[len(self.inputs) :]

    @cached_property
    def uses(self) -> Counter[Node]:
        return Counter([*self.outputs, *(source for node in self.nodes for source in node.sources)])

    def rewritten(self, rewrite: Callable[[Node, Node], Node]) -> Graph:
        """Each node becomes `rewrite(node, copy)`, where the copy reads the rewritten sources."""
        new = {node: node for node in self.inputs}
        for node in self.nodes:
            new[node] = rewrite(node, replace(node, sources=tuple(new[source] for source in node.sources)))
        return Graph(self.inputs, tuple(new[node] for node in self.outputs))

    def evaluate(
        self,
        inputs: Sequence[Floats],
        series: Mapping[Node, Approximation] | None = None,
        exact: Mapping[Node, Floats] | None = None,
    ) -> dict[Node, Floats]:
        """Every node's values, with `series` in place of some nodes' own functions.

        Those that no series reaches are taken from `exact`, an evaluation without any, if it is given.
        """
        values, changed = dict(zip(self.inputs, inputs, strict=True)), set(series or ())
        with np.errstate(over="ignore", invalid="ignore"):
            for node in self.nodes:
                if exact and node not in changed and changed.isdisjoint(node.sources):
                    values[node] = exact[node]
                    continue
                changed.add(node)
                sources = [values[source] for source in node.sources]
                values[node] = (
                    series[node](torch.tensor(sources[0])).numpy()
                    if series and node in series
                    else node.evaluate(*sources)
                )
        return values
