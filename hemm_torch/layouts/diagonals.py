"""The generalized diagonals of a linear map between two tilings.

A diagonal holds the weights that read one input tile, at one offset, into one output tile. Offsets run over the
shorter of the two periods, the *span*. Diagonals are numbered by output tile, then offset, then input tile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hemm_torch.core import EMPTY, Floats, HemmError, Indices, Matrix, distinct
from hemm_torch.core.implicit import ImplicitMatrix
from hemm_torch.layouts.tiling import Tiling

PlacedMatrix: TypeAlias = Matrix | ImplicitMatrix
"""A map from the places of one tiling to those of another."""

_ENTRIES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Diagonals:
    source: Tiling
    target: Tiling

    @property
    def span(self) -> int:
        return min(self.source.period, self.target.period)

    def numbers(self, rows: Indices, columns: Indices) -> Indices:
        """Returns the diagonal of the entry at each target place and source place."""
        width = self.source.width
        return (rows // width * self.span + (columns - rows) % self.span) * self.source.tiles + columns // width

    def parts(self, numbers: Indices) -> tuple[Indices, Indices, Indices]:
        """Returns the output tile, the offset and the input tile of each diagonal."""
        rest, input_tiles = np.divmod(numbers, self.source.tiles)
        return rest // self.span, rest % self.span, input_tiles

    def occupied(self, matrix: PlacedMatrix) -> Indices:
        """Returns the diagonals that hold an entry, in order. An output tile without any gets one of zeros."""
        numbers = self.numbers(matrix.rows, matrix.columns) if isinstance(matrix, Matrix) else self._of_blocks(matrix)
        per_tile = self.span * self.source.tiles
        bare_tiles = np.flatnonzero(np.bincount(numbers // per_tile, minlength=self.target.tiles) == 0)
        return distinct(np.r_[numbers, bare_tiles * per_tile])

    def lower_halves(self, numbers: Indices) -> Indices:
        """Returns each diagonal, or the one half a span before it if it lies in the upper half of the span."""
        half = self.span // 2 * self.source.tiles
        return numbers - numbers // half % 2 * half

    def reader(
        self, matrix: PlacedMatrix, numbers: Indices, shifts: Indices, *, paired: bool = False
    ) -> Callable[[int, int], NDArray[Any]]:
        """Returns a function from a run of the diagonals `numbers` to one period of each, as `(count, period)`.

        Each is rotated to the right by its own number of `shifts`, which the giant step of its product undoes. If they
        are `paired`, each has the diagonal half a span further on as its imaginary part.
        """
        source, target, period = self.source, self.target, max(self.source.period, self.target.period)
        output_tiles, offsets, input_tiles = self.parts(numbers)
        halves = (0, self.span // 2) if paired else (0,)

        def joined(parts: Floats) -> NDArray[Any]:
            return (parts.view(np.complex128) if paired else parts)[..., 0]

        if isinstance(matrix, ImplicitMatrix):
            read = np.add.outer(offsets - shifts, halves) % source.period + input_tiles[:, None] * source.period
            written = np.broadcast_to((-shifts % target.period + output_tiles * target.period)[:, None], read.shape)
            periods = target.period, source.period
            return lambda start, stop: joined(matrix.diagonals(written[start:stop], read[start:stop], periods))
        entries = matrix.without_zeros()
        exact = self.numbers(entries.rows, entries.columns)
        wanted = self.lower_halves(exact) if paired else exact
        own = np.searchsorted(numbers, wanted).clip(max=len(numbers) - 1)
        if (numbers[own] != wanted).any():
            raise HemmError("A layer has weights that its schedule leaves out. Convert the model again.")
        places = entries.rows if target.period >= source.period else entries.columns - self.parts(exact)[1]
        order, size = np.argsort(own, kind="stable"), period * len(halves)
        cells = (own * size + (places + shifts[own]) % period * len(halves) + (exact != wanted))[order]
        values, starts = entries.values[order], np.searchsorted(own[order], np.arange(len(numbers) + 1))

        def scattered(start: int, stop: int) -> NDArray[Any]:
            run = slice(starts[start], starts[stop])
            sums = np.bincount(cells[run] - start * size, values[run], (stop - start) * size)
            return joined(sums.reshape(-1, period, len(halves)).astype(np.float64, copy=False))

        return scattered

    def _of_blocks(self, matrix: ImplicitMatrix) -> Indices:
        """Blocks that are shifted copies of each other share their diagonals, so one of each kind is enough."""
        rows, columns, (left, right) = matrix.blocks
        rows, columns = (np.where(table == EMPTY, table[:, :1], table) for table in (rows, columns))
        offsets = (columns[right, 0] - rows[left, 0]) % self.span
        kinds = (self._kinds(rows)[left] * len(columns) + self._kinds(columns)[right]) * self.span + offsets
        firsts = np.unique(kinds, return_index=True)[1]
        rows, columns, size = rows[left[firsts]], columns[right[firsts]], rows.shape[1] * columns.shape[1]
        if size > self.target.tiles * self.span * self.source.tiles:
            found = list(map(self._by_correlation, rows, columns))
        else:
            step = max(1, _ENTRIES_AT_ONCE // size)
            runs = (slice(start, start + step) for start in range(0, len(rows), step))
            found = [distinct(self.numbers(rows[run, :, None], columns[run, None]).ravel()) for run in runs]
        return np.concatenate([np.zeros(0, np.int64), *found])

    def _kinds(self, table: Indices) -> Indices:
        """Numbers the rows of a table of places, alike where they lie in the same tiles at the same distances."""
        shapes = np.ascontiguousarray(table // self.source.width * self.span + (table - table[:, :1]) % self.span)
        return np.unique(shapes.view(f"V{shapes.strides[0]}").ravel(), return_inverse=True)[1]

    def _by_correlation(self, rows: Indices, columns: Indices) -> Indices:
        """The cyclic correlation counts the pairs of places at each offset, without listing the pairs."""
        written, read = (np.zeros((tiling.tiles, self.span)) for tiling in (self.target, self.source))
        for held, places in ((written, rows), (read, columns)):
            held[places // self.source.width, places % self.span] = 1
        spectrum = np.fft.rfft(written).conj()[:, :, None] * np.fft.rfft(read).T
        return np.flatnonzero((np.fft.irfft(spectrum, self.span, axis=1) if self.span > 1 else spectrum.real) > 0.5)
