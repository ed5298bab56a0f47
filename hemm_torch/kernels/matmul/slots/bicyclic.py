"""Algorithm 5 of Chen, Yang, Wu, Liu and Feng, "Homomorphic Matrix Operations under Bicyclic Encoding".

Place t of an n × m matrix holds row t mod n and column t mod m, which for coprime sizes reaches every element.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hemm_torch.core.sparse import Indices
from hemm_torch.kernels.matmul.algorithm import Product, ProductAlgorithm, Shape
from hemm_torch.kernels.matmul.grids.grid import Grid
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.blocks import RELINEARIZATION_COST, Cell, Shifting, blocked_cost
from hemm_torch.kernels.matmul.slots.coprime import best_blocks, paddings


def bicyclic_cell(place: Indices, rows: int, columns: int, length: int) -> Cell:
    """The encoding, repeated over `length` places."""
    return np.where(place < length, place % rows, -1), place % columns


def right_steps(shape: Shape, terms: Indices) -> Indices:
    """Term k rotates A by k·n, and B by the multiple of p that equals it modulo m."""
    n, m, p = shape
    return terms * (n * pow(p, -1, m) % m) % m * p


def too_large(problem: Product, slots: Any) -> str | None:
    needed = int(slots(*paddings(problem.shape)).min())
    if needed > problem.width:
        return f"{problem.shape} needs {needed:,} slots in one ciphertext, and has {problem.width:,}"
    return None


@register_algorithm
@dataclass(frozen=True, eq=False)
class Bicyclic(Shifting):
    """m products of rotated operands, in one level. The layouts hold just the repeats that the rotations read."""

    name = "bicyclic"

    @staticmethod
    def slots(n: Any, m: Any, p: Any) -> Any:
        return n * p + (m - 1) * np.maximum(n, p)

    @staticmethod
    def block_cost(problem: Product, grid: tuple[Any, ...], m: Any) -> Any:
        return blocked_cost(problem, grid, m, m - 1, m - 1, RELINEARIZATION_COST)

    @classmethod
    def objection(cls, problem: Product) -> str | None:
        return too_large(problem, cls.slots)

    @classmethod
    def variants(cls, problem: Product, *, whole: bool = True) -> Iterator[ProductAlgorithm]:
        for block in best_blocks(problem, cls.slots, cls.block_cost, whole=whole):
            yield from (Bicyclic(problem, block, *schedule) for schedule in cls.schedules(block.m))

    @property
    def unit(self) -> int:
        return self.block.n

    def left_cell(self, place: Indices) -> Cell:
        n, m, p = self.block
        return bicyclic_cell(place, n, m, n * (p + m - 1))

    def right_cell(self, place: Indices) -> Cell:
        n, m, p = self.block
        return bicyclic_cell(place, m, p, p * (n + m - 1))

    def result_cell(self, place: Indices) -> Cell:
        n, _, p = self.block
        return bicyclic_cell(place, n, p, n * p)

    def right_terms(self, b: Grid, owed: Indices) -> Grid:
        steps = right_steps(self.block, self.numbers)
        return b.rotated(steps[:, :1] - owed).where(self.numbers < self.terms).rotated(steps - steps[:, :1])
