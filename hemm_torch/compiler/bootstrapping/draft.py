"""A blueprint whose program has no bootstraps yet, and the packing that it becomes with them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hemm_torch.backends.evaluator import is_whole
from hemm_torch.compiler.blueprint import Blueprint
from hemm_torch.compiler.bootstrapping.placement import Job, Placement, place
from hemm_torch.compiler.packing import Packer, Packing, Routine, Routines
from hemm_torch.compiler.program import (
    BootstrapOperation,
    Operation,
    ProductOperation,
    Program,
    SeriesOperation,
    SumOperation,
)
from hemm_torch.core.counts import Work
from hemm_torch.kernels.matmul.choice import Clock
from hemm_torch.kernels.matmul.routine import ProductRoutine


def needs_of(operation: Operation, routine: Routine | None = None) -> tuple[int, ...]:
    """The levels from each source to the result."""
    match operation:
        case SeriesOperation():
            return (operation.series.depth,)
        case SumOperation():
            return tuple(int(not is_whole(factor)) for factor in operation.factors)
        case ProductOperation():
            return tuple(need for factor in operation.factors for need in (1 + (not is_whole(factor)), 1))
    count = len(operation.sources)
    return routine.levels[:count] if isinstance(routine, ProductRoutine) else (1,) * count


@dataclass(frozen=True, eq=False)
class LeveledDraft:
    blueprint: Blueprint
    program: Program
    routines: Routines
    magnitudes: list[float]
    """Of each operation's result, in real numbers."""

    @cached_property
    def periods(self) -> list[int]:
        """The slots after which each operation's result repeats."""
        return [tiling.period * tiling.lanes for tiling in self.blueprint.tilings[self._first :]]

    @cached_property
    def needs(self) -> list[tuple[int, ...]]:
        return [needs_of(x, self.routines.get(position)) for position, x in enumerate(self.program.operations)]

    def placement(self, packer: Packer) -> Placement | None:
        assert packer.bootstrapper
        top = packer.bootstrapper.parameters.exit_level
        if max(map(max, self.needs)) > top:
            return None
        return place([self._job(packer, position) for position in range(len(self.needs))], top)

    def packed(self, packer: Packer, placement: Placement) -> Packing:
        """Each bootstrap becomes an operation of its own, and all later readers take its result."""
        assert packer.bootstrapper
        top, first, program = packer.bootstrapper.parameters.exit_level, self._first, self.program
        operations: list[Operation] = []
        # Each old value's new number, each new value's old one, and each operation's new position.
        numbers, origins, moved = list(range(first)), list(range(first)), []
        for position, (operation, level) in enumerate(zip(program.operations, placement.levels, strict=True)):
            # Sums and products lower their own operands, as part of their work.
            needs = () if isinstance(operation, SumOperation | ProductOperation) else self.needs[position]
            sources, entries = (numbers[x] for x in operation.sources), (top - level - need for need in needs)
            moved.append(len(operations))
            operations.append(replace(operation, sources=tuple(sources), depth=top - level, entries=tuple(entries)))
            origins.append(first + position)
            if placement.bootstrapped[position]:
                head = operation.names[:1], (len(origins) - 1,), operation.features, 0
                operations.append(BootstrapOperation(*head, self._bound(position)))
                origins.append(first + position)
            numbers.append(len(origins) - 1)
        blueprint = Blueprint(
            self.blueprint.lanes,
            tuple(self.blueprint.tilings[value] for value in origins),
            {moved[position]: routine for position, routine in self.blueprint.products.items()},
            {moved[position]: places for position, places in self.blueprint.patches.items()},
        )
        program = replace(
            program,
            operations=tuple(operations),
            outputs=tuple(numbers[value] for value in program.outputs),
            units=tuple(program.units[value] for value in origins),
        )
        return packer.priced(blueprint, program, {moved[position]: x for position, x in self.routines.items()})

    @property
    def _first(self) -> int:
        return len(self.program.input_features)

    def _bound(self, position: int) -> float:
        return self.magnitudes[position] / self.program.units[self._first + position]

    def _job(self, packer: Packer, position: int) -> Job:
        bootstrapper, first, needs = packer.bootstrapper, self._first, self.needs[position]
        assert bootstrapper
        parameters, work = bootstrapper.parameters, self._work(packer, position)
        starts = range(max(needs), parameters.exit_level + 1)
        fits = self.periods[position] <= parameters.period
        return Job(
            tuple(None if x < first else x - first for x in self.program.operations[position].sources),
            needs,
            np.array([Clock(packer.backend, start, cached=False).seconds(work) for start in starts]),
            bootstrapper.entry_level(self._bound(position)),
            bootstrapper.seconds(self.blueprint.tilings[first + position].tiles) if fits else math.inf,
        )

    def _work(self, packer: Packer, position: int) -> Work:
        """From the level of its highest source. It is the same for all parameters."""
        if position not in self._works:
            depth, tiles = max(needs := self.needs[position]), self.blueprint.tilings[self._first + position].tiles
            alone = replace(self.program.operations[position], depth=depth)
            self._works[position] = packer.work(alone, [depth - x for x in needs], self.routines.get(position), tiles)
        return self._works[position]

    @cached_property
    def _works(self) -> dict[int, Work]:
        return {}
