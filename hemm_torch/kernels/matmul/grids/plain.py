"""Vectors in the clear. They are computed only when no encoding of them is at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from hemm_torch.core import Floats, Indices
from hemm_torch.kernels.baby_giant import BabyGiantSteps
from hemm_torch.kernels.matmul.grids.pool import ABSENT, Pool
from hemm_torch.kernels.matmul.operands import Side

PlainSlots: TypeAlias = Callable[[], Floats]
"""Computes a row of slots for each vector."""


@dataclass(eq=False)
class PlainPool(Pool):
    side: Side
    width: int
    lanes: int
    count: int
    compute: PlainSlots
    encoded: dict[int, Any] = field(default_factory=dict)
    """By level, for the encrypted pools that meet this one."""

    @cached_property
    def slots(self) -> Floats:
        return self.compute()

    def __len__(self) -> int:
        return self.count

    def rotate(self, positions: Indices, steps: Indices) -> Pool:
        return self._derived(len(positions), lambda: self._rolled(positions, steps))

    def rotate_sum(self, positions: Indices, steps: Indices) -> Pool:
        return self._derived(len(positions), lambda: sum(map(self._rolled, positions.T, steps.T), np.zeros(1)))

    def dot(self, positions: Indices, other: PlainPool, others: Indices, sums: int) -> Pool:
        def compute() -> Floats:
            terms = zip(positions.reshape(sums, -1).T, others.reshape(sums, -1).T, strict=True)
            return sum((self._taken(ours) * other._taken(theirs) for ours, theirs in terms), np.zeros(1))

        return (other if self.side is Side.MASK else self)._derived(sums, compute)

    def transform(self, positions: Indices, steps: BabyGiantSteps, masks: PlainPool) -> Pool:
        rotated, shape = self.rotate(positions[steps.inputs], steps.offsets * steps.unit), (len(positions), len(masks))
        terms = np.arange(len(rotated)).reshape(shape)
        return rotated.dot(terms, masks, terms % len(masks), len(positions))

    def add(self, positions: Indices, other: PlainPool, others: Indices, sign: int) -> Pool:
        return self._derived(len(positions), lambda: self.slots[positions] + sign * other.slots[others])

    def lower(self, positions: Indices, levels: int) -> Pool:
        return self._derived(len(positions), lambda: self.slots[positions])

    def join(self, others: Sequence[PlainPool]) -> Pool:
        pools = [self, *others]
        return self._derived(sum(map(len, pools)), lambda: np.concatenate([pool.slots for pool in pools]))

    def _derived(self, count: int, compute: PlainSlots) -> PlainPool:
        return PlainPool(self.side, self.width, self.lanes, count, compute)

    def _taken(self, positions: Indices) -> Floats:
        return np.where(positions[:, None] == ABSENT, 0.0, self.slots[positions])

    def _rolled(self, positions: Indices, steps: Indices) -> Floats:
        return np.stack([np.roll(x, -step * self.lanes) for x, step in zip(self._taken(positions), steps, strict=True)])
