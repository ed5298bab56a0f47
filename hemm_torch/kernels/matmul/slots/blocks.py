"""Products in blocks of one vector each, with every block's rotations made once and used for a whole row or column."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from hemm_torch.core.sparse import Indices
from hemm_torch.kernels.matmul.algorithm import Cells, Product, ProductAlgorithm, Shape
from hemm_torch.kernels.matmul.grids.grid import Grid, runs, total

# Costs in rotations.
PRODUCT_COST = 0.2
RELINEARIZATION_COST = 2.0
UNHOISTED_COST = 1.7

_A = TypeVar("_A", bound="Blocked")
Cell: TypeAlias = tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class Blocked(ProductAlgorithm):
    """Each block is spread into *groups* of *terms*. Like terms multiply, and each group's sum is gathered."""

    block: Shape

    @abstractmethod
    def left_cell(self, place: Indices) -> Cell:
        """The row and column within a block, with a negative row for a zero."""

    @abstractmethod
    def right_cell(self, place: Indices) -> Cell: ...

    @abstractmethod
    def result_cell(self, place: Indices) -> Cell: ...

    @abstractmethod
    def spread_left(self, a: Grid) -> Grid:
        """Adds two axes, for groups and terms."""

    @abstractmethod
    def spread_right(self, b: Grid) -> Grid: ...

    def gather(self, groups: Grid) -> Grid:
        return groups[..., 0]

    @property
    def terms(self) -> int:
        """The products for a pair of blocks."""
        return self.block.m

    @cached_property
    def grid(self) -> Shape:
        return self.problem.shape.blocks_of(self.block)

    @property
    def result_block(self) -> tuple[int, int]:
        return self.block.n, self.block.p

    @property
    def layouts(self) -> tuple[Cells, Cells, Cells]:
        def cells(down: int, across: int, within: Callable[[Indices], Cell]) -> Cells:
            def rule(i: Indices, j: Indices, place: Indices) -> Cell:
                row, column = within(place)
                return np.where(row < 0, row, i * self.block[down] + row), j * self.block[across] + column

            return Cells((self.grid[down], self.grid[across]), rule)

        return cells(0, 1, self.left_cell), cells(1, 2, self.right_cell), cells(0, 2, self.result_cell)

    def multiply(self, a: Grid, b: Grid) -> Grid:
        (down, inner), across = a.shape, b.shape[1]
        room = self.problem.room // self.terms

        def partial_sums(part: Indices) -> Grid:
            left = self.spread_left(a[:, part]).transpose(0, 2, 1, 3)
            stripes = (
                left[:, None].dot(self.spread_right(b[part][:, stripe]).transpose(1, 2, 0, 3), axes=2)
                for stripe in runs(across, max(room // len(part) - down, down))
            )
            return Grid.concatenate(list(stripes), axis=1)

        return self.gather(total(map(partial_sums, runs(inner, room // (down + across)))))

    def cost_of(self, left: float, right: float, gathering: float) -> float:
        """The rough cost, from that of spreading one block on either side and of finishing one."""
        return float(blocked_cost(self.problem, self.grid, self.terms, left, right, gathering))


def blocked_cost(problem: Product, grid: Iterable[Any], terms: Any, left: Any, right: Any, gathering: Any) -> Any:
    down, inner, across = grid
    spreading = problem.encrypted[0] * down * left + problem.encrypted[1] * across * right
    return inner * (spreading + PRODUCT_COST * down * across * terms) + down * across * gathering


def block_sizes(size: int) -> list[int]:
    """The sizes that cut `size` into equal blocks, thinned where there are many."""
    counts = {*range(1, min(size, 12) + 1), *np.geomspace(1, size, 4 * size.bit_length()).round().astype(int).tolist()}
    return sorted({-(-size // count) for count in counts})


def cheapest(variants: Iterable[_A], count: int) -> list[_A]:
    def with_tiles(variant: _A) -> float:
        down, inner, across = variant.grid
        return variant.rough_cost + inner * (down + across) + down * across

    return sorted(variants, key=with_tiles)[:count]


@dataclass(frozen=True, eq=False)
class Shifting(Blocked):
    """Term k of the left operand is the block rotated by `k * unit`, where `k = group * stride + baby`.

    With `giant_steps`, a group's share of that rotation waits until its products are summed, and the right operand is
    rotated back to match. Without, it is made first. Either way the keys grow with the root of the terms.
    """

    stride: int
    giant_steps: bool

    @property
    @abstractmethod
    def unit(self) -> int: ...

    @abstractmethod
    def right_terms(self, b: Grid, owed: Indices) -> Grid:
        """The terms by group and baby, each group rotated back by what it is `owed`."""

    @property
    def layout_key(self) -> Hashable:
        return type(self), self.block, self.grid, self.unit

    @staticmethod
    def schedules(terms: int) -> Iterator[tuple[int, bool]]:
        """The strides that are worth pricing, and whether with giant steps."""
        root = math.isqrt(terms - 1) + 1
        yield root, False
        yield from ((stride, True) for stride in dict.fromkeys(min(terms, root << bit) for bit in range(3)))

    @property
    def numbers(self) -> Indices:
        """The terms by group and baby. The last group may run past the end."""
        return np.arange(-(-self.terms // self.stride) * self.stride).reshape(-1, self.stride)

    def spread_left(self, a: Grid) -> Grid:
        numbers = self.numbers
        starts = a[..., None, None] if self.giant_steps else a[..., None, None].rotated(numbers[:, :1] * self.unit)
        return self._summed_together(starts.where(numbers < self.terms).rotated(numbers[0] * self.unit))

    def spread_right(self, b: Grid) -> Grid:
        owed = self.numbers[:, :1] * self.unit * self.giant_steps
        return self._summed_together(self.right_terms(b[..., None, None], owed))

    def gather(self, groups: Grid) -> Grid:
        return groups.rotated_sum(self.numbers[:, 0] * self.unit) if self.giant_steps else groups[..., 0]

    @property
    def rough_cost(self) -> float:
        groups = -(-self.terms // self.stride) if self.giant_steps else 1
        left = (self.stride if self.giant_steps else self.terms) - 1
        gathering = groups * RELINEARIZATION_COST + (groups - 1) / 2
        return self.cost_of(left, self.terms - 1, gathering)

    def _summed_together(self, terms: Grid) -> Grid:
        return terms if self.giant_steps else terms.reshape(*terms.shape[:-2], 1, -1)
