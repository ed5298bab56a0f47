"""What a distributed model has sent and computed."""

from __future__ import annotations

import operator
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Traffic:
    tasks: int = 0
    setup_bytes: int = 0
    """The model, and each client's public keys."""
    sent_bytes: int = 0
    """What several tasks share counts once, though each machine that runs one of them fetches it."""
    received_bytes: int = 0
    loads: int = 0
    """How often a worker has had to read the model or a set of keys."""
    worker_seconds: float = 0.0
    """Summed over the tasks, without those loads."""
    driver_seconds: float = 0.0
    """The caller's own work, which more workers do not shorten."""

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(*map(operator.add, astuple(self), astuple(other)))
