"""Algorithm 5 of Chen, Yang, Wu, Liu and Feng, "Homomorphic Matrix Operations under Bicyclic Encoding".

The bicyclic encoding (section 3.1) of an n × m matrix is d(A)[t] = A[t mod n, t mod m], which reaches every element
if n and m are coprime. With a = d(A), b = d(B) and pairwise coprime n, m and p, the first n·p places of

    x = Σₖ Rot(a, k·n) ⊙ Rot(b, k·(n − r·m) mod m·p),    0 ≤ k < m,    r·m ≡ n (mod p)

are d(A·B), and the others are junk. It takes m products, up to 2m − 2 rotations and one level. Our departures:

- Our k is the paper's −i mod m. Its steps are the same, and A's grow with k, as baby and giant steps need.
- The layouts hold the repeats of Step 2, and only those that Step 3 reads, so Repeat costs no rotations. They need
  n·p + (m − 1)·max(n, p) slots. The paper's 2·max(m·n, m·p, n·p) can be too few for its repeats unless m is largest.
- `Shifting` splits the rotations into baby and giant steps to save keys, and sums over blocks if there are several.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Grid, Product, ProductAlgorithm
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.blocks import RELINEARIZATION_COST, Cell, Shifting, blocked_cost
from hemm_torch.kernels.matmul.slots.coprime import best_blocks, paddings


def bicyclic_cell(place: Indices, rows: int, columns: int, length: int) -> Cell:
    """Returns the row and column at each place of an encoding that repeats up to `length`, with zeros after it."""
    return np.where(place < length, place % rows, -1), place % columns


def too_large(problem: Product, slots: Any) -> str | None:
    needed = int(slots(*paddings(problem.shape)).min())
    if needed > problem.width:
        return f"{problem.shape} needs {needed:,} slots in one ciphertext, and has {problem.width:,}"
    return None


@register_algorithm
@dataclass(frozen=True, eq=False)
class Bicyclic(Shifting):
    """Multiplies matrices that fit one vector each, once zeros pad their sizes to a pairwise coprime `block`."""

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

    def left_cell(self, place: Indices) -> Cell:
        n, m, p = self.block
        return bicyclic_cell(place, n, m, n * (p + m - 1))

    def right_cell(self, place: Indices) -> Cell:
        n, m, p = self.block
        return bicyclic_cell(place, m, p, p * (n + m - 1))

    def result_cell(self, place: Indices) -> Cell:
        n, _, p = self.block
        return bicyclic_cell(place, n, p, n * p)

    def multiply(self, a: Grid, b: Grid) -> Grid:
        (n, m, p), k = self.block, self.numbers
        # Step 1. Only r mod p matters, as B's steps are taken modulo m·p.
        r = n * pow(m, -1, p) % p
        # Step 2, Repeat, is in `left_cell` and `right_cell`.
        # Step 3a. A multiple of n keeps each place's row of A, and moves its column by k·n mod m.
        a_steps = k * n
        # Step 3b. A multiple of p keeps each place's column of B, and this one moves its row by the same k·n mod m.
        b_steps = k * (n - r * m) % (m * p)
        # Step 3c. As n is coprime to m, each place meets every inner index once.
        return self.sum_of_rotated_products(a, a_steps, b, b_steps)
