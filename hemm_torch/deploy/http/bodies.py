"""Streams HTTP bodies between the network and files, so that the server's memory does not grow with their size."""

import asyncio
import hashlib
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from fastapi import Request
from fastapi.responses import FileResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hemm_torch.deploy.http.protocol import BINARY, Refusal

# A request holds a place in the queue while it travels, so it may neither stall nor trickle.
STALL_SECONDS = 30.0
LEAST_BYTES_A_SECOND = 2**14


def require_size(request: Request, limit: int, remedy: str) -> None:
    """Refuses a request whose stated length is missing or over `limit`. The HTTP parser enforces that length."""
    stated = request.headers.get("content-length")
    if stated is None or "transfer-encoding" in request.headers:
        raise Refusal(HTTPStatus.LENGTH_REQUIRED, "The request does not state its length. Send Content-Length.")
    if int(stated) > limit:
        raise Refusal(413, f"The request has {int(stated):,} bytes, and the limit is {limit:,}. {remedy}")


async def receive_into(path: Path, request: Request) -> str:
    """Writes the body of the request to `path`, and returns its SHA-256 in hexadecimal."""
    digest, pieces, deadline = hashlib.sha256(), request.stream(), time.monotonic() + STALL_SECONDS
    try:
        with path.open("wb") as stream:
            while piece := await asyncio.wait_for(anext(pieces, b""), min(STALL_SECONDS, deadline - time.monotonic())):
                deadline += len(piece) / LEAST_BYTES_A_SECOND
                digest.update(piece)
                await asyncio.to_thread(stream.write, piece)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "The request stopped arriving. Send it again.") from None
    except OSError as error:
        raise Refusal(
            HTTPStatus.INSUFFICIENT_STORAGE, f"The server cannot store the request: {error.strerror}. Tell its owner."
        ) from error
    return digest.hexdigest()


class Answer(FileResponse):
    """A response from a file, which times out if the client does not read it."""

    chunk_size = 2**20

    def __init__(self, path: Path) -> None:
        status = path.stat()
        super().__init__(path, media_type=BINARY, stat_result=status)
        self._seconds = STALL_SECONDS + status.st_size / LEAST_BYTES_A_SECOND

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(super().__call__(scope, receive, send), self._seconds)
