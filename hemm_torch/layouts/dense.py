"""Dense weights between two layouts, whose diagonals follow from the layouts alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hemm_torch.core.sparse import Floats, Indices, Matrix
from hemm_torch.layouts.tiling import EMPTY, Tiling

# A smaller matrix is as quickly sorted into diagonals.
_LEAST_ENTRIES = 2**12
# With more zeros than this, whole diagonals may be empty, and only a look at each entry finds those.
_MOST_ZEROS = 0.01


@dataclass(frozen=True, eq=False)
class DenseWeights:
    """The weight from one place to another is `values[rows[target place], columns[source place]]`."""

    values: Floats
    rows: Indices
    columns: Indices

    @staticmethod
    def suits(weights: Matrix, *, keeps_zeros: bool) -> bool:
        count = len(weights.values)
        if count < _LEAST_ENTRIES or not weights.is_full:
            return False
        return keeps_zeros or bool(np.count_nonzero(weights.values) >= (1 - _MOST_ZEROS) * count)

    @staticmethod
    def of(weights: Matrix, reads: Indices, writes: Indices | None, source: Tiling, target: Tiling) -> DenseWeights:
        """`reads` has the place of each column, and `writes` the row at each place, by default in order."""
        rows, columns = (np.full(x.tiles * x.period, EMPTY) for x in (target, source))
        rows[: target.size] = np.arange(target.size) if writes is None else writes
        columns[reads] = np.arange(len(reads))
        return DenseWeights(weights.values.reshape(weights.shape), rows, columns)

    def occupied(self, source: Tiling, target: Tiling) -> Indices:
        """The diagonals that hold a weight, numbered by output tile, then offset, then input tile."""
        span = min(source.period, target.period)
        written, read = (
            np.fft.rfft((held != EMPTY).reshape(tiling.tiles, -1, span).any(1))
            for held, tiling in ((self.rows, target), (self.columns, source))
        )
        # The cyclic correlation counts the pairs of places at each offset.
        return np.flatnonzero(np.fft.irfft(written.conj()[:, :, None] * read.T, span, axis=1) > 0.5)

    def at(self, target_places: Indices, source_places: Indices) -> Floats:
        rows, columns = self.rows[target_places], self.columns[source_places]
        return np.where((rows != EMPTY) & (columns != EMPTY), self.values[rows, columns], 0.0)
