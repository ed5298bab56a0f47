"""Algorithm 8 of the bicyclic paper: Algorithm 5 on encodings of any length, cut into segments of one vector each.

It takes two levels, and for each of the result's ⌈n·p / width⌉ segments m products and up to 2m rotations. As in
`bicyclic`, our k is the paper's −j mod m, and the layouts hold the repeats, which the paper builds inside LongRot.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Cells, Grid, Product, ProductAlgorithm, runs, total
from hemm_torch.kernels.matmul.operands import Shape
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.bicyclic import bicyclic_cell
from hemm_torch.kernels.matmul.slots.blocks import PRODUCT_COST, UNHOISTED_COST
from hemm_torch.kernels.matmul.slots.coprime import paddings


@register_algorithm
@dataclass(frozen=True, eq=False)
class BicyclicSegmented(ProductAlgorithm):
    """Pads the sizes to the coprime `padded`. All segments of a term rotate alike, so it needs at most 2m keys."""

    padded: Shape

    name = "bicyclic-segmented"

    @classmethod
    def variants(cls, problem: Product) -> Iterator[ProductAlgorithm]:
        n, m, p = paddings(problem.shape)
        best = np.lexsort((n + p, m * -(-n * p // problem.width)))[0]
        yield cls(problem, Shape(int(n[best]), int(m[best]), int(p[best])))

    @property
    def layouts(self) -> tuple[Cells, Cells, Cells]:
        (n, m, p), width = self.padded, self.problem.width

        def cells(rows: int, columns: int, length: int) -> Cells:
            return Cells((-(-length // width),), lambda i, t: bicyclic_cell(i * width + t, rows, columns, length))

        return cells(n, m, n * (p + m - 1)), cells(m, p, p * (n + m - 1)), cells(n, p, n * p)

    @property
    def result_block(self) -> tuple[int, int]:
        return self.padded.n, self.padded.p

    @property
    def rough_cost(self) -> float:
        per_product = PRODUCT_COST + sum(self.problem.encrypted) * (UNHOISTED_COST + 1)
        return self.padded.m * self.layouts[2].grid[0] * per_product

    def multiply(self, a: Grid, b: Grid) -> Grid:
        (n, m, p), segments, room = self.padded, self.layouts[2].grid[0], self.problem.room // 4
        r = n * pow(m, -1, p) % p  # Step 2

        def partial_sums(k: Indices) -> Grid:
            a_k = self._long_rot(a, k * n)  # Step 3a
            b_k = self._long_rot(b, k * (n - r * m) % (m * p))  # Step 3b
            return Grid.concatenate([a_k(part).dot(b_k(part)) for part in runs(segments, room // len(k))])  # Step 3c

        # Terms and segments are taken a few at a time, to bound the memory.
        return total(map(partial_sums, runs(m, room)))

    def _long_rot(self, x: Grid, steps: Indices) -> Callable[[Indices], Grid]:
        """LongRot (Algorithm 7). Returns a function that gives the chosen segments of x rotated, as (segments, steps).

        One rule replaces the paper's cases: mask the end of one vector and the start of the next, add, and rotate once.
        """
        skipped, within = np.divmod(steps[:, None], self.problem.width)
        is_next = np.array([0, 1])
        masks = x.masks(lambda place, step, is_next: (place < step) == is_next, within, is_next)

        def of_segments(segments: Indices) -> Grid:
            sources = segments[:, None, None] + skipped + is_next
            needed = (sources < x.shape[0]) & (within >= is_next)
            return x[np.where(needed, sources, 0)].where(needed).dot(masks).rotated(within[:, 0])

        return of_segments
