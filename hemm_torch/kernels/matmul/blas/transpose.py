"""Products by way of the ciphertext transpose: of two encrypted matrices (Algorithm 8), and with weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format
from hemm_torch.backends.coefficients.gemm import Gemm, Split, split_for
from hemm_torch.backends.coefficients.keys import Keys, KeySpec
from hemm_torch.backends.coefficients.transposition import Transposer
from hemm_torch.core import Counts, Floats
from hemm_torch.core.decided import decided
from hemm_torch.kernels.matmul.blas.algorithm import OWN_SHARE, CoefficientKernel, Cost, Formats
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring
from hemm_torch.kernels.matmul.blas.weights import SharedSecret, truncations
from hemm_torch.kernels.matmul.registry import register_algorithm

_MOST_RESULT_LIMBS = 4


@register_algorithm
@dataclass(frozen=True)
class Transpose(CoefficientKernel):
    """With Xᵗ = b + a·T, the product is bᵗ·Y + Tᵗ·(aᵗ·Y): four GEMMs, and two transposes for the Tᵗ.

    The GEMMs run on small primes, and their results are switched to a modulus that suits key switching.
    """

    name = "blas-transpose"

    result_limbs: int
    three_keys: bool

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        for three_keys in (False, True):
            if problem.both_encrypted:
                yield from (cls(problem, ring, limbs, 0, i + 1, three_keys) for i in range(_MOST_RESULT_LIMBS))
            else:
                yield from (WithWeights(problem, ring, limbs, 0, x, three_keys) for x in truncations(limbs))

    @decided
    def transposer(self) -> Transposer:
        """The transposer on the least modulus at which its noise is within its share."""
        problem = self.problem
        least = problem.span / (OWN_SHARE * problem.deviation)
        bases = (self.ring.basis(least * 2**bits, self.result_limbs) for bits in count(self.ring.degree.bit_length()))
        transposers = (self.ring.transposer(basis, three_keys=self.three_keys) for basis in bases)
        return next(x for x in transposers if self._noise_of(x) <= OWN_SHARE * problem.deviation * self.scale)

    @property
    def formats(self) -> Formats:
        basis, result = self.basis, self.transposer.basis
        return Formats(
            Format(basis, self.scales[0], True),
            Format(basis, self.scales[1], False),
            Format(result, self.scale * result.modulus / basis.modulus, False),
        )

    @property
    def own_keys(self) -> tuple[KeySpec, ...]:
        return *self.transposer.keys, self.transposer.relinearization

    @property
    def own_noise(self) -> float:
        return self._noise_of(self.transposer)

    def cost(self, n: int) -> Cost:
        (_, m, p), degree, transposer = self.problem.shape, self.ring.degree, self.transposer
        high, wide = self.ring.blocks(n), self.ring.blocks(p)
        switching = wide * degree * costs.conversion_seconds(self.basis, transposer.basis)
        gemms = self.limbs * self._split.seconds(degree, m, wide * degree)
        counts = Counts(rotations=2 * degree, multiplications=m, relinearizations=degree)
        return Cost(high * (4 * (gemms + switching) + transposer.secret_seconds(wide)), counts * (high * wide))

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        basis, transposer = self.basis, self.transposer

        def times_y(part: Floats) -> Ciphertext:
            left = part.swapaxes(1, 2)
            b, a = (basis.switched(gemm(basis, left, right), transposer.basis) for right in (y.b, y.a))
            return Ciphertext(transposer.basis, b, a)

        blocks = range(x.b.shape[2])
        rows = [transposer.times_secret(keys, times_y(x.a[:, :, i])).add(times_y(x.b[:, :, i])) for i in blocks]
        return Ciphertext.joined(rows).rows(0, n)

    def __str__(self) -> str:
        return f"RLWE, {self._split.strategy}{', three keys' * self.three_keys}"

    def _noise_of(self, transposer: Transposer) -> float:
        switching = costs.rounding_noise(self.ring.degree) * costs.second_secret_gain(self.ring.degree)
        return math.hypot(transposer.secret_noise, switching) * self.basis.modulus / transposer.basis.modulus

    @property
    def _split(self) -> Split:
        return split_for(self.basis.modulus, self.basis.primes[-1], self.problem.shape.m)


@dataclass(frozen=True)
class WithWeights(SharedSecret):
    """Each row of the encrypted matrix, and of the result, has ciphertexts of its own. Algorithm 6 takes columns."""

    name = Transpose.name

    three_keys: bool

    @decided
    def transposer(self) -> Transposer:
        return self.ring.transposer(self.basis, three_keys=self.three_keys)

    @property
    def formats(self) -> Formats:
        return Formats(Format(self.basis, self.scales[0], False), None, Format(self.basis, self.scale, False))

    @property
    def own_keys(self) -> tuple[KeySpec, ...]:
        return self.transposer.keys

    @property
    def conversion_noise(self) -> float:
        return self.transposer.noise

    @property
    def own_noise(self) -> float:
        return super().own_noise + self.transposer.noise

    def cost(self, n: int) -> Cost:
        seconds, counts, _ = super().cost(n)
        squares = [self.ring.blocks(n) * self.ring.blocks(size) for size in self.problem.shape[1:]]
        rotations = Counts(rotations=sum(squares) * self.ring.degree)
        return Cost(seconds + sum(map(self.transposer.seconds, squares)), counts + rotations)

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        return self.transposer(keys, self._gemms(gemm, self.transposer(keys, x), n, y)).rows(0, n)

    def __str__(self) -> str:
        return super().__str__() + ", three keys" * self.three_keys
