"""Wang, Xue, Liang, Guan and Koç, "An Efficient FHE-based Ciphertext Matrix Multiplication Algorithm".

C[i, j] = Σₖ A[i, i + j + k] · B[i + j + k, j], with the inner index modulo m. The layouts are by columns, and hold
σ(A) and τ(B): the terms for k = 0. Term k shifts A's columns and B's rows by k.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hemm_torch.core.sparse import Indices
from hemm_torch.kernels.matmul.algorithm import Product, ProductAlgorithm, Shape
from hemm_torch.kernels.matmul.grids.grid import Grid
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.blocks import RELINEARIZATION_COST, Cell, Shifting, block_sizes, cheapest
from hemm_torch.layouts.tiling import power_of_two_above

_BLOCKS_PRICED = 2


@register_algorithm
@dataclass(frozen=True, eq=False)
class Smmhe(Shifting):
    """Where the columns have room below, a shift of rows is one rotation, and the product takes one level."""

    height: int

    name = "smmhe"

    @classmethod
    def variants(cls, problem: Product) -> Iterator[ProductAlgorithm]:
        drafts = [
            (Masked if block.n + block.m - 1 > height else Smmhe)(
                problem, block, math.isqrt(block.m - 1) + 1, True, height
            )
            for height, block in _blocks(problem)
        ]
        kinds = [[draft for draft in drafts if type(draft) is kind] for kind in (Smmhe, Masked)]
        kinds += [[draft for draft in kind if draft.as_published] for kind in kinds]
        # Operands that lie by columns already are cheap to convert if their height is kept.
        kinds += [[draft for draft in drafts if draft.height == max(sides)] for sides in problem.arriving]
        for draft in dict.fromkeys(draft for kind in kinds for draft in cheapest(kind, _BLOCKS_PRICED)):
            for stride, giant_steps in draft.schedules(draft.terms):
                yield replace(draft, stride=stride, giant_steps=giant_steps)

    @property
    def unit(self) -> int:
        return self.height

    @property
    def as_published(self) -> bool:
        return self.grid == (1, 1, 1) and self.block.m == self.problem.shape.m

    @property
    def result_block(self) -> tuple[int, int]:
        return self.height, self.height

    def left_cell(self, place: Indices) -> Cell:
        j, i = np.divmod(place, self.height)
        return np.where((i < self.block.n) & (j < self.block.p + self.block.m - 1), i, -1), (i + j) % self.block.m

    def right_cell(self, place: Indices) -> Cell:
        j, i = np.divmod(place, self.height)
        return np.where((j < self.block.p) & (i < self.block.n + self.block.m - 1), (i + j) % self.block.m, -1), j

    def result_cell(self, place: Indices) -> Cell:
        j, i = np.divmod(place, self.height)
        return np.where((i < self.block.n) & (j < self.block.p), i, -1), j

    def right_terms(self, b: Grid, owed: Indices) -> Grid:
        numbers = self.numbers
        return b.rotated(numbers[:, :1] - owed).where(numbers < self.terms).rotated(numbers[0])


class Masked(Smmhe):
    """Without room, a row that would be read from the next column is read m rows up, which takes masks and a level.

    A masked term could not be hoisted, so its baby step is made on the product instead, and A is rotated back to match.
    """

    @staticmethod
    def schedules(terms: int) -> Iterator[tuple[int, bool]]:
        yield math.isqrt(terms - 1) + 1, True

    @property
    def rough_cost(self) -> float:
        return self.cost_of(self.terms - 1, self.terms + 2 * self.stride, self.stride * (RELINEARIZATION_COST + 0.5))

    def spread_left(self, a: Grid) -> Grid:
        numbers = self.numbers.T
        starts = a.lowered(self.problem.encrypted[1])[..., None, None].rotated(numbers[0] * self.height)
        return starts.where(numbers < self.terms).rotated(numbers[:, :1] * (self.height - 1))

    def spread_right(self, b: Grid) -> Grid:
        terms, wrapped = np.arange(self.terms), np.array([0, 1])
        starts = b[..., None, None].rotated(self.numbers[:, :1] - wrapped * self.terms)
        masks = b.masks(lambda t, k, up: ((t + k - k % self.stride) % self.height < k) == up, terms[:, None], wrapped)
        blended = starts[..., terms // self.stride, :].dot(masks)
        return blended[..., self.numbers.T % self.terms].where(self.terms > self.numbers.T)

    def gather(self, groups: Grid) -> Grid:
        return groups.rotated_sum(self.numbers[0])


def _blocks(problem: Product) -> Iterator[tuple[int, Shape]]:
    """Each height of a column, with the largest blocks that it allows."""
    n, m, p = problem.shape
    inner_sizes = {*block_sizes(m), *(2**bit for bit in range(power_of_two_above(m).bit_length()))}
    for height in (2**bit for bit in range(min(problem.width, power_of_two_above(n + m)).bit_length())):
        columns = problem.width // height
        for inner in sorted(size for size in inner_sizes if size <= min(height, columns)):
            across = min(p, columns if columns % inner == 0 else columns - inner + 1)
            yield from ((height, Shape(down, inner, across)) for down in {min(n, height), min(n, height - inner + 1)})
