"""A few encrypted rows times plain weights, with the least traffic that their precision allows.

Products of polynomials stand in for the GEMMs, as in Cheetah (Huang, Lu, Hong and Ding, 2022), and automorphisms pack
their results. `native/src/packed_rows.rs` has the steps. They work modulo one prime, which fits the smallest ring.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.basis import PRIME_BITS, Basis
from hemm_torch.backends.coefficients.ciphertext import Ciphertext, polynomial_bytes
from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.coefficients.keys import Keys, KeySpec, Kind
from hemm_torch.backends.coefficients.packed_rows import PackedResults, PackedRows, RowPacking
from hemm_torch.core import Counts, Floats
from hemm_torch.core.decided import decided
from hemm_torch.core.parameters import primes_below
from hemm_torch.kernels.matmul.blas.algorithm import STEPS_TO_A_BIT, CoefficientKernel, Cost, Formats
from hemm_torch.kernels.matmul.blas.problem import NoPrimes, Problem, Ring
from hemm_torch.kernels.matmul.registry import register_algorithm

_DIGITS = (2, 3, 4, 5)
# A packing is chosen for each power of two of rows below 2 to this.
_ROW_BITS = 9
# The noise that switching the result to a small modulus may add, as a share of what is allowed.
_RESULT_SHARE = 0.3
# The seconds of one stage of an NTT for one residue on two cores, and the other steps in whole NTTs.
_NTT_STAGE = 0.13e-9
_PRODUCT, _JOIN = 0.3, 2.5
# The modulus that a product needs, in its bound times the norms of its factors over the variance of its noise.
_MODULUS_FACTOR = 64


def least_deviation(bound: float, weight_norm: float, row_norm: float) -> float:
    """Returns about the least noise at which the prime holds a product of this bound, with blocks of 16 outputs."""
    return math.sqrt(_MODULUS_FACTOR * bound * weight_norm * row_norm / 2**PRIME_BITS)


@register_algorithm
@dataclass(frozen=True)
class PackedProduct(CoefficientKernel):
    """Longer chunks make a smaller request and more products to pack, so each number of rows has its own packing."""

    name = "packed-rows"
    has_gemms = False

    digits: int

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        if problem.both_encrypted:
            return "it needs one operand in the clear"
        return "its results are cut short, which rlwe_only=True rules out" if problem.rlwe_only else None

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        return [cls(problem, ring, limbs, 0, digits) for digits in _DIGITS if limbs == 1]

    @property
    def is_compact(self) -> bool:
        return True

    @decided
    def basis(self) -> Basis:
        """The largest prime that the ring allows. It is the same for all products, which can therefore share keys."""
        return Basis(self.ring.degree, (next(primes_below(min(PRIME_BITS, self.ring.limit), 2 * self.ring.degree)),))

    @decided
    def scales(self) -> tuple[float, float]:
        """The rows get all the bits that the weights and the product leave."""
        right = self.least_scales[1]
        steps = math.floor(STEPS_TO_A_BIT * math.log2(self.basis.modulus / (right * self.problem.span)))
        return 2 ** (steps / STEPS_TO_A_BIT), right

    @decided
    def formats(self) -> Formats:
        if self.scale * self.problem.span > self.basis.modulus or self.weight_bound >= 2**31:
            raise NoPrimes
        result, chosen = self._result_basis, (self._cheapest(2**bits) for bits in range(_ROW_BITS))
        packings, scale = tuple((x.chunk, x.groups) for x in chosen), self.scale * result.modulus / self.basis.modulus
        return Formats(
            PackedRows(self.basis, self.scales[0], False, packings), None, PackedResults(result, scale, False, packings)
        )

    @property
    def own_keys(self) -> tuple[KeySpec]:
        return (KeySpec(Kind.PACKING, self.basis, fan=self.digits),)

    @cached_property
    def own_noise(self) -> float:
        return max(self._noise(self._packing(2**bits)) for bits in range(_ROW_BITS))

    def cost(self, n: int) -> Cost:
        (_, m, p), packing = self.problem.shape, self._packing(n)
        products = packing.products(p)
        counts = Counts(rotations=products - packing.results(p), plain_multiplications=products * packing.chunks(m))
        return Cost(self._server_seconds(packing), counts)

    def encode(self, weights: Floats) -> Any:
        return np.ascontiguousarray(super().encode(weights).T, np.int32)

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        (spec,), packing, result, p = self.own_keys, self._packing(n), self.formats.result, len(y)
        assert isinstance(result, PackedResults)
        parts, key = self.basis.empty((packing.results(p), 2, self.ring.degree), x.b), keys[spec]
        sizes = packing.chunk, packing.block, packing.fan(p)
        (kernel,) = self.basis.kernels_for(parts)
        kernel.multiply_packed_rows(parts[0], (x.b[0], x.a[0]), y, (key.b[0], key.a[0]), sizes, spec.bits)
        return Ciphertext(self.basis, result.cut(parts[:, :, 0], (n, p)), parts[:, :, 1]).switched(result.basis)

    def __str__(self) -> str:
        packing = self._packing(self.problem.shape.n)
        return f"packed rows, {packing.height} by {packing.chunk}, {self.digits} digits"

    def _packing(self, rows: int) -> RowPacking:
        assert isinstance(self.formats.left, PackedRows)
        return self.formats.left.packing(rows)

    @cached_property
    def _result_basis(self) -> Basis:
        rounding = costs.rounding_noise(self.ring.degree) / (_RESULT_SHARE * self.problem.deviation)
        return self.ring.basis(self.basis.modulus / self.scale * rounding, 1)

    def _cheapest(self, rows: int) -> RowPacking:
        """Returns the packing with the least time on the server and the link, among those that are precise enough."""
        room = (self.problem.deviation**2 - self.factor_deviation**2) * self.scale**2
        precise = [packing for packing in self._all_packings(rows) if self._noise(packing) ** 2 <= room]
        if not precise:
            raise NoPrimes
        return min(precise, key=lambda packing: self._server_seconds(packing) + self._transfer_seconds(packing))

    def _all_packings(self, rows: int) -> Iterator[RowPacking]:
        degree = self.ring.degree
        for groups in (2**bits for bits in range(rows.bit_length())):
            chunks = (2**bits for bits in range(min(degree * groups // rows, 2 * self.problem.shape.m).bit_length()))
            yield from (RowPacking(degree, rows, chunk, groups) for chunk in chunks)

    def _noise(self, packing: RowPacking) -> float:
        """Returns the most noise of its own that the packing adds, also for fewer rows, or for more in more groups."""
        p, fewest = self.problem.shape.p, packing._replace(rows=packing.rows // 2 + 1)
        # The coefficients between the rows have noise too, which meets the weights of the other outputs of a block.
        between = self.factor_noises[0] * self.weight_norm * math.sqrt(min(fewest.block, p) - 1)
        # Each level of packing doubles the noise of those before it.
        fan = packing.chunk if packing.rows == 2 ** (_ROW_BITS - 1) else packing.fan(p)
        switching = self.own_keys[0].noise() * math.sqrt((fan**2 - 1) / 3)
        rounding = costs.rounding_noise(self.ring.degree) * self.basis.modulus / self._result_basis.modulus
        return math.hypot(between, switching, rounding)

    def _server_seconds(self, packing: RowPacking) -> float:
        (_, m, p), degree = self.problem.shape, self.ring.degree
        chunks, products = packing.chunks(m), packing.products(p)
        transforms = chunks * (products / min(packing.groups, packing.fan(p)) + 2 * packing.groups)
        transforms += products * (chunks * _PRODUCT + self.digits * (1 + _PRODUCT) + _JOIN)
        return transforms * degree * math.log2(degree) * _NTT_STAGE

    def _transfer_seconds(self, packing: RowPacking) -> float:
        (_, m, p), bandwidth, result = self.problem.shape, self.problem.bandwidth, self._result_basis
        up = costs.encryption_seconds(self.basis) + polynomial_bytes(self.basis) / bandwidth
        down = costs.decryption_seconds(result) + polynomial_bytes(result) / bandwidth
        return packing.groups * packing.chunks(m) * up + packing.results(p) * down
