"""The computation as operations on ciphertexts. Of the ring and the packing it knows only the levels that they take."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core.sparse import Floats, Indices, Matrix
from hemm_torch.kernels.bootstrap.method import Bootstrapper
from hemm_torch.kernels.polynomial import ScaledSeries
from hemm_torch.layouts.tiling import Tiling

Value: TypeAlias = Any
"""`Ciphertexts`; or the rows of a plain input that only a matrix product reads, which stay in the clear."""

Observer: TypeAlias = Callable[[int, Sequence[Value], Ciphertexts], object]
"""Takes the position of an operation, its operands and its result."""


@dataclass(frozen=True)
class Machine:
    """What a program runs on."""

    evaluator: Evaluator
    constants: Constants
    tilings: Sequence[Tiling]
    """One for each value."""
    multiply: Callable[[int, Sequence[Value], Constants], Ciphertexts]
    """Runs the matrix product at a position."""
    bootstrapper: Bootstrapper | None


class Site(NamedTuple):
    """What one operation runs on."""

    evaluator: Evaluator
    constants: Constants
    tiling: Tiling
    level: int
    """Of its result."""
    multiply: Callable[[Sequence[Value], Constants], Ciphertexts]
    bootstrapper: Bootstrapper | None


@dataclass(frozen=True, eq=False)
class Operation(ABC):
    names: tuple[str, ...]
    sources: tuple[int, ...]
    """Values are numbered with the program's inputs first, then one for each operation."""
    features: int
    depth: int
    """The levels that are spent once it has run, since the inputs or the last bootstrap."""
    entries: tuple[int, ...] = field(default=(), kw_only=True)
    """The depths that its sources are lowered to first, if it is to run on fewer primes than they have."""

    @abstractmethod
    def run(self, site: Site, inputs: Sequence[Value]) -> Ciphertexts: ...

    def blank(self) -> Operation:
        """Without the values of its weights."""
        return self


@dataclass(frozen=True, eq=False)
class _Biased(Operation):
    bias: Floats

    def blank(self) -> _Biased:
        return replace(self, bias=np.zeros(self.features))

    def _add_bias(self, site: Site, x: Ciphertexts) -> Ciphertexts:
        return site.tiling.add_constant(site.evaluator, x, self.bias[None], site.constants.within("bias"))


@dataclass(frozen=True, eq=False)
class LinearOperation(_Biased):
    weights: Matrix
    groups: Indices | None
    noise_gain: float

    def run(self, site: Site, inputs: Sequence[Value]) -> Ciphertexts:
        return self._add_bias(site, site.multiply(inputs, site.constants))

    def blank(self) -> LinearOperation:
        weights = self.weights.with_values(np.zeros(len(self.weights.values)))
        return replace(self, weights=weights, bias=np.zeros(self.features))


@dataclass(frozen=True, eq=False)
class MatMulOperation(Operation):
    left: Indices
    right: Indices
    factor: float
    noise_gain: float

    def run(self, site: Site, inputs: Sequence[Value]) -> Ciphertexts:
        return site.multiply(inputs, site.constants)


@dataclass(frozen=True, eq=False)
class SumOperation(_Biased):
    factors: tuple[float, ...]

    def run(self, site: Site, inputs: Sequence[Value]) -> Ciphertexts:
        terms = list(zip(inputs, self.factors, strict=True))
        return self._add_bias(site, site.evaluator.weighted_sum(terms, site.level))


@dataclass(frozen=True, eq=False)
class ProductOperation(Operation):
    factors: tuple[float, ...]
    """One for each pair of sources, which brings the products to one unit."""

    def run(self, site: Site, inputs: Sequence[Value]) -> Ciphertexts:
        terms = zip(inputs[::2], self.factors, strict=True)
        scaled = [site.evaluator.weighted_sum([term], site.level + 1) for term in terms]
        return site.evaluator.multiply(list(zip(scaled, inputs[1::2], strict=True)))


@dataclass(frozen=True, eq=False)
class SeriesOperation(Operation):
    series: ScaledSeries
    exact: bool
    """Whether the series is right outside its interval too."""
    function: Callable[[torch.Tensor], torch.Tensor]
    """What the series stands for."""

    def run(self, site: Site, inputs: Sequence[Value]) -> Ciphertexts:
        return self.series.run(site.evaluator, inputs[0], site.tiling, site.constants.public)


@dataclass(frozen=True, eq=False)
class BootstrapOperation(Operation):
    bound: float
    """Of the slots."""

    def run(self, site: Site, inputs: Sequence[Value]) -> Ciphertexts:
        assert site.bootstrapper
        return site.bootstrapper.run(site.evaluator, inputs[0], self.bound)


@dataclass(frozen=True, eq=False)
class Program:
    input_features: tuple[int, ...]
    clear_inputs: frozenset[int]
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]
    units: tuple[float, ...]
    """Slots hold each value divided by its unit."""

    @cached_property
    def depth(self) -> int:
        """The level at which its inputs are encrypted."""
        return max((operation.depth for operation in self.operations), default=0)

    @property
    def features(self) -> list[int]:
        return [*self.input_features, *(operation.features for operation in self.operations)]

    @cached_property
    def depths(self) -> list[int]:
        return [0] * len(self.input_features) + [operation.depth for operation in self.operations]

    @property
    def levels_by_layer(self) -> dict[str, int]:
        """Along the deepest path, so that they add up to the depth."""
        depths, first = self.depths, len(self.input_features)
        levels: dict[str, int] = {}
        value = depths.index(self.depth)
        while value >= first:
            operation = self.operations[value - first]
            value = max(operation.sources, key=depths.__getitem__)
            levels[operation.names[0]] = levels.get(operation.names[0], 0) + operation.depth - depths[value]
        return {name: count for name, count in reversed(levels.items()) if count}

    def entries(self, position: int) -> tuple[int, ...]:
        """The depths at which an operation takes its sources."""
        operation = self.operations[position]
        return operation.entries or tuple(self.depths[source] for source in operation.sources)

    def blank(self) -> Program:
        return replace(self, operations=tuple(operation.blank() for operation in self.operations))

    def site(self, machine: Machine, position: int) -> Site:
        return Site(
            machine.evaluator,
            machine.constants.within(position),
            machine.tilings[len(self.input_features) + position],
            self.depth - self.operations[position].depth,
            partial(machine.multiply, position),
            machine.bootstrapper,
        )

    def run(self, machine: Machine, inputs: Sequence[Value], done: Observer) -> list[Ciphertexts]:
        """Calls `done` after each operation."""
        values = dict(enumerate(inputs))
        last_use = {
            source: position for position, operation in enumerate(self.operations) for source in operation.sources
        }
        for position, operation in enumerate(self.operations):
            operands = [values[source] for source in operation.sources]
            for i, (x, depth) in enumerate(zip(operands, operation.entries, strict=False)):
                operands[i] = machine.evaluator.lower(x, self.depth - depth) if isinstance(x, Ciphertexts) else x
            values[len(inputs) + position] = operation.run(self.site(machine, position), operands)
            done(position, operands, values[len(inputs) + position])
            for source in set(operation.sources) - set(self.outputs):
                if last_use[source] == position:
                    del values[source]
        return [values[output] for output in self.outputs]
