"""Sends encrypted calls to one server, and uploads keys whenever the server lacks them."""

import io
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from typing import IO, Any

import httpx

from hemm_torch.client.public_keys import PublicKeys
from hemm_torch.core import HemmError
from hemm_torch.core.forks import renew_now_and_after_forks
from hemm_torch.core.progress import progress
from hemm_torch.deploy import files
from hemm_torch.deploy.http import protocol
from hemm_torch.deploy.http.calls import Call, RemoteJob
from hemm_torch.deploy.http.protocol import Refusal, digest_of, pieces_of, require_secure
from hemm_torch.deploy.http.transport import Transport, Unavailable

_SILENCE_SECONDS = 30.0
_MOST_RECEIVED = 32


class Session:
    def __init__(self, transport: Transport, security: int, retry_seconds: float) -> None:
        self.transport, self._security = transport, security
        self._job = partial(RemoteJob, transport, retry_seconds)
        self._digests: dict[str, str] = {}
        """Maps the id of each set of keys that the server is thought to have to the SHA-256 of its file."""
        renew_now_and_after_forks(self)
        self._limits = self._fetch_limits()

    def renew(self) -> None:
        # Another thread may have held a lock during the fork.
        self._upload_lock, self.client_lock = threading.Lock(), threading.Lock()
        self._received: list[str] = []

    def run(self, keys: PublicKeys, inputs: Any, layer: str | None = None, call: Call | None = None) -> Any:
        """Returns the encrypted results. `call` gets the progress, and may cancel the job."""
        require_secure(keys.evaluator.backend.name, keys.evaluator.parameters, self._security)
        body, key_id, call = files.to_bytes(inputs), keys.evaluator.key_id, call or Call()
        self._require_within("max_request_bytes", len(body), "The request has", "Send a smaller batch.")
        job = self._job(call)

        def send() -> httpx.Response:
            for _ in range(2):
                with self._upload_lock:
                    digest = self._digests[key_id] = self._digests.get(key_id) or self._upload(keys, call)
                received, self._received = self._received[-_MOST_RECEIVED:], []
                headers = {protocol.JOB_HEADER: job.name, protocol.RECEIVED_HEADER: ",".join(received)}
                path, pieces = protocol.RUN.format(digest=digest), _until_cancelled(io.BytesIO(body), 0, call)
                response = self.transport.send("POST", path, pieces, len(body), layer, headers, may_lack=True)
                if response.status_code != HTTPStatus.NOT_FOUND:
                    return response
                self._digests.pop(key_id, None)
            raise Unavailable(f"{self.transport.url} keeps dropping the keys. Raise its max_key_store_bytes.")

        answer = job.result(send).content
        self._received.append(job.name)
        return files.from_bytes(answer, keys, kind="tensors", name=f"The answer of {self.transport.url}")

    def _upload(self, keys: PublicKeys, call: Call) -> str:
        """Uploads the keys if needed and returns their digest. They may be gigabytes, so they go through a file."""
        try:
            with tempfile.TemporaryFile() as spool:
                files.write(keys, spool)
                size, digest = spool.tell(), digest_of(spool)
                with progress("Uploading keys", size, unit="B", unit_scale=True) as bar:
                    job = self._job(call)
                    job.result(partial(self._send_rest, job, spool, size, digest, bar, [0]))
        except OSError as error:
            raise HemmError(f"The keys cannot be staged: {error}. Set TMPDIR to a folder with room.") from error
        return digest

    def _send_rest(
        self, job: RemoteJob, spool: IO[bytes], size: int, digest: str, bar: Any, offsets: list[int]
    ) -> httpx.Response:
        """Sends what the server lacks of the keys. `offsets` gathers how much it had at each try."""
        path = protocol.KEYS.format(digest=digest)
        try:
            if (held := self.transport.send("HEAD", path, may_lack=True)).is_success:
                return held
            offset = min(size, abs(int(held.headers.get(protocol.OFFSET_HEADER, 0))))
        except (Refusal, ValueError):  # The refusal of the upload will say why.
            offset = 0
        if offset > max(offsets):
            job.advanced()
        offsets.append(offset)
        remedy = "Make them from its spec, or raise its max_key_store_bytes."
        self._require_within("max_key_bytes", size, "The keys have", remedy)

        def pieces() -> Iterator[bytes]:
            for piece in _until_cancelled(spool, offset, job.call):
                yield piece
                bar.update(spool.tell() - bar.n)

        headers = {protocol.JOB_HEADER: job.name, protocol.OFFSET_HEADER: str(offset)}
        return self.transport.send("PUT", path, pieces(), size - offset, headers=headers)

    def _require_within(self, limit: str, size: int, subject: str, remedy: str) -> None:
        """Checks a limit before sending, because httpx hears the server's refusal only after it has sent everything."""
        if size > self._limits[limit]:
            self._limits = self._fetch_limits()
        if size > (most := self._limits[limit]):
            raise HemmError(f"{subject} {size:,} bytes, and the limit of {self.transport.url} is {most:,}. {remedy}")

    def _fetch_limits(self) -> dict[str, int]:
        answer = self.transport.send("GET", protocol.LIMITS)
        try:
            limits = answer.json()
            # A server of the first release has no jobs, and is silent until a call ends.
            self.transport.silence_seconds = _SILENCE_SECONDS if "max_job_seconds" in limits else None
            return {name: int(limits[name]) for name in ("max_request_bytes", "max_key_bytes")}
        except (ValueError, LookupError, TypeError, OverflowError):
            raise HemmError(f"{self.transport.url} is not a hemm_torch server. Check the URL.") from None


def _until_cancelled(stream: IO[bytes], start: int, call: Call) -> Iterator[bytes]:
    for piece in pieces_of(stream, start):
        call.stop_if_cancelled()
        yield piece
