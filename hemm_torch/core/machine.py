"""The memory of the machine that this process runs on."""

import ctypes
import gc
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def machine_bytes() -> float:
    """Returns this machine's memory, or the least limit of its control groups. It is infinite where none is known."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _limit_files():
        with suppress(ValueError, OSError):
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Yields the limits of the process's group and of all its parents, in cgroup v2 and v1.

    In a container the mount's root is often the process's own group, whatever path the kernel gives for that.
    """
    own: dict[str, str] = {}
    with suppress(OSError, ValueError):
        lines = (line.split(":", 2) for line in _OWN_GROUPS.read_text().splitlines())
        own = {controller: path for _, controllers, path in lines for controller in controllers.split(",")}
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        group = Path(own.get(controller, "").lstrip("/"))
        yield from (_GROUPS / controller / folder / name for folder in (group, *group.parents))


def release_memory() -> None:
    """Hands freed memory back to the system. The C library would keep it, where the native kernels cannot use it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
