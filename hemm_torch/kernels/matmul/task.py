"""A matrix product, as every algorithm is offered it."""

from __future__ import annotations

from dataclasses import dataclass

from hemm_torch.core import Indices
from hemm_torch.ir.weights import Weights
from hemm_torch.kernels.matmul.blas.problem import Problem, Ring
from hemm_torch.kernels.matmul.operands import Shape, Side
from hemm_torch.layouts.tiling import Tiling


@dataclass(frozen=True, eq=False)
class Layer:
    """Constant `weights` that apply to each of the `groups` of features, between two tilings that are fixed already."""

    weights: Weights
    groups: Indices
    source: Tiling
    target: Tiling
    windows: int | None = None
    """If the client lays the input out in patches, how many windows those have."""
    hoists_sums: bool = False
    """The backend's trait of that name."""
    rows: int = 1
    """How many rows a call is expected to have."""
    encodes_periods: bool = False
    """The backend's trait of that name, if keys can still be made for it."""


@dataclass(frozen=True)
class Task:
    """`batch` products of one shape in each row, on ciphertexts of `slots` slots that hold `lanes` rows.

    The planner offers a product first with its layouts open, and a layer again once they are fixed.
    """

    batch: int
    shape: Shape
    slots: int
    lanes: int
    sides: tuple[Side, Side]
    arriving: frozenset[tuple[int, int]] = frozenset()
    """The block sizes of operands that are earlier products, which are the cheapest to go on with."""
    layer: Layer | None = None
    """The weights and the layouts, if those are fixed."""
    coefficients: tuple[Problem, Ring, int] | None = None
    """For operands in coefficients: the precision that is asked for, the ring, and the number of primes."""

    @staticmethod
    def of_layer(layer: Layer, weights: Side = Side.WEIGHTS) -> Task:
        shape, tiling = Shape(len(layer.groups), *layer.weights.shape[::-1]), layer.source
        return Task(1, shape, tiling.slots, tiling.lanes, (Side.ENCRYPTED, weights), layer=layer)

    @property
    def width(self) -> int:
        return self.slots // self.lanes
