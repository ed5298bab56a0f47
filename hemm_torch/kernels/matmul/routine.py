"""A kernel with the conversions that bring its operands into its layouts, and its result out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core.counts import Work
from hemm_torch.core.sparse import Floats, Indices
from hemm_torch.kernels.matmul.grids.counted import lowering
from hemm_torch.kernels.matmul.grids.plain import PlainSlots
from hemm_torch.kernels.matmul.grids.pool import Side
from hemm_torch.kernels.matmul.kernel import Kernel
from hemm_torch.layouts.conversion import conversion
from hemm_torch.layouts.slot_map import SlotMap
from hemm_torch.layouts.tiling import EMPTY, Tiling


def wanted_tiling(kernel: Kernel, operand: int, index: Indices, features: int) -> Tiling:
    """The layout that the kernel takes, for an operand whose elements are these of a row's `features`."""
    sources = np.r_[index.ravel(), EMPTY][kernel.elements(operand)]
    return Tiling(kernel.task.slots, kernel.task.lanes, features, sources, inner=kernel.algorithm.inner_lanes).shrunk()


def result_tiling(kernel: Kernel) -> Tiling:
    task, algorithm = kernel.task, kernel.algorithm
    features, sources = task.batch * task.shape.n * task.shape.p, kernel.elements(2)
    junk = algorithm.leaves_junk and len(sources) > features
    return Tiling(task.slots, task.lanes, features, sources, junk, algorithm.inner_lanes).shrunk()


@dataclass(frozen=True, eq=False)
class Entry:
    """How an operand reaches the kernel."""

    wanted: Tiling
    source: Tiling | None = None
    """The layout that it has to be converted from, if any."""
    first_tile: int = 0
    """Without a conversion, where it starts among ciphertexts that hold it in several layouts."""

    @cached_property
    def conversion(self) -> SlotMap | None:
        return None if self.source is None else conversion(self.source, self.wanted)


@dataclass(frozen=True, eq=False)
class ProductRoutine:
    kernel: Kernel
    entries: tuple[Entry, Entry]
    target: Tiling | None = None
    """The layout that the result is converted to, if any."""
    factor: float = 1.0
    """What that conversion multiplies by."""
    weights: Floats | None = None
    """The right operand, as one row, if it is a constant."""

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def is_direct(self) -> bool:
        return self.target is None and all(entry.source is None for entry in self.entries)

    @property
    def levels(self) -> tuple[int, ...]:
        """From each operand to the result."""
        own = self.kernel.work.depth + (self.target is not None)
        return tuple(
            own - start + (x.source is not None) for x, start in zip(self.entries, self.kernel.starts, strict=True)
        )

    def work(self, spent: Sequence[int]) -> Work:
        """For operands that have spent these levels."""
        kernel, work = self.kernel, Work()
        ready = {}
        for operand, (entry, side, start) in enumerate(zip(self.entries, kernel.task.sides, spent, strict=False)):
            if entry.conversion:
                work.include(entry.conversion.work, start)
            if side is Side.ENCRYPTED:
                ready[operand] = start + bool(entry.conversion) - kernel.starts[operand]
        start = max(ready.values())
        for operand in (operand for operand in ready if ready[operand] < start):
            work.add(start + kernel.starts[operand] - 1, lowering(kernel.tiles[operand]))
        work.include(kernel.work, start)
        if self._exit:
            work.include(self._exit.work, work.depth)
        work.held += sum(kernel.tiles[operand] for operand in ready) + kernel.tiles[2]
        return work

    def run(self, evaluator: Evaluator, operands: Sequence[Ciphertexts | Floats], constants: Constants) -> Ciphertexts:
        """For one block of rows. A plain operand is `(rows, features)`, or one row for all."""
        operands = operands if self.weights is None else [*operands, self.weights]
        given = [(x.level, n) for x, n in zip(operands, self.levels, strict=True) if isinstance(x, Ciphertexts)]
        evaluator.level_after(*min(given, key=lambda pair: pair[0] - pair[1]))
        entered = [self._enter(evaluator, x, i, constants.public.within(("entry", i))) for i, x in enumerate(operands)]
        joining = list(zip(entered, self.kernel.starts, strict=True))
        level = min(x.level + start for x, start in joining if isinstance(x, Ciphertexts))
        aligned = [evaluator.lower(x, level - start) if isinstance(x, Ciphertexts) else x for x, start in joining]
        result = self.kernel.run(evaluator, aligned, constants)
        return self._exit.run(evaluator, result, constants.public.within("exit")) if self._exit else result

    def _enter(
        self, evaluator: Evaluator, x: Ciphertexts | Floats, operand: int, constants: Constants
    ) -> Ciphertexts | PlainSlots:
        entry = self.entries[operand]
        if not isinstance(x, Ciphertexts):
            return partial(entry.wanted.pack, x)
        if entry.conversion:
            return entry.conversion.run(evaluator, x, constants)
        return Ciphertexts(x.items[entry.first_tile :][: entry.wanted.tiles], x.level)

    @cached_property
    def _exit(self) -> SlotMap | None:
        return None if self.target is None else conversion(result_tiling(self.kernel), self.target, self.factor)
