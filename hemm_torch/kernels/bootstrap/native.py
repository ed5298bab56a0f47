"""Bootstrapping on the native kernels: its parameters, and the sequence of its steps."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import ClassVar

from hemm_torch.backends.native import NativeBackend
from hemm_torch.core import BootstrapParameters, Counts, HemmError, find_primes, noise
from hemm_torch.core.parameters import SPARSE_LIMITS
from hemm_torch.ir.cipher import Encoding, ProgramBuilder, Value
from hemm_torch.kernels.arithmetic import emit_lowered
from hemm_torch.kernels.bootstrap.fourier import Stage, stages
from hemm_torch.kernels.bootstrap.method import Bootstrapper, BootstrapRequest
from hemm_torch.kernels.bootstrap.reduction import ARCSINE_DEGREES, REACH, SINE_LEVELS, Reduction, arcsine_levels
from hemm_torch.kernels.bootstrap.steps import EvalMod, FourierTransform, ModRaise, ToCoefficients, ToSlots

_PRIME_BITS = NativeBackend.traits.max_prime_bits
_LEAST_PERIOD = 8
_DIGITS = range(2, 13)
_ROTATION = Counts(rotations=1, decompositions=1, divisions=1)


class NativeBootstrapper(Bootstrapper):
    grades: ClassVar[int] = len(ARCSINE_DEGREES)
    entry_bound: ClassVar[float] = 2.0**8

    def __init__(self, parameters: BootstrapParameters, own_stages: Sequence[Stage] = ()) -> None:
        super().__init__(parameters, NativeBackend(parameters))
        self.stages = tuple(own_stages or stages(parameters.period))
        self._split_level = parameters.depth - len(self.stages)
        if (
            parameters.grade not in range(self.grades)
            or parameters.entry_level != len(self.stages)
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
            return BootstrapParameters(*ring, NativeBackend.name, period, entry, entry + request.levels, request.grade)

        def seconds(parameters: BootstrapParameters) -> float:
            return sum(NativeBackend(parameters).seconds(_ROTATION, limbs) for limbs in range(1, len(chain) + 1))

        counts = sorted({math.ceil(len(chain) / digits) for digits in _DIGITS})
        fitting = [count for count in counts if sum(chain) + count * _PRIME_BITS <= request.limit]
        return min(map(with_special, fitting), key=seconds, default=None)

    @property
    def nbytes(self) -> int:
        return sum(transform.nbytes(self.parameters) for transform in self._transforms)

    def emit(self, builder: ProgramBuilder, x: Value, bound: float) -> Value:
        parameters, (inward, outward), gain = self.parameters, self._transforms, self.gain(bound)
        typed = partial(builder.slots, x.type.tiling, unit=x.type.unit)
        trace = tuple(1 << bit for bit in range(parameters.period.bit_length() - 1, parameters.slots.bit_length() - 1))
        x = emit_lowered(builder, x, self.entry_level(bound))
        x = builder.emit(ToCoefficients, [x], typed(0, encoding=Encoding.COEFFICIENTS), inward, gain, bound)
        x = builder.emit(ModRaise, [x], typed(parameters.depth, encoding=Encoding.COEFFICIENTS), trace)
        x = builder.emit(ToSlots, [x], typed(self._split_level), outward)
        return builder.emit(EvalMod, [x], typed(parameters.exit_level), self._reduction, self.entry_bound / gain)

    @cached_property
    def _reduction(self) -> Reduction:
        return Reduction.best(self.parameters.grade, noise.rounding(self.parameters) / 2**_PRIME_BITS)

    @cached_property
    def _transforms(self) -> tuple[FourierTransform, FourierTransform]:
        """The way to the coefficients, and the way back. Pairing doubles the slots, and so does taking pairs apart."""
        parameters, count, root = self.parameters, len(self.stages), math.sqrt(self.parameters.period)
        inward = parameters.base[0] / self._reduction.ratio / (parameters.scales[0] * 2 * self.entry_bound) * root
        outward = parameters.scales[-1] / parameters.base[0] / (2 * REACH) / root
        return (
            FourierTransform(self.stages, count, inward ** (1 / count), inverse=False),
            FourierTransform(self.stages[::-1], parameters.depth, outward ** (1 / count), inverse=True),
        )
