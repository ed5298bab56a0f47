"""What slot products share: cutting matrices into blocks, and splitting rotations into baby and giant steps."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Cells, Grid, Product, ProductAlgorithm, runs, total
from hemm_torch.kernels.matmul.operands import Shape

# The unit of cost is one hoisted rotation.
PRODUCT_COST = 0.2
RELINEARIZATION_COST = 2.0
UNHOISTED_COST = 1.7

Cell: TypeAlias = tuple[Any, Any]


@dataclass(frozen=True, eq=False)
class Blocked(ProductAlgorithm):
    """Cuts (n, m, p) into a `grid` of (down, inner, across) products of shape `block`, with one vector to a block.

    A subclass lays out one block, and writes the product of two as a sum of slot-wise products, called terms.
    """

    block: Shape

    @abstractmethod
    def left_cell(self, place: Indices) -> Cell:
        """Returns the row and column of A's block that each place holds. A negative row stands for a zero."""

    @abstractmethod
    def right_cell(self, place: Indices) -> Cell: ...

    @abstractmethod
    def result_cell(self, place: Indices) -> Cell: ...

    def spread_left(self, a: Grid) -> Grid:
        """Returns the factors (..., 1, terms) that `multiply` takes from each block. The default is the block alone."""
        return a[..., None, None]

    def spread_right(self, b: Grid) -> Grid:
        return b[..., None, None]

    @property
    def terms(self) -> int:
        """The number of slot-wise products that one pair of blocks takes."""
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
        return self.sum_of_products(a, self.spread_left, b, self.spread_right)[..., 0]

    def sum_of_products(self, a: Grid, left: Callable[[Grid], Grid], b: Grid, right: Callable[[Grid], Grid]) -> Grid:
        """Sums left(a[i, h]) ⊙ right(b[h, j]) over h and over the terms of each group, giving (down, across, groups).

        `left` and `right` turn blocks (...) into factors (..., groups, terms of a group). They see each block once,
        and only as many at a time as fit in `problem.room`, which bounds the memory.
        """
        (down, inner), across = a.shape, b.shape[1]
        room = self.problem.room // self.terms

        def partial_sums(part: Indices) -> Grid:
            factors = left(a[:, part]).transpose(0, 2, 1, 3)
            stripes = (
                factors[:, None].dot(right(b[part][:, stripe]).transpose(1, 2, 0, 3), axes=2)
                for stripe in runs(across, max(room // len(part) - down, down))
            )
            return Grid.concatenate(list(stripes), axis=1)

        return total(map(partial_sums, runs(inner, room // (down + across))))

    def cost_of(self, left: float, right: float, finish: float) -> float:
        return float(blocked_cost(self.problem, self.grid, self.terms, left, right, finish))


def blocked_cost(problem: Product, grid: Iterable[Any], terms: Any, left: Any, right: Any, finish: Any) -> Any:
    """Prices a product, given the costs of making the factors of a block of A or B, and of finishing a result block."""
    down, inner, across = grid
    factors = problem.encrypted[0] * down * left + problem.encrypted[1] * across * right
    return inner * (factors + PRODUCT_COST * down * across * terms) + down * across * finish


def block_sizes(size: int) -> list[int]:
    """Returns the sizes that cut `size` into 1 to 12 equal blocks, and into a sample of larger numbers of them."""
    counts = {*range(1, min(size, 12) + 1), *np.geomspace(1, size, 4 * size.bit_length()).round().astype(int).tolist()}
    return sorted({-(-size // count) for count in counts})


@dataclass(frozen=True, eq=False)
class Shifting(Blocked):
    """Computes Σₖ Rot(a, αₖ) ⊙ Rot(b, βₖ) over m terms with O(√m) rotation keys, where a key per step would be 2m.

    The terms form groups of `stride`. Each rotation is made in two: a giant step to the first term of the group, then
    a baby step, whose keys the groups share. With `giant_steps`, A's giant step G is made last, on the group's sum:
    Rot(Σₖ Rot(a, αₖ − G) ⊙ Rot(b, βₖ − G), G). That spares most rotations of A, but relinearizes once per group.
    """

    stride: int
    giant_steps: bool

    @property
    def layout_key(self) -> Hashable:
        return type(self), self.block, self.grid

    @staticmethod
    def schedules(terms: int) -> Iterator[tuple[int, bool]]:
        """Yields the values of `stride` and `giant_steps` that are worth pricing."""
        root = math.isqrt(terms - 1) + 1
        yield root, False
        yield from ((stride, True) for stride in dict.fromkeys(min(terms, root << bit) for bit in range(3)))

    @property
    def numbers(self) -> Indices:
        """The index k of each term, as (groups, stride). The last group may run past the last term."""
        return np.arange(-(-self.terms // self.stride) * self.stride).reshape(-1, self.stride)

    def sum_of_rotated_products(self, a: Grid, alpha: Indices, b: Grid, beta: Indices) -> Grid:
        """Returns the blocks (down, across) of the result. Both steps are shaped like `numbers`, and αₖ = k·α₁."""

        def rotations(x: Grid, steps: Indices) -> Grid:
            giants = steps[:, :1]
            return x[..., None, None].rotated(giants).where(self.numbers < self.terms).rotated(steps - giants)

        def baby_steps(x: Grid) -> Grid:
            return x[..., None, None].where(self.numbers < self.terms).rotated(alpha[0])

        def one_group(steps: Indices) -> Callable[[Grid], Grid]:
            return lambda x: rotations(x, steps).reshape(*x.shape, 1, -1)

        if not self.giant_steps:
            return self.sum_of_products(a, one_group(alpha), b, one_group(beta))[..., 0]
        sums = self.sum_of_products(a, baby_steps, b, lambda x: rotations(x, beta - alpha[:, :1]))
        return sums.rotated_sum(alpha[:, 0])

    @property
    def rough_cost(self) -> float:
        groups = len(self.numbers) if self.giant_steps else 1
        left = (self.stride if self.giant_steps else self.terms) - 1
        return self.cost_of(left, self.terms - 1, groups * RELINEARIZATION_COST + (groups - 1) / 2)
