"""Bootstrapping by OpenFHE's own routine, with the way from our scale to its own and back."""

from __future__ import annotations

import math
from functools import cached_property
from itertools import islice
from typing import ClassVar

import numpy as np

from hemm_torch.backends.cache import plaintext_bytes
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator, is_whole
from hemm_torch.backends.openfhe.ckks import OpenFheCkks
from hemm_torch.backends.openfhe.recipe import (
    BABY_STEPS,
    LEAST_PERIOD,
    NOMINAL_BITS,
    REDUCTION_LEVELS,
    SCALE_BITS,
    Recipe,
    follows_the_recipe,
)
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.core.counts import Counts
from hemm_torch.core.errors import HemmError
from hemm_torch.core.parameters import BootstrapParameters, find_primes, primes_below
from hemm_torch.core.sparse import Floats, Matrix
from hemm_torch.kernels.bootstrap.method import Bootstrapper, Wish

_SPECIAL_BITS = OpenFheCkks.traits.max_prime_bits
_DIGITS = range(2, 13)
_ROTATION = Counts(rotations=1, decompositions=1, divisions=1)
# About what each level of the reduction does: a series by Paterson and Stockmeyer, then three doublings.
_PRODUCTS = (1, 2, 2, 4, 3, 1, 1, 1, 1)
_SCALARS = (0, 1, 2, 30, 0, 0, 0, 0, 0)
_CIPHERTEXTS_HELD = 32
# Measured for one coefficient, in units of the first prime. It comes from the primes, so it is the same on all rings.
_SINE_ERROR = 2.0**-34


class OpenFheBootstrapper(Bootstrapper):
    grades: ClassVar[int] = 1

    def __init__(self, parameters: BootstrapParameters) -> None:
        super().__init__(parameters)
        self._backend, self._recipe = OpenFheCkks(parameters), Recipe(parameters.ring_degree, parameters.period)
        if not follows_the_recipe(parameters):
            raise HemmError("The primes of these parameters do not suit bootstrapping. Convert the model again.")

    @classmethod
    def design(cls, wish: Wish) -> BootstrapParameters | None:
        ring, top = wish.ring_degree, 1 + wish.levels
        recipe = Recipe(ring, max(wish.period, LEAST_PERIOD))
        chain = (recipe.base, *find_primes(ring, [wish.scale_bits] * top), *recipe.primes)

        def with_special(count: int) -> BootstrapParameters:
            primes = chain[:1], chain[1:], tuple(islice(primes_below(_SPECIAL_BITS, 2 * ring), count))
            return BootstrapParameters(ring, *primes, wish.scale_bits, OpenFheCkks.name, recipe.period, 1, top, 0)

        options = map(with_special, sorted({math.ceil(len(chain) / digits) for digits in _DIGITS}))
        fitting = [x for x in options if x.modulus_bits <= wish.limit and OpenFheCkks.traits.admits(x)]
        # The fewest digits are the fastest, and have the smallest keys.
        return fitting[-1] if fitting else None

    @cached_property
    def keys(self) -> KeyRequest:
        limbs = len(self.parameters.chain)
        return KeyRequest(dict.fromkeys(self._recipe.steps, limbs), limbs)

    @property
    def nbytes(self) -> int:
        special = len(self.parameters.special)
        encoded = sum(diagonals * (limbs + special) for diagonals, limbs in self._stages)
        return plaintext_bytes(self.parameters, encoded + 2 * _CIPHERTEXTS_HELD * len(self.parameters.chain))

    def entry_level(self, bound: float) -> int:
        return self.parameters.entry_level + (not is_whole(_gain(bound)))

    def counts(self, ciphertexts: int) -> Counts:
        return sum((counts for counts, _ in self._work), Counts()) * ciphertexts

    def seconds(self, ciphertexts: int) -> float:
        return self._seconds * ciphertexts

    def distorted(self, values: Floats, generator: np.random.Generator) -> Floats:
        """The sine bends coefficients, not slots. Those are as large only if all slots are equal, as assumed here."""
        angle = 2 * math.pi / 2.0**self._recipe.ratio_bits
        deviation = _SINE_ERROR * 2.0**self._recipe.ratio_bits * math.sqrt(self._recipe.period)
        return np.sin(angle * values) / angle + deviation * generator.standard_normal(values.shape)

    def _run(self, evaluator: Evaluator, x: Ciphertexts, bound: float) -> Ciphertexts:
        backend, parameters, gain = evaluator.backend, self.parameters, _gain(bound)
        assert isinstance(backend, OpenFheCkks)
        x = evaluator.weighted_sum([(evaluator.lower(x, self.entry_level(bound)), gain)], parameters.entry_level)
        # The routine multiplies by its own scale wherever it divides by a prime. The sine hides that in between.
        last, *to_coefficients = self._recipe.primes[: 1 + self._recipe.stages]
        drift = math.prod(2**SCALE_BITS / prime for prime in (parameters.rescaling[0], *to_coefficients))
        factor = parameters.scales[parameters.exit_level] * last / (parameters.scales[x.level] * gain * drift)
        weights = Matrix.from_dense(np.rint([[factor]]))
        results = (backend.combine(evaluator.keys, weights, [backend.bootstrap(evaluator.keys, y)]) for y in x.items)
        return evaluator.rescale([result for (result,) in results], parameters.exit_level + 1)

    @property
    def _stages(self) -> list[tuple[int, int]]:
        """The diagonals and the limbs of each stage of both transforms."""
        diagonals, top = self._recipe.diagonals, len(self.parameters.chain) - 1
        starts = top, top - len(diagonals) - REDUCTION_LEVELS
        return [(count, start - stage) for start in starts for stage, count in enumerate(diagonals)]

    @cached_property
    def _seconds(self) -> float:
        return sum(self._backend.seconds(*part) for part in self._work)

    @cached_property
    def _work(self) -> list[tuple[Counts, int]]:
        recipe, top = self._recipe, len(self.parameters.chain)
        trace = Counts(rotations=len(recipe.trace)) + Counts(decompositions=1, divisions=1) * (len(recipe.trace) // 3)
        work = [(_ROTATION * 2 + trace + Counts(rescales=2), top)]
        for diagonals, limbs in self._stages:
            hoisted = Counts(rotations=BABY_STEPS - 1, plain_multiplications=diagonals, rescales=1)
            work.append((hoisted + _ROTATION * math.ceil(diagonals / BABY_STEPS), limbs))
        # With all slots in use, the coefficients fill two ciphertexts.
        halves = 1 + (recipe.period == self.parameters.slots)
        for spent, (products, scalars) in enumerate(zip(_PRODUCTS, _SCALARS, strict=True), 1 + recipe.stages):
            counts = Counts(0, products, scalars, scalars, relinearizations=products)
            work.append((counts * halves, top - spent))
        return work


def _gain(bound: float) -> float:
    """What brings slots of up to `bound` to the nominal one: a whole number, unless they have to shrink."""
    gain: float = 2**NOMINAL_BITS / bound
    return float(math.floor(gain)) if gain >= 1 else gain
