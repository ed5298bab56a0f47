"""Any linear map between two tilings, by generalized diagonals with baby and giant steps."""

from collections import defaultdict
from functools import cached_property, partial

import numpy as np

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import Ciphertext
from hemm_torch.core.counts import Counts, Work
from hemm_torch.core.sparse import Floats, Indices, Matrix
from hemm_torch.layouts.dense import DenseWeights
from hemm_torch.layouts.tiling import Tiling

# Baby steps share a decomposition and giant steps a division, which is the cheaper half.
# With encrypted weights a giant step needs a relinearization too.
_BABY_COST, _GIANT_COST, _RELINEARIZATION_COST = 2, 3, 4
_SLOTS_AT_ONCE = 2**20
# Two folds at once take a quarter less time and one more key, which on a larger ring is tens of megabytes.
_MOST_SLOTS_FOR_DOUBLE_FOLDS = 8192


def distinct(numbers: Indices) -> Indices:
    if numbers.max() < 16 * len(numbers):
        return np.flatnonzero(np.bincount(numbers))
    ordered = np.sort(numbers)
    return ordered[np.r_[True, ordered[1:] != ordered[:-1]]]


class SlotMap:
    """Applies `weights`, from places to places, to every row of a block, in one level.

    A diagonal is the weights that read one input tile, at one offset, into one output tile. Offsets run over the
    shorter of the two periods. Where that is the output's, its repeats hold partial sums, which are then folded.
    Diagonals without an entry are skipped. It is planned for weights that are `encrypted`, or not, but runs on both.
    """

    def __init__(
        self,
        weights: Matrix | DenseWeights,
        source: Tiling,
        target: Tiling,
        *,
        encrypted: bool = False,
        hoists_sums: bool = False,
    ) -> None:
        self.source, self.target = source, target
        self._weights, self._encrypted = weights, encrypted
        self._fold_radix = 4 if hoists_sums and source.slots <= _MOST_SLOTS_FOR_DOUBLE_FOLDS else 2
        self._span = min(source.period, target.period)
        numbers = weights.occupied(source, target) if isinstance(weights, DenseWeights) else self._numbers(weights)
        # An output tile without weights gets a zero diagonal.
        bare_tiles = np.flatnonzero(np.bincount(numbers // (self._span * source.tiles), minlength=target.tiles) == 0)
        self._diagonals = distinct(np.r_[numbers, bare_tiles * self._span * source.tiles])
        self._stride = min((2**bit for bit in range(self._span.bit_length())), key=self._rotation_cost)

    @cached_property
    def work(self) -> Work:
        span, tiles, diagonals = self._span, self.target.tiles, len(self._diagonals)
        babies, giants = self._rotations(self._stride)
        moved_tiles, folds = len(set(giants // span)), len(self._folds) * tiles
        fold_steps = [step for steps in self._folds for step in steps]
        output_tiles, offsets, _ = self._parts
        unmoved_tiles = len(distinct(np.r_[output_tiles[offsets < self._stride], tiles])) - 1

        work = Work(depth=1, held=len(babies) + len(giants) + self._encrypted * diagonals)
        baby_counts = Counts(rotations=len(babies), decompositions=len(set(babies // span)), divisions=len(babies))
        work.add(0, baby_counts, (babies % span * self.source.lanes).tolist())
        if self._encrypted:
            work.add(0, Counts(multiplications=diagonals, relinearizations=len(giants) + unmoved_tiles))
        else:
            work.add(0, Counts(plain_multiplications=diagonals, encodings=diagonals, rescales=tiles))
        late_counts = Counts(
            rotations=len(giants) + len(fold_steps) * tiles,
            decompositions=len(giants) + folds,
            divisions=moved_tiles + folds,
            additions=moved_tiles + unmoved_tiles - tiles + folds,
        )
        work.add(0, Counts(), [*(giants % span * self.source.lanes).tolist(), *fold_steps])
        work.add(int(self._encrypted), late_counts)
        return work

    def run(self, evaluator: Evaluator, x: Ciphertexts, constants: Constants) -> Ciphertexts:
        level = evaluator.level_after(x.level, 1)
        rotated = evaluator.rotator(x.level).rotate(list(zip(x.items, self._baby_steps, strict=True)))
        multiply = evaluator.backend.multiply if constants.encrypted else evaluator.backend.multiply_plain
        giant_terms: list[list[tuple[Ciphertext, int]]] = [[] for _ in range(self.target.tiles)]
        for start, stop, groups in self._batches:
            masks = constants.within(start).get(evaluator, x.level, partial(self._masks, start, stop))
            sums = [[(rotated[tile][step], masks[i - start]) for i, tile, step in terms] for terms in groups.values()]
            for (tile, step), product in zip(groups, multiply(evaluator.keys, sums), strict=True):
                giant_terms[tile].append((product, step))
        # Plaintext products are rescaled last, which keeps the noise of giant steps and folds out of the result.
        rotator = evaluator.rotator(level if constants.encrypted else x.level)
        totals = rotator.rotate_sum(giant_terms)
        for steps in self._folds:
            totals = rotator.rotate_sum([[(total, step) for step in (0, *steps)] for total in totals])
        return Ciphertexts(totals, level) if constants.encrypted else evaluator.rescale(totals, x.level)

    def _offsets(self, weights: Matrix) -> Indices:
        return (weights.columns - weights.rows) % self._span

    def _numbers(self, weights: Matrix) -> Indices:
        """The diagonal of each weight, numbered by output tile, then offset, then input tile."""
        rows, columns, width = weights.rows, weights.columns, self.source.width
        return (rows // width * self._span + self._offsets(weights)) * self.source.tiles + columns // width

    @cached_property
    def _parts(self) -> tuple[Indices, Indices, Indices]:
        """The output tile, offset and input tile of each diagonal."""
        rest, input_tiles = np.divmod(self._diagonals, self.source.tiles)
        return rest // self._span, rest % self._span, input_tiles

    def _rotations(self, stride: int) -> tuple[Indices, Indices]:
        """The baby and the giant rotations, each as `tile * span + offset`."""
        output_tiles, offsets, input_tiles = self._parts
        babies = distinct(input_tiles * self._span + offsets % stride)
        giants = distinct(output_tiles * self._span + offsets - offsets % stride)
        return babies[babies % self._span > 0], giants[giants % self._span > 0]

    def _rotation_cost(self, stride: int) -> int:
        babies, giants = self._rotations(stride)
        return _BABY_COST * len(babies) + (_GIANT_COST + self._encrypted * _RELINEARIZATION_COST) * len(giants)

    @cached_property
    def _folds(self) -> list[range]:
        """The steps of each round."""
        folds, step, end = [], self.target.period * self.source.lanes, self.source.period * self.source.lanes
        while step < end:
            folds.append(range(step, min(self._fold_radix * step, end), step))
            step *= self._fold_radix
        return folds

    @cached_property
    def _baby_steps(self) -> list[list[int]]:
        steps: list[list[int]] = [[] for _ in range(self.source.tiles)]
        for baby in self._rotations(self._stride)[0].tolist():
            steps[baby // self._span].append(baby % self._span * self.source.lanes)
        return steps

    @cached_property
    def _batches(self) -> list[tuple[int, int, dict[tuple[int, int], list[tuple[int, int, int]]]]]:
        """Runs of diagonals to encode together. Each maps `(output tile, giant step)` to the terms of its sum,
        as `(diagonal, input tile, baby step)`."""
        lanes = self.source.lanes
        groups = defaultdict(list)
        for i, (output_tile, offset, input_tile) in enumerate(np.stack(self._parts, axis=1).tolist()):
            baby = offset % self._stride
            groups[output_tile, (offset - baby) * lanes].append((i, input_tile, baby * lanes))
        batches, start, batch = [], 0, {}
        for key, terms in groups.items():
            batch[key], stop = terms, terms[-1][0] + 1
            if (stop - start) * self.source.slots >= _SLOTS_AT_ONCE or stop == len(self._diagonals):
                batches.append((start, stop, batch))
                start, batch = stop, {}
        return batches

    @cached_property
    def _entries(self) -> tuple[Indices, Indices, Floats]:
        """Each weight's diagonal, its place there before the giant step, and its value; sorted by diagonal."""
        weights = self._weights
        assert isinstance(weights, Matrix)
        offsets = self._offsets(weights)
        places = weights.rows if self.target.period >= self.source.period else weights.columns - offsets
        places = (places + offsets - offsets % self._stride) % max(self.source.period, self.target.period)
        diagonals = np.searchsorted(self._diagonals, self._numbers(weights))
        order = np.argsort(diagonals, kind="stable")
        return diagonals[order], places[order], weights.values[order]

    def _masks(self, start: int, stop: int) -> Floats:
        source, target = self.source, self.target
        period = max(source.period, target.period)
        if isinstance(self._weights, DenseWeights):
            output_tiles, offsets, input_tiles = (part[start:stop, None] for part in self._parts)
            read = np.arange(period) + offsets % self._stride
            masks = self._weights.at(
                output_tiles * target.period + (read - offsets) % target.period,
                input_tiles * source.period + read % source.period,
            )
        else:
            diagonals, places, values = self._entries
            run = slice(*np.searchsorted(diagonals, [start, stop]))
            masks = np.zeros((stop - start, period))
            np.add.at(masks, (diagonals[run] - start, places[run]), values[run])
        slots = np.empty((stop - start, source.width // period, period, source.lanes))
        slots[:] = masks[:, None, :, None]
        return slots.reshape(stop - start, -1)
