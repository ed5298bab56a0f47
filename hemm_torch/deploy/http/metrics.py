"""The server's Prometheus metrics. Their labels are the server's own words, and never a client's."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import psutil
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from hemm_torch.core import machine_bytes
from hemm_torch.deploy.http.jobs import Jobs
from hemm_torch.deploy.http.key_store import KeyStore
from hemm_torch.deploy.http.workers import Pool

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class Metrics:
    def __init__(self, jobs: Jobs, store: KeyStore, pool: Pool) -> None:
        self.registry = registry = CollectorRegistry()
        timer = partial(Histogram, buckets=_BUCKETS, registry=registry)
        self.calls = timer("hemm_call_seconds", "The time that workers took for finished calls.", ["model"])
        self.waits = timer("hemm_wait_seconds", "The time that requests waited for a worker.")
        self.refusals = Counter("hemm_refusals", "Requests that were refused.", ["status"], registry=registry)
        self.stops = Counter("hemm_stopped_jobs", "Jobs that were stopped on a worker.", registry=registry)

        def gauge(name: str, meaning: str, label: str, values: dict[str, Callable[[], float]]) -> None:
            family = Gauge(name, meaning, [label], registry=registry)
            for kind, value in values.items():
                family.labels(kind).set_function(value)

        def queued(state: str) -> int:
            return sum(job.state == state for job in jobs.queued)

        states = {state: partial(queued, state) for state in ("arriving", "waiting", "running")}
        gauge("hemm_queued", "Requests in the queue.", "state", dict(states))
        memory = {"server": lambda: _resident([None]), "workers": lambda: _resident(pool.process_ids)}
        gauge("hemm_memory_bytes", "Resident memory, and its limit.", "of", {**memory, "limit": machine_bytes})
        stored = {"keys": lambda: store.nbytes, "results": lambda: jobs.result_bytes}
        gauge("hemm_stored_bytes", "What the key directory holds.", "of", dict(stored))


def _resident(process_ids: Iterable[int | None]) -> float:
    total = 0
    for process_id in process_ids:
        with suppress(psutil.Error):  # It has just ended.
            total += psutil.Process(process_id).memory_info().rss
    return total
