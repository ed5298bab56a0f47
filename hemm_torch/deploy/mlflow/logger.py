"""Writes the parameters and metrics of each model to MLflow, choosing their run, their names and their steps."""

import os
import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import mlflow
from mlflow.entities import Metric, Param

from hemm_torch.deploy.mlflow import figures
from hemm_torch.model.plan import Plan

_DELAY_SECONDS = 2.0


class Run(NamedTuple):
    tracking_uri: str
    run_id: str


@contextmanager
def failure_as_warning() -> Iterator[None]:
    """Turns any exception into a warning, so that a tracking store that is down does not cost the user a result."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"hemm_torch could not log to MLflow: {error}", RuntimeWarning, stacklevel=1)


class _MetricQueue:
    """Writes metrics in batches from a timer, since one write to the store takes longer than a small model runs.

    MLflow's own queue is no use here: it writes each call apart, and loses what is left at exit outside a run.
    """

    def __init__(self) -> None:
        self._pending: dict[Run, list[Metric]] = defaultdict(list)
        self._timer: threading.Timer | None = None
        self._lock, self._writing = threading.Lock(), threading.Lock()

    def add(self, run: Run, metrics: list[Metric]) -> None:
        with self._lock:
            self._pending[run] += metrics
            if self._timer is None:
                self._timer = threading.Timer(_DELAY_SECONDS, self.flush)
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
                    mlflow.MlflowClient(run.tracking_uri).log_batch(run.run_id, metrics, synchronous=True)


METRICS = _MetricQueue()


@contextmanager
def _without_users_run_id() -> Iterator[None]:
    """The first `start_run` resumes the run of this variable and removes it, which is for the user's own to do."""
    run_id = os.environ.pop("MLFLOW_RUN_ID", None)
    try:
        yield
    finally:
        if run_id is not None:
            os.environ["MLFLOW_RUN_ID"] = run_id


class RunSelector:
    """Picks the run to log to: the user's active run if there is one, or else a run that it starts itself."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._own: Run | None = None
        self._users: tuple[Run, threading.Thread] | None = None

    def run(self) -> Run:
        uri, thread = mlflow.get_tracking_uri(), threading.current_thread()
        if active := mlflow.active_run():
            self._users = Run(uri, active.info.run_id), thread
            return self._users[0]
        # A run is active only in the thread that started it, but the calls of other threads belong to it too.
        if self._users and self._users[1] is not thread:
            return self._users[0]
        self._users = None
        if self._own is None or self._own.tracking_uri != uri:
            # It ends at once, as an open run would be in the way of the user's next. It still takes metrics.
            with _without_users_run_id(), mlflow.start_run(run_name=self._name) as own:
                self._own = Run(uri, own.info.run_id)
        return self._own


@dataclass
class _Entry:
    prefix: str
    has_plan: bool = False
    steps: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class ModelLogger:
    runs: RunSelector
    parameters: dict[str, object]
    plan: Plan | None = None
    prefix: str = ""
    _entries: dict[Run, _Entry] = field(default_factory=dict)

    def write(self, stage: str, metrics: Mapping[str, float]) -> None:
        """Logs the metrics of one call. A run that is new to this model gets its parameters and its plan first."""
        run = self.runs.run()
        entry = self._entries.get(run) or self._entries.setdefault(run, self._first_entry(run))
        if self.plan and not entry.has_plan:
            entry.has_plan = True
            _log_parameters(run, entry.prefix, figures.plan_parameters(self.plan))
            client = mlflow.MlflowClient(run.tracking_uri)
            client.log_text(run.run_id, f"{self.plan.details()}\n", f"{entry.prefix}plan.txt")
            self._send(run, entry.prefix, figures.plan_metrics(self.plan), 0)
        self._send(run, entry.prefix, metrics, entry.steps[stage])
        entry.steps[stage] += 1

    def _first_entry(self, run: Run) -> _Entry:
        # A parameter cannot change, so each further model of a run gets names of its own.
        taken = mlflow.MlflowClient(run.tracking_uri).get_run(run.run_id).data.params
        prefixes = (f"model{number}/" * (number > 1) + self.prefix for number in count(1))
        prefix = next(x for x in prefixes if not any(x + name in taken for name in self.parameters))
        _log_parameters(run, prefix, self.parameters)
        return _Entry(prefix)

    def _send(self, run: Run, prefix: str, metrics: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        METRICS.add(run, [Metric(prefix + name, float(value), now, step) for name, value in metrics.items()])


def _log_parameters(run: Run, prefix: str, parameters: Mapping[str, object]) -> None:
    batch = [Param(prefix + name, str(value)) for name, value in parameters.items()]
    mlflow.MlflowClient(run.tracking_uri).log_batch(run.run_id, params=batch, synchronous=True)
