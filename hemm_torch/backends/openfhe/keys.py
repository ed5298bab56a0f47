"""OpenFHE's keys, owned by a Python object.

OpenFHE looks evaluation keys up in process-wide maps, from which Python cannot remove one client's. So keys are
lent to the maps for one call at a time: they die with their owner, and no client ever meets another's.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from hemm_torch.backends.openfhe.library import library
from hemm_torch.backends.protocol import KeyRequest, Secret

TAG_LENGTH = 32

_MAPS_LOCK = threading.Lock()


@dataclass(frozen=True)
class OpenFheKeys:
    public: Any
    relinearization: Any | None
    rotations: Any | None

    @classmethod
    def generate(
        cls, context: Any, request: KeyRequest, pair: tuple[Secret, Any] | None = None, period: int | None = None
    ) -> tuple[Secret, OpenFheKeys]:
        """Makes keys for a `(secret, public)` pair, by default a new one. With a `period` they also bootstrap."""
        secret, public = pair or attrgetter("secretKey", "publicKey")(context.KeyGen())
        tag, relinearization, rotations = secret.GetKeyTag(), None, None
        with _restoring_key_maps(context):
            if request.relinearization:
                context.EvalMultKeyGen(secret)
                (relinearization,) = context.GetEvalMultKeyVector(tag)
            if request.rotations:
                if period:
                    context.EvalBootstrapKeyGen(secret, period)
                # It skips the keys that exist. Only bootstrapping conjugates.
                context.EvalRotateKeyGen(secret, [x for x in request.rotations if 2 * x < context.GetRingDimension()])
                rotations = context.GetEvalAutomorphismKeyMap(tag)
        return secret, cls(public, relinearization, rotations)

    @property
    def tag(self) -> str:
        return str(self.public.GetKeyTag())

    @property
    def parts(self) -> list[Any]:
        return [part for part in (self.public, self.relinearization, self.rotations) if part is not None]

    @contextmanager
    def lent(self, context: Any) -> Iterator[None]:
        with _restoring_key_maps(context):
            if self.relinearization is not None:
                context.InsertEvalMultKey([self.relinearization], self.tag)
            if self.rotations is not None:
                context.InsertEvalAutomorphismKey(self.rotations, self.tag)
            yield


def split_at_tag(sample: Any, tag: str | None = None) -> tuple[bytes, bytes]:
    """Serializes an OpenFHE object, and returns the bytes before its first key tag (its context) and the rest."""
    openfhe = library()
    item, marker = openfhe.Serialize(sample, openfhe.BINARY), (tag or sample.GetKeyTag()).encode()
    position = item.index(struct.pack("<Q", TAG_LENGTH) + marker)
    return item[:position], item[position:]


@contextmanager
def _restoring_key_maps(context: Any) -> Iterator[None]:
    """Locks OpenFHE's key maps, and restores them afterwards, with any keys that other code has put there."""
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
