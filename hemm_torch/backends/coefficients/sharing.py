"""Converts ciphertexts that share a secret into ciphertexts that share their `a` (Algorithms 1 and 2)."""

import math
from dataclasses import dataclass

from hemm_torch.backends.coefficients.basis import Basis
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.keys import Keys, KeySpec, Kind, by_block, switch

# The work and the key of Algorithm 1 grow as the square of the group.
LARGEST_DIRECT_GROUP = 4


def mergeable(size: int) -> int:
    """Returns the smallest group size that is at least `size` and that a `Merger` can handle."""
    return size if size <= LARGEST_DIRECT_GROUP else 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class Merger:
    extended: Basis
    size: int

    @property
    def keys(self) -> tuple[KeySpec, ...]:
        """The keys in order of use. Algorithm 1 merges a group at once, and Algorithm 2 pairs, then pairs of pairs."""
        if 1 < self.size <= LARGEST_DIRECT_GROUP:
            return (KeySpec(Kind.MERGE, self.extended, self.size, self.size),)
        return tuple(KeySpec(Kind.MERGE, self.extended, 2**level, 2) for level in range(1, self.size.bit_length()))

    @property
    def noise(self) -> float:
        return math.hypot(*(key.noise() for key in self.keys))

    @property
    def seconds(self) -> float:
        """The predicted time to merge one group. Most of its key switches compute only a `b`."""
        return sum(key.seconds for key in self.keys) * self.size / 2

    def __call__(self, keys: Keys, x: Ciphertext) -> Ciphertext:
        """Merges ciphertexts `(limbs, groups, size, N)`. The result has as many `b`, and one `a` for each group."""
        basis, b, a = x.basis, x.b, x.a
        for key in self.keys:
            merged = switch(by_block(keys[key]), a.reshape(len(basis), -1, 1, key.fan, basis.degree))
            b, a = basis.add(merged.b, b.reshape(merged.b.shape)), merged.a
        return Ciphertext(basis, b, a)
