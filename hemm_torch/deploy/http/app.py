"""The server's routes. They run on the event loop, and leave all parsing and computing to the workers."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from hemm_torch.deploy.http import protocol
from hemm_torch.deploy.http.bodies import Answer, receive_into, require_size
from hemm_torch.deploy.http.key_store import KeyStore
from hemm_torch.deploy.http.protocol import Refusal
from hemm_torch.deploy.http.service import Service
from hemm_torch.deploy.http.settings import Settings
from hemm_torch.deploy.http.workers import Pool

_WAIT_FOR_ROOM_SECONDS = 15


def create_app(spec: bytes, max_key_bytes: int, settings: Settings, store: KeyStore, pool: Pool) -> FastAPI:
    queued: set[Path] = set()

    async def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if settings.token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), settings.token.encode())
        ):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "The token is missing or wrong. Give the server's token.")

    async def queue_slot() -> AsyncIterator[Path]:
        """Holds a place in the queue until the answer is sent, and yields a scratch file for request and answer."""
        if len(queued) >= settings.max_queued:
            raise _busy(f"The server has its limit of {settings.max_queued} requests.")
        with store.scratch() as path:
            queued.add(path)
            try:
                yield path
            finally:
                queued.remove(path)

    async def in_turn(request: Request, method: Callable[..., None], *args: Any) -> None:
        async with pool.lent() as worker:
            if await request.is_disconnected():
                raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The client left before its turn. Send the request again.")
            await worker.perform(method, *args)

    app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refused})
    guarded = APIRouter(dependencies=[Depends(authorize)])

    @app.get(protocol.HEALTH)
    async def health() -> dict[str, Any]:
        return {"status": "ok", "queued": len(queued)}

    @guarded.get(protocol.SPEC)
    async def get_spec() -> Response:
        return Response(spec, media_type=protocol.BINARY)

    @guarded.get(protocol.LIMITS)
    async def get_limits() -> dict[str, int]:
        return {"max_request_bytes": settings.max_request_bytes, "max_key_bytes": max_key_bytes}

    @guarded.head(protocol.KEYS)
    async def has_keys(digest: str) -> Response:
        return Response(status_code=HTTPStatus.NO_CONTENT if digest in store else HTTPStatus.NOT_FOUND)

    @guarded.put(protocol.KEYS)
    async def put_keys(digest: str, request: Request, path: Annotated[Path, Depends(queue_slot)]) -> Response:
        require_size(request, max_key_bytes, "Make the keys from this server's spec.")
        if await receive_into(path, request) != digest:
            raise Refusal(HTTPStatus.BAD_REQUEST, "The path does not end in the body's SHA-256. Send the keys again.")
        await in_turn(request, Service.check_keys, digest, path)
        deadline = time.monotonic() + _WAIT_FOR_ROOM_SECONDS
        while not store.add(digest, path):
            if time.monotonic() > deadline:
                raise _busy("The server's key store is full of keys that are in use.")
            await asyncio.sleep(0.01)
        return Response(status_code=HTTPStatus.NO_CONTENT)

    @guarded.post(protocol.RUN)
    async def run(
        digest: str, request: Request, path: Annotated[Path, Depends(queue_slot)], layer: str | None = None
    ) -> Response:
        require_size(request, settings.max_request_bytes, "Send a smaller batch.")
        with store.using(digest) as keys:
            await receive_into(path, request)
            try:
                await in_turn(request, Service.run, digest, keys, layer, path)
            except Refusal as refusal:
                if refusal.status == HTTPStatus.NOT_FOUND:
                    store.remove(digest)
                raise
        return Answer(path)

    app.include_router(guarded)
    return app


def _busy(cause: str) -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"{cause} Try again later.")


async def _refused(_: Request, refusal: Refusal) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(refusal.status)
    # A message may quote a request, whose text need not be valid Unicode.
    detail = str(refusal)[:2000].encode(errors="replace").decode()
    return JSONResponse({"detail": detail}, refusal.status, headers)
