"""An encrypted matrix times a plaintext one, as a GEMM on `b` and one on `a` (Algorithm 6)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format
from hemm_torch.backends.coefficients.gemm import Gemm, Split, split_for, truncation_noise
from hemm_torch.backends.coefficients.keys import Keys
from hemm_torch.core import Counts, Floats
from hemm_torch.kernels.matmul.blas.algorithm import CoefficientKernel, Cost, Formats
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring


@dataclass(frozen=True)
class SharedSecret(CoefficientKernel):
    """Each column of the encrypted matrix has ciphertexts of its own, so the product needs no key."""

    name = "blas"

    truncated: tuple[bool, bool]
    """For `b` and for `a`, whose error the secret magnifies."""

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        return "it needs one operand in the clear" if problem.both_encrypted else None

    @classmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]:
        return [cls(problem, ring, limbs, 0, truncated) for truncated in truncations(limbs)]

    @property
    def formats(self) -> Formats:
        return Formats(Format(self.basis, self.scales[0], True), None, Format(self.basis, self.scale, True))

    @property
    def own_noise(self) -> float:
        noise = truncation_noise(self.weight_norm, self.basis.modulus, self.problem.shape.m)
        return noise * math.hypot(self.truncated[0], self.truncated[1] * costs.secret_gain(self.ring.degree))

    def cost(self, n: int) -> Cost:
        return self._gemm_cost(n, self.ring.blocks(n) * self.ring.degree)

    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        return self._gemms(gemm, x, n, y)

    def __str__(self) -> str:
        return f"{self.formats.left}, {self._strategies}"

    def _gemms(self, gemm: Gemm, x: Ciphertext, n: int, weights: Floats) -> Ciphertext:
        a = gemm(x.basis, weights.T, x.a[:, : len(weights)], truncated=self.truncated[1])
        return Ciphertext(x.basis, self._gemm_on_b(gemm, x, n, weights), a)

    def _gemm_on_b(self, gemm: Gemm, x: Ciphertext, n: int, weights: Floats) -> Floats:
        """A coefficient of `b` serves one element alone, so those of the padding are left out."""
        return gemm(x.basis, weights.T, x.b[:, : len(weights)], truncated=self.truncated[0], columns=n)

    def _gemm_cost(self, n: int, a_width: int) -> Cost:
        _, m, p = self.problem.shape
        parts = [(split, width) for split, width in zip(self._splits, (n, a_width), strict=True) if width]
        products = m * p * self.ring.blocks(n)
        return Cost(
            self.limbs * sum(split.seconds(p, m, width) for split, width in parts),
            Counts(plain_multiplications=products, scalar_multiplications=products),
        )

    @property
    def _splits(self) -> list[Split]:
        prime, m = self.basis.primes[-1], self.problem.shape.m
        return [split_for(self.weight_bound, prime, m, truncated=truncated) for truncated in self.truncated]

    @property
    def _strategies(self) -> str:
        names = (
            "truncation" if truncated else split.strategy
            for split, truncated in zip(self._splits, self.truncated, strict=True)
        )
        return " and ".join(dict.fromkeys(names))


def truncations(limbs: int) -> list[tuple[bool, bool]]:
    """An error is small only if it is the same modulo every prime, so truncation needs a single one."""
    return [(False, False), (True, False), (True, True)] if limbs == 1 else [(False, False)]
