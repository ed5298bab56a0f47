"""Pickles objects for the trip between the driver and the workers, leaving out the keys that they refer to."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.cloudpickle import CloudPickler

from hemm_torch.backends.evaluator import Evaluator
from hemm_torch.core import HemmError

# Unlike Python's own, it can send an algorithm or a layer that a script defines.
_PICKLER: Any = CloudPickler


@dataclass(frozen=True)
class Parcel:
    data: bytes
    buffers: list[Any]
    """The contents of arrays, which Ray's shared memory hands over without a copy."""

    @staticmethod
    def of(contents: Any, without: Evaluator | None = None) -> Parcel:
        class Pickler(_PICKLER):  # type: ignore[misc]
            def persistent_id(self, obj: object) -> str | None:
                return obj.key_id if without and isinstance(obj, Evaluator) else None

        stream = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(contents)
        return Parcel(stream.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))

    def open(self, keys: Evaluator | None = None, *, copy: bool = False) -> Any:
        """Unpickles the contents. Without `copy`, arrays are read-only and pin their memory in Ray's store."""

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key_id: str) -> Evaluator:
                if keys is None or keys.key_id != key_id:
                    raise HemmError(f"Key mismatch: this needs keys {key_id[:8]}. Use the tensors of one client.")
                return keys

        return Unpickler(io.BytesIO(self.data), buffers=[x.copy() if copy else x for x in self.buffers]).load()
