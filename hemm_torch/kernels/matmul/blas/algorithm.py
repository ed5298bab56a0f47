"""What an algorithm on coefficient formats states and does."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.backend import CoefficientParameters
from hemm_torch.backends.coefficients.basis import Basis
from hemm_torch.backends.coefficients.ciphertext import Ciphertext, polynomial_bytes
from hemm_torch.backends.coefficients.formats import Format, quantized
from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.coefficients.keys import Keys, KeySpec, Kind
from hemm_torch.core.counts import Counts
from hemm_torch.core.sparse import Floats
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring
from hemm_torch.kernels.matmul.choice import SECONDS_PER_BYTE_SENT

# The shares of the allowed deviation, whose squares sum to less than 1.
_FACTOR_SHARE = 0.6
OWN_SHARE = 0.5
# Scales lie on a grid, so that they tell little of the weights and the calibration.
_STEPS_TO_A_BIT = 8


class Formats(NamedTuple):
    left: Format
    right: Format | None
    """`None` for a plaintext."""
    result: Format


class Cost(NamedTuple):
    """Of the server."""

    seconds: float
    counts: Counts
    preparation: float = 0.0
    """The seconds that the first call of each client takes longer."""


class Traffic(NamedTuple):
    client_seconds: float
    bytes_up: int
    bytes_down: int


@dataclass(frozen=True)
class CoefficientAlgorithm(ABC):
    """An encrypted n × m matrix times an m × p one, for any n. An instance has its ring, primes and scales."""

    name: ClassVar[str]

    problem: Problem
    ring: Ring
    limbs: int
    """The primes of the GEMMs."""
    boost: int
    """The bits by which the left scale exceeds what the noise of encryption asks for."""

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        """Why the algorithm does not apply, if it does not."""
        return None

    @classmethod
    @abstractmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientAlgorithm]: ...

    @property
    @abstractmethod
    def formats(self) -> Formats: ...

    @property
    def own_keys(self) -> tuple[KeySpec, ...]:
        return ()

    @property
    def conversion_noise(self) -> float:
        """What the left factor gathers on its way to the GEMMs."""
        return 0.0

    @property
    @abstractmethod
    def own_noise(self) -> float:
        """What the GEMMs and all after them add, at the scale of the product."""

    @abstractmethod
    def cost(self, n: int) -> Cost: ...

    @abstractmethod
    def __str__(self) -> str:
        """The format of the GEMMs, and their strategy."""

    def encode(self, weights: Floats) -> Floats:
        # The GEMMs read the transpose.
        return quantized(weights.T, self.scales[1]).T

    def prepare(self, keys: Keys, gemm: Gemm, weights: Floats) -> Ciphertext | None:
        """What a client's keys and the encoded weights give before any input."""
        return None

    @abstractmethod
    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        """`x` has `n` rows, and `y` is a ciphertext or encoded weights. Neither is changed."""

    @cached_property
    def factor_noises(self) -> tuple[float, float]:
        fresh = costs.encryption_noise(self.ring.degree, public=self.problem.rlwe_only)
        return fresh, fresh if self.problem.both_encrypted else costs.DITHER

    @cached_property
    def scales(self) -> tuple[float, float]:
        problem = self.problem
        left, right = (
            2
            ** (
                math.ceil(_STEPS_TO_A_BIT * math.log2(noise * norm / _FACTOR_SHARE / problem.deviation))
                / _STEPS_TO_A_BIT
            )
            for noise, norm in zip(self.factor_noises, (problem.right.norm, problem.left.norm), strict=True)
        )
        return left * 2**self.boost, right

    @property
    def scale(self) -> float:
        return math.prod(self.scales)

    @cached_property
    def basis(self) -> Basis:
        """Its modulus holds the product."""
        return self.ring.basis(self.scale * self.problem.span, self.limbs)

    @property
    def weight_bound(self) -> int:
        return math.ceil(self.problem.right.magnitude * self.scales[1]) + 1

    @property
    def weight_norm(self) -> float:
        return math.hypot(self.problem.right.norm * self.scales[1], costs.DITHER * math.sqrt(self.problem.shape.m))

    @cached_property
    def deviation(self) -> float:
        """That of the noise in the product."""
        problem = self.problem
        left = math.hypot(self.factor_noises[0], self.conversion_noise) / self.scales[0]
        right = self.factor_noises[1] / self.scales[1]
        both = left * right * math.sqrt(problem.shape.m)
        return math.hypot(left * problem.right.norm, right * problem.left.norm, both, self.own_noise / self.scale)

    @cached_property
    def parameters(self) -> CoefficientParameters:
        formats = [x for x in self.formats if x]
        public = [KeySpec(Kind.PUBLIC, x.basis) for x in formats[:-1] if self.problem.rlwe_only]
        keys = tuple(dict.fromkeys([*public, *self.own_keys]))
        parts: list[Format | KeySpec] = [*formats, *keys]
        widest = max((part.basis for part in parts), key=lambda basis: basis.modulus)
        families = tuple(sorted({size for part in parts for size in part.families}))
        return CoefficientParameters(
            self.ring.degree, widest.primes, (), (), round(math.log2(self.scales[0])), keys, families
        )

    @property
    def key_bytes(self) -> int:
        return sum(key.nbytes for key in self.parameters.keys)

    @property
    def automorphism_keys(self) -> int:
        kinds = (Kind.AUTOMORPHISMS, Kind.IDENTITY, Kind.GENERATORS)
        return sum(key.rows for key in self.own_keys if key.kind in kinds)

    def traffic(self, n: int) -> Traffic:
        (_, m, p), (left, right, result) = self.problem.shape, self.formats
        sent = [(x.basis, x.polynomials(shape)[0]) for x, shape in ((left, (n, m)), (right, (m, p))) if x]
        received = result.polynomials((n, p))
        return Traffic(
            sum(count * costs.encryption_seconds(basis) for basis, count in sent)
            + received[0] * costs.decryption_seconds(result.basis),
            sum(count * polynomial_bytes(basis) for basis, count in sent),
            sum(received) * polynomial_bytes(result.basis),
        )

    def total_seconds(self, n: int) -> float:
        """Of one call by a new client, with its own work and the transfer."""
        cost, (client_seconds, up, down) = self.cost(n), self.traffic(n)
        return cost.seconds + cost.preparation + client_seconds + (up + down) * SECONDS_PER_BYTE_SENT
