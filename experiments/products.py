"""One product of two encrypted matrices, as a job."""

from argparse import ArgumentTypeError
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import hemm_torch as hemm
from experiments.bench import Bench
from experiments.measurement import Measurement, measure
from experiments.pipelines import Conversion, checked

LARGEST_INTEGER = 2**15 - 1
SECONDS_TO_REPEAT_FOR = 0.5
FEWEST_REPEATS, MOST_REPEATS = 3, 15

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


@dataclass(frozen=True)
class Product:
    shape: Shape
    algorithm: str | None = None  # None leaves the choice to the planner
    backend: str = "native"
    scheme: str = "ckks"

    @property
    def exact(self) -> bool:
        return self.scheme != "ckks"

    @property
    def labels(self) -> dict[str, str]:
        backend = f"{self.backend} {self.scheme.upper()}" if self.exact else self.backend
        return {"Work": str(self.shape), "Algorithm": self.algorithm or "unforced", "Backend": backend}

    def __str__(self) -> str:
        return "/".join(self.labels.values())

    def operands(self) -> tuple[Tensor, Tensor]:
        """As in the papers: real numbers in (-2, 2), or 16-bit integers."""
        generator, (n, m, p) = torch.Generator().manual_seed(0), self.shape
        a, b = (2 * torch.rand(size, generator=generator) - 1 for size in [(n, m), (m, p)])
        return ((a * LARGEST_INTEGER).long(), (b * LARGEST_INTEGER).long()) if self.exact else (2 * a, 2 * b)

    def convert(self) -> Conversion:
        options = {"algorithm": self.algorithm, "backend": self.backend, "scheme": self.scheme}
        return Conversion.of(torch.matmul, self.operands(), **options)

    def measure(self) -> Measurement:
        conversion = self.convert()
        batches = [self.operands()] * calls_for(Prediction.of(conversion.model.plan))
        return checked(self, measure(conversion.with_keys(), multiply, batches), exact=self.exact)

    def measure_apart(self, bench: Bench, python: Path | None = None) -> Measurement:
        """In a process of its own."""
        arguments = (self.shape, self.algorithm or "", self.backend, self.scheme)
        return bench.run(self, "experiments.product_runner", *arguments, python=python)


@dataclass(frozen=True)
class Prediction:
    """What the plan of a product says of it."""

    algorithm: str
    ring_degree: int
    server_seconds: float
    client_seconds: float

    @classmethod
    def of(cls, plan: hemm.Plan) -> "Prediction":
        algorithm = next(step.algorithm for step in plan.steps if step.algorithm)
        server_seconds = sum(step.seconds for step in plan.steps)
        return cls(algorithm, plan.parameters.ring_degree, server_seconds, plan.schedules[0].client_seconds)

    @property
    def round_trip_seconds(self) -> float:
        return self.server_seconds + self.client_seconds


def multiply(operands: tuple[Tensor, Tensor]) -> Tensor:
    return torch.matmul(*operands)


def calls_for(prediction: Prediction) -> int:
    """A warm-up call and the repeats, of which a short product needs more for a steady median."""
    return 1 + min(max(round(SECONDS_TO_REPEAT_FOR / prediction.round_trip_seconds), FEWEST_REPEATS), MOST_REPEATS)
