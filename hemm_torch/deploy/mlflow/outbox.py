"""Metrics on their way to the tracking store, where a write takes longer than a small model does.

MLflow's own queue is no use here: it writes each call apart, and loses what is left at exit outside a run.
"""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Metric

DELAY_SECONDS = 2.0


class Run(NamedTuple):
    tracking_uri: str
    run_id: str


@contextmanager
def failure_as_warning() -> Iterator[None]:
    """A tracking store that is down must not cost the user a result."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"hemm_torch could not log to MLflow: {error}", RuntimeWarning, stacklevel=1)


class Outbox:
    def __init__(self) -> None:
        self._pending: dict[Run, list[Metric]] = defaultdict(list)
        self._timer: threading.Timer | None = None
        self._lock, self._writing = threading.Lock(), threading.Lock()

    def add(self, run: Run, metrics: list[Metric]) -> None:
        with self._lock:
            self._pending[run] += metrics
            if self._timer is None:
                self._timer = threading.Timer(DELAY_SECONDS, self.flush)
                self._timer.daemon = False  # so that Python waits for it at exit
                self._timer.start()

    def flush(self) -> None:
        with self._writing:
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                pending, self._pending, self._timer = self._pending, defaultdict(list), None
            for run, metrics in pending.items():
                with failure_as_warning():
                    MlflowClient(run.tracking_uri).log_batch(run.run_id, metrics, synchronous=True)
