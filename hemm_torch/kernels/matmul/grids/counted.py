"""Stand-ins for ciphertexts, which note the work that real ones would take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from hemm_torch.core import Counts, Indices, Work
from hemm_torch.kernels.baby_giant import BabyGiantSteps
from hemm_torch.kernels.matmul.grids.plain import PlainPool
from hemm_torch.kernels.matmul.grids.pool import ABSENT, Pool
from hemm_torch.kernels.matmul.operands import Side

_T = TypeVar("_T")
# From these on, the native kernels keep the factors of products in the cache.
_MANY_USES, _LONG_SUM = 12, 8


@dataclass
class Tally:
    work: Work = field(default_factory=Work)
    times: int = 1
    """How many runs the present one stands for."""
    encrypted_weights: int = 0


@dataclass(eq=False)
class CountedPool(Pool):
    width: int
    count: int
    tally: Tally
    spent: int = 0
    lanes = 1
    side = Side.ENCRYPTED

    def __len__(self) -> int:
        return self.count

    def rotate(self, positions: Indices, steps: Indices) -> Pool:
        moved = positions[steps != 0]
        sources = int(np.count_nonzero(np.diff(moved, prepend=ABSENT)))
        self._note(Counts(rotations=len(moved), decompositions=sources, divisions=len(moved)), steps[steps != 0])
        return self._result(len(positions))

    def rotate_sum(self, positions: Indices, steps: Indices) -> Pool:
        moved, unmoved = (positions != ABSENT) & (steps != 0), (positions != ABSENT) & (steps == 0)
        rotations, divided = int(moved.sum()), moved.any(1)
        additions = int((divided & unmoved.any(1)).sum())
        counts = Counts(rotations, decompositions=rotations, divisions=int(divided.sum()), additions=additions)
        self._note(counts, steps[moved])
        return self._result(len(positions))

    def dot(self, positions: Indices, other: CountedPool | PlainPool, others: Indices, sums: int) -> Pool:
        products = int(np.count_nonzero(np.minimum(positions, others) != ABSENT))
        new = 0
        if isinstance(other, CountedPool):
            assert other.spent == self.spent, "the factors of a product must be at one level"
        elif self.spent not in other.encoded:
            new = other.encoded[self.spent] = len(other)
        if other.side in (Side.ENCRYPTED, Side.ENCRYPTED_WEIGHTS):
            self._note(Counts(multiplications=products, relinearizations=sums))
            if 2 * products >= _MANY_USES * (len(self) + len(other)) and products >= _LONG_SUM * sums:
                self.tally.work.shared_products[self.spent] += products * self.tally.times
            self.tally.encrypted_weights += new * self.tally.times
        else:
            self._note(Counts(plain_multiplications=products, rescales=sums, encodings=new))
        return self._result(sums, levels=1)

    def transform(self, positions: Indices, steps: BabyGiantSteps, masks: PlainPool) -> Pool:
        products = Counts(plain_multiplications=len(steps.offsets), rescales=steps.sums, encodings=len(masks))
        self.tally.work.include(steps.work(products, rescaled=True), self.spent, times=self.tally.times)
        return self._result(len(positions), levels=1)

    def add(self, positions: Indices, other: CountedPool, others: Indices, sign: int) -> Pool:
        self._note(Counts(additions=len(positions) * (1 if sign > 0 else 2)))
        return self._result(len(positions))

    def lower(self, positions: Indices, levels: int) -> Pool:
        self._result(0, levels - 1)._note(lowering(len(positions)))
        return self._result(len(positions), levels)

    def join(self, others: Sequence[CountedPool]) -> Pool:
        return self._result(sum(map(len, (self, *others))))

    def alike(self, jobs: Sequence[Callable[[], _T]]) -> list[_T]:
        self.tally.times *= len(jobs)
        result = jobs[0]()
        self.tally.times //= len(jobs)
        return [result] * len(jobs)

    def _note(self, counts: Counts, steps: Indices | None = None) -> None:
        distinct: Iterable[int] = () if steps is None else np.flatnonzero(np.bincount(steps)).tolist()
        self.tally.work.add(self.spent, counts * self.tally.times, distinct)

    def _result(self, count: int, levels: int = 0) -> CountedPool:
        work = self.tally.work
        work.depth, work.held = max(work.depth, self.spent + levels), max(work.held, self.count + count)
        return CountedPool(self.width, count, self.tally, self.spent + levels)


def lowering(count: int) -> Counts:
    """Returns the counts of bringing ciphertexts to a lower level, all of which is done just above it."""
    return Counts(plain_multiplications=count, scalar_multiplications=count, rescales=count)
