"""The container: a preamble, then frames of bytes with checksums."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from hemm_torch.core import HemmError

VERSION = 2
KINDS = {
    "model": "a model",
    "spec": "a spec",
    "keys": "public keys",
    "tensors": "tensors",
    "secret": "a secret key",
}

_MAGIC = b"\x89HEMM\r\n\x1a"
# No version may change the preamble: it is how an older release recognizes a newer file.
_PREAMBLE = struct.Struct("<8sI8s")
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_RUN_BYTES = 2**24
_AGAIN = "Copy or send it again."


class Sink(Protocol):
    def write(self, data: bytes, /) -> object: ...


class Source(Protocol):
    def read(self, size: int, /) -> bytes: ...


class FileError(HemmError):
    """Its message names the file already."""


class Malformed(Exception):
    """The checksums hold, but the contents break the format."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.place: list[str] = []
        """The names of the fields around it, from the innermost."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Malformed(cause)


class FrameWriter:
    def __init__(self, sink: Sink, kind: str, version: int) -> None:
        self._sink, self._checksum = sink, 0
        self._checked(_PREAMBLE.pack(_MAGIC, version, kind.encode()))

    def frame(self, data: bytes) -> None:
        self._checked(_LENGTH.pack(len(data)))
        self._checked(data)

    def items(self, items: Iterable[bytes]) -> None:
        """Writes a list of any length in runs, so that neither side holds all of it as bytes."""
        run: list[bytes] = []
        size = 0
        for item in items:
            if run and size + len(item) > _RUN_BYTES:
                self._run(run)
                run, size = [], 0
            run.append(item)
            size += len(item)
        if run:
            self._run(run)
        self.frame(b"")

    def _run(self, run: Sequence[bytes]) -> None:
        self.frame(np.array([len(item) for item in run], "<u8").tobytes())
        self.frame(b"".join(run))

    def _checked(self, data: bytes) -> None:
        # Each checksum goes on from the one before, so frames cannot be dropped or swapped.
        self._checksum = zlib.crc32(data, self._checksum)
        self._sink.write(data)
        self._sink.write(_CHECKSUM.pack(self._checksum))


class FrameReader:
    """Gives out no byte before its checksum holds, and allocates no more than the file has left."""

    def __init__(self, source: Source, size: int, name: str) -> None:
        self.name, self.remaining = name, size
        self._source, self._checksum = source, 0
        start = self._take(min(size, len(_MAGIC)))
        if not start or not _MAGIC.startswith(start):
            what = "is not a file of hemm_torch" if start else "is empty"
            raise FileError(f"{name} {what}. Give what hemm.save wrote.")
        _, self.version, kind = _PREAMBLE.unpack(self._verified(start + self._take(_PREAMBLE.size - len(start))))
        if self.version > VERSION:
            raise FileError(
                f"{name} has the newer format {self.version}, and this release reads up to {VERSION}. "
                "Upgrade hemm-torch."
            )
        self.kind: str = kind.rstrip(b"\0").decode("latin-1")
        require(self.version > 0 and self.kind in KINDS, "it is of no known kind")

    def frame(self) -> bytes:
        (length,) = _LENGTH.unpack(self._verified(self._take(_LENGTH.size)))
        return self._verified(self._take(length))

    def runs(self) -> Iterator[list[bytes]]:
        """Yields the runs of one list. They must be read to the end before the next."""
        while table := self.frame():
            require(len(table) % 8 == 0, "a table of sizes is cut short")
            sizes, data, start = np.frombuffer(table, "<u8").tolist(), self.frame(), 0
            require(sum(sizes) == len(data) and all(sizes), "a table of sizes does not match its data")
            yield [data[start : (start := start + size)] for size in sizes]

    def items(self) -> Iterator[bytes]:
        return (item for run in self.runs() for item in run)

    def finish(self) -> None:
        if self.remaining:
            raise FileError(f"{self.name} is corrupt: {self.remaining:,} bytes follow its end. {_AGAIN}")

    def _take(self, count: int) -> bytes:
        if count > self.remaining or len(data := self._source.read(count)) < count:
            raise FileError(f"{self.name} is truncated. {_AGAIN}")
        self.remaining -= count
        return data

    def _verified(self, data: bytes) -> bytes:
        self._checksum = zlib.crc32(data, self._checksum)
        if self._take(_CHECKSUM.size) != _CHECKSUM.pack(self._checksum):
            raise FileError(f"{self.name} is corrupt: a checksum does not match. {_AGAIN}")
        return data


def holds_secret(start: bytes) -> bool:
    """Tells by the first bytes of a file whether it holds a secret key."""
    return start.startswith(_MAGIC) and start[: _PREAMBLE.size].endswith(b"secret\0\0")
