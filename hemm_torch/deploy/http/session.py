"""Sends encrypted calls to one server. It uploads keys when the server lacks them, and retries across a restart."""

import hashlib
import io
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from typing import IO, Any

from hemm_torch.client.public_keys import PublicKeys
from hemm_torch.core import HemmError
from hemm_torch.core.forks import renew_now_and_after_forks
from hemm_torch.deploy import files
from hemm_torch.deploy.http import protocol
from hemm_torch.deploy.http.protocol import Refusal, require_secure
from hemm_torch.deploy.http.transport import Transport, Unavailable

_PIECE_BYTES = 2**20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0


class Session:
    def __init__(self, transport: Transport, security: int, retry_seconds: float) -> None:
        self.transport, self._security, self._retry_seconds = transport, security, retry_seconds
        self._digests: dict[str, str] = {}
        """Maps the id of each set of keys that the server is thought to have to the SHA-256 of its file."""
        renew_now_and_after_forks(self)
        self._limits = self._fetch_limits()

    def renew(self) -> None:
        # Another thread may have held a lock during the fork.
        self._upload_lock, self.client_lock = threading.Lock(), threading.Lock()

    def run(self, keys: PublicKeys, inputs: Any, layer: str | None = None) -> Any:
        require_secure(keys.evaluator.backend.name, keys.evaluator.parameters, self._security)
        answer = self._with_retries(keys, files.to_bytes(inputs), layer)
        return files.from_bytes(answer, keys, kind="tensors", name=f"The answer of {self.transport.url}")

    def _attempt(self, keys: PublicKeys, body: bytes, layer: str | None) -> bytes:
        self._require_within("max_request_bytes", len(body), "The request has", "Send a smaller batch.")
        key_id = keys.evaluator.key_id
        for _ in range(2):
            with self._upload_lock:
                digest = self._digests[key_id] = self._digests.get(key_id) or self._upload(keys)
            try:
                path = protocol.RUN.format(digest=digest)
                return self.transport.send("POST", path, _pieces(io.BytesIO(body)), len(body), layer)
            except Refusal as refusal:
                if refusal.status != HTTPStatus.NOT_FOUND:
                    raise
                self._digests.pop(key_id, None)
        raise Unavailable(f"{self.transport.url} keeps dropping the keys. Raise its max_key_store_bytes.")

    def _upload(self, keys: PublicKeys) -> str:
        """Uploads the keys if needed and returns their digest. They may be gigabytes, so they go through a file."""
        try:
            with tempfile.TemporaryFile() as spool:
                files.write(keys, spool)
                size, digest = spool.tell(), hashlib.sha256()
                for piece in _pieces(spool):
                    digest.update(piece)
                if not self._has(path := protocol.KEYS.format(digest=digest.hexdigest())):
                    remedy = "Make them from its spec, or raise its max_key_store_bytes."
                    self._require_within("max_key_bytes", size, "The keys have", remedy)
                    self.transport.send("PUT", path, _pieces(spool), size)
        except OSError as error:
            raise HemmError(f"The keys cannot be staged: {error}. Set TMPDIR to a folder with room.") from error
        return digest.hexdigest()

    def _has(self, path: str) -> bool:
        """Whether the server has these keys. Any refusal counts as no, since that of the upload will say why."""
        try:
            self.transport.send("HEAD", path)
        except Refusal:
            return False
        return True

    def _require_within(self, limit: str, size: int, subject: str, remedy: str) -> None:
        """Checks a limit before sending, because httpx hears the server's refusal only after it has sent everything."""
        if size > self._limits[limit]:
            self._limits = self._fetch_limits()
        if size > (most := self._limits[limit]):
            raise HemmError(f"{subject} {size:,} bytes, and the limit of {self.transport.url} is {most:,}. {remedy}")

    def _fetch_limits(self) -> dict[str, int]:
        answer = self.transport.send("GET", protocol.LIMITS)
        try:
            return {name: int(json.loads(answer)[name]) for name in ("max_request_bytes", "max_key_bytes")}
        except (ValueError, LookupError, TypeError, OverflowError):
            raise HemmError(f"{self.transport.url} is not a hemm_torch server. Check the URL.") from None

    def _with_retries(self, keys: PublicKeys, body: bytes, layer: str | None) -> bytes:
        """Repeats the call, with growing pauses, while the server is unavailable. Resending ciphertexts is harmless."""
        deadline, pause = None, _FIRST_PAUSE
        while True:
            try:
                return self._attempt(keys, body, layer)
            except Unavailable:
                deadline = deadline or time.monotonic() + self._retry_seconds
                if (left := deadline - time.monotonic()) <= 0:
                    raise
            # Clients that were refused together must not return together.
            time.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
            pause = min(2 * pause, _LONGEST_PAUSE)


def _pieces(stream: IO[bytes]) -> Iterator[bytes]:
    """Reads a stream from its start in small pieces, as httpx copies the rest of a piece after each partial write."""
    stream.seek(0)
    return iter(partial(stream.read, _PIECE_BYTES), b"")
