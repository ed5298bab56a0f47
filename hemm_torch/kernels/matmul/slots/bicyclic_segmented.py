"""Algorithm 8 of the bicyclic paper: the encodings of whole matrices, cut into as many ciphertexts as they need."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from hemm_torch.core.sparse import Indices
from hemm_torch.kernels.matmul.algorithm import Cells, Product, ProductAlgorithm, Shape
from hemm_torch.kernels.matmul.grids.grid import Grid, runs, total
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.bicyclic import bicyclic_cell, right_steps
from hemm_torch.kernels.matmul.slots.blocks import PRODUCT_COST, UNHOISTED_COST
from hemm_torch.kernels.matmul.slots.coprime import paddings


@register_algorithm
@dataclass(frozen=True, eq=False)
class BicyclicSegmented(ProductAlgorithm):
    """The layouts hold the repeats, so a term's step is the same for all its segments: 2m keys at most."""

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
        segments, room = self.layouts[2].grid[0], self.problem.room // 4

        def partial_sums(terms: Indices) -> Grid:
            left = self._long_rotations(a, terms * self.padded.n)
            right = self._long_rotations(b, right_steps(self.padded, terms))
            return Grid.concatenate([left(part).dot(right(part)) for part in runs(segments, room // len(terms))])

        return total(map(partial_sums, runs(self.padded.m, room)))

    def _long_rotations(self, x: Grid, steps: Indices) -> Callable[[Indices], Grid]:
        """LongRot: a segment of the result is the end of one vector and the start of the next, rotated."""
        skipped, within = np.divmod(steps[:, None], self.problem.width)
        is_next = np.array([0, 1])
        masks = x.masks(lambda place, step, is_next: (place < step) == is_next, within, is_next)

        def of_segments(segments: Indices) -> Grid:
            sources = segments[:, None, None] + skipped + is_next
            needed = (sources < x.shape[0]) & (within >= is_next)
            return x[np.where(needed, sources, 0)].where(needed).dot(masks).rotated(within[:, 0])

        return of_segments
