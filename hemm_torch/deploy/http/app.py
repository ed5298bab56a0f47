"""The server's routes. They run on the event loop, and leave all parsing and computing to the workers."""

import asyncio
import hmac
import time
from collections.abc import Callable, Coroutine
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from hemm_torch.deploy.http import protocol
from hemm_torch.deploy.http.bodies import Answer, receive_into, require_size
from hemm_torch.deploy.http.jobs import Job, Jobs
from hemm_torch.deploy.http.key_store import KeyStore, file_digest
from hemm_torch.deploy.http.metrics import Metrics
from hemm_torch.deploy.http.protocol import Refusal, busy
from hemm_torch.deploy.http.service import Service
from hemm_torch.deploy.http.settings import Settings
from hemm_torch.deploy.http.uploads import Uploads
from hemm_torch.deploy.http.workers import Pool

_WAIT_FOR_ROOM_SECONDS = 15


def create_app(spec: bytes, key_bytes: int, settings: Settings, store: KeyStore, pool: Pool, jobs: Jobs) -> FastAPI:
    """`key_bytes` is the predicted size of one client's keys."""
    metrics, uploads = Metrics(jobs, store, pool), Uploads(store, settings)
    # A file of keys holds their spec too, and the prediction is not exact.
    max_key_bytes = min(2 * (key_bytes + len(spec)) + 2**20, settings.max_key_store_bytes)

    async def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if settings.token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), settings.token.encode())
        ):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "The token is missing or wrong. Give the server's token.")

    async def refused(_: Request, refusal: Refusal) -> Response:
        metrics.refusals.labels(int(refusal.status)).inc()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(refusal.status)
        # A message may quote a request, whose text need not be valid Unicode.
        detail = str(refusal)[:2000].encode(errors="replace").decode()
        return JSONResponse({"detail": detail}, refusal.status, headers)

    async def in_turn(job: Job, method: Callable[..., None], *args: Any) -> float:
        """Runs a method of `Service` on the next free worker, and returns the seconds that it took."""
        queued = time.monotonic()
        async with pool.lent() as job.worker:
            metrics.waits.observe((start := time.monotonic()) - queued)
            with metrics.stops.count_exceptions(asyncio.CancelledError):
                await job.worker.perform(method, *args)
        return time.monotonic() - start

    async def store_keys(job: Job) -> None:
        if await asyncio.to_thread(file_digest, job.path) != job.keys:
            raise Refusal(HTTPStatus.BAD_REQUEST, "The path does not end in the body's SHA-256. Send the keys again.")
        await in_turn(job, Service.check_keys, job.keys, job.path)
        deadline = time.monotonic() + _WAIT_FOR_ROOM_SECONDS
        while not store.add(job.keys, job.path):
            if time.monotonic() > deadline:
                raise busy("The server's key store is full of keys that are in use.")
            await asyncio.sleep(0.01)

    async def compute(job: Job, keys: Path, layer: str | None) -> None:
        try:
            seconds = await in_turn(job, Service.run, job.keys, keys, layer, job.path)
        except Refusal as refusal:
            if refusal.status == HTTPStatus.NOT_FOUND:
                store.remove(job.keys)
            raise
        metrics.calls.labels(layer or "model").observe(seconds)

    def started(job: Job, request: Request, work: Callable[[Job], Coroutine[Any, Any, None]]) -> Job:
        name = request.headers.get(protocol.JOB_HEADER)
        if name is not None and not protocol.DIGEST.fullmatch(name):
            raise Refusal(HTTPStatus.BAD_REQUEST, "A job's name has 64 hexadecimal digits. Draw them at random.")
        return jobs.start(job, name, work(job))

    app = FastAPI(openapi_url=None, exception_handlers={Refusal: refused})
    guarded = APIRouter(dependencies=[Depends(authorize)])

    @app.get(protocol.HEALTH)
    async def health() -> Response:
        fault = "The server is shutting down." if jobs.draining else store.fault(key_bytes)
        body = {"status": "unavailable" if fault else "ok", "queued": len(jobs.queued)}
        return JSONResponse({**body, "detail": fault}, HTTPStatus.SERVICE_UNAVAILABLE) if fault else JSONResponse(body)

    @guarded.get(protocol.METRICS)
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get(protocol.SPEC)
    async def get_spec() -> Response:
        return Response(spec, media_type=protocol.BINARY)

    @guarded.get(protocol.LIMITS)
    async def get_limits() -> dict[str, int]:
        names = ("max_request_bytes", "max_job_seconds", "max_result_seconds")
        return {name: getattr(settings, name) for name in names} | {"max_key_bytes": max_key_bytes}

    @guarded.head(protocol.KEYS)
    async def has_keys(digest: str) -> Response:
        if digest in store:
            return Response(status_code=HTTPStatus.NO_CONTENT)
        offset = {protocol.OFFSET_HEADER: str(await uploads.offset(digest))}
        return Response(status_code=HTTPStatus.NOT_FOUND, headers=offset)

    @guarded.put(protocol.KEYS)
    async def put_keys(digest: str, request: Request) -> Response:
        with jobs.arriving(digest) as job:
            await uploads.receive(digest, job.path, request, max_key_bytes)
            job = started(job, request, store_keys)
        return await _reply(jobs, job, request)

    @guarded.post(protocol.RUN)
    async def run(digest: str, request: Request, layer: str | None = None) -> Response:
        jobs.received(request.headers.get(protocol.RECEIVED_HEADER, "").split(","))
        with jobs.arriving(digest) as job:
            size = require_size(request, settings.max_request_bytes, "Send a smaller batch.")
            keys = job.held.enter_context(store.using(digest))
            store.make_room_on_disk(size)
            await receive_into(job.path, request)
            job = started(job, request, partial(compute, keys=keys, layer=layer))
        return await _reply(jobs, job, request)

    @guarded.get(protocol.JOB)
    async def get_job(name: str, request: Request) -> Response:
        return await _reply(jobs, jobs.find(name), request)

    @guarded.delete(protocol.JOB)
    async def delete_job(name: str) -> Response:
        jobs.forget(jobs.find(name))
        return Response(status_code=HTTPStatus.NO_CONTENT)

    app.include_router(guarded)
    return app


async def _reply(jobs: Jobs, job: Job, request: Request) -> Response:
    """Answers with the job's result, or soon with its progress. A job without a name ends with its connection."""
    assert job.task
    named, job.watchers = bool(job.name), job.watchers + 1

    def leave() -> None:
        job.watchers, job.seen, job.sent = job.watchers - 1, time.monotonic(), job.state == "ended"
        # A refusal is told once, so that the same job may be sent again.
        if not named or (job.sent and not job.nbytes):
            jobs.forget(job)

    try:
        await asyncio.wait([job.task], timeout=protocol.POLL_SECONDS)
        while not (named or job.task.done() or await request.is_disconnected()):
            await asyncio.wait([job.task], timeout=protocol.POLL_SECONDS / 4)
        if job.task.done() and job.nbytes is None:  # Its own callback has yet to run.
            await asyncio.sleep(0)
    except BaseException:
        leave()
        raise
    if job.nbytes:
        return Answer(job.path, job.nbytes, leave)
    leave()
    if job.state != "ended":
        progress = job.worker.progress if job.worker else 0.0
        return JSONResponse({"state": job.state, "progress": progress}, HTTPStatus.ACCEPTED)
    if job.refusal:
        raise job.refusal
    return Response(status_code=HTTPStatus.NO_CONTENT)
