"""How the operands of attention lie in the slots.

A vector is an array (ranks, heads, length): place `(rank * heads + head) * length + token` belongs to one token of one
head. For queries, keys, values and the context, each rank holds a feature. For the scores it holds a diagonal, and
diagonal d pairs query i with key (i + d) mod length. So a softmax sums over ranks, and no operand needs a conversion.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Cells, ProductAlgorithm
from hemm_torch.layouts.tiling import power_of_two_above


@dataclass(frozen=True, eq=False)
class HeadLayout(ProductAlgorithm):
    """The layouts that all variants share. `length` is the number of tokens, padded to a power of two."""

    length: int
    features: int

    name = "attention"
    leaves_junk = False
    places_members = True
    transposes = False
    gives_scores: ClassVar[bool]
    """Whether it computes Q · Kᵀ, and not W · V."""

    @property
    def layouts(self) -> tuple[Cells, Cells, Cells]:
        if self.gives_scores:
            return self.by_feature(), self.by_feature(transposed=True), self.by_diagonal()
        return self.by_diagonal(), self.by_feature(), self.by_feature()

    @property
    def layout_key(self) -> Hashable:
        return self.problem, self.gives_scores

    @property
    def noise_gain(self) -> float:
        return 2.0 if self.gives_scores else 1.0

    @property
    def inner_lanes(self) -> int:
        return self.length

    @property
    def segment(self) -> int:
        """The number of places in one rank, which holds every token of every head."""
        return self.problem.members * self.length

    @property
    def ranks(self) -> int:
        """The number of distinct ranks in a vector, after which its contents repeat."""
        return min(self.problem.width // self.segment, power_of_two_above(max(self.length, self.features)))

    @property
    def diagonals(self) -> int:
        """The number of diagonals in a vector. Rank k of vector v holds diagonal `k * gap + v`."""
        return min(self.ranks, self.length)

    @property
    def gap(self) -> int:
        return self.length // self.diagonals

    @property
    def feature_vectors(self) -> int:
        return -(-self.features // self.ranks)

    def by_feature(self, *, transposed: bool = False) -> Cells:
        """Lays out a matrix (tokens, features), or its transpose, with `ranks` features to a vector."""

        def rule(vector: Indices, place: Indices) -> tuple[Any, ...]:
            cell = place % self.length, vector * self.ranks + place // self.segment % self.ranks
            return *cell[:: -1 if transposed else 1], place % self.segment // self.length

        return Cells((self.feature_vectors,), rule)

    def by_diagonal(self) -> Cells:
        """Lays out a matrix (queries, keys) in `gap` vectors."""

        def rule(vector: Indices, place: Indices) -> tuple[Any, ...]:
            key = (place + self.diagonal_at(place) + vector) % self.length
            return place % self.length, key, place % self.segment // self.length

        return Cells((self.gap,), rule)

    def diagonal_at(self, place: Indices) -> Indices:
        return place // self.segment % self.diagonals * self.gap
