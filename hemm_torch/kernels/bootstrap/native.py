"""Bootstrapping on the native kernels: its parameters, and the sequence of its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import ClassVar

from hemm_torch.backends.evaluator import is_whole
from hemm_torch.backends.native import NativeBackend
from hemm_torch.core import BootstrapParameters, Counts, HemmError, find_primes, noise
from hemm_torch.core.parameters import DIGIT_ROOM_BITS, SPARSE_LIMITS
from hemm_torch.ir.cipher import Encoding, Program, ProgramBuilder, Value
from hemm_torch.kernels.arithmetic import WeightedSum, emit_lowered
from hemm_torch.kernels.bootstrap.fourier import Stage, first_stages, stages
from hemm_torch.kernels.bootstrap.method import BOOTSTRAP_REACH, Bootstrapper, BootstrapRequest
from hemm_torch.kernels.bootstrap.module import ModuleProduct, PlacedLayer, SwitchRing
from hemm_torch.kernels.bootstrap.reduction import ARCSINE_DEGREES, REACH, SINE_LEVELS, Reduction, arcsine_levels
from hemm_torch.kernels.bootstrap.steps import EvalMod, FourierTransform, ModRaise, ToCoefficients, ToSlots
from hemm_torch.kernels.matmul.task import Layer

_PRIME_BITS = NativeBackend.traits.max_prime_bits
_LEAST_PERIOD = 8
_MOST_DIGITS = 12
# The first prime has to hold a product of weights and slots. This share of it for the weights balances their errors.
_WEIGHT_SCALE = 2.0**15
_ROTATION = Counts(rotations=1, decompositions=1, divisions=1)


class NativeBootstrapper(Bootstrapper):
    grades: ClassVar[int] = len(ARCSINE_DEGREES)
    entry_bound: ClassVar[float] = 2.0**8

    def __init__(self, parameters: BootstrapParameters, own_stages: Sequence[Stage] = ()) -> None:
        """With fewer stages than the parameters have levels for, it raises to fewer primes."""
        super().__init__(parameters, NativeBackend(parameters))
        self.stages = tuple(own_stages or stages(parameters.period))
        self._split_level = parameters.depth - parameters.entry_level
        if (
            parameters.grade not in range(self.grades)
            or parameters.entry_level != len(stages(parameters.period))
            or parameters.exit_level != self._split_level - SINE_LEVELS - arcsine_levels(parameters.grade)
        ):
            raise HemmError("The levels of these parameters do not suit bootstrapping. Convert the model again.")

    @classmethod
    def design(cls, request: BootstrapRequest) -> BootstrapParameters | None:
        period = max(request.period, _LEAST_PERIOD)
        entry = len(stages(period))
        usual = entry + request.levels + arcsine_levels(request.grade)
        base = min(_PRIME_BITS, SPARSE_LIMITS.get(request.ring_degree, request.limit) - _PRIME_BITS)
        chain = [base] + [request.scale_bits] * usual + [_PRIME_BITS] * (SINE_LEVELS + entry)

        def with_special(count: int) -> BootstrapParameters:
            primes = tuple(find_primes(request.ring_degree, [_PRIME_BITS] * count + chain))
            special, base, levels = primes[:count], primes[count : count + 1], primes[count + 1 :]
            ring = request.ring_degree, base, levels, special, request.scale_bits
            own = NativeBackend.name, period, entry, entry + request.levels, request.grade
            return BootstrapParameters(*ring, *own, _digit_ends(chain, count * _PRIME_BITS - DIGIT_ROOM_BITS))

        def seconds(parameters: BootstrapParameters) -> float:
            return sum(NativeBackend(parameters).seconds(_ROTATION, limbs) for limbs in range(1, len(chain) + 1))

        # For each number of digits, the fewest special primes that allow it.
        counts = range(min(len(chain), (request.limit - sum(chain)) // _PRIME_BITS), 1, -1)
        fewest = {len(_digit_ends(chain, count * _PRIME_BITS - DIGIT_ROOM_BITS)): count for count in counts}
        fitting = [count for digits, count in fewest.items() if 1 < digits <= _MOST_DIGITS]
        return min(map(with_special, fitting), key=seconds, default=None)

    def nbytes(self, program: Program) -> int:
        transforms = {x.transform for x in program.operations if isinstance(x, ToCoefficients | ToSlots)}
        return sum(transform.nbytes(self.parameters) for transform in transforms)

    def for_period(self, period: int) -> Bootstrapper:
        fitting = (own for own in self._shorter if own.stages[-1].period >= period)
        return min([self, *fitting], key=lambda own: own.seconds(1))

    def entry_level(self, bound: float, factor: float = 1.0) -> int:
        """Returns the level that slots of up to `bound` must still have, if they are multiplied by `factor` too."""
        return len(self.stages) + (not is_whole(factor * self.gain(bound)))

    def emit(self, builder: ProgramBuilder, x: Value, bound: float) -> Value:
        return self.emit_raised(builder, self._emit_coefficients(builder, x, bound, self.gain(bound)), bound)

    @property
    def takes_products(self) -> bool:
        """Whether a layer can run inside. That is no more precise than the first grade, and needs all the slots."""
        return self.parameters.grade == 0 and self.stages[-1].period == self.parameters.slots

    def unambiguous_bound(self, most: float) -> float:
        """Returns the least bound with which no slot of up to `most` can wrap around into the valid range."""
        return most / (self._reduction.ratio / 2 - 2 * BOOTSTRAP_REACH)

    def emit_product(
        self, builder: ProgramBuilder, x: Value, layer: Layer, unit: float, bounds: tuple[float, float]
    ) -> Value:
        """Emits a layer whose result, in this `unit`, stays in coefficients. `bounds` are for input and result."""
        parameters, (inner, outer), placed = self.parameters, map(self.gain, bounds), PlacedLayer.of(layer)
        assert placed
        rank = placed.rank(parameters)
        x = self._emit_coefficients(builder, x, bounds[0], inner, for_product=True)
        scale = parameters.base[0] / self._reduction.ratio * inner / self.entry_bound / _WEIGHT_SCALE
        x = builder.emit(SwitchRing, [x], replace(x.type, ring=parameters.module_degree), rank, scale)
        own, multiplier = builder.slots(layer.target, 0, unit, Encoding.COEFFICIENTS), _WEIGHT_SCALE * outer / inner
        return builder.emit(ModuleProduct, [x], own, layer.groups, layer.weights, multiplier, rank, len(placed.reads))

    def emit_sum(
        self, builder: ProgramBuilder, product: Value, x: Value, factor: float, bounds: tuple[float, float]
    ) -> Value:
        """Adds `factor · x` to what `emit_product` gave. `bounds` are for `x` and for the result."""
        x = self._emit_coefficients(builder, x, bounds[0], factor * self.gain(bounds[1]), factor=factor)
        return builder.emit(WeightedSum, [product, x], product.type, (1.0, 1.0))

    def emit_raised(self, builder: ProgramBuilder, x: Value, bound: float, *, is_product: bool = False) -> Value:
        """Emits the rest of a bootstrap, for slots of up to `bound` that are in coefficients."""
        parameters, period, top = self.parameters, self.stages[-1].period, self._split_level + len(self.stages)
        trace = tuple(1 << bit for bit in range(period.bit_length() - 1, parameters.slots.bit_length() - 1))
        # Taking pairs apart doubles the slots.
        gain = parameters.scales[top] / parameters.base[0] / (2 * REACH) / math.sqrt(period)
        transform = FourierTransform(self.stages[::-1], top, gain ** (1 / len(self.stages)), inverse=True)
        typed = partial(builder.slots, x.type.tiling, unit=x.type.unit)
        x = builder.emit(
            ModRaise, [x], typed(top, encoding=Encoding.COEFFICIENTS), trace, bound if is_product else None
        )
        x = builder.emit(ToSlots, [x], typed(self._split_level), transform)
        exit_bound = self.entry_bound / self.gain(bound)
        return builder.emit(EvalMod, [x], typed(parameters.exit_level), self._reduction, exit_bound)

    def _emit_coefficients(
        self,
        builder: ProgramBuilder,
        x: Value,
        bound: float,
        gain: float,
        *,
        factor: float = 1.0,
        for_product: bool = False,
    ) -> Value:
        parameters, count = self.parameters, len(self.stages)
        # Taking real parts doubles the slots.
        whole = parameters.base[0] / self._reduction.ratio / (parameters.scales[0] * 2 * self.entry_bound)
        whole *= math.sqrt(self.stages[-1].period) / (_WEIGHT_SCALE if for_product else 1)
        transform = FourierTransform(self.stages, count, whole ** (1 / count), inverse=False)
        x = emit_lowered(builder, x, count + (not is_whole(gain)))
        own = builder.slots(x.type.tiling, 0, x.type.unit / factor, Encoding.COEFFICIENTS)
        return builder.emit(ToCoefficients, [x], own, transform, gain, bound, not for_product)

    @cached_property
    def _reduction(self) -> Reduction:
        return Reduction.best(self.parameters.grade, noise.rounding(self.parameters) / 2**_PRIME_BITS)

    @cached_property
    def _shorter(self) -> list["NativeBootstrapper"]:
        counts = range(1, len(self.stages))
        shorter = (NativeBootstrapper(self.parameters, first_stages(self.stages, count)) for count in counts)
        return [own for own in shorter if own.stages[-1].period >= _LEAST_PERIOD]


def _digit_ends(bits: Sequence[int], most: int) -> tuple[int, ...]:
    """Splits primes of these sizes into digits, each with as many as `most` bits hold."""
    ends, start = [], 0
    for position, (size, total) in enumerate(zip(bits, accumulate(bits), strict=True)):
        if total - start > most:
            ends.append(position)
            start = total - size
    return (*ends, len(bits))
