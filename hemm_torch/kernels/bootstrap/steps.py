"""The four steps of a bootstrap: slots to coefficients, modulus raising, coefficients to slots, and reduction.

With the way to the coefficients first, it runs on few primes, and the reduction's error reaches the slots unmagnified.
Between the first step and the third, two real ciphertexts travel as the real and the imaginary part of one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any, cast

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator, is_whole
from hemm_torch.backends.protocol import Backend, BootstrappingBackend, Ciphertext, Periods, Plaintext
from hemm_torch.core import Counts, Floats, Interval, Parameters, Work
from hemm_torch.ir.cipher import Context, Encoding
from hemm_torch.kernels.baby_giant import BabyGiantSteps
from hemm_torch.kernels.bootstrap.fourier import Stage
from hemm_torch.kernels.bootstrap.method import BootstrapStep
from hemm_torch.kernels.bootstrap.reduction import Reduction

_ROTATION = Counts(rotations=1, decompositions=1, divisions=1)


@dataclass(frozen=True)
class FourierTransform:
    """The map between slots and coefficients, from `level` down, with a level for each stage. Each has this `gain`."""

    stages: tuple[Stage, ...]
    level: int
    gain: float
    inverse: bool

    def run(self, context: Context, x: Ciphertext) -> Ciphertext:
        evaluator = context.evaluator
        # All bootstraps of a model share the encoded diagonals.
        for steps, diagonals in context.constants.cache.derived(self, None, partial(self._encoded, evaluator.backend)):
            x = steps.run_double_hoisted(evaluator, x, diagonals)
        return x

    def work(self, backend: Backend) -> Work:
        work, parameters = Work(), backend.parameters
        for spent, stage in enumerate(self.stages):
            work.include(_stage_work(stage, parameters.slots), spent)
            # The products cover the special primes too.
            special = len(parameters.special_for(parameters.limbs(self.level - spent)))
            work.seconds += backend.seconds(Counts(plain_multiplications=len(stage.multiples)), special)
        return work

    def nbytes(self, parameters: Parameters) -> int:
        limbs = (parameters.limbs(self.level - spent) for spent in range(len(self.stages)))
        extended = (count + len(parameters.special_for(count)) for count in limbs)
        return sum(16 * len(x.multiples) * x.period * count for x, count in zip(self.stages, extended, strict=True))

    def _encoded(self, backend: Any) -> list[tuple[BabyGiantSteps, list[Plaintext]]]:
        parameters, encoded = backend.parameters, []
        for level, stage in zip(count(self.level, -1), self.stages, strict=False):
            scale, periods = self.gain * parameters.scales[level], stage.diagonals(inverse=self.inverse)
            encoded.append(
                (
                    stage.steps(parameters.slots),
                    backend.encode_periods(Periods(periods), scale, parameters.limbs(level), extended=True),
                )
            )
        return encoded


@cache
def _stage_work(stage: Stage, slots: int) -> Work:
    return stage.steps(slots).double_hoisted_work()


@dataclass(frozen=True, eq=False)
class ToCoefficients(BootstrapStep):
    """Multiplies slots of up to `bound` by `gain`, pairs the ciphertexts, and moves the slots into the coefficients."""

    transform: FourierTransform
    gain: float
    bound: float
    paired: bool = True
    """If it is false, each ciphertext stays alone, with nothing in its imaginary parts."""

    def run_encrypted(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        evaluator, items = context.evaluator, []
        for part in x.split(1 + self.paired):
            # Taking real parts doubles the slots, so a last ciphertext without a partner is doubled too.
            doubled = len(part.items) == 2 or not self.paired
            part = evaluator.weighted_sum([(part, self.gain * (2 - doubled))], self.transform.level)
            items.append(self.transform.run(context, _real_parts(evaluator, part) if doubled else part.items[0]))
        return Ciphertexts(items, 0)

    def work(self, backend: Backend, rows: int) -> Work:
        work, tiles = Work(), self.result.type.tiling.tiles
        work.include(self.transform.work(backend), times=_pairs(self) if self.paired else tiles)
        work.add(0, _ROTATION * (tiles // (1 + self.paired)), [backend.parameters.slots])
        return work

    @property
    def valid_range(self) -> Interval:
        return self.range_for(self.bound)

    def evaluate(self, values: Sequence[Floats]) -> Floats:
        return self.simulated(values[0])

    def simulated(self, slots: Floats) -> Floats:
        """The gain includes any change of unit."""
        return slots * (self.sources[0].type.unit / self.result.type.unit)

    def fits_sources(self) -> bool:
        levels = self.sources[0].type.level - (not is_whole(self.gain)), len(self.transform.stages)
        alike = len(self.sources) == 1 and self.is_typed(None, "layout")
        return alike and levels == (self.transform.level,) * 2 and self.result.type.level == 0


@dataclass(frozen=True, eq=False)
class ModRaise(BootstrapStep):
    """Lifts ciphertexts from the first prime to many, which adds a small multiple of that prime to each coefficient."""

    trace: tuple[int, ...]
    """Summing these rotations clears the coefficients that it adds outside the subring of the slots' period."""
    bound: float | None = None
    """What the slots may reach, if a product has made them in the coefficients."""

    def run_encrypted(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        backend, keys, items = cast(BootstrappingBackend, context.evaluator.backend), context.evaluator.keys, []
        for item in x.items:
            item = backend.raise_modulus(
                keys, item, backend.parameters.limbs(self.result.type.level), 2 ** len(self.trace)
            )
            for step in self.trace:
                (item,) = backend.add(keys, [(item, *backend.rotate_sum(keys, [[(item, step)]]))])
            items.append(item)
        return Ciphertexts(items, self.result.type.level)

    def work(self, backend: Backend, rows: int) -> Work:
        return Work({0: _ROTATION * ((1 + len(self.trace)) * _pairs(self))}, dict.fromkeys(self.trace, 0))

    @property
    def valid_range(self) -> Interval | None:
        return None if self.bound is None else self.range_for(self.bound)

    def fits_sources(self) -> bool:
        source = self.sources[0].type
        return super().fits_sources() and (source.encoding, source.level) == (Encoding.COEFFICIENTS, 0)


@dataclass(frozen=True, eq=False)
class ToSlots(BootstrapStep):
    """Moves the coefficients back into the slots, and takes the pairs apart again."""

    transform: FourierTransform

    def run_encrypted(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        evaluator, tiling, parts = context.evaluator, self.result.type.tiling, []
        for item in x.items:
            z = Ciphertexts([self.transform.run(context, item)], self.result.type.level)
            conjugate = evaluator.conjugated(z)
            parts.append(evaluator.add(z, conjugate))
            if len(parts) < tiling.tiles * tiling.blocks(context.rows):
                parts.append(evaluator.times_i(evaluator.weighted_sum([(conjugate, 1), (z, -1)], z.level)))
        return Ciphertexts.join(parts)

    def work(self, backend: Backend, rows: int) -> Work:
        work = Work()
        work.include(self.transform.work(backend), times=_pairs(self))
        work.add(work.depth, _ROTATION * _pairs(self), [backend.parameters.slots])
        return work

    def fits_sources(self) -> bool:
        source, drop = self.sources[0].type, len(self.transform.stages)
        in_place = (source.encoding, source.level) == (Encoding.COEFFICIENTS, self.transform.level)
        return super().fits_sources() and in_place and self.is_typed(drop)


@dataclass(frozen=True, eq=False)
class EvalMod(BootstrapStep):
    """Removes the multiples of the first prime with a polynomial, and leaves slots of up to `bound`."""

    reduction: Reduction
    bound: float

    def run_encrypted(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        return Ciphertexts.join([self.reduction.run(context.evaluator, part, self.bound) for part in x.split(2)])

    def distorted(self, parameters: Parameters, values: Floats, generator: np.random.Generator) -> Floats:
        return self.bound * self.reduction.distorted(values / self.bound, generator)

    def work(self, backend: Backend, rows: int) -> Work:
        work = Work()
        work.include(self.reduction.work, times=self.result.type.tiling.tiles)
        return work

    def fits_sources(self) -> bool:
        return super().fits_sources() and self.is_typed(self.reduction.depth, "encoding")


def _pairs(step: BootstrapStep) -> int:
    return -(-step.result.type.tiling.tiles // 2)


def _real_parts(evaluator: Evaluator, x: Ciphertexts) -> Ciphertext:
    """Returns `2·Re x + 2i·Re y` for one or two ciphertexts. The imaginary noise of one must not reach the other."""
    total = difference = x
    if len(x.items) == 2:
        x, y = x.split(1)
        y = evaluator.times_i(y)
        total, difference = evaluator.add(x, y), evaluator.weighted_sum([(x, 1), (y, -1)], x.level)
    return evaluator.add(total, evaluator.conjugated(difference)).items[0]
