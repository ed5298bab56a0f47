"""Streams HTTP bodies between the network and files, so that the server's memory does not grow with their size."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hemm_torch.deploy.http.protocol import BINARY, Refusal, busy, no_storage

# A request holds a place in the queue while it travels, so it may neither stall nor trickle.
STALL_SECONDS = 30.0
LEAST_BYTES_A_SECOND = 2**14
# Up to this size, a thread for the file would take longer than reading or writing it.
_SMALL_BYTES = 2**20


def require_size(request: Request, limit: int, remedy: str) -> int:
    """Returns the stated length of a request, which the HTTP parser enforces. It refuses one over `limit`."""
    stated = request.headers.get("content-length")
    if stated is None or "transfer-encoding" in request.headers:
        raise Refusal(HTTPStatus.LENGTH_REQUIRED, "The request does not state its length. Send Content-Length.")
    if int(stated) > limit:
        raise Refusal(413, f"The request has {int(stated):,} bytes, and the limit is {limit:,}. {remedy}")
    return int(stated)


async def receive_into(path: Path, request: Request) -> None:
    """Appends the body of the request to the file at `path`."""
    pieces, deadline = request.stream(), time.monotonic() + STALL_SECONDS
    try:
        with path.open("ab") as stream:
            while piece := await asyncio.wait_for(anext(pieces, b""), min(STALL_SECONDS, deadline - time.monotonic())):
                deadline += len(piece) / LEAST_BYTES_A_SECOND
                if stream.tell() < _SMALL_BYTES:
                    stream.write(piece)
                else:
                    await asyncio.to_thread(stream.write, piece)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The request stopped arriving. Send it again.") from None
    except asyncio.CancelledError:  # uvicorn would answer 500.
        raise busy("The server is shutting down.") from None
    except OSError as error:
        raise no_storage(error) from error


class Answer(Response):
    """A response from a file, which times out if the client does not read it. It calls `after` in any case."""

    def __init__(self, path: Path, size: int, after: Callable[[], None]) -> None:
        super().__init__()
        self._path, self._size, self._after = path, size, after

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(asyncio.TimeoutError):
                seconds = STALL_SECONDS + self._size / LEAST_BYTES_A_SECOND
                await asyncio.wait_for(self._response()(scope, receive, send), seconds)
        finally:
            self._after()

    def _response(self) -> Response:
        if self._size <= _SMALL_BYTES:
            return Response(self._path.read_bytes(), media_type=BINARY)
        response = FileResponse(self._path, media_type=BINARY)
        response.chunk_size = _SMALL_BYTES
        return response
