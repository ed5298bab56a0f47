"""Algorithm 9: the external product of encrypted rows with a matrix in RGSW format."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.basis import Basis
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format, Raised, Rgsw
from hemm_torch.backends.coefficients.gemm import Gemm, Split, split_for
from hemm_torch.backends.coefficients.keys import Keys, KeySpec
from hemm_torch.backends.coefficients.transposition import Transposer
from hemm_torch.core import Counts, Floats
from hemm_torch.core.decided import decided
from hemm_torch.kernels.matmul.blas.algorithm import OWN_SHARE, CoefficientKernel, Cost, Formats
from hemm_torch.kernels.matmul.blas.problem import NoPrimes, Problem, Ring
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.registry import register_algorithm

# The noise that switching the result to a small modulus may add, as a share of what is allowed.
_RESULT_SHARE = 0.1
_MOST_SPARE_BITS = 40
_ROWS_AT_ONCE = 2048


@register_algorithm
@dataclass(frozen=True)
class ExternalProduct(CoefficientKernel):
    """With X = b + a·T modulo q, the product is b·(pY) + a·(pT·Y) modulo pq. The factor p makes up for the noise of
    those two encryptions, which `b` and `a` magnify. The left matrix may have any number of rows, down to one."""

    name = "blas-rgsw"

    three_keys: bool

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        usual = cls(problem, ring, limbs, 0, False)
        return [usual, cls(problem, ring, limbs, 0, True)] if usual._converts else [usual]

    @cached_property
    def factor_noises(self) -> tuple[float, float]:
        return costs.encryption_noise(self.ring.degree, public=self.problem.rlwe_only), costs.DITHER

    @decided
    def basis(self) -> Basis:
        return self.ring.narrowest(self.scale * self.problem.span)

    @decided
    def raised(self) -> Basis:
        """The least pq at which the noise of the external product is within its share."""
        allowed, modulus = OWN_SHARE * self.problem.deviation * self.scale, self.basis.modulus
        least = modulus * self._magnified(*[self.factor_noises[0]] * 2) / allowed
        for bits in range(_MOST_SPARE_BITS):
            raised = self.ring.basis(least * 2**bits, self.limbs)
            if self._noise_at(raised) <= allowed:
                return raised
        raise NoPrimes

    @decided
    def formats(self) -> Formats:
        problem, basis = self.problem, self.basis
        rounding = costs.rounding_noise(self.ring.degree) / (_RESULT_SHARE * problem.deviation)
        result = self.ring.narrowest(basis.modulus / self.scale * rounding)
        right = (Raised if problem.rlwe_only else Rgsw)(self.raised, self.scales[1], False, basis)
        return Formats(
            Format(basis, self.scales[0], False),
            right if problem.both_encrypted else None,
            Format(result, self.scale * result.modulus / basis.modulus, False),
        )

    @property
    def own_keys(self) -> tuple[KeySpec, ...]:
        return (*self._transposer.keys, self._transposer.relinearization) if self._converts else ()

    @property
    def own_noise(self) -> float:
        return math.hypot(self._noise_at(self.raised), _RESULT_SHARE * self.problem.deviation * self.scale)

    def cost(self, n: int) -> Cost:
        (_, m, p), degree, both = self.problem.shape, self.ring.degree, self.problem.both_encrypted
        high, wide = self.ring.blocks(m), self.ring.blocks(p)
        depths = [m, high * degree, high * degree, *[m] * both]
        seconds = self.limbs * sum(self._split.seconds(n, depth, wide * degree) for depth in depths)
        seconds += 2 * n * high * costs.conversion_seconds(self.basis, self.raised)
        seconds += 2 * n * wide * costs.conversion_seconds(self.raised, self.formats.result.basis)
        counts = Counts(multiplications=n * high * wide)
        converting = self._transposer.secret_seconds(high * wide) if self._converts else 0.0
        if self.problem.right.side is Side.WEIGHTS:
            return Cost(seconds, counts, converting)
        conversion = Counts(rotations=2 * degree, relinearizations=degree) * (high * wide * self._converts)
        return Cost(seconds + converting, counts + conversion)

    def encode(self, weights: Floats) -> Floats:
        return Raised(self.raised, self.scales[1], False, self.basis).encode(weights)

    def prepare(self, keys: Keys, gemm: Gemm, weights: Floats) -> Ciphertext:
        """A plaintext is a ciphertext whose `a` is zero."""
        return self._transposer.to_rgsw(keys, Ciphertext(self.raised, weights, np.zeros(weights.shape)))

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        m, raised = self.problem.shape.m, self.raised
        second: Ciphertext
        if not self.problem.both_encrypted:
            first, second = [y], prepared
        else:
            first = [y.b[:, :m], y.a[:, :m]]
            second = self._transposer.to_rgsw(keys, y) if self.problem.rlwe_only else y.rows(m, None)

        def product(rows: Ciphertext) -> Ciphertext:
            lifted = rows.map(lambda part: self.basis.lifted(part, raised).reshape(len(raised), part.shape[1], -1))
            result = second.map(lambda part: gemm(raised, lifted.a, part))
            for total, part in zip((result.b, result.a), first, strict=False):
                raised.add(total, gemm(raised, lifted.b[..., :m], part))
            return result.switched(self.formats.result.basis)

        starts = range(0, n, _ROWS_AT_ONCE)
        return Ciphertext.joined([product(x.rows(start, start + _ROWS_AT_ONCE)) for start in starts])

    def __str__(self) -> str:
        return f"RGSW, {self._split.strategy}{', three keys' * self.three_keys}"

    @property
    def _converts(self) -> bool:
        """Whether the server makes the second half of the RGSW matrix, by Algorithm 5."""
        return self.problem.rlwe_only or not self.problem.both_encrypted

    @cached_property
    def _transposer(self) -> Transposer:
        return self.ring.transposer(self.raised, three_keys=self.three_keys)

    @property
    def _split(self) -> Split:
        return split_for(self.raised.modulus, self.raised.primes[-1], self.problem.shape.m)

    def _noise_at(self, raised: Basis) -> float:
        first = second = self.factor_noises[0]
        if self._converts:
            converting = self.ring.transposer(raised, three_keys=self.three_keys).secret_noise
            second = math.hypot(first * costs.secret_gain(self.ring.degree), converting)
        return self._magnified(first, second) * self.basis.modulus / raised.modulus

    def _magnified(self, first: float, second: float) -> float:
        """The noise of the two halves, times `b` and `a`."""
        m, degree = self.problem.shape.m, self.ring.degree
        terms = math.hypot(first * math.sqrt(m), second * math.sqrt(self.ring.blocks(m) * degree))
        return terms * costs.ROUNDING * self.basis.modulus
