"""Make hemm_torch ready to be measured."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch import Tensor

import hemm_torch as hemm
from experiments.bench import JobFailedError
from experiments.measurement import Batch, Measurement, Pipeline
from experiments.units import precision

PROMISED_BITS = 10  # the default of `convert`


@dataclass(frozen=True)
class Conversion:
    model: hemm.EncryptedModel
    seconds: float

    @classmethod
    def of(cls, function: Callable[..., Tensor], example: Batch, **options: Any) -> "Conversion":
        start = perf_counter()
        model = hemm.convert(function, example, security=128, **options)
        return cls(model, perf_counter() - start)

    def with_keys(self) -> Pipeline:
        start = perf_counter()
        client = hemm.Client(self.model.spec)
        return pipeline(self.model, client, self.seconds + perf_counter() - start)


def pipeline(model: hemm.EncryptedModel, client: hemm.Client, setup_seconds: float) -> Pipeline:
    return Pipeline(
        encrypt=lambda batch: client.encrypt(*_parts(batch)),
        serve=lambda request: model(*_parts(request)),
        decrypt=client.decrypt,
        setup_seconds=setup_seconds,
        ciphertext_bytes=lambda message: sum(tensor.nbytes for tensor in _parts(message)),
        key_bytes=lambda: client.public_keys.nbytes,
    )


def checked(job: object, run: Measurement, *, exact: bool = False) -> Measurement:
    """The time of a wrong result is worth nothing."""
    if run.precision_bits is not None and (exact or run.precision_bits < PROMISED_BITS):
        raise JobFailedError(f"{job} matches PyTorch to only {precision(run.precision_bits)}")
    return run


def _parts(message: Any) -> tuple[Any, ...]:
    return message if isinstance(message, tuple) else (message,)
