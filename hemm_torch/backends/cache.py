"""Encoded weights, kept between calls within a memory budget."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import ref

import torch
from torch import Tensor

from hemm_torch.backends.protocol import Backend, Ciphertext, PeriodicBackend, Periods, Plaintext, stored_period
from hemm_torch.core import Floats, Parameters

_T = TypeVar("_T")


def plaintext_bytes(parameters: Parameters, limbs: int) -> int:
    return 8 * limbs * parameters.ring_degree


def all_slots(values: Floats | Periods, parameters: Parameters) -> Floats:
    return values.slots(parameters.slots) if isinstance(values, Periods) else values


class PlaintextCache:
    """Keeps what comes first and never evicts: a model reads its weights in a cycle, which defeats any eviction."""

    def __init__(self, budget: float = 0) -> None:
        self.budget = budget
        self._used = 0
        self._entries: dict[Hashable, Any] = {}
        self._derived: dict[Hashable, tuple[Hashable, Any]] = {}
        self._by_client: dict[tuple[ref[object], Hashable], tuple[Any, int]] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return PlaintextCache, (self.budget,)

    def encode(
        self,
        backend: Backend,
        owner: Hashable,
        level: int,
        slots: Callable[[], Floats | Periods],
        extended: bool = False,
    ) -> list[Plaintext]:
        """Returns the plaintexts of `slots()` at the scale of `level`. They do not depend on any key.

        With `extended`, they are periods over the special primes too.
        """
        parameters = backend.parameters

        def encoded() -> tuple[list[Plaintext], int]:
            values, scale, limbs, period = slots(), parameters.scales[level], parameters.limbs(level), parameters.slots
            if isinstance(values, Periods) and backend.traits.encodes_periods:
                period = stored_period(values.period, parameters.slots)
                plaintexts = cast(PeriodicBackend, backend).encode_periods(
                    values.repeated(period), scale, limbs, extended
                )
                limbs += extended * len(parameters.special_for(limbs))
            else:
                plaintexts = backend.encode(all_slots(values, parameters), scale, limbs)
            return plaintexts, len(plaintexts) * plaintext_bytes(parameters, limbs) * period // parameters.slots

        return self._kept((backend.name, owner, level, extended), encoded)

    def matrix(self, owner: Hashable, values: Callable[[], Floats]) -> Tensor:
        """Returns plain weights where the backend multiplies. The CPU has them in the model, and keeps no copy."""
        return torch.from_numpy(values())

    def placed(self, values: Floats) -> Floats:
        """Returns residues or an encoded factor where products in coefficients run."""
        return values

    def array(self, owner: Hashable, values: Floats) -> Floats:
        """Returns what `placed` does, for encoded weights, which a device keeps between calls."""
        return values

    def ciphertexts(self, backend: Backend, owner: Hashable, xs: list[Ciphertext]) -> list[Ciphertext]:
        """Returns encrypted weights of the host where the backend computes."""
        return xs

    def derived(self, owner: Hashable, version: Hashable, compute: Callable[[], _T]) -> _T:
        """Returns what an operation cannot run without. It is kept outside the budget, in its latest version."""
        if (entry := self._derived.get(owner)) is None or entry[0] != version:
            entry = self._derived[owner] = version, compute()
        return cast(_T, entry[1])

    def for_client(self, keys: object, owner: Hashable, compute: Callable[[], tuple[_T, int]]) -> _T:
        """Returns what `compute` makes, with its bytes, from a client's keys. The earliest clients give way to it."""
        # Clients go by their keys themselves, as a file of keys may claim another client's id.
        with self._lock:
            held = self._by_client = {key: entry for key, entry in self._by_client.items() if key[0]() is not None}
            entry = held.pop((ref(keys), owner), None) or compute()
            while held and entry[1] + sum(size for _, size in held.values()) > self.budget:
                del held[next(iter(held))]
            held[ref(keys), owner] = entry
            return cast(_T, entry[0])

    def _kept(self, key: Hashable, compute: Callable[[], tuple[_T, int]]) -> _T:
        """Returns what `compute` makes, with its bytes, and keeps it if there is room."""
        if key in self._entries:
            return cast(_T, self._entries[key])
        value, size = compute()
        with self._lock:
            if key not in self._entries and self._has_room(size):
                self._entries[key] = value
                self._used += size
        return value

    def _has_room(self, size: int) -> bool:
        return self._used + size <= self.budget
