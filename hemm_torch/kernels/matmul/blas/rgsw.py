"""Algorithm 9: the external product of encrypted rows with a matrix in RGSW format."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.basis import Basis
from hemm_torch.backends.coefficients.ciphertext import BYTE_RUN, Ciphertext
from hemm_torch.backends.coefficients.formats import Format, Raised, Rgsw
from hemm_torch.backends.coefficients.gemm import Gemm, Split, split_digits, split_for, truncation_noise
from hemm_torch.backends.coefficients.keys import Keys, KeySpec
from hemm_torch.backends.coefficients.structured import StructuredRgsw, StructuredS, gadget_for, rgsw_rows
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
_MOST_DIGITS = 5
_ROWS_AT_ONCE = 2048
# Both factors of the GEMMs are uniform, so an addition errs by this share of the most that it can, in root mean square.
_AVERAGE_ROUNDING = 0.43
# The secret magnifies the rounding in `a`, so a truncated sum for it is reduced after this many terms.
_LONGEST_ROUNDED = 1024


@register_algorithm
@dataclass(frozen=True)
class RgswKernel(CoefficientKernel):
    """With X = b + a·T modulo q, the product is b·(pY) + a·(pT·Y) modulo pq. The factor p makes up for the noise of
    those two encryptions, which `b` and `a` magnify. The left matrix may have any number of rows, down to one."""

    name = "blas-rgsw"

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        if problem.rlwe_only or not problem.both_encrypted:
            return [ExternalProduct(problem, ring, limbs, 0, three_keys) for three_keys in (False, True)]
        digits = range(1, _MOST_DIGITS + 1) if limbs == 1 else [1]
        structured = [StructuredProduct(problem, ring, limbs, 0, x, y) for x in (ring.half, ring) if x for y in digits]
        # Shared-s is slower, but its result can be transposed.
        return [*structured, ExternalProduct(problem, ring, limbs, 0, False)]

    @cached_property
    def factor_noises(self) -> tuple[float, float]:
        return costs.encryption_noise(self.ring.degree, public=self.problem.rlwe_only), costs.DITHER

    @decided
    def raised(self) -> Basis:
        """The least pq at which the noise of the external product is within its share."""
        allowed = OWN_SHARE * self.problem.deviation * self.scale
        least = self.basis.modulus * self._left_norm * self.factor_noises[0] / allowed
        for bits in range(_MOST_SPARE_BITS):
            raised = self.ring.basis(least * 2**bits, self.limbs)
            if self._noise_at(raised) * self.basis.modulus / raised.modulus <= allowed:
                return raised
        raise NoPrimes

    @property
    def own_noise(self) -> float:
        external = self._noise_at(self.raised) * self.basis.modulus / self.raised.modulus
        return math.hypot(external, _RESULT_SHARE * self.problem.deviation * self.scale)

    @property
    @abstractmethod
    def _left_norm(self) -> float:
        """The 2-norm of a row of what multiplies the RGSW matrix."""

    @abstractmethod
    def _noise_at(self, raised: Basis) -> float:
        """Returns the noise of the external product modulo `raised`, before that is divided by p."""

    @property
    def _result(self) -> tuple[Basis, float]:
        """The least modulus that keeps the precision of the result, and its scale there."""
        rounding = costs.rounding_noise(self.ring.degree) / (_RESULT_SHARE * self.problem.deviation)
        basis = self.ring.narrowest(self.basis.modulus / self.scale * rounding)
        return basis, self.scale * basis.modulus / self.basis.modulus


@dataclass(frozen=True)
class StructuredProduct(RgswKernel):
    """Each factor is in MLWE, RLWE or shared-a, as its width suggests, and the client makes the RGSW matrix.

    The left factor needs only q, and so may have a smaller ring than the right one and the result. Gadget digits
    shrink pq to one prime, on which the GEMMs are truncated.
    """

    left_ring: Ring
    digits: int

    @property
    def is_compact(self) -> bool:
        return True

    @decided
    def basis(self) -> Basis:
        modulus = self.scale * self.problem.span
        return self.left_ring.narrowest(modulus) if self.digits == 1 else self.left_ring.basis(modulus, 1)

    @decided
    def formats(self) -> Formats:
        (_, m, p), basis, raised = self.problem.shape, self.basis, self.raised
        left = StructuredS(basis, self.scales[0], False, _largest_rank(basis, m), group=self.left_ring.blocks(m))
        ranks = (2**bits for bits in range(_largest_rank(raised, p).bit_length()))
        rank, group = min(ranks, key=self._seconds_of_rank), self.ring.blocks(p)
        right = StructuredRgsw(
            raised, self.scales[1], False, basis, rank, left.rank, left.group, self.digits, group=group
        )
        return Formats(left, right, StructuredS(*self._result, False, rank, group=group))

    def cost(self, n: int) -> Cost:
        (_, m, p), degree, rank, depth = self.problem.shape, self.ring.degree, self._right.rank, self._depth
        on_b, on_a = (self._split(x).seconds(n, x, width) for x, width in ((depth, p), (-(-depth // rank), degree)))
        lifting = costs.conversion_seconds(self.basis, self.raised) * depth / self.left_ring.degree
        switching = costs.conversion_seconds(self.raised, self.formats.result.basis) * (1 + p / degree)
        counts = Counts(multiplications=n * self.left_ring.blocks(m) * self.ring.blocks(p))
        return Cost(self.limbs * (on_b + rank * on_a) + n * (lifting + switching), counts)

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        raised, rank, depth, truncated = self.raised, self._right.rank, self._depth, self.digits > 1
        b, a, height = y.b.reshape(len(raised), -1, y.b.shape[-1])[:, :depth], y.a[:, 0], y.a.shape[2]
        # X^-j·a is the window of this that starts at j.
        shifts = np.concatenate([a, -a[..., : rank - 1]], axis=2) if rank > 1 else a
        longest = math.ceil(height / math.ceil(height / _LONGEST_ROUNDED)) if truncated else height

        def product(rows: Ciphertext) -> Ciphertext:
            left, on_a = self._decomposed(np.concatenate([rows.b, rows.a], axis=2)), None
            for shift, first in enumerate(range(0, depth, height)):
                own, part = left[..., first : first + height], shifts[:, : depth - first, shift : shift + raised.degree]
                for run in (slice(i, i + longest) for i in range(0, part.shape[1], longest)):
                    on_a = gemm(raised, own[..., run], part[:, run], truncated=truncated, onto=on_a)
            assert on_a is not None
            return Ciphertext(raised, gemm(raised, left, b, truncated=truncated), on_a).switched(
                self.formats.result.basis
            )

        return Ciphertext.joined([product(x.rows(i, i + _ROWS_AT_ONCE)) for i in range(0, n, _ROWS_AT_ONCE)])

    def __str__(self) -> str:
        left, right, _ = self.formats
        ring = f" at degree {self.left_ring.degree}" * (self.left_ring != self.ring)
        strategy = f"{self.digits} digits, truncation" if self.digits > 1 else self._split(self._depth).strategy
        return f"{left}{ring} times {right}, {strategy}"

    @property
    def _right(self) -> StructuredRgsw:
        assert isinstance(self.formats.right, StructuredRgsw)
        return self.formats.right

    @property
    def _depth(self) -> int:
        """The inner dimension of the GEMMs."""
        return rgsw_rows(self.basis, self.digits, self.problem.shape.m)

    @property
    def _left_norm(self) -> float:
        lower = [2 ** gadget_for(self.basis, self.digits).bits] * (self.digits - 1)
        sizes = math.hypot(*lower, self.basis.modulus / math.prod(lower))
        return sizes * costs.ROUNDING * math.sqrt(self._depth / self.digits)

    def _noise_at(self, raised: Basis) -> float:
        truncation = truncation_noise(self._left_norm, raised.modulus, 1) * (self.digits > 1)
        additions = self._depth + min(self._depth, _LONGEST_ROUNDED) * costs.secret_gain(raised.degree) ** 2
        return math.hypot(
            self._left_norm * self.factor_noises[0], _AVERAGE_ROUNDING * truncation * math.sqrt(additions)
        )

    def _decomposed(self, residues: Floats) -> Floats:
        """Returns the gadget digits of `(limbs, n, m + N)` residues side by side, modulo the primes of the GEMMs."""
        if self.digits == 1:
            return self.basis.lifted(residues, self.raised)
        return split_digits(self.basis, residues[0], self._right.gadget)[None]

    def _split(self, depth: int) -> Split:
        return split_for(self.raised.modulus, self.raised.primes[-1], depth, truncated=self.digits > 1)

    def _seconds_of_rank(self, rank: int) -> float:
        """A higher rank has fewer polynomials for the client to encrypt, and more slices for the server to add up."""
        encrypting = self._depth / rank * costs.encryption_seconds(self.raised)
        return encrypting + rank * self.problem.shape.n * costs.pass_seconds(self.raised)


def _largest_rank(basis: Basis, width: int) -> int:
    """Returns the largest MLWE rank whose polynomials hold a row of this width, or 1 if none does."""
    return max(1, basis.degree >> (max(width, BYTE_RUN) - 1).bit_length())


@dataclass(frozen=True)
class ExternalProduct(RgswKernel):
    """Both factors are in shared-s RLWE, from which the server can make the RGSW matrix itself (Algorithm 5)."""

    three_keys: bool

    @decided
    def basis(self) -> Basis:
        return self.ring.narrowest(self.scale * self.problem.span)

    @decided
    def formats(self) -> Formats:
        right = (Raised if self.problem.rlwe_only else Rgsw)(self.raised, self.scales[1], False, self.basis)
        left, result = Format(self.basis, self.scales[0], False), Format(*self._result, False)
        return Formats(left, right if self.problem.both_encrypted else None, result)

    @property
    def own_keys(self) -> tuple[KeySpec, ...]:
        return (*self._transposer.keys, self._transposer.relinearization) if self._converts else ()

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
        return self._transposer.to_rgsw(keys, Ciphertext(self.raised, weights, np.zeros(weights.shape, like=weights)))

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

    @property
    def _left_norm(self) -> float:
        return self._magnified(1.0, 1.0)

    def _noise_at(self, raised: Basis) -> float:
        first = second = self.factor_noises[0]
        if self._converts:
            converting = self.ring.transposer(raised, three_keys=self.three_keys).secret_noise
            second = math.hypot(first * costs.secret_gain(self.ring.degree), converting)
        return self._magnified(first, second)

    def _magnified(self, first: float, second: float) -> float:
        """The noise of the two halves, times `b` and `a`."""
        m, degree = self.problem.shape.m, self.ring.degree
        terms = math.hypot(first * math.sqrt(m), second * math.sqrt(self.ring.blocks(m) * degree))
        return terms * costs.ROUNDING * self.basis.modulus
