"""Keeps clients' public keys in a folder of bounded size, and evicts the least recently used to make room."""

import os
import secrets
import tempfile
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hemm_torch.core import HemmError
from hemm_torch.deploy.http.protocol import DIGEST, missing_keys
from hemm_torch.formats.disk import FilePath

_KEYS, _SCRATCH, _LOCK = ".keys", ".hemm-request", ".hemm-lock"
# Tiny keys count as this much, which bounds the number of files.
_LEAST_BYTES = 2**16
# New keys wait this long for their first request. Otherwise clients of a full store could evict each other for ever.
_FRESH_SECONDS = 5


class KeyStore:
    """Stores files of keys by their SHA-256. It is not thread-safe, and touches only files that it has named itself."""

    def __init__(self, directory: Path, capacity: int) -> None:
        self._directory, self._capacity = directory, capacity
        self._users: Counter[str] = Counter()
        self._fresh_until: dict[str, float] = {}
        for abandoned in directory.glob(f"*{_SCRATCH}"):
            abandoned.unlink()
        found = [path for path in directory.glob(f"*{_KEYS}") if DIGEST.fullmatch(path.stem)]
        found.sort(key=lambda path: path.stat().st_mtime_ns)
        self._sizes = OrderedDict((path.stem, self._counted_bytes(path)) for path in found)
        self._make_room(0)

    def __contains__(self, digest: str) -> bool:
        return digest in self._sizes

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary path for a request's body, from which `add` can take it without a copy."""
        path = self._directory / f"{secrets.token_hex(16)}{_SCRATCH}"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def add(self, digest: str, checked: Path) -> bool:
        """Moves a validated file into the store. Returns `False` if keys that are in use leave no room for it."""
        if digest not in self:
            if not self._make_room(size := self._counted_bytes(checked)):
                return False
            checked.replace(self._path(digest))
            self._sizes[digest] = size
        self._fresh_until[digest] = time.monotonic() + _FRESH_SECONDS
        return True

    @contextmanager
    def using(self, digest: str) -> Iterator[Path]:
        """Yields the path of these keys, and keeps them from being evicted meanwhile."""
        if digest not in self:
            raise missing_keys()
        self._sizes.move_to_end(digest)
        self._fresh_until.pop(digest, None)
        with suppress(FileNotFoundError):
            os.utime(self._path(digest))  # so that the order of use outlasts a restart
        self._users += Counter([digest])
        try:
            yield self._path(digest)
        finally:
            self._users -= Counter([digest])

    def remove(self, digest: str) -> None:
        if self._sizes.pop(digest, None):
            self._fresh_until.pop(digest, None)
            self._path(digest).unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        excess, now, evicted = sum(self._sizes.values()) + size - self._capacity, time.monotonic(), []
        for digest, held in self._sizes.items():
            if excess > 0 and digest not in self._users and self._fresh_until.get(digest, now) <= now:
                evicted.append(digest)
                excess -= held
        if excess > 0:
            return False
        for digest in evicted:
            self.remove(digest)
        return True

    def _counted_bytes(self, path: Path) -> int:
        return max(path.stat().st_size, min(_LEAST_BYTES, self._capacity))

    def _path(self, digest: str) -> Path:
        return self._directory / f"{digest}{_KEYS}"


@contextmanager
def opened_store(directory: FilePath | None, capacity: int) -> Iterator[KeyStore]:
    with ExitStack() as stack:
        path = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="hemm-")) if directory is None else directory
        )
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / _LOCK, timeout=0))
            store = KeyStore(path.resolve(), capacity)
        except Timeout:
            raise HemmError(f"Another server keeps its keys in {path}. Give each its own key_directory.") from None
        except OSError as error:
            raise HemmError(f"{path} cannot hold keys: {error.strerror}. Give another key_directory.") from error
        yield store
