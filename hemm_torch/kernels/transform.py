"""Any linear map between two tilings, and the conversion of a value from one tiling to another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import Backend, Ciphertext, Periods, stored_period
from hemm_torch.core import Counts, Floats, Indices, Work, distinct
from hemm_torch.ir.cipher import Context, Data, Operation
from hemm_torch.ir.stand_ins import Noise
from hemm_torch.kernels.baby_giant import BabyGiantSteps
from hemm_torch.layouts.coefficients import CoefficientLayout
from hemm_torch.layouts.conversion import conversion_matrix
from hemm_torch.layouts.diagonals import Diagonals, PlacedMatrix
from hemm_torch.layouts.tiling import Tiling, power_of_two_above

# Baby steps share a decomposition and giant steps a division, which is the cheaper half.
# With encrypted weights a giant step needs a relinearization too.
_BABY_COST, _GIANT_COST, _RELINEARIZATION_COST = 2, 3, 4
_SLOTS_AT_ONCE = 2**20
# Pairing takes two more keys, which fewer diagonals do not pay for.
_FEWEST_PAIRED = 256
# Two folds at once, and double hoisting, save time for a few more keys. On a larger ring each is tens of megabytes.
_FEW_SLOTS = 8192


@dataclass(frozen=True, eq=False)
class LinearTransform:
    """The schedule of a map from places to places, which runs on every row of a block in one level.

    It multiplies by the listed `diagonals`, with baby steps below `stride`. Where the output has the shorter period,
    its repeats then hold partial sums, which are folded together `fold_radix` at a time.
    """

    source: Tiling
    target: Tiling
    diagonals: Indices
    stride: int
    fold_radix: int
    at_once: int
    """How many diagonals are encoded together."""
    encrypted: bool = False
    """Whether the weights will be encrypted."""
    subring: bool = False
    """Whether the backend keeps only one period of a plaintext, which is then cheaper to encode and to hold."""
    paired: bool = False
    """Whether diagonals that lie half a span apart share a plaintext, which halves the products and the encodings.

    With z = x + i·rotate(x, half) and the diagonals D and E, the real part of (D - i·E)·z is D·x + E·rotate(x, half).
    A baby step of an odd number of slots conjugates z, and so takes D + i·E.
    """
    double_hoisted: bool = False
    """Whether the baby steps, the giant steps and the folds all stay over the special primes, until one division.

    That suits a thin layer, whose time goes into key switching. It takes one ciphertext, and evenly spaced diagonals.
    """

    @staticmethod
    def plan(
        matrix: PlacedMatrix, source: Tiling, target: Tiling, *, encrypted: bool = False, hoists_sums: bool = False
    ) -> LinearTransform:
        """Returns the schedule with the cheapest rotations for the diagonals of `matrix`."""
        radix = 4 if hoists_sums and source.slots <= _FEW_SLOTS else 2
        diagonals, at_once = Diagonals(source, target).occupied(matrix), _SLOTS_AT_ONCE // source.slots
        return LinearTransform(source, target, diagonals, 1, radix, at_once, encrypted)._with_best_stride()

    def with_periods(self) -> list[LinearTransform]:
        """Returns the ways to run this schedule on a `PeriodicBackend`: real, and also complex or double-hoisted."""
        own, geometry = replace(self, subring=True), Diagonals(self.source, self.target)
        if self.can_hoist_twice and len(self.diagonals) < _FEWEST_PAIRED and self.source.slots <= _FEW_SLOTS:
            # Baby steps are then cheaper still.
            babies = power_of_two_above(min(len(self.diagonals), math.ceil(math.sqrt(2 * len(self.diagonals)))))
            return [own, replace(own, stride=babies * self._spacing, double_hoisted=True)]
        if not self.can_pair or len(self.diagonals) < _FEWEST_PAIRED:
            return [own]
        return [
            own,
            replace(own, diagonals=distinct(geometry.lower_halves(self.diagonals)), paired=True)._with_best_stride(),
        ]

    @property
    def can_pair(self) -> bool:
        """Whether half a span is a rotation, and by an even step."""
        return self._half > 0 and self._half % 2 == 0

    @property
    def can_hoist_twice(self) -> bool:
        if not (self.source.tiles == self.target.tiles == 1 < len(self.diagonals)) or self.encrypted or self.paired:
            return False
        evenly = np.arange(len(self.diagonals)) * self._spacing
        return self._spacing.bit_count() == 1 and np.array_equal(self.diagonals, evenly)

    def _with_best_stride(self) -> LinearTransform:
        geometry, giant_cost = Diagonals(self.source, self.target), _GIANT_COST + self.encrypted * _RELINEARIZATION_COST
        parts = geometry.parts(self.diagonals)

        def cost(stride: int) -> int:
            (_, babies), (_, giants) = BabyGiantSteps(*parts, stride, 1, geometry.span).rotations
            return _BABY_COST * len(babies) + giant_cost * len(giants)

        return replace(self, stride=min((2**bit for bit in range(geometry.span.bit_length())), key=cost))

    @cached_property
    def work(self) -> Work:
        count, tiles, late = len(self.diagonals), self.target.tiles, int(self.encrypted)
        slots, period = self.source.slots, max(self.source.period, self.target.period) * self.source.lanes
        # Encodings are counted in whole plaintexts.
        encodings = -(-count * stored_period(period, slots) // slots) if self.subring else count
        products = Counts(plain_multiplications=count, encodings=encodings, rescales=tiles)
        if self.encrypted:
            products = Counts(multiplications=count, relinearizations=self._steps.sums)
        folds, steps = len(self._folds) * tiles, [step for steps in self._folds for step in steps]
        if self.double_hoisted:
            work = self._steps.double_hoisted_work()
            work.add(0, Counts(len(steps), decompositions=folds, divisions=-(-folds // 2), encodings=encodings), steps)
            return replace(work, extended_products=count)
        work = self._steps.work(products, rescaled=self.encrypted)
        work.add(late, Counts(len(steps) * tiles, decompositions=folds, divisions=folds, additions=folds), steps)
        if self.paired:
            ends = self.source.tiles + tiles
            counts = Counts(ends, 0, self.source.tiles, decompositions=ends, divisions=ends, additions=ends)
            work.add(0, counts, [self._half, slots])
        work.held += late * count
        return work

    def run(self, context: Context, x: Ciphertexts, matrix: Callable[[], PlacedMatrix]) -> Ciphertexts:
        """Maps every block of `x`. It calls `matrix` only if the context has no encoding of some diagonals."""
        evaluator, constants, source = context.evaluator, context.constants, self.source
        level = evaluator.level_after(x.level, 1)
        geometry = Diagonals(source, self.target)

        def shifts() -> Indices:
            return self._steps.giants * self._steps.unit // source.lanes

        reader = cache(lambda: geometry.reader(matrix(), self.diagonals, shifts(), paired=self.paired))

        def slots(start: int, stop: int) -> Periods:
            values = reader()(start, stop)
            if self.paired:
                is_odd = self._steps.offsets[start:stop, None] % self.stride * source.lanes % 2
                values.real *= 0.5
                values.imag *= is_odd - 0.5
            return Periods(values, source.lanes)

        def products(start: int, stop: int, sums: list[list[tuple[Ciphertext, int]]]) -> Ciphertexts:
            diagonals = constants.within(start).get(evaluator, x.level, partial(slots, start, stop))
            terms = [[(item, diagonals[i]) for item, i in own] for own in sums]
            if constants.encrypted:
                return Ciphertexts(evaluator.backend.multiply(evaluator.keys, terms), level)
            return Ciphertexts(evaluator.backend.multiply_plain(evaluator.keys, terms), x.level)

        def mapped(block: Ciphertexts) -> Ciphertexts:
            y = self._steps.run(
                evaluator, self._complex(evaluator, block) if self.paired else block, products, self.at_once
            )
            y = evaluator.add(y, evaluator.conjugated(y)) if self.paired else y
            totals, rotator = y.items, evaluator.rotator(y.level)
            for steps in self._folds:
                totals = rotator.rotate_sum([[(total, step) for step in (0, *steps)] for total in totals])
            # Plaintext products are rescaled last, which keeps the noise of giant steps and folds out of the result.
            return Ciphertexts(totals, level) if constants.encrypted else evaluator.rescale(totals, x.level)

        if self._runs_double_hoisted(evaluator, x.level):
            values = partial(slots, 0, len(self.diagonals))
            diagonals = constants.get(evaluator, x.level, values, extended=True)
            hoisted = partial(self._steps.run_double_hoisted, evaluator, diagonals=diagonals, folds=self._folds)
            return Ciphertexts(list(map(hoisted, x.items)), level)
        return Ciphertexts.join([mapped(block) for block in x.split(source.tiles)])

    def _runs_double_hoisted(self, evaluator: Evaluator, level: int) -> bool:
        """Another backend, or keys that compose their steps from fewer, would take the same steps one by one."""
        limbs, keys = evaluator.parameters.limbs(level), evaluator.request.rotations
        is_offered = self.double_hoisted and evaluator.backend.traits.encodes_periods
        return is_offered and all(keys.get(step, 0) >= limbs for step in self.work.steps)

    @property
    def _spacing(self) -> int:
        """The offset between the first two diagonals."""
        return int(self.diagonals[1])

    def _complex(self, evaluator: Evaluator, x: Ciphertexts) -> Ciphertexts:
        moved = evaluator.rotator(x.level).rotate_sum([[(item, self._half)] for item in x.items])
        return evaluator.add(x, evaluator.times_i(Ciphertexts(moved, x.level)))

    @property
    def _half(self) -> int:
        return Diagonals(self.source, self.target).span // 2 * self.source.lanes

    @cached_property
    def _steps(self) -> BabyGiantSteps:
        outputs, offsets, inputs = Diagonals(self.source, self.target).parts(self.diagonals)
        spacing = self._spacing if self.double_hoisted else 1
        sizes = self.stride // spacing, self.source.lanes * spacing, self.source.slots
        return BabyGiantSteps(outputs, offsets // spacing, inputs, *sizes, by_horner=self.double_hoisted)

    @cached_property
    def _folds(self) -> list[range]:
        """The steps of each round of folding."""
        folds, step, end = [], self.target.period * self.source.lanes, self.source.period * self.source.lanes
        while step < end:
            folds.append(range(step, min(self.fold_radix * step, end), step))
            step *= self.fold_radix
        return folds


def plan_conversion(source: Tiling, target: Tiling) -> LinearTransform:
    return LinearTransform.plan(conversion_matrix(source, target), source, target)


@dataclass(frozen=True, eq=False)
class Repack(Operation):
    """Moves a value to another tiling in one level, in which it can multiply by a `factor` for free."""

    transform: LinearTransform
    factor: float = 1.0

    def run(self, context: Context, inputs: Sequence[Data]) -> Ciphertexts:
        context = replace(context, constants=context.constants.public.within(("repack", self.result.number)))
        matrix = partial(conversion_matrix, self.transform.source, self.transform.target, self.factor)
        return self.transform.run(context, inputs[0], matrix)

    def work(self, backend: Backend, rows: int) -> Work:
        return self.transform.work

    def fits_sources(self) -> bool:
        source, target = self.transform.source, self.transform.target
        alike = [x.type.layout for x in (*self.sources, self.result)] == [source, target]
        return alike and source.features == target.features and self.is_typed(1, "encoding")

    def evaluate(self, values: Sequence[Floats]) -> Floats:
        return self.factor * values[0]

    def noisy(self, noise: Noise, values: Sequence[Floats]) -> Floats:
        return noise.rescaled(self.evaluate(values), self.result.type.level)


@dataclass(frozen=True, eq=False)
class Select(Operation):
    """Takes one of the layouts in which a client has encrypted an input, at no cost. It starts at number `first`."""

    first: int

    def run(self, context: Context, inputs: Sequence[Data]) -> Ciphertexts:
        part: Any = self.result.type.layout
        return self.sources[0].type.layout.selected(inputs[0], self.first, part, context.rows)

    def work(self, backend: Backend, rows: int) -> Work:
        return Work()

    def fits_sources(self) -> bool:
        whole, part = self.sources[0].type.layout, self.result.type.layout
        if isinstance(whole, Tiling):
            inside = isinstance(part, Tiling) and self.first + part.tiles <= whole.tiles
        else:
            inside = part == CoefficientLayout(whole.stacks[self.first :][:1])
        return inside and whole.features == part.features and self.is_typed(0, "encoding", "unit")
