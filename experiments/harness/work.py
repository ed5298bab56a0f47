"""How a work is declared: what it is called, where it runs, and how it gets ready to be measured."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import Any, NamedTuple

from torch import Tensor

OWN, OPENFHE, PEERS = "own", "openfhe", "peers"
"""The Python environments: this one, one with OpenFHE, and one with Orion."""
PROMISED_BITS = 10
"""The default precision of `convert`."""
APPROXIMATED_BITS = 4
"""The least precision of a network with polynomials, whose default tolerance holds on its calibration inputs only."""


class Call(NamedTuple):
    """The result and the costs of one call. A size is `None` if the library cannot serialize that message."""

    output: Tensor
    server_seconds: float
    client_seconds: float = 0.0
    request_bytes: int | None = None
    response_bytes: int | None = None


@dataclass(frozen=True)
class Trial:
    """A work that has been converted and has its keys."""

    call: Callable[[Any], Call]
    reference: Callable[[Any], Tensor] | None
    """Gives the right output for a batch. It is `None` for a baseline in the clear."""
    batches: Sequence[Any]
    """One for each call, all equally large. The first is a warm-up, unless it is alone. A tensor counts by its rows."""
    setup_seconds: float = 0.0
    key_bytes: Callable[[], int] | None = None
    notes: Mapping[str, float | str] = field(default_factory=dict)
    """Whatever else its result should record, such as the plan."""
    process: int | str = "self"
    """The process whose memory counts."""


class Work(ABC):
    """A computation to measure. A subclass is a frozen dataclass, so that it can be sent to another process."""

    @property
    @abstractmethod
    def labels(self) -> dict[str, str]:
        """Its cells in a table, by heading."""

    @abstractmethod
    def prepare(self) -> Trial: ...

    @property
    def environment(self) -> str:
        return OWN

    @property
    def least_bits(self) -> int | None:
        """The precision below which its time is worth nothing, or `None` if it must be exact."""
        return PROMISED_BITS

    def on(self, threads: int | None) -> Run:
        return Run(self, threads)

    def __str__(self) -> str:
        return "/".join(self.labels.values())


class Run(NamedTuple):
    """A work on that many threads, or with `None` on as many as PyTorch takes."""

    work: Work
    threads: int | None = None

    def __str__(self) -> str:
        return f"{self.work}/{self.threads} thread{'s' * (self.threads > 1)}" if self.threads else str(self.work)


def round_trip(
    encrypt: Callable[[Any], Any],
    serve: Callable[[Any], Any],
    decrypt: Callable[[Any], Tensor],
    size: Callable[[Any], int] | None = None,
    rest_seconds: float = 0.0,
) -> Callable[[Any], Call]:
    """Returns a call that times these three steps. It can rest, untimed, after the server's turn."""

    def call(batch: Any) -> Call:
        request, encrypting = timed(encrypt, batch)
        response, serving = timed(serve, request)
        sleep(rest_seconds)
        output, decrypting = timed(decrypt, response)
        return Call(output, serving, encrypting + decrypting, *((size(request), size(response)) if size else ()))

    return call


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = perf_counter()
    result = function(*arguments, **options)
    return result, perf_counter() - start
