"""A sparse matrix that lists its entries."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from hemm_torch.core.errors import HemmError

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]

EMPTY = -1
"""Stands in an array of indices where there is nothing to point to."""
MAX_ENTRIES = 2**26

_PATTERNS: WeakValueDictionary[tuple[int, int, int], Indices] = WeakValueDictionary()


def check_entries(count: int) -> None:
    if count > MAX_ENTRIES:
        raise HemmError(
            f"A linear map with {count:,} weights for one input is past the limit of {MAX_ENTRIES:,}. "
            "Use a smaller layer or input, or keep the rows of the batch independent."
        )


def _full_pattern(height: int, width: int, axis: int) -> Indices:
    """Returns the row or the column of each entry. Dense layers of one shape share these large arrays."""
    if (pattern := _PATTERNS.get((height, width, axis))) is None:
        pattern = np.tile(np.arange(width), height) if axis else np.arange(height).repeat(width)
        _PATTERNS[height, width, axis] = pattern
    return pattern


@dataclass(frozen=True, eq=False)
class Matrix:
    """Entries sorted by row. Stored zeros are kept, so the pattern follows the architecture and not the weights."""

    shape: tuple[int, int]
    rows: Indices
    columns: Indices
    values: Floats

    @classmethod
    def from_dense(cls, dense: Floats) -> Matrix:
        height, width = dense.shape
        check_entries(dense.size)
        return cls((height, width), _full_pattern(height, width, 0), _full_pattern(height, width, 1), dense.flatten())

    @classmethod
    def from_entries(cls, shape: tuple[int, int], rows: Indices, columns: Indices, values: Floats) -> Matrix:
        """Sorts the entries and sums those that share a cell."""
        cells, cell_of_entry = np.unique(rows * shape[1] + columns, return_inverse=True)
        sums = np.bincount(cell_of_entry, values, len(cells)).astype(np.float64)
        return cls(shape, cells // shape[1], cells % shape[1], sums)

    @classmethod
    def selection(cls, sources: Indices, width: int) -> Matrix:
        """Row `i` picks input `sources[i]`."""
        return cls((len(sources), width), np.arange(len(sources)), sources, np.ones(len(sources)))

    @classmethod
    def diagonal(cls, values: Floats) -> Matrix:
        positions = np.arange(len(values))
        return cls((len(values), len(values)), positions, positions, values)

    @cached_property
    def starts(self) -> Indices:
        """Row `i` holds the entries `starts[i]:starts[i + 1]`."""
        return np.searchsorted(self.rows, np.arange(self.shape[0] + 1))

    @cached_property
    def is_full(self) -> bool:
        """Whether `values` are all cells, in order."""
        height, width = self.shape
        if len(self.values) != height * width:
            return False
        return self.columns is _PATTERNS.get((height, width, 1)) or bool(
            (np.diff(self.starts) == width).all() and (self.columns.reshape(self.shape) == np.arange(width)).all()
        )

    @cached_property
    def picks(self) -> tuple[Indices, Floats] | None:
        """The column (or `EMPTY`) and the value of each row's entry. It is `None` if a row has several."""
        if (self.rows[1:] == self.rows[:-1]).any():
            return None
        columns, values = np.full(self.shape[0], EMPTY), np.zeros(self.shape[0])
        columns[self.rows], values[self.rows] = self.columns, self.values
        return columns, values

    def with_values(self, values: Floats) -> Matrix:
        return replace(self, values=values)

    def scaled(self, factor: float) -> Matrix:
        return self if factor == 1 else self.with_values(self.values * factor)

    def without_zeros(self) -> Matrix:
        kept = self.values != 0
        return self if kept.all() else Matrix(self.shape, self.rows[kept], self.columns[kept], self.values[kept])

    def over_groups(self, groups: Indices, width: int) -> Matrix:
        """Applies this matrix to each row of `groups`, which lists some of `width` inputs, and joins the results."""
        check_entries(len(groups) * len(self.values))
        rows = np.arange(len(groups))[:, None] * self.shape[0] + self.rows
        shape = (len(groups) * self.shape[0], width)
        return Matrix(shape, rows.ravel(), groups[:, self.columns].ravel(), np.tile(self.values, len(groups)))

    def kron(self, inner: Matrix) -> Matrix:
        rows = self.rows[:, None] * inner.shape[0] + inner.rows
        columns = self.columns[:, None] * inner.shape[1] + inner.columns
        shape = (self.shape[0] * inner.shape[0], self.shape[1] * inner.shape[1])
        return Matrix.from_entries(shape, rows.ravel(), columns.ravel(), np.outer(self.values, inner.values).ravel())

    def after(self, inner: Matrix) -> Matrix:
        """Returns the product `self @ inner`."""
        terms = inner.rows_at(self.columns)
        shape = (self.shape[0], inner.shape[1])
        return Matrix.from_entries(shape, self.rows[terms.rows], terms.columns, self.values[terms.rows] * terms.values)

    def rows_at(self, positions: Indices) -> Matrix:
        """Returns the matrix with these rows, in this order. `EMPTY` gives a row without entries."""
        starts = self.starts
        lengths = np.r_[np.diff(starts), 0][positions]
        check_entries(int(lengths.sum()))
        rows = np.arange(len(lengths)).repeat(lengths)
        entries = np.arange(len(rows)) + (starts[positions] - lengths.cumsum() + lengths)[rows]
        return Matrix((len(positions), self.shape[1]), rows, self.columns[entries], self.values[entries])

    def dense(self) -> Floats:
        height, width = self.shape
        check_entries(height * width)
        if self.is_full:
            return self.values.reshape(self.shape).astype(float)
        cells = np.bincount(self.rows * width + self.columns, self.values, height * width)
        return cells.reshape(self.shape).astype(float, copy=False)

    def apply(self, inputs: Floats) -> Floats:
        """Returns `inputs @ self.T`, for `inputs` of shape `(rows, columns of the matrix)` and in their precision."""
        x = as_floats(inputs)
        if self.is_full or math.prod(self.shape) < min(32 * len(self.values), MAX_ENTRIES):
            cells = self.values.reshape(self.shape) if self.is_full else self.dense()
            return (x @ as_doubles(cells).to(x.dtype).T).numpy()
        values = as_doubles(self.values).to(x.dtype)
        if len(self.values) == self.shape[0] and self.picks:
            return torch.from_numpy(x.numpy().take(self.columns, axis=1)).mul_(values).numpy()
        # A weighted bag of embeddings is the product with a matrix of compressed rows.
        columns, starts = (
            torch.from_numpy(np.require(self.columns, None, ["C", "W"])),
            torch.from_numpy(self.starts[:-1]),
        )
        return F.embedding_bag(columns, x.T.contiguous(), starts, mode="sum", per_sample_weights=values).T.numpy()


def as_doubles(values: Floats) -> torch.Tensor:
    """Returns the array as a tensor. It makes no copy unless PyTorch cannot take the array as it is."""
    return torch.from_numpy(np.require(values, np.float64, ["C", "W"]))


def as_floats(values: Floats) -> torch.Tensor:
    """Works like `as_doubles`, except that an array in single precision stays so."""
    return torch.from_numpy(np.require(values, None, ["C", "W"])) if values.dtype == np.float32 else as_doubles(values)


def distinct(numbers: Indices) -> Indices:
    """Returns what `np.unique` does for numbers from 0 up, but faster."""
    if not len(numbers):
        return numbers
    if numbers.max() < 16 * len(numbers):
        return np.flatnonzero(np.bincount(numbers))
    ordered = np.sort(numbers)
    return ordered[np.r_[True, ordered[1:] != ordered[:-1]]]


def within(array: Indices, stop: int, start: int = 0) -> bool:
    """Tells whether all numbers of the array lie in `range(start, stop)`."""
    return not array.size or bool(start <= array.min() and array.max() < stop)
