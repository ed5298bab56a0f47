"""Measures trials in this process."""

import math
import resource
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from experiments.harness.work import Call, Run, Trial, Work


class WorkFailedError(Exception):
    """A work could not run, or gave a wrong result."""


@dataclass(frozen=True)
class Measurement:
    """Times are for one call on `batch_size` inputs. They are medians after a warm-up call, unless named first."""

    threads: int
    batch_size: int
    setup_seconds: float
    first_server_seconds: float
    server_seconds: float
    client_seconds: float
    request_bytes: int | None
    response_bytes: int | None
    peak_memory_bytes: int
    """That of the whole process, which works that take turns share."""
    key_bytes: int | None
    precision_bits: int | None
    """That of the worst output, relative to the largest. It is `None` if all are exact."""
    agreement: float
    """The share of rows that get PyTorch's class."""
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def round_trip_seconds(self) -> float:
        return self.server_seconds + self.client_seconds

    @property
    def figures(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "notes"} | self.notes


def measure_runs(runs: Sequence[Run]) -> list[Measurement]:
    """Prepares each work once, measures the runs in turns, and checks their precision."""
    prepared = cache(lambda work: work.prepare())
    measurements = measure_in_turns([(prepared(work), threads) for work, threads in runs])
    return [checked(run.work, measurement) for run, measurement in zip(runs, measurements, strict=True)]


def checked(work: Work, measurement: Measurement) -> Measurement:
    bits, least = measurement.precision_bits, work.least_bits
    if bits is not None and (least is None or bits < least):
        raise WorkFailedError(f"{work} matches PyTorch to only {bits} bits")
    return measurement


@torch.no_grad()
def measure_in_turns(trials: Sequence[tuple[Trial, int | None]]) -> list[Measurement]:
    """Each trial makes one call on its threads before any makes the next, so that a slow spell hits all alike."""
    usual = torch.get_num_threads()
    tallies = [_Tally(trial, threads or usual) for trial, threads in trials]
    try:
        for turn in range(max(len(trial.batches) for trial, _ in trials)):
            for tally in tallies:
                tally.call(turn)
    finally:
        torch.set_num_threads(usual)
    return [tally.measurement() for tally in tallies]


class _Tally:
    def __init__(self, trial: Trial, threads: int) -> None:
        self._trial, self._threads = trial, threads
        self._calls: list[Call] = []
        self._agreements: list[float] = []
        self._errors, self._largest = [0.0], 0.0
        # By the batch's identity, as a large product repeats its operands.
        distinct = {id(batch): batch for batch in trial.batches}
        self._expected = {key: trial.reference(batch) for key, batch in distinct.items()} if trial.reference else {}

    def call(self, turn: int) -> None:
        for batch in self._trial.batches[turn : turn + 1]:
            torch.set_num_threads(self._threads)
            call = self._trial.call(batch)
            self._calls.append(call._replace(output=torch.empty(0)))
            if (expected := self._expected.get(id(batch))) is not None:
                output = call.output.reshape(expected.shape)
                self._errors.append(_error(output, expected))
                self._largest = max(self._largest, float(expected.abs().max()))
                self._agreements.append(float((output.argmax(1) == expected.argmax(1)).double().mean()))

    def measurement(self) -> Measurement:
        trial, first, warm = self._trial, self._calls[0], self._calls[1:] or self._calls
        return Measurement(
            threads=self._threads,
            batch_size=len(trial.batches[0]) if isinstance(trial.batches[0], Tensor) else 1,
            setup_seconds=trial.setup_seconds,
            first_server_seconds=first.server_seconds,
            server_seconds=median(call.server_seconds for call in warm),
            client_seconds=median(call.client_seconds for call in warm),
            request_bytes=first.request_bytes,
            response_bytes=first.response_bytes,
            peak_memory_bytes=peak_memory_bytes(trial.process),  # read before the keys are serialized
            key_bytes=trial.key_bytes() if trial.key_bytes else None,
            precision_bits=_bits(max(self._errors), self._largest),
            agreement=fmean(self._agreements or [1.0]),
            notes=dict(trial.notes),
        )


def precision_bits(output: Tensor, expected: Tensor) -> int | None:
    return _bits(_error(output, expected), float(expected.abs().max()))


def _error(output: Tensor, expected: Tensor) -> float:
    """Floating-point numbers are never exact, and a NaN is as wrong as can be."""
    largest = float(expected.abs().max())
    least = torch.finfo(expected.dtype).eps * largest if expected.is_floating_point() else 0.0
    error = float((output - expected).abs().max())
    return max(error, least) if math.isfinite(error) else largest


def _bits(error: float, largest: float) -> int | None:
    """Whole bits reveal next to nothing of the noise."""
    return math.floor(math.log2(largest / error)) if error else None


def peak_memory_bytes(process: int | str = "self") -> int:
    status = Path(f"/proc/{process}/status")
    if status.exists():  # Linux, where getrusage would count the parent's peak as well
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
