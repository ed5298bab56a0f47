"""A product algorithm fitted to real ciphertexts: to their lanes, to a batch of matrices, and either way round."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count, islice

import numpy as np

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core.counts import Work
from hemm_torch.core.sparse import Indices
from hemm_torch.kernels.matmul.algorithm import Cells, Product, ProductAlgorithm, Shape
from hemm_torch.kernels.matmul.grids.encrypted import EncryptedPool
from hemm_torch.kernels.matmul.grids.grid import Grid
from hemm_torch.kernels.matmul.grids.plain import PlainPool, PlainSlots
from hemm_torch.kernels.matmul.grids.pool import Side
from hemm_torch.layouts.tiling import EMPTY, power_of_two_above

_SLOTS_AT_ONCE = 2**23
# More matrices to a ciphertext save rotations and waste padding. This many ways of sharing are compared.
_SHARINGS = 3


@dataclass(frozen=True)
class Task:
    """`batch` products of one shape, in each of `lanes` rows."""

    batch: int
    shape: Shape
    slots: int
    lanes: int
    sides: tuple[Side, Side]
    arriving: frozenset[tuple[int, int]] = frozenset()

    @property
    def width(self) -> int:
        return self.slots // self.lanes

    def product(self, algorithm: type[ProductAlgorithm], sharing: int = 1, *, transposed: bool = False) -> Product:
        order = -1 if transposed else 1
        left, right = self.sides[::order]
        room, members = _SLOTS_AT_ONCE // self.slots, sharing if algorithm.places_members else 1
        return Product(
            Shape(*self.shape[::order]), self.width * members // sharing, left, right, room, self.arriving, members
        )


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    task: Task
    algorithm: ProductAlgorithm
    sharing: int
    """How many matrices of the batch share a ciphertext."""
    transposed: bool
    """Whether the algorithm computes `(Bᵀ · Aᵀ)ᵀ`."""

    @property
    def repeats(self) -> int:
        return -(-self.task.batch // self.sharing)

    @cached_property
    def tiles(self) -> list[int]:
        """The ciphertexts of the left operand, the right one and the result."""
        return [self.repeats * math.prod(cells.grid) for cells in self._layouts]

    @cached_property
    def rough_cost(self) -> float:
        encrypted = sum(
            tiles for tiles, side in zip(self.tiles, self.task.sides, strict=False) if side is Side.ENCRYPTED
        )
        return self.repeats * self.algorithm.rough_cost + encrypted / 2

    @cached_property
    def work(self) -> Work:
        work = Work()
        work.include(self.algorithm.work, times=self.repeats, lanes=self.task.slots // self.algorithm.problem.width)
        return work

    @cached_property
    def layout_key(self) -> Hashable:
        return self.task, self.algorithm.layout_key, self.sharing, self.transposed

    @property
    def starts(self) -> list[int]:
        """The levels of `work` that are spent when each operand joins."""
        head_starts = self.algorithm.head_starts[:: -1 if self.transposed else 1]
        return [max(head_starts) - head_start for head_start in head_starts]

    def elements(self, matrix: int) -> Indices:
        """For each place of the left operand (0), the right one (1) or the result (2), its element or `EMPTY`."""
        n, m, p = self.task.shape
        height, length = [(n, m), (m, p), (n, p)][matrix]
        rows, columns, *own_members = self._layouts[matrix].at_each_place(self.algorithm.problem.width)
        rows, columns = (columns, rows) if self.transposed else (rows, columns)
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < length)
        if self.task.batch == 1:
            return np.where(inside, rows * length + columns, EMPTY)
        members = np.arange(self.repeats)[:, None, None] * self.sharing
        members = members + (own_members[0][:, None] if own_members else np.arange(self.sharing))
        elements = members * (height * length) + (rows * length + columns)[:, None]
        return np.where(inside[:, None] & (members < self.task.batch), elements, EMPTY).ravel()

    def run(
        self, evaluator: Evaluator, operands: Sequence[Ciphertexts | PlainSlots], constants: Constants
    ) -> Ciphertexts:
        """The encrypted operands must be at the levels that `starts` implies."""
        width, names = self.algorithm.problem.width, count()
        lanes = self.task.slots // width

        def grid(x: Ciphertexts | PlainSlots, side: Side, cells: Cells, tiles: int) -> Grid:
            pool = (
                EncryptedPool(width, lanes, x, evaluator, constants, names)
                if isinstance(x, Ciphertexts)
                else PlainPool(side, width, lanes, tiles, x)
            )
            return Grid.of(pool, (self.repeats, *cells.grid))

        a, b = list(map(grid, operands, self.task.sides, self._layouts, self.tiles))[:: -1 if self.transposed else 1]
        result = Grid.concatenate([self.algorithm.multiply(a[i], b[i]) for i in range(self.repeats)])
        assert isinstance(result.pool, EncryptedPool)
        return result.pool.taken(result.index)

    @cached_property
    def _layouts(self) -> tuple[Cells, Cells, Cells]:
        left, right, result = self.algorithm.layouts
        return (right, left, result) if self.transposed else (left, right, result)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_layouts"}


@lru_cache(maxsize=1024)
def kernels(algorithm: type[ProductAlgorithm], task: Task) -> list[Kernel]:
    """The ways in which an algorithm can do a task. There are none if it objects."""

    def with_sharing(sharing: int) -> list[Kernel]:
        return [
            Kernel(algorithm.name, task, variant, sharing, transposed)
            for transposed in (False, True)[: 1 + algorithm.transposes]
            for variant in _variants(algorithm, task.product(algorithm, sharing, transposed=transposed))
        ]

    most = min(task.width, power_of_two_above(task.batch))
    options = filter(None, (with_sharing(most >> bit) for bit in range(most.bit_length())))
    return [kernel for option in islice(options, _SHARINGS) for kernel in option]


@lru_cache(maxsize=1024)
def _variants(algorithm: type[ProductAlgorithm], product: Product) -> list[ProductAlgorithm]:
    return [] if algorithm.objection(product) else list(algorithm.variants(product))
