"""The server's jobs: requests that outlive their connection, and stop when nobody waits for them.

Everything here runs on the event loop.
"""

import asyncio
import logging
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from time import monotonic
from typing import Any

from hemm_torch.deploy.http.key_store import KeyStore
from hemm_torch.deploy.http.protocol import Refusal, busy
from hemm_torch.deploy.http.settings import Settings
from hemm_torch.deploy.http.workers import Worker

# A job whose client has gone stops after the first if another waits for its worker, and else after the second.
YIELD_SECONDS, ABANDONED_SECONDS = 4.0, 30.0
# Small results count as this much, which bounds their number.
_LEAST_BYTES = 2**16

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    keys: str
    """The digest of its client's keys."""
    path: Path
    """Holds its request, and later its result."""
    held: ExitStack = field(default_factory=ExitStack)
    """What it needs until it ends."""
    name: str | None = None
    task: "asyncio.Task[None] | None" = None
    worker: Worker | None = None
    refusal: Refusal | None = None
    started: float = field(default_factory=monotonic)
    seen: float = field(default_factory=monotonic)
    """When its client last asked for it."""
    watchers: int = 0
    nbytes: int | None = None
    """The size of its result, once it has ended."""
    sent: bool = False

    @property
    def state(self) -> str:
        if self.nbytes is not None:
            return "ended"
        return "arriving" if self.task is None else "waiting" if self.worker is None else "running"

    @property
    def unwatched_seconds(self) -> float:
        return 0.0 if self.watchers else monotonic() - self.seen


class Jobs:
    def __init__(self, settings: Settings, store: KeyStore) -> None:
        self._settings, self._store = settings, store
        self.queued: list[Job] = []
        self._ended: list[Job] = []
        self._named: dict[str, Job] = {}
        self.draining = False

    @property
    def result_bytes(self) -> int:
        return sum(max(job.nbytes or 0, _LEAST_BYTES) for job in self._ended)

    @contextmanager
    def arriving(self, keys: str) -> Iterator[Job]:
        """Yields a job with a place in the queue, which it gives back unless it is started."""
        if self.draining:
            raise busy("The server is shutting down.")
        if len(self.queued) >= self._settings.max_queued:
            raise busy(f"The server has its limit of {self._settings.max_queued} requests.")
        self.queued.append(job := Job(keys, self._store.scratch()))
        try:
            yield job
        finally:
            if job.task is None:
                self._end(job)
                self.forget(job)

    def start(self, job: Job, name: str | None, work: Coroutine[Any, Any, None]) -> Job:
        """Starts the work and returns the job, or else the job that has this name already."""
        if name in self._named:
            work.close()
            if self._named[name].keys != job.keys:
                raise Refusal(HTTPStatus.CONFLICT, "A job of other keys has this name. Draw each name at random.")
            return self._named[name]
        job.name, job.task, job.seen = name, asyncio.create_task(work), monotonic()
        job.task.add_done_callback(partial(self._finished, job))
        if name:
            self._named[name] = job
        return job

    def find(self, name: str) -> Job:
        if name not in self._named:
            raise Refusal(HTTPStatus.NOT_FOUND, "The server has no such job, or it has expired. Send it again.")
        return self._named[name]

    def received(self, names: Iterable[str]) -> None:
        for name in self._named.keys() & set(names):
            self.forget(self._named[name])

    def forget(self, job: Job) -> None:
        """Stops the job if it has not ended, and drops its result."""
        self._named.pop(job.name or "", None)
        job.name = None
        self._stop(job, Refusal(HTTPStatus.GONE, "The job was cancelled. Send it again."))
        if job in self._ended and not job.watchers:
            self._ended.remove(job)
            self._store.discard(job.path)

    def sweep(self) -> None:
        """Stops the jobs that nobody waits for or that take too long, and drops the results that have expired."""
        settings = self._settings
        is_wanted = any(job.state == "waiting" and job.unwatched_seconds < YIELD_SECONDS for job in self.queued)
        for job in (job for job in self.queued if job.task):
            if job.unwatched_seconds > (YIELD_SECONDS if is_wanted or self.draining else ABANDONED_SECONDS):
                self.forget(job)
            elif monotonic() - job.started > settings.max_job_seconds:
                limit = f"The job took longer than the server's limit of {settings.max_job_seconds:,} s."
                self._stop(job, Refusal(HTTPStatus.GONE, f"{limit} Send a smaller batch."))
        excess = self.result_bytes - settings.max_result_bytes
        for job in sorted(self._ended, key=lambda job: not job.sent):
            expired = not job.name or job.unwatched_seconds > settings.max_result_seconds
            # A client that is between two requests for its result must find it.
            if expired or (excess > 0 and (job.sent or job.unwatched_seconds > YIELD_SECONDS)):
                excess -= max(job.nbytes or 0, _LEAST_BYTES)
                self.forget(job)

    @property
    def is_idle(self) -> bool:
        """Whether no client waits for a job, or is about to fetch its result."""
        awaited = (job.watchers or (not job.sent and job.unwatched_seconds < YIELD_SECONDS) for job in self._ended)
        return not (self.queued or any(awaited))

    async def close(self) -> None:
        """Stops all jobs, whose clients may send them again."""
        for job in self.queued:
            self._stop(job, busy("The server is shutting down."))
        await asyncio.gather(*(job.task for job in self.queued if job.task), return_exceptions=True)

    def _stop(self, job: Job, refusal: Refusal) -> None:
        if job.task and not job.task.done() and not job.refusal:
            job.refusal = refusal
            job.task.cancel()

    def _finished(self, job: Job, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, Refusal):
                _log.error("A job failed.", exc_info=error)
                error = Refusal(500, f"The server failed with {type(error).__name__}. Its log says more.")
            job.refusal = job.refusal or error
        self._end(job)

    def _end(self, job: Job) -> None:
        job.held.close()
        if job.refusal:
            self._store.discard(job.path)
        job.nbytes, job.worker = self._store.size_of(job.path), None
        self.queued.remove(job)
        self._ended.append(job)
