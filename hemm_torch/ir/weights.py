"""Linear maps, which keep the model's own tensors by reference and in their dtype."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hemm_torch.core import EMPTY, Floats, Indices, Matrix
from hemm_torch.core.implicit import Axis, ImplicitMatrix
from hemm_torch.core.sparse import as_doubles, as_floats, check_entries

# With more zeros than this share, whole diagonals may be empty, and only a look at each entry finds those.
_MOST_ZEROS = 0.01
# Weights change their dtype this many at a time.
_WEIGHTS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Weights(ABC):
    """A linear map from `shape[1]` features to `shape[0]`. It prints as the operators that it consists of."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def apply(self, x: Floats) -> Floats:
        """Maps `(rows, shape[1])` values to `(rows, shape[0])`, with PyTorch's kernels and in their precision."""

    @abstractmethod
    def mapped(self, function: Callable[[Tensor], Tensor]) -> Weights:
        """Returns the same operators, with `function` applied to each of their tensors of values."""

    @property
    def is_layer(self) -> bool:
        """Whether it holds weights of the model, where other maps only move, scale or sum values."""
        return True

    @property
    def is_pruned(self) -> bool:
        """Whether so many weights are zero that it pays to find them."""
        return False

    @property
    def implicit(self) -> ImplicitMatrix | None:
        """The map as a matrix that is not written out, if it has that form."""
        return None

    @cached_property
    def matrix(self) -> Matrix:
        """The map with every entry written out, which only a small one can afford."""
        return self.implicit.written_out() if self.implicit else self._written_out()

    @cached_property
    def entries(self) -> int:
        return self.implicit.entries if self.implicit else len(self.matrix.values)

    @property
    def is_dense(self) -> bool:
        return self.entries == math.prod(self.shape)

    def dense(self) -> Floats:
        """Returns the map as an array of doubles with its `shape`."""
        check_entries(math.prod(self.shape))
        return self.implicit.at(*np.ix_(*map(np.arange, self.shape))) if self.implicit else self.matrix.dense()

    def magnitudes(self) -> Weights:
        """Returns the map whose entries are the magnitudes of ours."""
        return self.mapped(torch.abs) if self.implicit else Sparse(self.matrix).mapped(torch.abs)

    def scaled(self, factor: float) -> Weights:
        return self if factor == 1 else Composition.of([self], factor)

    def after(self, inner: Weights) -> Weights:
        """Returns the map that applies `inner` first, and then this one."""
        return Composition.of([inner, self])

    def over_groups(self, groups: Indices, width: int) -> Weights:
        """Returns the map that applies this one to each row of `groups`, which lists some of `width` features."""
        return self if is_everything(groups, width) else Grouped(self, groups, width)

    def _written_out(self) -> Matrix:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def is_everything(groups: Indices, width: int) -> bool:
    """Tells whether the groups are a single one, with all `width` features in order."""
    return groups.shape == (1, width) and bool((groups[0] == np.arange(width)).all())


def apply_to_groups(weights: Weights, groups: Indices, x: Floats) -> Floats:
    """Applies `weights` to each of the `(count, size)` groups of features in the rows `x`, and joins the results."""
    picked = x if is_everything(groups.reshape(1, -1), x.shape[1]) else x.take(groups.ravel(), axis=1)
    return weights.apply(picked.reshape(-1, groups.shape[1])).reshape(len(x), -1)


@dataclass(frozen=True, eq=False)
class Sparse(Weights):
    """A map that lists its entries, such as a gather, a reduction or the pooling of one channel."""

    listed: Matrix
    name: str = "gather"

    @property
    def shape(self) -> tuple[int, int]:
        return self.listed.shape

    @property
    def is_layer(self) -> bool:
        return self.name == "linear"

    def apply(self, x: Floats) -> Floats:
        return self.listed.apply(x)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Weights:
        return replace(self, listed=self.listed.with_values(function(as_doubles(self.listed.values)).numpy()))

    def scaled(self, factor: float) -> Weights:
        return replace(self, listed=self.listed.scaled(factor))

    def over_groups(self, groups: Indices, width: int) -> Weights:
        return self if is_everything(groups, width) else replace(self, listed=self.listed.over_groups(groups, width))

    def _written_out(self) -> Matrix:
        return self.listed

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Dense(Weights):
    """A fully connected layer, whose `weight` has the shape `(outputs, inputs)`."""

    weight: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    @cached_property
    def is_pruned(self) -> bool:
        return bool(self.weight.count_nonzero() < (1 - _MOST_ZEROS) * self.weight.numel())

    def apply(self, x: Floats) -> Floats:
        rows = as_floats(x)
        if rows.dtype == self.weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
            # On AMD processors, oneDNN is three times as fast as the MKL that PyTorch would call.
            return F.linear(rows.to_mkldnn(), self.weight.contiguous()).to_dense().numpy()
        if rows.dtype == self.weight.dtype:
            return F.linear(rows, self.weight).numpy()
        parts = self.weight.split(max(len(x), _WEIGHTS_AT_ONCE // self.shape[1]))
        return torch.cat([F.linear(rows, part.to(rows.dtype)) for part in parts], 1).numpy()

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Weights:
        return Dense(function(self.weight))

    def dense(self) -> Floats:
        return self.weight.double().numpy()

    @cached_property
    def implicit(self) -> ImplicitMatrix:
        # `x @ w` gives the transpose of a contiguous tensor, which is read as it lies.
        stored = self.weight.T if self.weight.T.is_contiguous() else self.weight.contiguous()
        strides = (1, self.shape[0]) if self.weight.T.is_contiguous() else (self.shape[1], 1)
        site = np.zeros(1, np.int64)
        rows, columns = (Axis.of(site, np.arange(size) * step) for size, step in zip(self.shape, strides, strict=True))
        return ImplicitMatrix(stored.view(-1), rows, columns, site)

    def __str__(self) -> str:
        return f"linear{list(self.weight.shape)}"


@dataclass(frozen=True, eq=False)
class Grouped(Weights):
    """One map, applied to each row of `groups`, which lists some of `width` features. The results are joined."""

    weights: Weights
    groups: Indices
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.groups) * self.weights.shape[0], self.width

    @property
    def is_pruned(self) -> bool:
        return self.weights.is_pruned

    def apply(self, x: Floats) -> Floats:
        return apply_to_groups(self.weights, self.groups, x)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Weights:
        return replace(self, weights=self.weights.mapped(function))

    @cached_property
    def implicit(self) -> ImplicitMatrix | None:
        if (one := self.weights.implicit) is None:
            return None
        # Each group gets sites of its own, which no tap of another group reaches.
        gap = 1 + max(one.rows.sites.max(), one.columns.sites.max()) + abs(one.shifts).max()

        def repeated(axis: Axis) -> Axis:
            sites = np.where(axis.sites == EMPTY, EMPTY, axis.sites + gap * np.arange(len(self.groups))[:, None])
            return Axis(sites.ravel(), np.tile(axis.indices, len(sites)), np.tile(axis.factors, len(sites)))

        columns = repeated(one.columns).scattered(self.groups.ravel(), self.width)
        return columns and replace(one, rows=repeated(one.rows), columns=columns)

    def _written_out(self) -> Matrix:
        return self.weights.matrix.over_groups(self.groups, self.width)

    def __str__(self) -> str:
        return f"{len(self.groups)} × {self.weights}"


@dataclass(frozen=True, eq=False)
class Composition(Weights):
    """Maps that are applied one after another, and then a factor: a layer with what was folded into it."""

    parts: tuple[Weights, ...]
    factor: float = 1.0

    @staticmethod
    def of(maps: Sequence[Weights], factor: float = 1.0) -> Weights:
        """Returns the composition of these maps, in which neighbours that list their entries are multiplied out."""
        parts: list[Weights] = []
        for weights in maps:
            factor *= weights.factor if isinstance(weights, Composition) else 1
            for part in weights.parts if isinstance(weights, Composition) else [weights]:
                if parts and isinstance(last := parts[-1], Sparse) and isinstance(part, Sparse):
                    name = last.name if last.is_layer or part.name == "gather" else part.name
                    parts[-1] = Sparse(part.listed.after(last.listed), name)
                else:
                    parts.append(part)
        return parts[0] if len(parts) == 1 and factor == 1 else Composition(tuple(parts), factor)

    @property
    def shape(self) -> tuple[int, int]:
        return self.parts[-1].shape[0], self.parts[0].shape[1]

    @property
    def is_pruned(self) -> bool:
        return any(part.is_pruned for part in self.parts)

    def apply(self, x: Floats) -> Floats:
        for part in self.parts:
            x = part.apply(x)
        return x if self.factor == 1 else x * float(self.factor)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Weights:
        factor = float(function(torch.tensor(self.factor, dtype=torch.float64)))
        return Composition(tuple(part.mapped(function) for part in self.parts), factor)

    @cached_property
    def implicit(self) -> ImplicitMatrix | None:
        """A layer stays implicit if the maps around it only pick and scale features."""
        layer = next((number for number, part in enumerate(self.parts) if not isinstance(part, Sparse)), 0)
        if (matrix := self.parts[layer].implicit) is None:
            return None
        rows, columns = matrix.rows._replace(factors=matrix.rows.factors * self.factor), matrix.columns
        for part in reversed(self.parts[:layer]):
            picks = part.matrix.picks
            if picks is None or (moved := columns.scattered(picks[0], part.shape[1], picks[1])) is None:
                return None
            columns = moved
        for part in self.parts[layer + 1 :]:
            if (picks := part.matrix.picks) is None:
                return None
            rows = rows.gathered(*picks)
        return replace(matrix, rows=rows, columns=columns)

    def scaled(self, factor: float) -> Weights:
        # The entries are shared, since the planner tries many units for one layer.
        return self if factor == 1 else Composition((self,), factor)

    def _written_out(self) -> Matrix:
        return reduce(lambda inner, outer: outer.after(inner), (x.matrix for x in self.parts)).scaled(self.factor)

    def __str__(self) -> str:
        return " → ".join(map(str, self.parts))
