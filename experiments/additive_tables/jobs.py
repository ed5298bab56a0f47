"""Plaintext weights times an encrypted matrix, under an additive scheme."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from experiments.harness.units import duration, size
from experiments.harness.work import Trial, Work
from experiments.works.conversion import Conversion
from experiments.works.products import Shape

ALGORITHMS = {"schoolbook": "additive-schoolbook", "strassen": "additive-strassen", "cussen": "cussen"}
INPUT_BITS = 8  # the server's work does not depend on them


def random_matrix(rows: int, columns: int, bits: int) -> Tensor:
    """Unsigned, as in the paper, and the same in every run. Signed weights compress better."""
    return torch.randint(2**bits, (rows, columns), generator=torch.Generator().manual_seed(rows + columns + bits))


@dataclass(frozen=True)
class Costs:
    """One call, with an exact result. The server keeps nothing between calls, so it needs no warm-up."""

    server_seconds: float
    client_seconds: float
    request_bytes: int
    response_bytes: int
    key_bytes: int

    @property
    def price_cells(self) -> dict[str, str]:
        return {
            "Client": duration(self.client_seconds),
            "Request": size(self.request_bytes),
            "Response": size(self.response_bytes),
            "Public key": f"{self.key_bytes} B",
            "Precision": "exact",
        }


@dataclass(frozen=True)
class AdditiveProduct(Work):
    shape: Shape
    bits: int
    algorithm: str = "cussen"
    scheme: str = "elgamal"
    curve: str | None = None

    @cached_property
    def weights(self) -> Tensor:
        return random_matrix(self.shape.n, self.shape.m, self.bits)

    @cached_property
    def inputs(self) -> Tensor:
        return random_matrix(self.shape.p, self.shape.m, INPUT_BITS).T

    @property
    def labels(self) -> dict[str, str]:
        return {"Shape": str(self.shape), "Scheme": self.curve or self.scheme, "Algorithm": self.algorithm}

    def convert(self) -> Conversion:
        options = {"scheme": self.scheme, "curve": self.curve, "algorithm": self.algorithm}
        return Conversion.of(self.weights.matmul, self.inputs, **options)

    @property
    def least_bits(self) -> None:
        return None

    def prepare(self) -> Trial:
        return self.convert().trial(lambda batch: self.weights @ batch[0], [(self.inputs,)] * 2)

    def __str__(self) -> str:
        return f"{self.shape}/{self.bits}-bit/{self.algorithm}/{self.curve or self.scheme}"
