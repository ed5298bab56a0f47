"""A matrix that looks its entries up in a tensor of weights, so that it never has to be written out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hemm_torch._native import implicit_diagonals
from hemm_torch.core.sparse import EMPTY, Floats, Indices, Matrix, check_entries


class Axis(NamedTuple):
    """The rows or the columns of an `ImplicitMatrix`. Each array has one element for each of them."""

    sites: Indices
    """Where it lies in the layer: a convolution's pixel, say. A row or column without entries has `EMPTY`."""
    indices: Indices
    """What it adds to an entry's position among the weights: a convolution's channel times its stride, say."""
    factors: Floats

    @staticmethod
    def of(sites: Indices, indices: Indices) -> Axis:
        """Returns the axis with these sites and indices, which are broadcast and flattened."""
        sites, indices = np.broadcast_arrays(sites, indices)
        return Axis(sites.ravel(), indices.ravel(), np.ones(sites.size))

    def gathered(self, positions: Indices, factors: Floats | float = 1.0) -> Axis:
        """Returns the axis whose element `i` is our `positions[i]`, times a factor. A position may be `EMPTY`."""
        sites, indices, own = (np.r_[part, fill][positions] for part, fill in zip(self, (EMPTY, 0, 0), strict=True))
        return Axis(sites, indices, own * factors)

    def scattered(self, positions: Indices, size: int, factors: Floats | float = 1.0) -> Axis | None:
        """Returns the axis of this size that has our element `i` at `positions[i]`, or `None` if two collide."""
        present, origins = np.flatnonzero(positions != EMPTY), np.full(size, EMPTY)
        origins[positions[present]] = present
        if np.count_nonzero(origins != EMPTY) < len(present):
            return None
        return self._replace(factors=self.factors * factors).gathered(origins)

    def by_site(self) -> tuple[Indices, Indices]:
        """Returns the sites in order, and a `(sites, most)` table of the elements at each, padded with `EMPTY`."""
        order = np.argsort(self.sites, kind="stable")[np.count_nonzero(self.sites == EMPTY) :]
        sites, starts, counts = np.unique(self.sites[order], return_index=True, return_counts=True)
        ranks = np.arange(counts.max(initial=1))
        return sites, np.r_[order, EMPTY][np.where(ranks < counts[:, None], starts[:, None] + ranks, EMPTY)]


@dataclass(frozen=True, eq=False)
class ImplicitMatrix:
    """Row `i` has an entry in column `j` if `columns.sites[j] - rows.sites[i]` is `shifts[t]` for some tap `t`.

    That entry is `values[rows.indices[i] + columns.indices[j] + t]`, times the factors of the row and the column.
    A dense layer has one site and one tap. A convolution has a site for each pixel and a tap for each kernel position.
    """

    values: Tensor
    rows: Axis
    columns: Axis
    shifts: Indices

    @cached_property
    def blocks(self) -> tuple[Indices, Indices, Indices]:
        """The tables of `Axis.by_site` for the rows and the columns, and the `(2, count)` pairs that a tap joins."""
        (row_sites, rows), (column_sites, columns) = self.rows.by_site(), self.columns.by_site()
        reached = row_sites[:, None] + self.shifts
        found = np.searchsorted(column_sites, reached)
        joined = np.r_[column_sites, np.iinfo(np.int64).max][found] == reached
        return rows, columns, np.stack([np.nonzero(joined)[0], found[joined]])

    @cached_property
    def entries(self) -> int:
        rows, columns = (np.bincount(axis.sites[axis.sites != EMPTY]) for axis in (self.rows, self.columns))
        overlaps = ((rows[max(0, -shift) :], columns[max(0, shift) :]) for shift in self.shifts.tolist())
        return sum(int(x[: len(y)] @ y[: len(x)]) for x, y in overlaps)

    def at(self, rows: Indices, columns: Indices) -> Floats:
        """Returns the elements at these rows and columns, which broadcast against each other."""
        shape = np.broadcast_shapes(rows.shape, columns.shape)
        rows, columns = (np.broadcast_to(x, shape).reshape(-1, 1) for x in (rows, columns))
        return self.diagonals(rows, columns, (1, 1)).reshape(shape)

    def diagonals(self, rows: Indices, columns: Indices, periods: tuple[int, int]) -> Floats:
        """Returns the diagonals that start at these `(count, ways)` rows and columns, as `(count, length, ways)`.

        Rows and columns each wrap around within runs of their period, a power of two. The length is the longer period.
        """
        entries = np.empty((len(rows), max(periods), rows.shape[1]))
        written = (*self.rows, periods[0], np.ascontiguousarray(rows))
        read = (*self.columns, periods[1], np.ascontiguousarray(columns))
        implicit_diagonals(entries, self._floats, written, read, self._taps, self._least, torch.get_num_threads)
        return entries

    def written_out(self) -> Matrix:
        """Returns the same matrix with its entries listed, in the order of their rows and then their columns."""
        check_entries(self.entries)
        row_table, column_table, pairs = self.blocks
        rows, columns = np.broadcast_arrays(row_table[pairs[0], :, None], column_table[pairs[1], None])
        shape = len(self.rows.sites), len(self.columns.sites)
        rows, columns = np.divmod(np.sort((rows * shape[1] + columns)[np.minimum(rows, columns) != EMPTY]), shape[1])
        return Matrix(shape, rows, columns, self.at(rows, columns))

    @cached_property
    def _floats(self) -> Floats:
        return (self.values if self.values.dtype == torch.float32 else self.values.double()).contiguous().numpy()

    @cached_property
    def _least(self) -> int:
        return int(self.shifts.min())

    @cached_property
    def _taps(self) -> Indices:
        """The tap of each shift from `_least` on, or `EMPTY`."""
        taps = np.full(self.shifts.max() - self._least + 1, EMPTY)
        taps[self.shifts - self._least] = np.arange(len(self.shifts))
        return taps
