"""The element-wise operations of the cipher IR."""

import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator, is_whole
from hemm_torch.backends.protocol import Backend
from hemm_torch.core import Floats, Parameters, Work
from hemm_torch.ir.cipher import Context, Data, Encoding, Operation, ProgramBuilder, Value
from hemm_torch.ir.stand_ins import Noise, counted
from hemm_torch.layouts.tiling import Tiling


@dataclass(frozen=True, eq=False)
class ElementWise(Operation):
    """An operation that treats every slot alike. Its counts and its noise come from running `apply` on stand-ins."""

    @abstractmethod
    def apply(self, evaluator: Evaluator, inputs: list[Ciphertexts], layout: Any) -> Ciphertexts: ...

    def run(self, context: Context, inputs: Sequence[Data]) -> Ciphertexts:
        return self.apply(context.evaluator, list(inputs), self.result.type.layout)

    def work(self, backend: Backend, rows: int) -> Work:
        layout, work = self.result.type.layout, Work()
        if isinstance(layout, Tiling):
            work.include(self.work_for_one(backend.parameters), times=layout.tiles * layout.blocks(rows))
        return work

    def work_for_one(self, parameters: Parameters) -> Work:
        return counted(self.apply, [source.type.level for source in self.sources], parameters)

    def noisy(self, noise: Noise, values: Sequence[Floats]) -> Floats:
        if self.result.type.encoding is not Encoding.SLOTS:
            return self.evaluate(values)
        return noise.simulated(self.apply, values, [source.type.level for source in self.sources])

    def leaves_levels(self, needs: Sequence[int]) -> bool:
        """Tells whether all values lie alike, and each source is at least that many levels above the result."""
        spare = [x.type.level - self.result.type.level for x in self.sources]
        return len(spare) == len(needs) and all(map(operator.ge, spare, needs)) and self.is_typed(None, "layout")


@dataclass(frozen=True, eq=False)
class WeightedSum(ElementWise):
    """The sum of its sources, each times its factor. With one source and the factor 1, it just drops levels."""

    factors: tuple[float, ...]

    @staticmethod
    def needs(factors: Sequence[float]) -> tuple[int, ...]:
        """Returns the levels that each term takes: none for a whole factor, and one for any other."""
        return tuple(int(not is_whole(factor)) for factor in factors)

    def apply(self, evaluator: Evaluator, inputs: list[Ciphertexts], layout: Any) -> Ciphertexts:
        return evaluator.weighted_sum(list(zip(inputs, self.factors, strict=True)), self.result.type.level)

    def evaluate(self, values: Sequence[Floats]) -> Floats:
        return reduce(operator.add, (factor * x for factor, x in zip(self.factors, values, strict=True)))

    def fits_sources(self) -> bool:
        return self.leaves_levels(self.needs(self.factors))

    def __str__(self) -> str:
        return "DropLevels" if self.factors == (1,) else f"WeightedSum[{', '.join(f'{x:.4g}' for x in self.factors)}]"


@dataclass(frozen=True, eq=False)
class SumOfProducts(ElementWise):
    """The sum of the products of consecutive pairs of sources. The factor of each pair brings them to one unit."""

    factors: tuple[float, ...]

    @staticmethod
    def needs(factors: Sequence[float]) -> tuple[int, ...]:
        """Returns the levels from each source to the result. A pair's factor goes to its first source."""
        return tuple(need for own in WeightedSum.needs(factors) for need in (1 + own, 1))

    def apply(self, evaluator: Evaluator, inputs: list[Ciphertexts], layout: Any) -> Ciphertexts:
        terms = zip(inputs[::2], self.factors, strict=True)
        scaled = [evaluator.weighted_sum([term], self.result.type.level + 1) for term in terms]
        return evaluator.multiply(list(zip(scaled, inputs[1::2], strict=True)))

    def evaluate(self, values: Sequence[Floats]) -> Floats:
        terms = zip(self.factors, values[::2], values[1::2], strict=True)
        return reduce(operator.add, (factor * x * y for factor, x, y in terms))

    def fits_sources(self) -> bool:
        return self.leaves_levels(self.needs(self.factors))


@dataclass(frozen=True, eq=False)
class AddPlain(Operation):
    """Adds a constant for each feature to every row."""

    bias: Floats

    def run(self, context: Context, inputs: Sequence[Data]) -> Ciphertexts:
        layout, constants = self.result.type.layout, context.constants.within("bias")
        return layout.add_constant(context.evaluator, inputs[0], self.bias[None], constants, context.rows)

    def work(self, backend: Backend, rows: int) -> Work:
        return Work()

    def evaluate(self, values: Sequence[Floats]) -> Floats:
        return values[0] + self.bias

    def fits_sources(self) -> bool:
        return len(self.bias) == self.result.type.layout.features and [x.type for x in self.sources] == [
            self.result.type
        ]

    def blank(self) -> Operation:
        return replace(self, bias=np.zeros(len(self.bias)))


@dataclass(frozen=True, eq=False)
class ScaleUp(Operation):
    """Multiplies matrices in coefficients by a whole number, which brings the terms of a sum to one scale."""

    multiplier: int

    def run(self, context: Context, inputs: Sequence[Data]) -> Ciphertexts:
        items = inputs[0].items
        if self.multiplier != 1:
            items = [x.map(partial(x.basis.scaled, factor=self.multiplier)) for x in items]
        return Ciphertexts(items, self.result.type.level)

    def work(self, backend: Backend, rows: int) -> Work:
        return Work()

    def evaluate(self, values: Sequence[Floats]) -> Floats:
        return values[0] * (self.multiplier * self.sources[0].type.scale / self.result.type.scale)

    def fits_sources(self) -> bool:
        return self.result.type.encoding is Encoding.COEFFICIENTS and self.is_typed(None, "encoding")


def emit_lowered(builder: ProgramBuilder, x: Value, level: int) -> Value:
    """Returns `x` at this level. Fewer primes make whatever reads it faster."""
    if x.type.level == level:
        return x
    return builder.emit(WeightedSum, [x], builder.slots(x.type.tiling, level, x.type.unit), (1.0,))


def emit_bias(builder: ProgramBuilder, x: Value, bias: Floats) -> Value:
    """Adds a bias, in the unit of `x`. An encrypted one is added even if it is zero, which would otherwise show."""
    return builder.emit(AddPlain, [x], x.type, bias) if bias.any() or builder.encrypts_weights else x
