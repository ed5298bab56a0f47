"""Keeps what has arrived of a broken upload of keys, so that its client sends only the rest."""

import asyncio
from collections import Counter
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from time import monotonic

from fastapi import Request

from hemm_torch.deploy.http.bodies import receive_into, require_size
from hemm_torch.deploy.http.key_store import KeyStore
from hemm_torch.deploy.http.protocol import OFFSET_HEADER, Refusal
from hemm_torch.deploy.http.settings import Settings

_MOST_PARTS = 8
# A client may see a connection break before the server does.
_SETTLING_SECONDS = 3.0


class Uploads:
    def __init__(self, store: KeyStore, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._parts: dict[str, tuple[Path, asyncio.TimerHandle]] = {}
        self._arriving: Counter[str] = Counter()

    async def offset(self, digest: str) -> int:
        """Returns how many bytes of these keys the server has."""
        deadline = monotonic() + _SETTLING_SECONDS
        while digest in self._arriving and monotonic() < deadline:
            await asyncio.sleep(0.01)
        return self._size(digest)

    async def receive(self, digest: str, path: Path, request: Request, limit: int) -> None:
        """Writes the keys to `path`: the part that the server has, if the request goes on from there, and the body."""
        offset = request.headers.get(OFFSET_HEADER, "0")
        if offset not in ("0", str(self._size(digest))):
            raise Refusal(HTTPStatus.CONFLICT, "The server has another part of these keys. Ask it where to go on.")
        size = require_size(request, limit - int(offset), "Make the keys from this server's spec.")
        self._store.make_room_on_disk(size)
        if int(offset):
            self._parts[digest][0].replace(path)
        self._drop(digest)
        self._arriving += Counter([digest])
        try:
            await receive_into(path, request)
        except Refusal as refusal:
            if refusal.status == HTTPStatus.REQUEST_TIMEOUT and self._store.size_of(path):
                self._keep(digest, path)
            raise
        finally:
            self._arriving -= Counter([digest])

    def _size(self, digest: str) -> int:
        return self._store.size_of(self._parts[digest][0]) if digest in self._parts else 0

    def _keep(self, digest: str, path: Path) -> None:
        self._drop(digest)
        expiry = asyncio.get_running_loop().call_later(self._settings.max_result_seconds, self._drop, digest)
        with suppress(OSError):
            self._parts[digest] = path.replace(self._store.scratch()), expiry
        while len(self._parts) > _MOST_PARTS or sum(map(self._size, self._parts)) > self._settings.max_key_store_bytes:
            self._drop(next(iter(self._parts)))

    def _drop(self, digest: str) -> None:
        if part := self._parts.pop(digest, None):
            self._store.discard(part[0])
            part[1].cancel()
