"""The tensor IR: what a model computes on one row of its batch, in real numbers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch

from hemm_torch.approx.activation import Activation, Approximation
from hemm_torch.core import Floats, Indices, InvalidIR, table, within
from hemm_torch.core.sparse import as_doubles, as_floats
from hemm_torch.ir.masked_softmax import Mask, exact_softmax
from hemm_torch.ir.weights import Weights, apply_to_groups
from hemm_torch.layouts.window import Window


@dataclass(eq=False, repr=False)
class Node:
    """A tensor of this `shape` for each row, whose elements in order are its features. An input has no sources."""

    shape: tuple[int, ...]
    sources: tuple[Node, ...] = ()
    names: tuple[str, ...] = field(default=(), kw_only=True)
    """The layer that it stands for, then any that were folded into it."""
    algorithm: str | None = field(default=None, kw_only=True)
    """The algorithm that `hemm.matmul` forced on it."""
    unit: float = field(default=1.0, kw_only=True)
    """What the number 1 stands for, once the graph has been quantized."""
    axes: tuple[tuple[int, int], ...] = field(default=(), kw_only=True)
    """The size and the stride of each axis as the model last saw it, if that is known. It is a hint for layouts."""

    @cached_property
    def features(self) -> int:
        return math.prod(self.shape)

    @property
    def axes_in_order(self) -> tuple[tuple[int, int], ...]:
        return tuple((size, math.prod(self.shape[axis + 1 :])) for axis, size in enumerate(self.shape))

    def evaluate(self, *values: Floats) -> Floats:
        """Computes its `(rows, features)` values from those of its sources."""
        raise NotImplementedError

    def fits_sources(self) -> bool:
        """Tells whether its shape and its attributes suit its sources."""
        return all(source.features == self.features for source in self.sources)

    def __str__(self) -> str:
        return "input"


class PlainInput(Node):
    """What a call computes from its plain inputs."""

    def __str__(self) -> str:
        return "plain input"


@dataclass(eq=False, repr=False, kw_only=True)
class Linear(Node):
    """A linear map and a bias. `weights` apply to each of the `(count, size)` `groups` of features, such as tokens."""

    weights: Weights
    groups: Indices
    bias: Floats

    @staticmethod
    def of(source: Node, weights: Weights, shape: tuple[int, ...], **attributes: Any) -> Linear:
        """Returns the node that applies `weights` to all of `source`. It has no bias unless one is given."""
        attributes = {"groups": np.arange(source.features)[None], "bias": np.zeros(math.prod(shape))} | attributes
        return Linear(shape, (source,), weights=weights, **attributes)

    @cached_property
    def whole(self) -> Weights:
        """The map from all features of the source to all of this node."""
        return self.weights.over_groups(self.groups, self.sources[0].features)

    @property
    def entries(self) -> int:
        """How many entries `whole` has, which may be too many to write out."""
        return len(self.groups) * self.weights.entries

    def evaluate(self, *values: Floats) -> Floats:
        y = apply_to_groups(self.weights, self.groups, values[0])
        return y + self.bias.astype(y.dtype, copy=False) if self._has_bias else y

    @cached_property
    def _has_bias(self) -> bool:
        return bool(self.bias.any())

    def fits_sources(self) -> bool:
        fits = maps_features(self.weights, self.groups, self.sources[0].features, self.features)
        return fits and len(self.sources) == 1 and self.bias.shape == (self.features,)

    def __str__(self) -> str:
        return f"{len(self.groups)} × " * (len(self.groups) > 1) + str(self.weights)


@dataclass(eq=False, repr=False, kw_only=True)
class MatMul(Node):
    """A stack of matrix products. `left` and `right`, `(count, n, m)` and `(count, m, p)`, index the two sources."""

    left: Indices
    right: Indices

    def evaluate(self, *values: Floats) -> Floats:
        return stacked_product(values[0].take(self.left, axis=1), values[1].take(self.right, axis=1))

    def fits_sources(self) -> bool:
        return multiplies_features(self.left, self.right, [x.features for x in self.sources], self.features)

    def __str__(self) -> str:
        return "matmul"


def stacked_product(left: Floats, right: Floats) -> Floats:
    """Multiplies `(rows, count, n, m)` by `(rows, count, m, p)`, and flattens each row of the result."""
    # NumPy's own BLAS would leave a second pool of threads spinning.
    return (torch.from_numpy(left) @ torch.from_numpy(right)).reshape(len(left), -1).numpy()


def maps_features(weights: Weights, groups: Indices, inputs: int, outputs: int) -> bool:
    """Tells whether `weights`, applied to these groups, lead from that many features to that many."""
    return (len(groups) * weights.shape[0], groups.shape[1]) == (outputs, weights.shape[1]) and within(groups, inputs)


def multiplies_features(left: Indices, right: Indices, inputs: Sequence[int], outputs: int) -> bool:
    """Tells whether these stacks of matrices lie within two sources, and have a product of that many features."""
    (count, n, m), inside = left.shape, len(inputs) == 2 and within(left, inputs[0]) and within(right, inputs[1])
    return inside and right.shape[:2] == (count, m) and outputs == count * n * right.shape[2]


@dataclass(eq=False, repr=False, kw_only=True)
class Sum(Node):
    """The sum of its sources, each times its factor, and of a bias for each feature."""

    factors: tuple[float, ...]
    bias: Floats

    def evaluate(self, *values: Floats) -> Floats:
        terms = (x if factor == 1 else float(factor) * x for factor, x in zip(self.factors, values, strict=True))
        return sum(terms, self.bias.astype(values[0].dtype, copy=False))

    def fits_sources(self) -> bool:
        return super().fits_sources() and (len(self.factors), len(self.bias)) == (len(self.sources), self.features)

    def __str__(self) -> str:
        return f"sum[{', '.join(f'{factor:.4g}' for factor in self.factors)}]"


@dataclass(eq=False, repr=False, kw_only=True)
class Transposition(Sum):
    """A call of `hemm.transpose`. Only its view is transposed, so as a sum of one term it keeps every feature.

    A plan in coefficients transposes the ciphertexts here. `window` has the matrices, if the view is a regular one.
    """

    window: Window | None

    def __str__(self) -> str:
        return "transpose"


class Product(Node):
    """The sum of the element-wise products of consecutive pairs of sources."""

    def evaluate(self, *values: Floats) -> Floats:
        return reduce(np.add, (x * y for x, y in zip(values[::2], values[1::2], strict=True)))

    def __str__(self) -> str:
        return "multiply"


@dataclass(eq=False, repr=False, kw_only=True)
class Pointwise(Node):
    """A function of each element, which will run as a Chebyshev series."""

    activation: Activation
    exact: bool = False
    """Whether the function is a polynomial already, and so right outside its range too."""

    def evaluate(self, *values: Floats) -> Floats:
        if series := self.activation.series:
            return series(as_doubles(values[0])).numpy()
        return self.activation.function(as_floats(values[0]).clone()).numpy()

    def __str__(self) -> str:
        return f"pointwise[{self.activation.name}]"


@dataclass(eq=False, repr=False, kw_only=True)
class Softmax(Node):
    """A softmax over each row of `groups`, until a pass expands it. The first source holds the scores."""

    groups: Indices
    places: tuple[int, ...]
    """Which part of its `Mask` each further source is."""
    constants: dict[int, Floats]
    """The constant parts, by place."""

    def grouped(self, values: Floats) -> torch.Tensor:
        return torch.from_numpy(values.take(self.groups, axis=-1))

    def operands(self, sources: Sequence[Any]) -> tuple[Any, Mask]:
        """Returns the scores and the mask, given the grouped sources."""
        parts = dict(zip(self.places, sources[1:], strict=True))
        parts |= {place: self.grouped(values) for place, values in self.constants.items()}
        return sources[0], Mask(*map(parts.get, range(len(Mask._fields))))

    def evaluate(self, *values: Floats) -> Floats:
        result: Floats = exact_softmax(*self.operands([self.grouped(x) for x in values])).numpy()
        return result.reshape(len(result), -1).take(self._places_in_groups, axis=1)

    @cached_property
    def _places_in_groups(self) -> Indices:
        return np.argsort(self.groups.ravel(), kind="stable")

    def __str__(self) -> str:
        return f"softmax[{self.groups.shape[1]}]"


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes that lead from the inputs to the outputs. It prints with a line for each."""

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
    def decisions(self) -> list[Pointwise]:
        """The step functions of its comparisons."""
        return [node for node in self.nodes if isinstance(node, Pointwise) and node.activation.decision]

    @property
    def has_only_products_and_sums(self) -> bool:
        return all(isinstance(node, Linear | MatMul | Sum) for node in self.nodes)

    @cached_property
    def uses(self) -> Counter[Node]:
        return Counter([*self.outputs, *(source for node in self.nodes for source in node.sources)])

    def rewritten(self, rewrite: Callable[[Node, Node], Node]) -> Graph:
        """Returns the graph in which each node is `rewrite(node, copy)`. The copy reads the rewritten sources."""
        return self.moved(self.copies(rewrite))

    def copies(self, rewrite: Callable[[Node, Node], Node]) -> dict[Node, Node]:
        """Returns the node of the `rewritten` graph that takes the place of each of ours."""
        new = {node: node for node in self.inputs}
        for node in self.nodes:
            new[node] = rewrite(node, replace(node, sources=tuple(new[source] for source in node.sources)))
        return new

    def moved(self, copies: Mapping[Node, Node]) -> Graph:
        """Returns the graph that these `copies` form."""
        return Graph(self.inputs, tuple(copies[node] for node in self.outputs))

    @cached_property
    def last_reads(self) -> dict[Node, list[Node]]:
        """For each node, the values that no later one reads."""
        last_readers = {source: node for node in self.nodes for source in node.sources}
        return {node: [x for x in dict.fromkeys(node.sources) if last_readers[x] is node] for node in self.nodes}

    def values(
        self,
        inputs: Sequence[Floats],
        series: Mapping[Node, Approximation] | None = None,
        exact: Mapping[Node, Floats] | None = None,
    ) -> Iterator[tuple[Node, Floats]]:
        """Yields every node with its `(rows, features)` values, which it keeps only as long as it needs them.

        `series` take the place of some nodes' functions. The values that none of them reaches are taken from `exact`,
        an evaluation without any, as far as it has them. So are all decisions, which flag any row that a small error
        could change. Inputs in single precision give values in single precision.
        """
        values, changed = dict(zip(self.inputs, inputs, strict=True)), set(series or ())
        dtype = np.result_type(np.float32, *inputs)
        yield from values.items()
        for node in self.nodes:
            sources, own = [values[source] for source in node.sources], series and series.get(node)
            if exact and node in exact and (node in self.decisions or changed.isdisjoint((node, *node.sources))):
                values[node] = exact[node]
            else:
                changed.add(node)
                with np.errstate(over="ignore", invalid="ignore"):
                    result = own(as_doubles(sources[0])).numpy() if own else node.evaluate(*sources)
                    values[node] = result.astype(dtype, copy=False)
            yield node, values[node]
            for source in self.last_reads[node]:
                del values[source]

    def evaluate(self, inputs: Sequence[Floats]) -> dict[Node, Floats]:
        """Returns the `(rows, features)` values of the outputs."""
        return {node: values for node, values in self.values(inputs) if node in self.outputs}

    def verify(self) -> None:
        """Raises `InvalidIR` unless every node suits its sources, and only the inputs have none."""
        for node in self.nodes:
            if not (node.sources and node.names and node.fits_sources()):
                raise InvalidIR(f"{node} of {node.names} does not suit its sources")

    def __str__(self) -> str:
        numbers = {node: f"%{number}" for number, node in enumerate((*self.inputs, *self.nodes))}
        lines = []
        for node, number in numbers.items():
            sources, names = ", ".join(numbers[source] for source in node.sources), " + ".join(node.names)
            lines.append([f"{number} = {node}", sources, f": {list(node.shape)}", names and f"# {names}"])
        return f"{table(lines)}\nreturn {', '.join(numbers[node] for node in self.outputs)}"


def product_terms(node: Node) -> int:
    """Returns how many products of two numbers a matrix product takes for each row. Any other node has none."""
    if isinstance(node, MatMul):
        return node.features * int(node.left.shape[2])
    return node.entries if isinstance(node, Linear) else 0
