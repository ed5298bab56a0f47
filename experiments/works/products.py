"""Matrix products: a lone one, a chain, the scores of attention, and a `dgemm` in the clear."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

import hemm_torch as hemm
from experiments.harness.measurement import WorkFailedError
from experiments.harness.work import OPENFHE, OWN, PROMISED_BITS, Call, Trial, Work, timed
from experiments.works.conversion import Conversion
from hemm_torch.layouts.tiling import Tiling

ENCRYPTED, WEIGHTS, PLAIN_INPUT = "encrypted", "weights", "plain input"
_LARGEST_INTEGER = 2**15 - 1
# A short product is repeated for about this long, for a steady median.
_SECONDS_TO_REPEAT_FOR = 0.5
_FEWEST_REPEATS, _MOST_REPEATS = 3, 15
# A product that is predicted to take longer is timed once, with no warm-up.
_REPEATED_BELOW_SECONDS = 5

NOTES = """\
Everything runs at 128 bits. Times are medians after a warm-up call, with the keys made.
Precision is the worst error against PyTorch, relative to the largest output.
The client lays out repeats that the papers' servers compute, so its costs stand beside each time."""


class Shape(NamedTuple):
    """n × m times m × p."""

    n: int
    m: int
    p: int

    @classmethod
    def cube(cls, side: int) -> "Shape":
        return cls(side, side, side)

    @classmethod
    def parse(cls, text: str) -> "Shape":
        sizes = text.split("x")
        if len(sizes) != 3 or not all(size.isdecimal() and int(size) for size in sizes):
            raise ArgumentTypeError(f"{text!r} is not a shape like 43x45x44")
        return cls(*map(int, sizes))

    def __str__(self) -> str:
        return "x".join(map(str, self))


def uniform_matrices(*sizes: int) -> tuple[Tensor, ...]:
    """Returns a matrix for each two neighbouring sizes, with entries in (-1, 1) that are the same in every run."""
    generator = torch.Generator().manual_seed(0)
    return tuple(2 * torch.rand(shape, generator=generator) - 1 for shape in pairwise(sizes))


@dataclass(frozen=True)
class Prediction:
    """What the plan of a product says of it."""

    algorithm: str
    ring_degree: int
    server_seconds: float
    client_seconds: float

    @property
    def round_trip_seconds(self) -> float:
        return self.server_seconds + self.client_seconds

    @property
    def calls(self) -> int:
        repeats = round(_SECONDS_TO_REPEAT_FOR / self.round_trip_seconds)
        is_short = self.round_trip_seconds < _REPEATED_BELOW_SECONDS
        return 1 + is_short * min(max(repeats, _FEWEST_REPEATS), _MOST_REPEATS)


@dataclass(frozen=True)
class Product(Work):
    """An encrypted matrix times one that is encrypted too, constant weights, or a `hemm.plain` input."""

    shape: Shape
    algorithm: str | None = None
    """`None` leaves the choice to the planner."""
    backend: str = "native"
    scheme: str = "ckks"
    """Under an exact scheme, the entries are 16-bit integers."""
    right: str = ENCRYPTED
    precision: int | None = None
    calls: int | None = None
    """By default their number follows from the predicted time."""
    bandwidth: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Product":
        shape, colon, right = text.partition(":")
        if colon and right != WEIGHTS:
            raise ArgumentTypeError(f"{text!r} is not a shape like 43x45x44 or 43x45x44:{WEIGHTS}")
        return cls(Shape.parse(shape), right=right or ENCRYPTED)

    @property
    def name(self) -> str:
        kind, bits = f":{self.right}" * (self.right != ENCRYPTED), f" at {self.precision} bits" * bool(self.precision)
        return f"{self.shape}{kind}{bits}"

    @property
    def labels(self) -> dict[str, str]:
        backend = self.backend if self.scheme == "ckks" else f"{self.backend} {self.scheme.upper()}"
        return {"Work": self.name, "Algorithm": self.algorithm or "unforced", "Backend": backend}

    @property
    def environment(self) -> str:
        return OPENFHE if self.backend == "openfhe" else OWN

    @property
    def least_bits(self) -> int | None:
        return self.precision or PROMISED_BITS if self.scheme == "ckks" else None

    def model(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        """Returns the function to convert, and its inputs."""
        a, b = (x if self.scheme == "ckks" else (x * _LARGEST_INTEGER).long() for x in uniform_matrices(*self.shape))
        if self.right == WEIGHTS:
            return lambda x: x @ (b.double() if x.dtype == torch.float64 else b), (a,)
        return torch.matmul, (a, hemm.plain(b) if self.right == PLAIN_INPUT else b)

    def convert(self) -> Conversion:
        (function, inputs), options = self.model(), {"precision": self.precision} if self.precision else {}
        chosen = {"algorithm": self.algorithm, "backend": self.backend, "scheme": self.scheme}
        return Conversion.of(function, inputs, bandwidth=self.bandwidth, **chosen, **options)

    def predicted(self, conversion: Conversion) -> Prediction:
        """A plan prices one block of rows, and a matrix whose rows are a batch may take several."""
        plan, features = conversion.model.plan, conversion.model.spec.inputs[0].arrangement.features
        blocks = -(-self.shape.n * self.shape.m // features // plan.schedules[0].lanes)
        server, client = sum(step.seconds for step in plan.steps), plan.schedules[0].client_seconds
        algorithm = next(step.algorithm for step in plan.steps if step.algorithm)
        return Prediction(algorithm, plan.parameters.ring_degree, blocks * server, blocks * client)

    def prepare(self, conversion: Conversion | None = None) -> Trial:
        (function, inputs), conversion = self.model(), conversion or self.convert()

        def reference(operands: tuple[Any, ...]) -> Tensor:
            return function(*(x.double() if x.is_floating_point() else x for x in operands)).to(operands[0].dtype)

        return conversion.trial(reference, [inputs] * (self.calls or self.predicted(conversion).calls))


@dataclass(frozen=True)
class Dgemm(Work):
    """NumPy's product of doubles in the clear."""

    shape: Shape
    calls: int = 3

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": str(self.shape), "Algorithm": "dgemm", "Backend": "NumPy"}

    def prepare(self) -> Trial:
        # Finding the libraries takes milliseconds, which must not count as the dgemm's.
        blas = ThreadpoolController().select(user_api="blas")

        def call(operands: tuple[Any, ...]) -> Call:
            with blas.limit(limits=torch.get_num_threads()):
                product, seconds = timed(np.matmul, *operands)
            return Call(torch.from_numpy(product), seconds)

        return Trial(call, None, [tuple(x.double().numpy() for x in uniform_matrices(*self.shape))] * self.calls)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "A @ B": torch.matmul,
    "A @ B @ C": lambda a, b, c: a @ b @ c,
    "A @ (B @ C)": lambda a, b, c: a @ (b @ c),
    "(A @ B).T @ C": lambda a, b, c: (a @ b).T @ c,
    "(A @ B).square() @ C": lambda a, b, c: (a @ b).square() @ c,
    "A @ B @ C @ D": lambda a, b, c, d: a @ b @ c @ d,
    "A @ (B @ C @ D)": lambda a, b, c, d: a @ (b @ c @ d),
    "(A @ B) @ (C @ D)": lambda a, b, c, d: (a @ b) @ (c @ d),
}


@dataclass(frozen=True)
class Chain(Work):
    """One of the `FORMULAS`, on encrypted matrices with these sides."""

    formula: str
    sizes: tuple[int, ...]

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": f"{self.formula} at {'x'.join(map(str, self.sizes))}"}

    def prepare(self) -> Trial:
        function, operands = FORMULAS[self.formula], uniform_matrices(*self.sizes)
        return Conversion.of(function, operands).trial(lambda batch: function(*batch), [operands] * 8)


@dataclass(frozen=True)
class AttentionScores(Work):
    """Q·Kᵀ. Under `attention` it goes from the layout that projections write to the one that a softmax reads."""

    algorithm: str = "attention"
    sizes: tuple[int, int, int] = (12, 128, 64)
    """The heads, the tokens and the size of a head."""

    @property
    def labels(self) -> dict[str, str]:
        return {"Work": "Q·Kᵀ, {} heads of {} × {}".format(*self.sizes), "Algorithm": self.algorithm}

    def prepare(self) -> Trial:
        operands = tuple(torch.randn(2, *self.sizes, generator=torch.Generator().manual_seed(0)))
        conversion = Conversion.of(lambda q, k: q @ k.mT, operands, algorithm=self.algorithm, batch_dim=None)
        layout = conversion.model.spec.packings[0].layouts[0]
        is_projected = isinstance(layout, Tiling) and layout.size < 2 * operands[0].numel()
        if self.algorithm == "attention" and not is_projected:
            raise WorkFailedError("The queries do not lie as a projection writes them.")
        return conversion.trial(lambda batch: batch[0] @ batch[1].mT, [operands] * 4)
