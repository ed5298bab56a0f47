"""Algorithms 9 and 10 of the bicyclic paper, after Lu, Kawasaki and Sakuma: for a small matrix times a wide one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Cells, Grid, Product, ProductAlgorithm, runs, total
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.blocks import PRODUCT_COST, RELINEARIZATION_COST, UNHOISTED_COST
from hemm_torch.layouts.tiling import power_of_two_above

_GROUPS = (4, 8)
# Each element of a group has a mask of its own.
_LARGEST_GROUP = 256


@register_algorithm
@dataclass(frozen=True, eq=False)
class Replicate(ProductAlgorithm):
    """Computes row i of the result as Σⱼ Replicate(A[i, j]) ⊙ B[j], where Replicate fills a vector with one element.

    A lies by rows, `period` elements to a vector (the paper's O2). One replica serves all segments of a row of B (O3).
    Replicate first fills a vector with a `group` of κ elements, and then with each of them (O4). O1, the transposed
    product, is offered to every algorithm.
    """

    period: int
    group: int

    name = "replicate"
    leaves_junk = False

    @classmethod
    def variants(cls, problem: Product) -> Iterator[ProductAlgorithm]:
        n, m, p = problem.shape
        longest = min(problem.width, power_of_two_above(n * m))
        for period in dict.fromkeys([longest, min(longest, power_of_two_above(p))]):
            groups = dict.fromkeys(min(group, period) for group in (*_GROUPS, _LARGEST_GROUP))
            yield from (cls(problem, period, group) for group in groups)

    @property
    def layouts(self) -> tuple[Cells, Cells, Cells]:
        (n, m, p), width = self.problem.shape, self.problem.width
        elements = Cells((-(-n * m // self.period),), lambda i, t: np.divmod(i * self.period + t % self.period, m))
        right, result = (Cells((rows, -(-p // width)), lambda i, j, t: (i, j * width + t)) for rows in (m, n))
        return elements, right, result

    @property
    def rough_cost(self) -> float:
        (n, m, _), segments = self.problem.shape, self.layouts[1].grid[1]
        rotations = math.log2(self.period / self.group) / self.group + math.log2(self.group)
        copying = self.problem.encrypted[0] * (UNHOISTED_COST * rotations + (self.group > 1))
        return n * (m * (copying + PRODUCT_COST * segments) + RELINEARIZATION_COST * segments)

    @property
    def noise_gain(self) -> float:
        # Each doubling adds up the noise of slots that were masked to zero.
        return math.sqrt(self.period / self.group + self.group)

    def multiply(self, a: Grid, b: Grid) -> Grid:
        (n, m, _), room = self.problem.shape, self.problem.room // 2
        period, group = self.period, self.group
        group_masks = a.masks(lambda t, i: t % period // group == i, np.arange(-(-min(period, n * m) // group)))
        element_masks = a.masks(lambda t, i: t % group == i, np.arange(min(group, n * m)))
        columns = b.lowered(a.encrypted * ((group < period) + (group > 1))).transpose(1, 0)

        def replicate(elements: Indices) -> Grid:
            """Returns a full vector for each index i·m + j. Both stages of O4 mask, then fill by doubling."""
            x = a[elements // period]
            if group < period:
                groups = np.arange(elements.min() // group, elements.max() // group + 1)
                alone = a[groups * group // period] * group_masks[groups % (period // group)]
                x = alone.folded(group, period // group)[elements // group - groups[0]]
            return (x * element_masks[elements % group]).folded(1, group) if group > 1 else x

        def product(rows: Indices) -> Grid:
            return total(replicate(rows[:, None] * m + part)[:, None].dot(columns[:, part]) for part in runs(m, room))

        return Grid.concatenate([product(rows) for rows in runs(n, room // m)])
