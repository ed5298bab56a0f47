"""What an algorithm on coefficient formats states and does."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.basis import Basis
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.formats import Format, quantized
from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.coefficients.keys import Keys, KeySpec
from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.core import Counts, Floats, Work
from hemm_torch.core.decided import decided
from hemm_torch.ir.cipher import Context, Data, Encoding
from hemm_torch.ir.stand_ins import Noise
from hemm_torch.kernels.matmul.algorithm import Algorithm, Kernel, MatrixProduct
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring
from hemm_torch.kernels.matmul.task import Task
from hemm_torch.layouts.coefficients import CoefficientLayout

# The shares of the allowed deviation, whose squares sum to less than 1.
_FACTOR_SHARE = 0.6
OWN_SHARE = 0.5
# Scales lie on a grid, so that they tell little of the weights and the calibration.
STEPS_TO_A_BIT = 8
NOT_IN_COEFFICIENTS = (
    "it needs keys and formats of its own, which hemm.convert arranges for a model of products and sums"
)


class Formats(NamedTuple):
    left: Format
    right: Format | None
    """It is `None` for a plaintext."""
    result: Format


class Cost(NamedTuple):
    """What a product costs the server."""

    seconds: float
    counts: Counts
    preparation: float = 0.0
    """The seconds that the first call of each client takes longer."""


@dataclass(frozen=True)
class CoefficientKernel(Kernel, Algorithm):
    """Multiplies an encrypted n × m matrix by an m × p one, for any n. Its class is its algorithm."""

    problem: Problem
    ring: Ring
    limbs: int
    """The primes of the GEMMs."""
    boost: int
    """The bits by which the left scale exceeds what the noise of encryption asks for."""

    has_gemms = True

    @classmethod
    def objection_to(cls, task: Task) -> str | None:
        return cls.objection(task.coefficients[0]) if task.coefficients else NOT_IN_COEFFICIENTS

    @classmethod
    def kernels_for(cls, task: Task) -> Sequence[Kernel]:
        assert task.coefficients
        return list(cls.variants(*task.coefficients))

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        return None

    @classmethod
    @abstractmethod
    def variants(cls, problem: Problem, ring: Ring, limbs: int) -> Iterable[CoefficientKernel]: ...

    @property
    def is_compact(self) -> bool:
        """Whether it stays fast on matrices far smaller than the ring, which otherwise run in slots."""
        return False

    @property
    def algorithm_name(self) -> str:
        return self.name

    @property
    def variant(self) -> str:
        return str(self)

    @property
    def work(self) -> Work:
        return self.work_for(1)

    def work_for(self, rows: int) -> Work:
        count, n = self.sizes(rows)
        seconds, counts, preparation = self.cost(n)
        seconds = costs.with_slow_start(count * seconds) if self.has_gemms else count * seconds
        return Work({0: counts * count}, depth=1, seconds=seconds, setup_seconds=count * preparation)

    def sizes(self, rows: int) -> tuple[int, int]:
        """Returns how many products that many rows have, and their n."""
        return self.problem.result.shape(rows)[:2]

    def fits(self, product: MatrixProduct) -> bool:
        types = [x.type for x in product.sources][:: -1 if self.problem.mirrored else 1]
        layouts = [x.layout for x in (*types, product.result.type) if x.encoding is not Encoding.CLEAR]
        formats = [stack.format for x in layouts if isinstance(x, CoefficientLayout) for stack in x.stacks]
        return formats == [form for form in self.formats if form]

    def noisy(self, noise: Noise, product: MatrixProduct, values: Sequence[Floats]) -> Floats:
        return noise.added(product.evaluate(values), self.deviation)

    def run(self, context: Context, product: MatrixProduct, operands: Sequence[Data]) -> Ciphertexts:
        def stack(x: Data, index: Any) -> Any:
            if isinstance(x, Ciphertexts):
                return x.items
            matrices = x[:, index].reshape(-1, *index.shape[1:])
            return matrices.swapaxes(1, 2) if self.problem.mirrored else matrices

        stacks = list(map(stack, operands, (product.left, product.right)))[:: -1 if self.problem.mirrored else 1]
        n, pairs = self.sizes(context.rows)[1], list(zip(*stacks, strict=True))
        if context.remote:
            return Ciphertexts(context.remote(product, n, pairs), 0)
        context.gemm.require_device()
        keys, gemm = context.evaluator.keys, context.gemm
        return Ciphertexts(
            [self.multiply(keys, gemm, x, n, *self.right_factor(context, product, *y)) for x, *y in pairs], 0
        )

    def right_factor(self, context: Context, product: MatrixProduct, y: Any = None) -> tuple[Any, Ciphertext | None]:
        """Returns the last two arguments of `multiply`, for a ciphertext, a plain matrix or by default the weights."""
        evaluator, constants = context.evaluator, context.constants
        if isinstance(y, Ciphertext):
            return y, None
        if y is None:
            weights = constants.derived(lambda: self.encode(product.weights.dense().T))
            encoded = constants.cache.array(constants.scope, weights)
        else:
            encoded = constants.cache.placed(self.encode(y))

        def prepared() -> tuple[Ciphertext | None, int]:
            x = self.prepare(evaluator.keys, context.gemm, encoded)
            return x, 2 * x.b.nbytes if x else 0

        return encoded, constants.cache.for_client(evaluator, constants.scope, prepared) if y is None else prepared()[0]

    @property
    @abstractmethod
    def formats(self) -> Formats: ...

    @property
    def own_keys(self) -> tuple[KeySpec, ...]:
        return ()

    @property
    def conversion_noise(self) -> float:
        """The noise that the left factor gathers on its way to the GEMMs."""
        return 0.0

    @property
    @abstractmethod
    def own_noise(self) -> float:
        """The noise that the GEMMs and all after them add, at the scale of the product."""

    @abstractmethod
    def cost(self, n: int) -> Cost: ...

    @abstractmethod
    def __str__(self) -> str:
        """Names the format of the GEMMs, and their strategy."""

    def encode(self, weights: Floats) -> Floats:
        # The GEMMs read the transpose.
        return quantized(weights.T, self.scales[1]).T

    def prepare(self, keys: Keys, gemm: Gemm, weights: Floats) -> Ciphertext | None:
        """Returns what a client's keys and the encoded weights give before any input."""
        return None

    @abstractmethod
    def multiply(self, keys: Keys, gemm: Gemm, x: Ciphertext, n: int, y: Any, prepared: Any) -> Ciphertext:
        """Multiplies `x`, which has `n` rows, by a ciphertext or by encoded weights. It changes neither."""

    @cached_property
    def factor_noises(self) -> tuple[float, float]:
        fresh = costs.encryption_noise(self.ring.degree, public=self.problem.rlwe_only)
        return fresh, fresh if self.problem.both_encrypted else costs.DITHER

    @property
    def least_scales(self) -> tuple[float, float]:
        """The scales at which the noise of each factor is within its share."""
        problem = self.problem
        gains = zip(self.factor_noises, (problem.right.norm, problem.left.norm), strict=True)
        bits = (math.log2(noise * norm / _FACTOR_SHARE / problem.deviation) for noise, norm in gains)
        left, right = (2 ** (math.ceil(STEPS_TO_A_BIT * x) / STEPS_TO_A_BIT) for x in bits)
        return left, right

    @decided
    def scales(self) -> tuple[float, float]:
        left, right = self.least_scales
        return left * 2**self.boost, right

    @property
    def scale(self) -> float:
        return math.prod(self.scales)

    @decided
    def basis(self) -> Basis:
        """The primes of the GEMMs, whose modulus holds the product."""
        return self.ring.basis(self.scale * self.problem.span, self.limbs)

    @property
    def weight_bound(self) -> int:
        return math.ceil(self.problem.right.magnitude * self.scales[1]) + 1

    @property
    def weight_norm(self) -> float:
        return math.hypot(self.problem.right.norm * self.scales[1], costs.DITHER * math.sqrt(self.problem.shape.m))

    @property
    def factor_deviation(self) -> float:
        """The standard deviation of the noise that the two factors bring into the product."""
        problem = self.problem
        left = math.hypot(self.factor_noises[0], self.conversion_noise) / self.scales[0]
        right = self.factor_noises[1] / self.scales[1]
        both = left * right * math.sqrt(problem.shape.m)
        return math.hypot(left * problem.right.norm, right * problem.left.norm, both)

    @cached_property
    def deviation(self) -> float:
        """The standard deviation of all noise in the product."""
        return math.hypot(self.factor_deviation, self.own_noise / self.scale)
