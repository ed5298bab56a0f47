"""A file's frames: a JSON document, the blocks of bytes that it refers to, and lists of keys or ciphertexts."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from hemm_torch.core import HemmError, InvalidIR
from hemm_torch.formats.container import (
    KINDS,
    VERSION,
    FileError,
    FrameReader,
    FrameWriter,
    Malformed,
    Sink,
    Source,
    require,
)
from hemm_torch.kernels.matmul.blas.problem import NoPrimes

CREDIT = {1: 2**26, 2: 2**30}
"""By format, the bytes that a file may unpack to beyond its own. A writer past this stores arrays in full."""

# What the constructors and the native readers raise for values that do not fit together.
_MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Writer:
    """Gathers what the codecs produce beside the document."""

    def __init__(self, kind: str) -> None:
        # All but models stays in format 1 unless it needs a newer field, so that older clients read it.
        self.kind, self.version = kind, VERSION if kind == "model" else 1
        self.credit = CREDIT[self.version]
        self.shared: defaultdict[Hashable, dict[int, tuple[int, Any]]] = defaultdict(dict)
        self.lists: list[Iterable[bytes]] = []
        """The lists of keys and ciphertexts. They are lazy, and in the order in which they will be read."""
        self._blocks: list[bytes] = []
        self._numbers: dict[bytes, int] = {}

    def affords(self, size: int) -> bool:
        if affordable := size <= self.credit:
            self.credit -= size
        return affordable

    def block(self, data: bytes) -> int:
        if data not in self._numbers or not self.affords(len(data)):
            self._numbers[data] = len(self._blocks)
            self._blocks.append(data)
        return self._numbers[data]

    def write(self, sink: Sink, document: Any) -> None:
        frames = FrameWriter(sink, self.kind, self.version)
        frames.frame(json.dumps(document, separators=(",", ":"), allow_nan=False).encode())
        for items in (self._blocks, *self.lists):
            frames.items(items)


class Reader:
    def __init__(self, frames: FrameReader) -> None:
        self.frames, self.credit = frames, CREDIT[frames.version if frames.kind == "model" else 1]
        self.shared: defaultdict[Hashable, list[Any]] = defaultdict(list)
        self.document = json.loads(frames.frame().decode(), parse_constant=_refuse_constant)
        self._blocks = list(frames.items())
        self._used: set[int] = set()

    def spend(self, size: int) -> None:
        require(size <= self.credit, "it unpacks to far more than it holds")
        self.credit -= size

    def block(self, number: object) -> bytes:
        if type(number) is not int or not 0 <= number < len(self._blocks):
            raise Malformed("it refers to a block that is not there")
        if number in self._used:
            self.spend(len(self._blocks[number]))
        self._used.add(number)
        return self._blocks[number]


@contextmanager
def reading(source: Source, size: int, name: str, kinds: Iterable[str]) -> Iterator[Reader]:
    """Turns whatever goes wrong within into a refusal that names the file."""
    remedy = "Save it again; if a later release wrote it, upgrade hemm-torch."
    try:
        frames = FrameReader(source, size, name)
        if frames.kind not in kinds:
            raise _wrong_kind(name, frames.kind, kinds)
        yield Reader(frames)
        frames.finish()
    except FileError:
        raise
    except HemmError as error:
        raise FileError(f"{name}: {error}") from error
    except Malformed as error:
        place = f" at {'.'.join(reversed(error.place))}" if error.place else ""
        raise FileError(f"{name} is malformed{place}: {error}. {remedy}") from None
    except (InvalidIR, NoPrimes, *_MISFITS) as error:
        raise FileError(f"{name} is malformed: {str(error)[:200] or type(error).__name__}. {remedy}") from error


def _wrong_kind(name: str, found: str, kinds: Iterable[str]) -> FileError:
    if found == "secret":
        return FileError(f"{name} holds a secret key. Keep it with the client, and open it with Client.load_secret.")
    wanted = " or ".join(KINDS[kind] for kind in kinds)
    return FileError(f"{name} holds {KINDS[found]}, not {wanted}. Give one that holds {wanted}.")


def _refuse_constant(name: str) -> NoReturn:
    raise Malformed(f"{name} is not JSON")
