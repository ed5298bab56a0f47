"""Algorithm 6 on columns longer than the ring degree, whose polynomials share one `a`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format, SharedA
from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.coefficients.keys import Keys, KeySpec, Kind, by_block, rekeyed
from hemm_torch.backends.coefficients.sharing import Merger, mergeable
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientKernel, Cost, Formats
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring
from hemm_torch.kernels.matmul.blas.weights import SharedSecret, truncations
from hemm_torch.kernels.matmul.registry import register_algorithm


@register_algorithm
@dataclass(frozen=True)
class SharedPart(SharedSecret):
    """The GEMM on `a` is smaller by the size of the group."""

    name = "blas-shared-a"

    group: int

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        group = max(2, ring.blocks(problem.shape.n))
        group = mergeable(group) if problem.rlwe_only else group
        return [cls(problem, ring, limbs, 0, truncated, group) for truncated in truncations(limbs)]

    @property
    def formats(self) -> Formats:
        kind = Format if self.problem.rlwe_only else SharedA
        left, result = (kind(self.basis, scale, True, group=self.group) for scale in (self.scales[0], self.scale))
        return Formats(left, None, result)

    @property
    def own_keys(self) -> tuple[KeySpec, ...]:
        return (*self._merger.keys, self._way_back) if self.problem.rlwe_only else ()

    @property
    def conversion_noise(self) -> float:
        return self._merger.noise if self.problem.rlwe_only else 0.0

    @property
    def own_noise(self) -> float:
        return super().own_noise + (self._way_back.noise() if self.problem.rlwe_only else 0.0)

    def cost(self, n: int) -> Cost:
        (_, m, p), groups = self.problem.shape, -(-self.ring.blocks(n) // self.group)
        cost = self._gemm_cost(n, groups * self.ring.degree)
        if not self.problem.rlwe_only:
            return cost
        converting = m * self._merger.seconds + p * self.group * self._way_back.seconds
        return cost._replace(seconds=cost.seconds + groups * converting)

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        if not self.problem.rlwe_only:
            return self._gemms(gemm, x, n, y)
        (m, p), limbs, degree = y.shape, self.limbs, self.ring.degree
        merged = self._merger(keys, x.map(lambda part: part.reshape(limbs, -1, self.group, degree)))
        product = self._gemms(gemm, merged.map(lambda part: part.reshape(limbs, m, -1, *part.shape[2:])), n, y)
        groups = product.map(lambda part: part.reshape(limbs, -1, *part.shape[3:]))
        return rekeyed(by_block(keys[self._way_back]), groups).map(lambda part: part.reshape(limbs, p, -1, degree))

    def __str__(self) -> str:
        return f"shared-a by {self.group}, {self._strategies}"

    @property
    def _merger(self) -> Merger:
        return Merger(self.ring.extended(self.basis), self.group)

    @property
    def _way_back(self) -> KeySpec:
        return KeySpec(Kind.FAMILY, self.ring.extended(self.basis), self.group)
