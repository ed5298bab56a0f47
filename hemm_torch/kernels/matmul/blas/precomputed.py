"""Algorithm 7: the GEMM on `a` becomes one on the client's keys, which is done once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.basis import contiguous, padded
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import StructuredA
from hemm_torch.backends.coefficients.gemm import Gemm, split_for
from hemm_torch.backends.coefficients.keys import Keys, KeySpec, Kind, by_row, rekeyed
from hemm_torch.backends.coefficients.sharing import Merger, mergeable
from hemm_torch.core import Floats
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientKernel, Cost, Formats
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring
from hemm_torch.kernels.matmul.blas.weights import SharedSecret, truncations
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.registry import register_algorithm


@register_algorithm
@dataclass(frozen=True)
class Precomputed(SharedSecret):
    """All columns share an `a`, under secrets S. The product is then under the secrets S·W, and the same combination
    of the keys for S switches it back to the client's own."""

    name = "blas-precomputed"

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        return None if problem.right.side is Side.WEIGHTS else "it needs one operand to be constant weights"

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        return [cls(problem, ring, limbs, 0, truncated) for truncated in truncations(limbs) if not truncated[1]]

    @property
    def formats(self) -> Formats:
        left, _, result = super().formats
        structured = StructuredA(left.basis, left.scale, True, self._way_back.size)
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
        (_, m, p), blocks, degree = self.problem.shape, self.ring.blocks(n), self.ring.degree
        seconds, counts, _ = self._gemm_cost(n, 0)
        seconds += blocks * (p * self._way_back.seconds + self.problem.rlwe_only * self._merger.seconds)
        splits = (split_for(self.weight_bound, prime, m) for prime in self._way_back.basis.primes)
        return Cost(seconds, counts, sum(split.seconds(p, m, 2 * self.limbs * degree) for split in splits))

    def prepare(self, keys: Keys, gemm: Gemm, weights: Floats) -> Ciphertext:
        key = keys[self._way_back].rows(0, len(weights))
        return key.map(lambda part: gemm(key.basis, weights.T, part))

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        if self.problem.rlwe_only:
            groups = x.map(lambda part: contiguous(padded(part, 1, self._merger.size).swapaxes(1, 2)))
            x = self._merger(keys, groups).map(lambda part: contiguous(part.swapaxes(1, 2)))
        return rekeyed(by_row(prepared), Ciphertext(x.basis, self._gemm_on_b(gemm, x, n, y), x.a))

    def __str__(self) -> str:
        return f"structured-A, {'truncation' if self.truncated[0] else self._splits[0].strategy}"

    @property
    def _merger(self) -> Merger:
        return Merger(self._way_back.basis, self._way_back.size)

    @property
    def _way_back(self) -> KeySpec:
        m = self.problem.shape.m
        return KeySpec(Kind.FAMILY, self.ring.extended(self.basis), mergeable(m) if self.problem.rlwe_only else m)
