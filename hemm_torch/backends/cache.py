"""Encoded weights, kept between calls within a memory budget."""

import threading
from collections.abc import Callable, Hashable

from hemm_torch.backends.protocol import Backend, Plaintext
from hemm_torch.core.parameters import Parameters
from hemm_torch.core.sparse import Floats


def plaintext_bytes(parameters: Parameters, limbs: int) -> int:
    return 8 * limbs * parameters.ring_degree


class PlaintextCache:
    """Keeps what comes first and never evicts: a model reads its weights in a cycle, which defeats any eviction."""

    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self._used = 0
        self._entries: dict[Hashable, list[Plaintext]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return PlaintextCache, (self.budget,)

    def encode(self, backend: Backend, owner: Hashable, level: int, slots: Callable[[], Floats]) -> list[Plaintext]:
        """The plaintexts of `slots()` at the scale of `level`. They do not depend on any key."""
        parameters, key = backend.parameters, (backend.name, owner, level)
        if key in self._entries:
            return self._entries[key]
        limbs = parameters.limbs(level)
        plaintexts = backend.encode(slots(), parameters.scales[level], limbs)
        size = len(plaintexts) * plaintext_bytes(parameters, limbs)
        with self._lock:
            if key not in self._entries and self._used + size <= self.budget:
                self._entries[key] = plaintexts
                self._used += size
        return plaintexts
