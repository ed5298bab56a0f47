"""The four steps of a bootstrap: slots to coefficients, modulus raising, coefficients to slots, and reduction.

With the way to the coefficients first, it runs on few primes, and the reduction's error reaches the slots unmagnified.
Between the first step and the third, two real ciphertexts travel as the real and the imaginary part of one.
"""

from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any, cast

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator, is_whole
from hemm_torch.backends.protocol import Backend, BootstrappingBackend, Ciphertext, Plaintext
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
            work.seconds += backend.seconds(Counts(plain_multiplications=len(stage.multiples)), len(parameters.special))
        return work

    def nbytes(self, parameters: Parameters) -> int:
        limbs = parameters.limbs(self.level) + len(parameters.special)
        return sum(16 * len(x.multiples) * x.period * (limbs - spent) for spent, x in enumerate(self.stages))

    def _encoded(self, backend: Any) -> list[tuple[BabyGiantSteps, list[Plaintext]]]:
        parameters, encoded = backend.parameters, []
        for level, stage in zip(count(self.level, -1), self.stages, strict=False):
            scale, periods = self.gain * parameters.scales[level], stage.diagonals(inverse=self.inverse)
            encoded.append(
                (stage.steps(parameters.slots), backend.encode_diagonals(periods, scale, parameters.limbs(level)))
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

    def run_encrypted(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        evaluator, items = context.evaluator, []
        for part in x.split(2):
            # Pairing doubles the slots.
            part = evaluator.weighted_sum([(part, self.gain * 2 / len(part.items))], self.transform.level)
            items.append(self.transform.run(context, _paired(evaluator, part)))
        return Ciphertexts(items, 0)

    def work(self, backend: Backend, rows: int) -> Work:
        work = Work()
        work.include(self.transform.work(backend), times=_pairs(self))
        return work

    @property
    def valid_range(self) -> Interval:
        return self.range_for(self.bound)

    def fits_sources(self) -> bool:
        levels = self.sources[0].type.level - (not is_whole(self.gain)), len(self.transform.stages)
        return super().fits_sources() and levels == (self.transform.level,) * 2 and self.result.type.level == 0


@dataclass(frozen=True, eq=False)
class ModRaise(BootstrapStep):
    """Lifts ciphertexts from the first prime to all, which adds a small multiple of that prime to each coefficient."""

    trace: tuple[int, ...]
    """Summing these rotations clears the coefficients that it adds outside the subring of the slots' period."""

    def run_encrypted(self, context: Context, x: Ciphertexts) -> Ciphertexts:
        backend, keys, items = cast(BootstrappingBackend, context.evaluator.backend), context.evaluator.keys, []
        for item in x.items:
            item = backend.raise_modulus(keys, item, 2 ** len(self.trace))
            for step in self.trace:
                (item,) = backend.add(keys, [(item, *backend.rotate_sum(keys, [[(item, step)]]))])
            items.append(item)
        return Ciphertexts(items, self.result.type.level)

    def work(self, backend: Backend, rows: int) -> Work:
        return Work({0: _ROTATION * ((1 + len(self.trace)) * _pairs(self))}, dict.fromkeys(self.trace, 0))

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
            conjugate = _conjugated(evaluator, z)
            parts.append(evaluator.add(z, conjugate))
            if len(parts) < tiling.tiles * tiling.blocks(context.rows):
                parts.append(_times_i(evaluator, evaluator.weighted_sum([(conjugate, 1), (z, -1)], z.level)))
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


def _paired(evaluator: Evaluator, x: Ciphertexts) -> Ciphertext:
    """Returns `2·Re x + 2i·Re y` for two ciphertexts. The imaginary noise of one must not reach the other."""
    if len(x.items) == 2:
        x, y = x.split(1)
        y = _times_i(evaluator, y)
        difference = evaluator.weighted_sum([(x, 1), (y, -1)], x.level)
        x = evaluator.add(evaluator.add(x, y), _conjugated(evaluator, difference))
    return x.items[0]


def _conjugated(evaluator: Evaluator, x: Ciphertexts) -> Ciphertexts:
    sums = [[(item, evaluator.parameters.slots)] for item in x.items]
    return Ciphertexts(evaluator.backend.rotate_sum(evaluator.keys, sums), x.level)


def _times_i(evaluator: Evaluator, x: Ciphertexts) -> Ciphertexts:
    unit = cast(BootstrappingBackend, evaluator.backend).imaginary_unit(evaluator.parameters.limbs(x.level))
    return Ciphertexts(evaluator.backend.multiply_plain(evaluator.keys, [[(y, unit)] for y in x.items]), x.level)
