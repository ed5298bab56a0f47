"""The flat operations behind a grid."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hemm_torch.core import Indices
from hemm_torch.kernels.baby_giant import BabyGiantSteps
from hemm_torch.kernels.matmul.operands import Side

ABSENT = -1

_T = TypeVar("_T")


class Pool(ABC):
    """A list of vectors of `width` places, each place `lanes` slots wide. Positions in it may be `ABSENT`."""

    side: Side
    width: int
    lanes: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rotate(self, positions: Indices, steps: Indices) -> Pool:
        """Returns one vector for each position and step. The positions are sorted."""

    @abstractmethod
    def rotate_sum(self, positions: Indices, steps: Indices) -> Pool:
        """Returns one sum of rotations for each row. At most one step of a row is 0."""

    @abstractmethod
    def dot(self, positions: Indices, other: Any, others: Indices, sums: int) -> Pool:
        """Returns the products of two arrays of one shape, in that many `sums` of consecutive ones."""

    @abstractmethod
    def transform(self, positions: Indices, steps: BabyGiantSteps, masks: Any) -> Pool:
        """Runs `steps` on the vectors at these positions. Every vector meets the same plain `masks` as diagonals."""

    @abstractmethod
    def add(self, positions: Indices, other: Any, others: Indices, sign: int) -> Pool: ...

    @abstractmethod
    def lower(self, positions: Indices, levels: int) -> Pool: ...

    @abstractmethod
    def join(self, others: Sequence[Any]) -> Pool: ...

    def alike(self, jobs: Sequence[Callable[[], _T]]) -> list[_T]:
        return [job() for job in jobs]
