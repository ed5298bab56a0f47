"""Jiang, Kim, Lauter and Song, "Secure Outsourced Matrix Computation and Application to Neural Networks".

It is the baseline of the other algorithms, and so is kept as published: square blocks that lie by rows, σ and τ
applied under encryption, and a key for every rotation.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Grid, Product, ProductAlgorithm
from hemm_torch.kernels.matmul.operands import Shape
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.blocks import RELINEARIZATION_COST, Blocked, Cell
from hemm_torch.layouts.tiling import power_of_two_above


@register_algorithm
@dataclass(frozen=True, eq=False)
class E2dm(Blocked):
    """d products and at most 3d + 5√d rotations for a pair of d × d blocks, in three levels."""

    name = "e2dm"
    leaves_junk = False

    @classmethod
    def variants(cls, problem: Product) -> Iterator[ProductAlgorithm]:
        side = min(power_of_two_above(max(problem.shape)), 1 << (problem.width.bit_length() - 1) // 2)
        yield cls(problem, Shape(side, side, side))

    @property
    def as_published(self) -> bool:
        return self.grid == (1, 1, 1)

    @property
    def rough_cost(self) -> float:
        return self.cost_of(4 * self.terms, 1.5 * self.terms, RELINEARIZATION_COST)

    def left_cell(self, place: Indices) -> Cell:
        return place // self.terms % self.terms, place % self.terms

    right_cell = result_cell = left_cell

    def spread_left(self, a: Grid) -> Grid:
        d, wrapped = self.terms, np.array([0, 1])
        shifts = np.arange(d)[:, None]
        sigma = _permuted(a, range(1 - d, d), 1, lambda t: (t // d + t) % d - t % d)
        rotations = sigma[..., None, None].where(shifts >= wrapped).rotated(shifts - d * wrapped)
        return rotations.dot(a.masks(lambda t, k, wrapped: (t % d + k) // d == wrapped, shifts, wrapped))[..., None, :]

    def spread_right(self, b: Grid) -> Grid:
        d, (left_encrypted, right_encrypted) = self.terms, self.problem.encrypted
        tau = _permuted(b, range(d), d, lambda t: t % d).lowered(left_encrypted and right_encrypted)
        return tau[..., None, None].rotated(d * np.arange(d))


def _permuted(x: Grid, offsets: range, unit: int, offset_at: Callable[[Indices], Indices]) -> Grid:
    """Returns the grid in which place t has what is `offset_at(t) * unit` places on in `x`."""
    return x.transformed(offsets, unit, math.isqrt(len(offsets) - 1) + 1, lambda t, offset: offset_at(t) == offset)
