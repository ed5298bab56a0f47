"""Operation counts, which algorithms state and the simulator measures."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace

import numpy as np

from hemm_torch.core.sparse import Matrix


@dataclass(frozen=True)
class Counts(Mapping[str, int]):
    rotations: int = 0
    multiplications: int = 0
    """Products of two ciphertexts."""
    plain_multiplications: int = 0
    """Products with a plaintext or a scalar."""
    scalar_multiplications: int = 0
    """Those of the plain multiplications that have a scalar."""
    relinearizations: int = 0
    """Each includes its rescale."""
    rescales: int = 0
    decompositions: int = 0
    """The first half of a rotation, which the rotations of one ciphertext share."""
    divisions: int = 0
    """The second half of a rotation, which the terms of one sum share."""
    additions: int = 0
    """Sums and differences of two ciphertexts, other than those within a sum of products or rotations."""
    encodings: int = 0
    encryptions: int = 0
    decryptions: int = 0

    def __getitem__(self, name: str) -> int:
        return int(vars(self)[name])

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(fields(self))

    def without_encodings(self) -> Counts:
        return replace(self, encodings=0)

    def __add__(self, other: Counts) -> Counts:
        return Counts(*map(operator.add, vars(self).values(), vars(other).values()))

    def __mul__(self, times: int) -> Counts:
        return Counts(*(count * times for count in vars(self).values()))


def combination_counts(weights: Matrix) -> Counts:
    """Returns the counts of `Backend.combine`, where a weight of ±1 takes no product."""
    products = int(np.count_nonzero(abs(weights.values) != 1))
    additions = len(weights.values) - products
    return Counts(plain_multiplications=products, scalar_multiplications=products, additions=additions)


@dataclass
class Work:
    """What an operation does. Its counts are keyed by the levels that it has spent, as their cost depends on that."""

    counts: dict[int, Counts] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)
    """For each rotation step, the levels that are spent at its first use."""
    depth: int = 0
    held: int = 0
    """The most ciphertexts that it holds at once, beyond its operands."""
    ladder_steps: int = 0
    """The additions and doublings within the scalar multiplications of an additive scheme."""
    extended_products: int = 0
    """How many of its first products with plaintexts are over the special primes too."""
    shared_products: Counter[int] = field(default_factory=Counter)
    """By the levels spent, how many of its products of ciphertexts have factors that serve many others too."""
    seconds: float = 0.0
    """The time of what `counts` do not describe, such as the GEMMs on coefficients."""
    setup_seconds: float = 0.0
    """How much longer the first call of each client takes."""
    module_ranks: set[int] = field(default_factory=set)
    """The ranks of the modules that it switches to, each of which has keys of its own."""

    @property
    def total(self) -> Counts:
        return sum(self.counts.values(), Counts())

    def add(self, spent: int, counts: Counts, steps: Iterable[int] = ()) -> None:
        self.counts[spent] = self.counts.get(spent, Counts()) + counts
        for step in steps:
            self.steps[step] = min(spent, self.steps.get(step, spent))

    def include(self, part: Work, start: int = 0, *, times: int = 1, lanes: int = 1) -> None:
        """Adds a part that begins `start` levels in, runs that many `times`, and counts its steps in `lanes`."""
        for spent, counts in part.counts.items():
            self.add(start + spent, counts * times)
        for step, spent in part.steps.items():
            self.steps[step * lanes] = min(start + spent, self.steps.get(step * lanes, start + spent))
        self.shared_products.update({start + spent: count * times for spent, count in part.shared_products.items()})
        self.extended_products += part.extended_products * times
        self.seconds += part.seconds * times
        self.module_ranks |= part.module_ranks
        self.depth, self.held = max(self.depth, start + part.depth), max(self.held, part.held)
