"""Measure a network with this library or with a peer."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from experiments.bench import Bench
from experiments.measurement import Measurement
from experiments.mnist_benchmark.peers.environment import ensure_environment


class Inference(NamedTuple):
    library: str
    workload: str
    batch_size: int

    @property
    def labels(self) -> dict[str, str]:
        return {"Library": self.library, "Workload": self.workload, "Batch": str(self.batch_size)}

    def __str__(self) -> str:
        return "/".join(self.labels.values())


class MnistBench(Bench):
    def __init__(self, data: Path, output: Path, peer_python: Path | None) -> None:
        super().__init__()
        self._data, self._output, self._given_python = data.absolute(), output.absolute(), peer_python

    def measure(self, library: str, workload: str, batch_size: int = 1) -> Measurement:
        job = Inference(library, workload, batch_size)
        if library == "hemm":
            return self.run(job, f"{__package__}.hemm_runner", workload, batch_size, self._data)
        return self.run(job, f"{__package__}.peers.{library}_runner", workload, batch_size, python=self._peer_python)

    @cached_property
    def _peer_python(self) -> Path:
        return self._given_python or ensure_environment(self._output / "peers")
