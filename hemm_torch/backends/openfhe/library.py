"""OpenFHE's Python package, which is optional and so imported on first use."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hemm_torch.core import HemmError

_VERSION = "1.6.1"
_SOURCE_LOCATION = re.compile(r"^\S+:l\.\d+:")


@cache
def _loaded() -> tuple[Any, int]:
    try:
        module = importlib.import_module("openfhe")
    except (ImportError, OSError) as error:
        raise HemmError(
            f"backend='openfhe' cannot import OpenFHE ({error}). Its wheels support only CPython 3.10, and CPython "
            "3.12 with glibc 2.38 or later, on Linux x86-64. There, install 'hemm-torch[openfhe]'; elsewhere, use "
            "another backend."
        ) from error
    # Another version may derive more special primes than the security check has counted.
    version = getattr(module, "__version__", "an older one")
    if version.split(".")[:3] != _VERSION.split("."):
        raise HemmError(f"backend='openfhe' needs OpenFHE {_VERSION}, not {version}. Install 'hemm-torch[openfhe]'.")
    return module, os.getpid()


def library() -> Any:
    module, process = _loaded()
    if process != os.getpid():
        raise HemmError(
            "OpenFHE cannot run in a process that was forked after it was loaded: it would repeat the parent's random "
            "numbers. Start processes with multiprocessing's 'spawn' method."
        )
    return module


@contextmanager
def refusing(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        raise HemmError(f"OpenFHE cannot {action}: {_SOURCE_LOCATION.sub('', str(error))}. {remedy}") from error
