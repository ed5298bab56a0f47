"""Algorithm 6 of the bicyclic paper: one product and ⌈log₂ m⌉ rotations, in one level.

For pairwise coprime n, m and p, place t < n·m·p of d(A) ⊙ d(B) is A[t mod n, t mod m] · B[t mod m, t mod p], so each
scalar product occurs once. Those of one element of the result lie n·p places apart, in m segments.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Grid, Product, ProductAlgorithm
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.bicyclic import bicyclic_cell, too_large
from hemm_torch.kernels.matmul.slots.blocks import RELINEARIZATION_COST, UNHOISTED_COST, Blocked, Cell, blocked_cost
from hemm_torch.kernels.matmul.slots.coprime import best_blocks
from hemm_torch.layouts.tiling import power_of_two_above


@register_algorithm
@dataclass(frozen=True, eq=False)
class BicyclicLog(Blocked):
    """Needs n·p·2^⌈log₂ m⌉ slots, where the paper needs n·m·p, and in return saves the level of Segsum's mask."""

    name = "bicyclic-log"

    @staticmethod
    def slots(n: Any, m: Any, p: Any) -> Any:
        return n * p * 2 ** np.ceil(np.log2(m))

    @staticmethod
    def block_cost(problem: Product, grid: tuple[Any, ...], m: Any) -> Any:
        # The segments are summed a level down, where a rotation costs about half.
        return blocked_cost(problem, grid, 1, 0, 0, RELINEARIZATION_COST + UNHOISTED_COST / 2 * np.ceil(np.log2(m)))

    @classmethod
    def objection(cls, problem: Product) -> str | None:
        return too_large(problem, cls.slots)

    @classmethod
    def variants(cls, problem: Product, *, whole: bool = True) -> Iterator[ProductAlgorithm]:
        return (cls(problem, block) for block in best_blocks(problem, cls.slots, cls.block_cost, whole=whole))

    @property
    def terms(self) -> int:
        return 1

    @property
    def rough_cost(self) -> float:
        return float(self.block_cost(self.problem, self.grid, self.block.m))

    def left_cell(self, place: Indices) -> Cell:
        n, m, p = self.block
        return bicyclic_cell(place, n, m, n * m * p)

    def right_cell(self, place: Indices) -> Cell:
        n, m, p = self.block
        return bicyclic_cell(place, m, p, n * m * p)

    def result_cell(self, place: Indices) -> Cell:
        n, _, p = self.block
        return bicyclic_cell(place, n, p, n * p)

    def multiply(self, a: Grid, b: Grid) -> Grid:
        n, m, p = self.block
        # Step 2, Repeat, is in the layouts: p copies of a, and n of b (where the paper misprints ct.a).
        # Step 3, Mul. Blocks along the inner dimension are summed here, so that they share one Segsum.
        x = super().multiply(a, b)
        # Step 4, Segsum (Algorithm 4). Zeros pad the segments to a power of two, so its Step 2b needs no mask.
        return x.folded(n * p, power_of_two_above(m))
