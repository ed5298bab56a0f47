"""What a matrix multiplication algorithm states and does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core.counts import Work
from hemm_torch.core.sparse import Indices, Matrix
from hemm_torch.kernels.matmul.grids.counted import CountedPool, Tally
from hemm_torch.kernels.matmul.grids.grid import Grid
from hemm_torch.kernels.matmul.grids.plain import PlainPool
from hemm_torch.kernels.matmul.grids.pool import Side
from hemm_torch.layouts.dense import DenseWeights
from hemm_torch.layouts.tiling import Tiling


class Algorithm(ABC):
    """An entry of the registry. An instance is the algorithm prepared for one problem."""

    name: ClassVar[str]

    @classmethod
    def objection(cls, problem: Any) -> str | None:
        """Why the algorithm does not apply, if it does not."""
        return None

    @property
    @abstractmethod
    def work(self) -> Work:
        """Its counts, rotation keys and depth, with nothing encoded beforehand."""


@dataclass(frozen=True)
class LinearMap:
    """`weights`, from places to places, times every encrypted row of one block of `source`."""

    weights: Matrix | DenseWeights
    source: Tiling
    target: Tiling
    encrypted: bool = False
    """Whether the weights will be encrypted."""
    hoists_sums: bool = False
    """The backend's trait."""


class MapAlgorithm(Algorithm):
    """Applies any matrix of weights, between any two tilings, in one level."""

    def __init__(self, problem: LinearMap) -> None:
        self.problem = problem

    @abstractmethod
    def run(self, evaluator: Evaluator, x: Ciphertexts, constants: Constants) -> Ciphertexts: ...


@dataclass(frozen=True)
class WholeMap:
    """Whole `weights` times each of about that many encrypted `vectors`."""

    weights: Matrix
    vectors: int


class AdditiveAlgorithm(Algorithm):
    """Compiles its weights into a circuit, which both additive schemes run."""

    def __init__(self, problem: WholeMap) -> None:
        self.problem = problem

    @property
    @abstractmethod
    def circuit(self) -> Circuit:
        """It takes one vector, or a few one after another."""

    @property
    def operations(self) -> float:
        """The additions and doublings for all vectors, by which the planner chooses."""
        return self.circuit.operations * self.runs

    @property
    def work(self) -> Work:
        return Work({0: self.circuit.counts * self.runs})

    @property
    def variant(self) -> str:
        """What it chose for these weights, for the plan."""
        return ""

    @property
    def runs(self) -> int:
        return -(-self.problem.vectors * self.problem.weights.shape[1] // self.circuit.inputs)


class Shape(NamedTuple):
    """n × m times m × p"""

    n: int
    m: int
    p: int

    def blocks_of(self, block: Shape) -> Shape:
        return Shape(*(-(-size // part) for size, part in zip(self, block, strict=True)))

    def __str__(self) -> str:
        return f"({self.n}, {self.m}, {self.p})"


@dataclass(frozen=True)
class Product:
    """Two matrices, in vectors of `width` places that rotate cyclically. At least one is encrypted."""

    shape: Shape
    width: int
    left: Side
    right: Side
    room: int
    """How many rotated vectors should exist at a time."""
    arriving: frozenset[tuple[int, int]] = frozenset()
    """The block sizes of operands that are earlier products, which are the cheapest to go on with."""
    members: int = 1
    """How many such products share the vectors, for an algorithm that `places_members`."""

    @property
    def encrypted(self) -> tuple[bool, bool]:
        return self.left is Side.ENCRYPTED, self.right is Side.ENCRYPTED


class Cells(NamedTuple):
    """How a matrix lies in a grid of vectors."""

    grid: tuple[int, ...]
    rule: Callable[..., tuple[Any, ...]]
    """From a position in the grid and a place, to a row, a column and perhaps a member. Any outside is padding."""

    def at_each_place(self, width: int) -> list[Indices]:
        """The rule's results for one vector after another."""
        shape = (*self.grid, width)
        return [np.broadcast_to(part, shape).ravel() for part in self.rule(*np.ix_(*map(np.arange, shape)))]


@dataclass(frozen=True, eq=False)
class ProductAlgorithm(Algorithm):
    """Multiplies two matrices in layouts of its own. Its counts, keys and depth follow from `multiply`."""

    problem: Product

    leaves_junk: ClassVar[bool] = True
    """Whether the places of the result that hold no element may be other than zero."""
    places_members: ClassVar[bool] = False
    """Whether it lays out a batch of products itself. Otherwise they are interleaved, without its knowing."""
    transposes: ClassVar[bool] = True
    """Whether it is also offered the transposed product."""

    @classmethod
    def variants(cls, problem: Product) -> Iterable[ProductAlgorithm]:
        """The ways of padding and blocking the problem that are worth pricing."""
        return [cls(problem)]

    @property
    @abstractmethod
    def layouts(self) -> tuple[Cells, Cells, Cells]:
        """Of the two operands, which are padded with zeros, and of the result."""

    @abstractmethod
    def multiply(self, a: Grid, b: Grid) -> Grid: ...

    @property
    def layout_key(self) -> Hashable:
        """Equal for variants with the same layouts."""
        return self

    @property
    def head_starts(self) -> tuple[int, int]:
        """The levels by which each operand starts above the other."""
        return 0, 0

    @property
    def rough_cost(self) -> float:
        """In rotations. It only spares the counting of variants that cannot win."""
        return 0.0

    @property
    def noise_gain(self) -> float:
        """The noise that an operand gathers on its way to the products, in that of a few rotations."""
        return 1.0

    @property
    def result_block(self) -> tuple[int, int] | None:
        return None

    @property
    def inner_lanes(self) -> int:
        """See `Tiling.inner`."""
        return 1

    @property
    def as_published(self) -> bool:
        """False for a variant with other counts than the name promises, which a forced algorithm avoids."""
        return True

    @cached_property
    def work(self) -> Work:
        tally, width = Tally(), self.problem.width

        def stand_in(side: Side, cells: Cells, head_start: int) -> Grid:
            count = int(np.prod(cells.grid))
            if side is Side.ENCRYPTED:
                return Grid.of(CountedPool(width, count, tally, max(self.head_starts) - head_start), cells.grid)
            return Grid.of(PlainPool(side, width, 1, count, lambda: np.zeros((count, width))), cells.grid)

        self.multiply(*map(stand_in, (self.problem.left, self.problem.right), self.layouts, self.head_starts))
        tally.work.held += tally.encrypted_weights
        return tally.work
