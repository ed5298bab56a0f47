"""Keeps clients' public keys in a folder of bounded size, and evicts the least recently used to make room."""

import errno
import os
import secrets
import shutil
import tempfile
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hemm_torch.core import HemmError
from hemm_torch.deploy.http.protocol import DIGEST, digest_of, missing_keys, no_storage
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
        self._lock = FileLock(directory / _LOCK, timeout=0, thread_local=False)
        self._claim()
        self._remove_scratch()
        found = [path for path in directory.glob(f"*{_KEYS}") if DIGEST.fullmatch(path.stem)]
        found.sort(key=lambda path: path.stat().st_mtime_ns)
        self._sizes = OrderedDict((path.stem, self._counted_bytes(path)) for path in found)
        self._make_room(0)

    def __contains__(self, digest: str) -> bool:
        if digest in self._sizes and not self._path(digest).exists():
            self.remove(digest)
        return digest in self._sizes

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())

    def close(self) -> None:
        self._remove_scratch()
        self._lock.release(force=True)

    def scratch(self) -> Path:
        """Returns a new path for a request's body, from which `add` can take it without a copy."""
        return self._directory / f"{secrets.token_hex(16)}{_SCRATCH}"

    def discard(self, path: Path) -> None:
        with suppress(OSError):
            path.unlink()

    def size_of(self, path: Path) -> int:
        with suppress(OSError):
            return path.stat().st_size
        return 0

    def make_room_on_disk(self, size: int) -> None:
        """Makes the folder again if it is gone, and evicts keys if its disk is too full for a body of this size."""
        try:
            if (lacking := size - self._free_bytes()) > 0 and not self._evict(lacking):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            raise no_storage(error) from error

    def fault(self, key_bytes: int) -> str | None:
        """Returns why the folder could not take keys of this size, even in place of its own, if it could not."""
        try:
            if self._free_bytes() + self.nbytes < key_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with tempfile.TemporaryFile(dir=self._directory, buffering=0) as probe:
                probe.write(b"\0")
        except OSError as error:
            return str(no_storage(error))
        return None

    def add(self, digest: str, checked: Path) -> bool:
        """Moves a validated file into the store. Returns `False` if keys that are in use leave no room for it."""
        if digest not in self:
            if not self._make_room(size := self._counted_bytes(checked)):
                return False
            checked.replace(self._path(digest))
            self._sizes[digest] = size
        self.discard(checked)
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
            self.discard(self._path(digest))

    def _claim(self) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        self._lock.release(force=True)
        self._lock.acquire()

    def _free_bytes(self) -> int:
        if not (self._directory / _LOCK).exists():
            self._claim()
        return shutil.disk_usage(self._directory).free

    def _remove_scratch(self) -> None:
        for path in self._directory.glob(f"*{_SCRATCH}"):
            self.discard(path)

    def _make_room(self, size: int) -> bool:
        return self._evict(self.nbytes + size - self._capacity)

    def _evict(self, excess: int) -> bool:
        now, evicted = time.monotonic(), []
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
            store = stack.enter_context(closing(KeyStore(path.resolve(), capacity)))
        except Timeout:
            raise HemmError(f"Another server keeps its keys in {path}. Give each its own key_directory.") from None
        except OSError as error:
            raise HemmError(f"{path} cannot hold keys: {error.strerror}. Give another key_directory.") from error
        yield store


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return digest_of(stream)
