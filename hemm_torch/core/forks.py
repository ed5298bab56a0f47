"""Lets an object renew, in a forked child, what it must not share with the parent: connections and locks."""

import os
import weakref
from typing import Protocol


class Renewable(Protocol):
    def renew(self) -> None: ...


_OBJECTS: weakref.WeakSet[Renewable] = weakref.WeakSet()


def renew_now_and_after_forks(target: Renewable) -> None:
    target.renew()
    _OBJECTS.add(target)


def _renew_all() -> None:
    for target in _OBJECTS:
        target.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
