"""What the planner needs of a way to bootstrap, and what the operations of all such ways share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, is_whole
from hemm_torch.backends.protocol import Backend
from hemm_torch.backends.simulate import Simulator, Slots
from hemm_torch.core import BootstrapParameters, Floats, Interval, Parameters, Work
from hemm_torch.ir.cipher import Checked, Context, Data, Operation, Program, ProgramBuilder, Value
from hemm_torch.ir.stand_ins import Noise
from hemm_torch.kernels.cost import program_seconds
from hemm_torch.layouts.tiling import Tiling

BOOTSTRAP_REACH = 1.5
"""Up to this many times its bound, a bootstrap keeps 12 bits."""


@dataclass(frozen=True)
class BootstrapRequest:
    """What parameters are wanted for."""

    ring_degree: int
    limit: int
    """The most bits of all primes together."""
    period: int
    levels: int
    """The levels from one bootstrap to the next."""
    scale_bits: int
    grade: int


class Bootstrapper(ABC):
    """Emits the bootstraps of one set of parameters."""

    grades: ClassVar[int]
    entry_bound: ClassVar[float]
    """Slots are brought up to about this bound first. A whole factor costs no level, so one transform serves all."""

    def __init__(self, parameters: BootstrapParameters, backend: Backend) -> None:
        self.parameters, self._backend = parameters, backend
        self.seconds = cache(self._seconds)

    @classmethod
    @abstractmethod
    def design(cls, request: BootstrapRequest) -> BootstrapParameters | None:
        """Returns parameters for this method, or `None` if none fit."""

    @abstractmethod
    def nbytes(self, program: Program) -> int:
        """Returns the memory of the plaintexts that the bootstraps of a program keep."""

    def for_period(self, period: int) -> "Bootstrapper":
        """Returns the fastest way to bootstrap slots that repeat with this period."""
        return self

    @abstractmethod
    def emit(self, builder: ProgramBuilder, x: Value, bound: float) -> Value:
        """Emits the operations that take slots of up to `bound` to the exit level. The error is relative to that."""

    def gain(self, bound: float) -> float:
        """Returns the factor that brings slots to the entry bound: a whole number, unless they have to shrink."""
        gain = self.entry_bound / bound
        return float(math.floor(gain)) if gain >= 1 else gain

    def entry_level(self, bound: float) -> int:
        """Returns the level that slots of up to `bound` must still have."""
        return self.parameters.entry_level + (not is_whole(self.gain(bound)))

    def program(self, tiles: int, bound: float = 1.0) -> Program:
        """Returns a program that is just a bootstrap of that many ciphertexts."""
        builder, slots = ProgramBuilder(self.parameters), self.parameters.slots
        x = builder.input(builder.slots(Tiling(slots, slots, tiles), self.entry_level(bound)))
        builder.begin("bootstrap")
        return builder.finish([self.emit(builder, x, bound)], [bound])

    def _seconds(self, tiles: int) -> float:
        return program_seconds(self.program(tiles), self._backend)


@dataclass(frozen=True, eq=False)
class BootstrapStep(Operation):
    """One step of a bootstrap. The simulator has no coefficients, so there it only changes the level."""

    @abstractmethod
    def run_encrypted(self, context: Context, x: Ciphertexts) -> Ciphertexts: ...

    def simulated(self, slots: Floats) -> Floats:
        """Returns the `(ciphertexts, slots)` values that the result would show if it were brought back to slots."""
        return slots

    def distorted(self, parameters: Parameters, values: Floats, generator: np.random.Generator) -> Floats:
        """Adds its predicted error. That of an ordinary bootstrap is all counted in its last step."""
        return values

    def run(self, context: Context, inputs: Sequence[Data]) -> Ciphertexts:
        evaluator, x = context.evaluator, inputs[0]
        if not isinstance(simulator := evaluator.backend, Simulator):
            return self.run_encrypted(context, x)
        parameters, level = simulator.parameters, self.result.type.level
        slots = self.simulated(np.stack([item.values for item in x.items]) / parameters.scales[x.level])
        if simulator.generator is not None:
            slots = self.distorted(parameters, slots, simulator.generator)
        return Ciphertexts([Slots(row * parameters.scales[level], parameters.limbs(level)) for row in slots], level)

    def noisy(self, noise: Noise, values: Sequence[Floats]) -> Floats:
        return self.distorted(noise.parameters, self.evaluate(values), noise.generator)

    def fits_sources(self) -> bool:
        return len(self.sources) == 1 and self.is_typed(None, "layout", "unit")

    def range_for(self, bound: float) -> Interval:
        """Returns the real numbers that a bootstrap of slots of up to `bound` is valid on."""
        most = BOOTSTRAP_REACH * bound * abs(self.sources[0].type.unit)
        return Interval(-most, most)


@dataclass(frozen=True, eq=False)
class CheckRange(Checked):
    """Hands its source on, and adds evidence of whether it is within ±`bound`. A bootstrap would hide that."""

    bound: float

    def run(self, context: Context, inputs: Sequence[Data]) -> Ciphertexts:
        x: Ciphertexts = inputs[0]
        self.add_evidence(context, x, self.bound)
        return x

    def work(self, backend: Backend, rows: int) -> Work:
        return self.with_check(Work())

    def fits_sources(self) -> bool:
        own, check = self.result.type, self.check
        return [x.type for x in self.sources] == [own] and bool(check and check.masked and check.fits(own.level))
