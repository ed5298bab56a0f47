"""Algorithm 6 on columns shorter than the ring degree, several of which travel in one ciphertext."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Interleaved
from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.coefficients.keys import Keys, KeySpec, Kind
from hemm_torch.backends.coefficients.modules import mod_decomp, mod_pack
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientKernel, Cost, Formats
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring
from hemm_torch.kernels.matmul.blas.weights import SharedSecret, truncations
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.layouts.tiling import power_of_two_above

# The key grows with the rank, and past this the ciphertexts have little left to shrink.
_LARGEST_RANK = 256


@register_algorithm
@dataclass(frozen=True)
class Mlwe(SharedSecret):
    """The GEMM on `b`, the client's work and the traffic are smaller by the rank."""

    name = "blas-mlwe"

    rank: int

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        rank = min(max(2, ring.degree // power_of_two_above(problem.shape.n)), _LARGEST_RANK)
        return [cls(problem, ring, limbs, 0, truncated, rank) for truncated in truncations(limbs)]

    @property
    def formats(self) -> Formats:
        left, result = (Interleaved(self.basis, scale, True, self.rank) for scale in (self.scales[0], self.scale))
        return Formats(left, None, result)

    @property
    def own_keys(self) -> tuple[KeySpec]:
        return (KeySpec(Kind.PARTS, self.ring.extended(self.basis), fan=self.rank),)

    @property
    def own_noise(self) -> float:
        return super().own_noise + self.own_keys[0].noise()

    def cost(self, n: int) -> Cost:
        (_, m, p), degree, blocks = self.problem.shape, self.ring.degree, self.ring.blocks(n * self.rank)
        cost = self._gemm_cost(n, blocks * degree)
        converting = 2 * (m + p) * costs.pass_seconds(self.basis) + -(-p // self.rank) * self.own_keys[0].seconds
        return cost._replace(seconds=cost.seconds + blocks * converting)

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        return mod_pack(keys[self.own_keys[0]], self._gemms(gemm, mod_decomp(x, self.rank), n, y))
