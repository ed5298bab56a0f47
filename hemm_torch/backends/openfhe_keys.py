"""OpenFHE's keys, owned by a Python object.

OpenFHE looks evaluation keys up in process-wide maps, from which Python cannot remove one client's. So keys are
lent to the maps for one call at a time: they die with their owner, and no client ever meets another's.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hemm_torch.backends.openfhe_library import library
from hemm_torch.backends.protocol import KeyRequest, Secret

_MAPS_LOCK = threading.Lock()


@dataclass(frozen=True)
class OpenFheKeys:
    public: Any
    relinearization: Any | None
    rotations: Any | None

    @classmethod
    def generate(cls, context: Any, request: KeyRequest) -> tuple[Secret, OpenFheKeys]:
        pair = context.KeyGen()
        secret, tag, relinearization, rotations = pair.secretKey, pair.secretKey.GetKeyTag(), None, None
        with _borrowed_maps(context):
            if request.relinearization:
                context.EvalMultKeyGen(secret)
                (relinearization,) = context.GetEvalMultKeyVector(tag)
            if request.rotations:
                context.EvalRotateKeyGen(secret, list(request.rotations))
                rotations = context.GetEvalAutomorphismKeyMap(tag)
        return secret, cls(pair.publicKey, relinearization, rotations)

    @property
    def tag(self) -> str:
        return str(self.public.GetKeyTag())

    @property
    def parts(self) -> list[Any]:
        return [part for part in (self.public, self.relinearization, self.rotations) if part is not None]

    @contextmanager
    def lent(self, context: Any) -> Iterator[None]:
        with _borrowed_maps(context):
            if self.relinearization is not None:
                context.InsertEvalMultKey([self.relinearization], self.tag)
            if self.rotations is not None:
                context.InsertEvalAutomorphismKey(self.rotations, self.tag)
            yield


@contextmanager
def _borrowed_maps(context: Any) -> Iterator[None]:
    """Leaves the maps as they were, with any keys that other code in the process has put there."""
    openfhe = library()
    with _MAPS_LOCK:
        relinearization, rotations = context.GetAllEvalMultKeys(), context.GetAllEvalAutomorphismKeys()
        try:
            yield
        finally:
            openfhe.ClearEvalMultKeys()
            context.ClearEvalAutomorphismKeys()
            for tag, keys in relinearization.items():
                context.InsertEvalMultKey(keys, tag)
            for tag, keys in rotations.items():
                context.InsertEvalAutomorphismKey(keys, tag)
