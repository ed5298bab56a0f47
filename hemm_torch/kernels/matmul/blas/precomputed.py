"""Algorithm 7: the GEMM on `a` becomes one on the client's keys, which is done once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.basis import contiguous, padded
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format, Interleaved, StructuredA, StructuredAMlwe
from hemm_torch.backends.coefficients.gemm import Gemm, split_for
from hemm_torch.backends.coefficients.keys import Keys, KeySpec, Kind
from hemm_torch.backends.coefficients.modules import mod_pack, separated, structured_packing_key
from hemm_torch.backends.coefficients.sharing import Merger, mergeable
from hemm_torch.core import Floats
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientKernel, Cost, Formats
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring
from hemm_torch.kernels.matmul.blas.weights import SharedSecret, truncations
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.layouts.tiling import power_of_two_above

# The work on a client's keys grows with the rank.
_LARGEST_RANK = 16


@register_algorithm
@dataclass(frozen=True)
class Precomputed(SharedSecret):
    """All columns share an `a`, under secrets S. The product is then under the secrets S·W, and the same combination
    of the keys for S switches it back to the client's own. Short columns may be MLWE ciphertexts."""

    name = "blas-precomputed"

    rank: int = 1
    """How many columns share a polynomial."""

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        return None if problem.right.side is Side.WEIGHTS else "it needs one operand to be constant weights"

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        largest = min(max(1, ring.degree // power_of_two_above(problem.shape.n)), _LARGEST_RANK)
        ranks = [2**bits for bits in range(largest.bit_length())]
        return [cls(problem, ring, limbs, 0, x, rank) for rank in ranks for x in truncations(limbs) if not x[1]]

    @property
    def is_compact(self) -> bool:
        return self.rank > 1

    @property
    def formats(self) -> Formats:
        basis, rank, family, scales = self.basis, self.rank, self._way_back.size, (self.scales[0], self.scale)
        if rank == 1:
            left, result = (Format(basis, scale, True) for scale in scales)
            structured = StructuredA(basis, left.scale, True, family)
        else:
            left, result = (Interleaved(basis, scale, True, rank) for scale in scales)
            structured = StructuredAMlwe(basis, left.scale, True, rank, family)
        return Formats(left if self.problem.rlwe_only else structured, None, result)

    @property
    def own_keys(self) -> tuple[KeySpec, ...]:
        return (*self._merger.keys, self._way_back) if self.problem.rlwe_only else (self._way_back,)

    @property
    def conversion_noise(self) -> float:
        return self._merger.noise if self.problem.rlwe_only else 0.0

    @property
    def own_noise(self) -> float:
        return super().own_noise + self._way_back.noise(costs.ERROR * self.weight_norm)

    def cost(self, n: int) -> Cost:
        (_, m, p), blocks, rank, key = self.problem.shape, self.ring.blocks(n * self.rank), self.rank, self._way_back
        seconds, counts, _ = self._gemm_cost(n, 0)
        # The parts of the one `a` are transformed once for all results, so each further part adds only two products.
        switching = replace(key, fan=1).seconds + 2 * (rank - 1) * self.limbs * costs.pass_seconds(key.basis)
        seconds += blocks * (-(-p // rank) * switching + self.problem.rlwe_only * self._merger.seconds)
        splits = (split_for(self.weight_bound, prime, m) for prime in key.basis.primes)
        gemms = sum(split.seconds(p, m, 2 * self.limbs * self.ring.degree) for split in splits)
        moving = 2 * self.limbs * (m + p) * (costs.ntt_seconds(key.basis) + rank * costs.pass_seconds(key.basis))
        return Cost(seconds, counts, rank * gemms + (rank > 1) * moving)

    def prepare(self, keys: Keys, gemm: Gemm, weights: Floats) -> Ciphertext:
        key = keys[self._way_back].rows(0, -(-len(weights) // self.rank))
        if self.rank > 1:
            return structured_packing_key(gemm, key, weights.T, self.rank)
        return key.map(lambda part: gemm(key.basis, weights.T, part))

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        if self.problem.rlwe_only:
            groups = x.map(lambda part: contiguous(padded(part, 1, self._merger.size).swapaxes(1, 2)))
            x = self._merger(keys, groups).map(lambda part: contiguous(part.swapaxes(1, 2)))
        b = self._gemm_on_b(gemm, Ciphertext(x.basis, separated(x.b, self.rank), x.a), n, y)
        return mod_pack(prepared, Ciphertext(x.basis, b, x.a))

    def __str__(self) -> str:
        strategy = "truncation" if self.truncated[0] else self._splits[0].strategy
        return f"structured-A{f' MLWE of rank {self.rank}' * (self.rank > 1)}, {strategy}"

    @property
    def _merger(self) -> Merger:
        return Merger(self._way_back.basis, self._way_back.size)

    @property
    def _way_back(self) -> KeySpec:
        size, kind = -(-self.problem.shape.m // self.rank), Kind.PARTS if self.rank > 1 else Kind.FAMILY
        return KeySpec(
            kind, self.ring.extended(self.basis), mergeable(size) if self.problem.rlwe_only else size, self.rank
        )
