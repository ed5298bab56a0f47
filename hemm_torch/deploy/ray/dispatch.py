"""Sends the tasks of one call to the cluster, and gathers their results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from time import perf_counter
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayError, WorkerCrashedError

from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.core import HemmError
from hemm_torch.deploy.ray.parcel import Parcel
from hemm_torch.deploy.ray.traffic import Traffic
from hemm_torch.deploy.ray.worker import Reference, Setup, perform

_PERFORM = ray.remote(perform)
_LOSSES = (WorkerCrashedError, ObjectLostError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError)


@dataclass
class Dispatch:
    setup: Setup
    keys: Evaluator
    workers: int
    retries: int
    progress: Callable[[int, int], object] | None
    traffic: Traffic = field(default_factory=Traffic)
    waited: float = 0.0

    def put(self, contents: Any) -> Reference:
        parcel = Parcel.of(contents, without=self.keys)
        self.traffic += Traffic(sent_bytes=parcel.nbytes)
        return ray.put(parcel)

    def map(self, function: Callable[..., Any], tasks: Iterable[list[Reference]], count: int) -> list[Any]:
        """Returns the tasks' results in order. Tasks are drawn just in time, so Ray never stores a whole batch."""
        remote = _PERFORM.options(num_cpus=self.setup.threads, max_retries=self.retries)
        waiting = enumerate(tasks)
        results: dict[int, Any] = {}
        running: dict[Reference, int] = {}
        try:
            while len(results) < count:
                for position, parcels in islice(waiting, 2 * self.workers - len(running)):
                    running[remote.remote(self.setup, function, *parcels)] = position
                start = perf_counter()
                (done,), _ = ray.wait(list(running))
                self.waited += perf_counter() - start
                results[running.pop(done)] = self._result(done)
                if self.progress:
                    self.progress(len(results), count)
        finally:
            for task in running:
                ray.cancel(task)
        return [results[position] for position in range(count)]

    def _result(self, task: Reference) -> Any:
        try:
            result, traffic = ray.get(task)
        except _LOSSES as error:
            raise HemmError(
                f"A task was lost with its worker ({type(error).__name__}), after retries={self.retries}. If workers "
                "run out of memory, give each more threads, so that fewer share a machine; else see Ray's logs."
            ) from error
        except RayError as error:
            raise HemmError(
                f"A task failed on its worker: {str(error).strip().splitlines()[-1]}. Install the same versions of "
                "hemm_torch and its extras on every machine of the cluster."
            ) from error
        if isinstance(result, HemmError):
            raise result
        self.traffic += traffic
        return result.open(self.keys, copy=True)
