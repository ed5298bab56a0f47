"""Opens and creates files on disk. Writes are atomic, so a file appears whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from hemm_torch.core import HemmError
from hemm_torch.formats.container import FileError, holds_secret
from hemm_torch.formats.document import Reader, reading

FilePath: TypeAlias = str | os.PathLike[str]


@contextmanager
def opened(path: FilePath, kinds: Iterable[str]) -> Iterator[Reader]:
    file = _as_path(path)
    try:
        if not stat.S_ISREG(file.stat().st_mode):
            raise FileError(f"{file} is not a regular file. Give the path of one.")
        with file.open("rb") as stream, reading(stream, os.fstat(stream.fileno()).st_size, str(file), kinds) as reader:
            yield reader
    except OSError as error:
        raise FileError(f"{file} cannot be read: {error.strerror or error}. Check the path and its rights.") from error


@contextmanager
def created(path: FilePath, *, secret: bool = False, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yields a stream that becomes the file on success. Only a `secret` with `overwrite` may replace a secret key."""
    name = _as_path(path)
    try:
        # A link stays, and its target is replaced.
        target = Path(os.path.realpath(name))
        if target.exists():
            _require_replaceable(name, target, secret=secret, overwrite=overwrite)
        draft = target.with_name(f".hemm-{secrets.token_hex(8)}.tmp")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        try:
            with os.fdopen(os.open(draft, flags, 0o600 if secret else 0o666), "wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if overwrite:
                draft.replace(target)
            else:
                _place_new(draft, target, name)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(
            f"{name} cannot be written: {error.strerror or error}. Check the folder, its rights and its room."
        ) from error


def require_writable(path: FilePath, *, secret: bool = False, overwrite: bool = True) -> None:
    """Raises the errors that `created` would, so that a caller can check a path before doing long work."""
    name = _as_path(path)
    target = Path(os.path.realpath(name))
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK | os.X_OK)):
        raise FileError(f"{name} cannot be written: its folder is missing or closed. Check the folder and its rights.")
    if target.exists():
        _require_replaceable(name, target, secret=secret, overwrite=overwrite)


def _require_replaceable(name: Path, target: Path, *, secret: bool, overwrite: bool) -> None:
    if not target.is_file():
        raise FileError(f"{name} is not a regular file. Give the path of one.")
    if not overwrite:
        raise _exists(name)
    with target.open("rb") as stream:
        if not secret and holds_secret(stream.read(64)):
            raise FileError(f"{name} holds a secret key, which would be lost. Give another path, or delete it first.")


def _place_new(draft: Path, target: Path, name: Path) -> None:
    """Moves `draft` to `target` without overwriting, and fails if another process has created that file meanwhile."""
    try:
        try:
            os.link(draft, target)
        except OSError:
            # Some file systems have no links. The name is then claimed first.
            target.touch(0o600, exist_ok=False)
            draft.replace(target)
    except FileExistsError:
        raise _exists(name) from None


def _exists(name: Path) -> FileError:
    return FileError(f"{name} exists already. Give another path, or pass overwrite=True.")


def _as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise HemmError(f"The path is a {type(path).__name__}. Give a str or a pathlib.Path.")
    return Path(path)
