"""Bootstrapping on the native kernels: slots to coefficients, modulus raising, coefficients to slots, reduction.

With the way to the coefficients first, it runs on few primes, and the reduction's error reaches the slots unmagnified.
Two real ciphertexts travel as the real and the imaginary part of one, and only their reductions are separate.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import ClassVar

import numpy as np

from hemm_torch._native import Ciphertext
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator, is_whole
from hemm_torch.backends.native import NativeBackend
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.backends.simulate import Simulator
from hemm_torch.core import noise
from hemm_torch.core.counts import Counts
from hemm_torch.core.errors import HemmError
from hemm_torch.core.parameters import SPARSE_LIMITS, BootstrapParameters, find_primes
from hemm_torch.core.sparse import Floats
from hemm_torch.kernels.bootstrap.fourier import stages
from hemm_torch.kernels.bootstrap.method import Bootstrapper, Wish
from hemm_torch.kernels.bootstrap.reduction import ARCSINE_DEGREES, REACH, SINE_LEVELS, Reduction, arcsine_levels
from hemm_torch.kernels.bootstrap.transform import Transform

_PRIME_BITS = NativeBackend.traits.max_prime_bits
_LEAST_PERIOD = 8
_DIGITS = range(2, 13)
# Slots are brought up to about this bound by a whole factor, which costs no level. So one transform serves all bounds.
_NOMINAL_BOUND = 2**9
_ROTATION = Counts(rotations=1, decompositions=1, divisions=1)


class NativeBootstrapper(Bootstrapper):
    grades: ClassVar[int] = len(ARCSINE_DEGREES)

    def __init__(self, parameters: BootstrapParameters) -> None:
        super().__init__(parameters)
        self._backend, self._stages = NativeBackend(parameters), stages(parameters.period)
        self._split_level = parameters.depth - len(self._stages)
        self._seconds: dict[int, float] = {}
        if (
            parameters.grade not in range(self.grades)
            or parameters.entry_level != len(self._stages)
            or parameters.exit_level != self._split_level - SINE_LEVELS - arcsine_levels(parameters.grade)
        ):
            raise HemmError("The levels of these parameters do not suit bootstrapping. Convert the model again.")

    @classmethod
    def design(cls, wish: Wish) -> BootstrapParameters | None:
        period = max(wish.period, _LEAST_PERIOD)
        entry = len(stages(period))
        usual = entry + wish.levels + arcsine_levels(wish.grade)
        base = min(_PRIME_BITS, SPARSE_LIMITS.get(wish.ring_degree, wish.limit) - _PRIME_BITS)
        chain = [base] + [wish.scale_bits] * usual + [_PRIME_BITS] * (SINE_LEVELS + entry)

        def with_special(count: int) -> BootstrapParameters:
            primes = tuple(find_primes(wish.ring_degree, [_PRIME_BITS] * count + chain))
            ring = wish.ring_degree, primes[count : count + 1], primes[count + 1 :], primes[:count], wish.scale_bits
            return BootstrapParameters(*ring, NativeBackend.name, period, entry, entry + wish.levels, wish.grade)

        def seconds(parameters: BootstrapParameters) -> float:
            return sum(NativeBackend(parameters).seconds(_ROTATION, limbs) for limbs in range(1, len(chain) + 1))

        counts = sorted({math.ceil(len(chain) / digits) for digits in _DIGITS})
        fitting = [count for count in counts if sum(chain) + count * _PRIME_BITS <= wish.limit]
        return min(map(with_special, fitting), key=seconds, default=None)

    @cached_property
    def keys(self) -> KeyRequest:
        parameters = self.parameters
        split = parameters.limbs(self._split_level)
        request = KeyRequest({**dict.fromkeys(self._trace, len(parameters.chain)), parameters.slots: split}, split)
        for transform in self._transforms:
            request = request.merged(KeyRequest(dict.fromkeys(transform.steps, transform.limbs)))
        return request

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._transforms) + max(x.held_bytes for x in self._transforms)

    def entry_level(self, bound: float) -> int:
        return self.parameters.entry_level + (not is_whole(_gain(bound)))

    def counts(self, ciphertexts: int) -> Counts:
        return sum((counts for counts, _ in self._work(ciphertexts)), Counts())

    def seconds(self, ciphertexts: int) -> float:
        if ciphertexts not in self._seconds:
            self._seconds[ciphertexts] = sum(self._backend.seconds(*part) for part in self._work(ciphertexts))
        return self._seconds[ciphertexts]

    def distorted(self, values: Floats, generator: np.random.Generator) -> Floats:
        return self._reduction.distorted(values, generator)

    def _run(self, evaluator: Evaluator, x: Ciphertexts, bound: float) -> Ciphertexts:
        gain = _gain(bound)
        x = evaluator.lower(x, self.entry_level(bound))
        # Pairing doubles the slots.
        parts = [
            evaluator.weighted_sum([(x, gain * 2 / len(x.items))], self.parameters.entry_level) for x in x.split(2)
        ]
        return Ciphertexts.join(
            [self._reduction.run(evaluator, self._lifted(evaluator, x), _NOMINAL_BOUND / 2 / gain) for x in parts]
        )

    def _lifted(self, evaluator: Evaluator, x: Ciphertexts) -> Ciphertexts:
        """One or two ciphertexts, as the reduction takes them."""
        backend, keys, paired = evaluator.backend, evaluator.keys, len(x.items) == 2
        item = self._joined(evaluator, x) if paired else x.items[0]
        for transform in self._to_coefficients:
            item = transform.run(keys, item)
        inward, outward = keys.raising
        item = self._backend.bootstrapping.raise_modulus(item, inward, outward, 2 ** len(self._trace))
        for step in self._trace:
            (rotated,) = backend.rotate_sum(keys, [[(item, step)]])
            (item,) = backend.add(keys, [(item, rotated)])
        for transform in self._to_slots:
            item = transform.run(keys, item)
        z = Ciphertexts([item], self._split_level)
        conjugate = self._conjugated(evaluator, z)
        parts = [evaluator.add(z, conjugate)]
        if paired:
            parts.append(self._times_i(evaluator, evaluator.weighted_sum([(conjugate, 1), (z, -1)], z.level)))
        return Ciphertexts.join(parts)

    def _joined(self, evaluator: Evaluator, pair: Ciphertexts) -> Ciphertext:
        """`2·Re x + 2i·Re y`. The noise in the imaginary part of one must not reach the other."""
        x, y = pair.split(1)
        y = self._times_i(evaluator, y)
        difference = evaluator.weighted_sum([(x, 1), (y, -1)], x.level)
        joined: Ciphertext = evaluator.add(evaluator.add(x, y), self._conjugated(evaluator, difference)).items[0]
        return joined

    def _conjugated(self, evaluator: Evaluator, x: Ciphertexts) -> Ciphertexts:
        sums = [[(item, self.parameters.slots)] for item in x.items]
        return Ciphertexts(evaluator.backend.rotate_sum(evaluator.keys, sums), x.level)

    def _times_i(self, evaluator: Evaluator, x: Ciphertexts) -> Ciphertexts:
        unit = self._backend.bootstrapping.imaginary_unit(self.parameters.limbs(x.level))
        return Ciphertexts(evaluator.backend.multiply_plain(evaluator.keys, [[(y, unit)] for y in x.items]), x.level)

    @property
    def _trace(self) -> list[int]:
        """Summing these rotations clears the coefficients that raising adds outside the subring of the period."""
        return [
            1 << bit for bit in range(self.parameters.period.bit_length() - 1, self.parameters.slots.bit_length() - 1)
        ]

    @cached_property
    def _reduction(self) -> Reduction:
        return Reduction(self.parameters.grade, noise.rounding(self.parameters) / 2**_PRIME_BITS)

    @cached_property
    def _to_coefficients(self) -> list[Transform]:
        parameters, count = self.parameters, len(self._stages)
        wanted = parameters.base[0] / self._reduction.ratio
        gain = wanted / (parameters.scales[0] * _NOMINAL_BOUND) * math.sqrt(parameters.period)
        return [Transform(self._backend, x, count - i, gain ** (1 / count), False) for i, x in enumerate(self._stages)]

    @cached_property
    def _to_slots(self) -> list[Transform]:
        parameters, count = self.parameters, len(self._stages)
        # Adding the conjugate doubles the slots.
        gain = parameters.scales[-1] / parameters.base[0] / (2 * REACH) / math.sqrt(parameters.period)
        stages = enumerate(reversed(self._stages))
        return [Transform(self._backend, x, parameters.depth - i, gain ** (1 / count), True) for i, x in stages]

    @property
    def _transforms(self) -> list[Transform]:
        return self._to_coefficients + self._to_slots

    def _work(self, ciphertexts: int) -> list[tuple[Counts, int]]:
        parameters, lifts = self.parameters, -(-ciphertexts // 2)
        lift = [part for transform in self._transforms for part in transform.work]
        lift += [(_ROTATION * (1 + len(self._trace)), len(parameters.chain))]
        lift += [(_ROTATION, parameters.limbs(self._split_level))]
        work = [(counts * lifts, limbs) for counts, limbs in lift]
        return work + [(counts * ciphertexts, limbs) for limbs, counts in self._reduction_counts.items()]

    @cached_property
    def _reduction_counts(self) -> dict[int, Counts]:
        simulator, request = Simulator(self.parameters), KeyRequest(relinearization=len(self.parameters.chain))
        evaluator = Evaluator(simulator, request, request)
        x = evaluator.encrypt(np.zeros((1, 1)), self._split_level)
        simulator.counts_by_limbs.clear()
        self._reduction.run(evaluator, x, 1.0)
        return simulator.counts_by_limbs


def _gain(bound: float) -> float:
    """What brings slots of up to `bound` to half the nominal one: a whole number, unless they have to shrink."""
    gain = _NOMINAL_BOUND / 2 / bound
    return float(math.floor(gain)) if gain >= 1 else gain
