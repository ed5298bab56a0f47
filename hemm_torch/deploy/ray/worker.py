"""What runs on a worker. It keeps nothing that it cannot fetch again, so any worker can redo a lost task."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import ray
import torch

from hemm_torch.core import HemmError
from hemm_torch.deploy.ray.parcel import Parcel
from hemm_torch.deploy.ray.traffic import Traffic

Reference: TypeAlias = Any
"""A Ray `ObjectRef` to a `Parcel` in the object store."""


class Setup(NamedTuple):
    """What every task needs. Ray does not resolve references inside a tuple, so a worker fetches only what it lacks."""

    model: Reference
    keys: Reference
    threads: int


@dataclass
class _Cache:
    """Keeps the `size` objects from Ray's store that this process has used most recently."""

    size: int
    loads: int = 0
    _items: dict[str, Any] = field(default_factory=dict)

    def get(self, reference: Reference, keys: Any = None) -> Any:
        # The reference itself would keep the parcel in the store.
        name = reference.hex()
        if (item := self._items.pop(name, None)) is None:
            while len(self._items) >= self.size:
                del self._items[next(iter(self._items))]
            parcel: Any = ray.get(reference)
            item = parcel.open(keys, copy=True)
            self.loads += 1
        self._items[name] = item
        return item


_MODELS, _KEYS = _Cache(2), _Cache(2)


def perform(setup: Setup, function: Callable[..., Any], *parcels: Parcel) -> tuple[Parcel | HemmError, Traffic]:
    """Calls `function` with the model's executor, the keys and the contents of the parcels."""
    torch.set_num_threads(setup.threads)
    loads = _MODELS.loads + _KEYS.loads
    try:
        keys = _KEYS.get(setup.keys)
        executor = _MODELS.get(setup.model, keys)
        start = perf_counter()
        result = Parcel.of(function(executor, keys, *(parcel.open(keys) for parcel in parcels)), without=keys)
    except HemmError as refusal:  # Ray would wrap it in a traceback
        return refusal, Traffic()
    loads = _MODELS.loads + _KEYS.loads - loads
    return result, Traffic(1, received_bytes=result.nbytes, loads=loads, worker_seconds=perf_counter() - start)
