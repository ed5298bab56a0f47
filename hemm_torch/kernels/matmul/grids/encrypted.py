"""Vectors in ciphertexts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

import numpy as np

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import Periods
from hemm_torch.core import Floats, Indices
from hemm_torch.kernels.baby_giant import BabyGiantSteps
from hemm_torch.kernels.matmul.grids.plain import PlainPool
from hemm_torch.kernels.matmul.grids.pool import ABSENT, Pool
from hemm_torch.kernels.matmul.operands import Side

# Plaintext products are rescaled in runs of this many slots, before they leave the cache.
_SLOTS_IN_CACHE = 2**16


@dataclass(eq=False)
class EncryptedPool(Pool):
    width: int
    lanes: int
    ciphertexts: Ciphertexts
    evaluator: Evaluator
    constants: Constants
    names: Iterator[int]
    """Numbers the plain pools as they are met, which is the same on every run."""
    side = Side.ENCRYPTED

    def __len__(self) -> int:
        return len(self.ciphertexts.items)

    def rotate(self, positions: Indices, steps: Indices) -> Pool:
        x, wanted = self.ciphertexts, defaultdict(list)
        for position, step in zip(positions.tolist(), (steps * self.lanes).tolist(), strict=True):
            wanted[position].append(step)
        reached = self.evaluator.rotator(x.level).rotate([(x.items[position], own) for position, own in wanted.items()])
        items = [by_step[step] for by_step, own in zip(reached, wanted.values(), strict=True) for step in own]
        return self._holding(Ciphertexts(items, x.level))

    def rotate_sum(self, positions: Indices, steps: Indices) -> Pool:
        x = self.ciphertexts
        sums = [
            [(x.items[position], step) for position, step in zip(*row, strict=True) if position != ABSENT]
            for row in zip(positions.tolist(), (steps * self.lanes).tolist(), strict=True)
        ]
        return self._holding(Ciphertexts(self.evaluator.rotator(x.level).rotate_sum(sums), x.level))

    def dot(self, positions: Indices, other: EncryptedPool | PlainPool, others: Indices, sums: int) -> Pool:
        evaluator, x = self.evaluator, self.ciphertexts
        level = evaluator.level_after(x.level, 1)
        factors, encrypted = self._factors(other) if isinstance(other, PlainPool) else (other.ciphertexts.items, True)
        terms = _pairs(x.items, positions.reshape(sums, -1), factors, others.reshape(sums, -1))
        if encrypted:
            evaluator.require_relinearization(x.level)
            return self._holding(Ciphertexts(evaluator.backend.multiply(evaluator.keys, terms), level))
        size = max(2, _SLOTS_IN_CACHE // evaluator.parameters.slots)
        products = (evaluator.backend.multiply_plain(evaluator.keys, terms[i : i + size]) for i in range(0, sums, size))
        return self._holding(Ciphertexts.join([evaluator.rescale(part, x.level) for part in products]))

    def transform(self, positions: Indices, steps: BabyGiantSteps, masks: PlainPool) -> Pool:
        evaluator, x, count = self.evaluator, self.taken(positions), len(masks)
        evaluator.level_after(x.level, 1)
        diagonals, _ = self._factors(
            cast(PlainPool, masks.rotate(np.arange(count), -steps.giants[:count] * steps.unit))
        )

        def products(start: int, _: int, sums: list[list[tuple[Any, int]]]) -> Ciphertexts:
            terms = [[(item, diagonals[(start + i) % count]) for item, i in own] for own in sums]
            return evaluator.rescale(evaluator.backend.multiply_plain(evaluator.keys, terms), x.level)

        in_slots = replace(steps, unit=steps.unit * self.lanes, slots=steps.slots * self.lanes)
        return self._holding(in_slots.run(evaluator, x, products, count))

    def add(self, positions: Indices, other: EncryptedPool, others: Indices, sign: int) -> Pool:
        x, y = self.taken(positions), other.taken(others)
        return self._holding(self.evaluator.weighted_sum([(x, 1.0), (y, sign)], x.level))

    def lower(self, positions: Indices, levels: int) -> Pool:
        level = self.evaluator.level_after(self.ciphertexts.level, levels)
        return self._holding(self.evaluator.lower(self.taken(positions), level))

    def join(self, others: Sequence[EncryptedPool]) -> Pool:
        return self._holding(Ciphertexts.join([pool.ciphertexts for pool in (self, *others)]))

    def _holding(self, ciphertexts: Ciphertexts) -> EncryptedPool:
        return replace(self, ciphertexts=ciphertexts)

    def taken(self, positions: Indices) -> Ciphertexts:
        x = self.ciphertexts
        return Ciphertexts([x.items[position] for position in np.ravel(positions).tolist()], x.level)

    def _factors(self, pool: PlainPool) -> tuple[list[Any], bool]:
        """Returns the pool's vectors at our level, and whether they are ciphertexts."""
        level = self.ciphertexts.level
        constants = {Side.MASK: self.constants.public, Side.INPUT: Constants()}.get(pool.side, self.constants)

        def slots() -> Floats | Periods:
            # Masks follow from the shapes alone, so their period reveals nothing.
            return Periods.shortest(pool.slots) if pool.side is Side.MASK else pool.slots

        if level not in pool.encoded:
            pool.encoded[level] = constants.within(next(self.names)).get(self.evaluator, level, slots)
        return pool.encoded[level], constants.encrypted


def _pairs(xs: Sequence[Any], positions: Indices, ys: Sequence[Any], others: Indices) -> list[list[tuple[Any, Any]]]:
    """Returns for each row of the two `(sums, terms)` arrays the pairs that they pick, without the absent ones."""
    present = np.minimum(positions, others) != ABSENT
    pairs = zip(
        map(xs.__getitem__, positions[present].tolist()), map(ys.__getitem__, others[present].tolist()), strict=True
    )
    return [list(islice(pairs, count)) for count in present.sum(1).tolist()]
