"""Where an operation gets its weights and masks: encoded from their values, or encrypted beforehand."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from hemm_torch.backends.cache import PlaintextCache, all_slots
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import Ciphertext, Periods, Plaintext
from hemm_torch.core import Floats

_T = TypeVar("_T")


@dataclass(eq=False, repr=False)
class EncryptedWeights:
    """A model's weights under one client's public key. Until it is sealed, it encrypts those that it is asked for."""

    evaluator: Evaluator
    sealed: bool = False
    entries: dict[Hashable, Ciphertexts] = field(default_factory=dict)

    def get(self, name: Hashable, level: int, slots: Callable[[], Floats | Periods]) -> list[Ciphertext]:
        if name not in self.entries and not self.sealed:
            self.entries[name] = self.evaluator.encrypt(all_slots(slots(), self.evaluator.parameters), level)
        return self.entries[name].items

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "entries": {name: self.evaluator.write(x) for name, x in self.entries.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.entries = {name: self.evaluator.read(x) for name, x in self.entries.items()}


@dataclass(frozen=True)
class Constants:
    """The constants of one operation, by names that are the same on every run. By default nothing is kept."""

    cache: PlaintextCache = field(default_factory=PlaintextCache)
    encrypted_weights: EncryptedWeights | None = None
    scope: tuple[Hashable, ...] = ()

    @property
    def encrypted(self) -> bool:
        return self.encrypted_weights is not None

    @property
    def public(self) -> Constants:
        """The constants for masks and the like, which follow from the shapes and so stay in the clear."""
        return replace(self, encrypted_weights=None)

    def within(self, name: Hashable) -> Constants:
        return replace(self, scope=(*self.scope, name))

    def get(
        self, evaluator: Evaluator, level: int, slots: Callable[[], Floats | Periods], *, extended: bool = False
    ) -> list[Plaintext | Ciphertext]:
        """Returns a plaintext or a ciphertext at `level` for each row of `slots()`.

        With `extended`, the plaintexts are periods over the special primes too.
        """
        if self.encrypted_weights is not None:
            name = self.scope, level
            return self.cache.ciphertexts(evaluator.backend, name, self.encrypted_weights.get(name, level, slots))
        return self.cache.encode(evaluator.backend, self.scope, level, slots, extended)

    def derived(self, compute: Callable[[], _T], version: Hashable = None) -> _T:
        """Returns `compute()`, which is kept for the next call that asks for the same version."""
        return self.cache.derived(self.scope, version, compute)

    def add(self, evaluator: Evaluator, pairs: Sequence[tuple[Ciphertext, Any]]) -> list[Ciphertext]:
        """Adds to each ciphertext something that `get` gave."""
        return evaluator.backend.add(evaluator.keys, pairs) if self.encrypted else evaluator.backend.add_plain(pairs)
