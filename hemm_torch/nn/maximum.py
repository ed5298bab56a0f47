"""Maxima and minima. The larger of a and b is b + relu(a - b), and the largest of many wins a tournament."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from hemm_torch.approx.activation import Activation, Degree
from hemm_torch.core import Indices, Matrix, UnsupportedError
from hemm_torch.ir.weights import Sparse
from hemm_torch.nn.activation import activate, apply
from hemm_torch.tensor import Operand, implements
from hemm_torch.tensor.arithmetic import add, neg, sub


def comparison(name: str, differences: tuple[float, float] | None = None, degree: Degree | None = None) -> Activation:
    return Activation(name, torch.relu, differences, degree, settles_ties=True)


def window_maxima(x: Any, windows: Indices, relu: Activation) -> Any:
    """The largest element of the last dimension in each row of `windows`, for an encrypted or a plain tensor."""
    while windows.shape[1] > 1:
        # An odd one out meets itself, and windows that overlap share their matches.
        even = np.pad(windows, ((0, 0), (0, windows.shape[1] % 2)), "edge")
        pairs, matches = np.unique(even.reshape(-1, 2), axis=0, return_inverse=True)
        places = _packed(pairs[:, 0], x.shape[-1])
        x, windows = _larger(x, pairs[np.argsort(places)], relu), places[matches].reshape(len(windows), -1)
    return x[..., torch.from_numpy(windows[:, 0])]


def _packed(positions: Indices, width: int) -> Indices:
    """A place below `len(positions)` for each, reached by few distinct shifts.

    Each shift is a diagonal of the map. In order, every winner would have its own; here they fill each other's gaps.
    """
    places, size = np.full(len(positions), -1), width + len(positions)
    free = np.arange(size) < len(positions)
    while len(waiting := np.flatnonzero(places < 0)):
        starts, firsts = np.unique(positions[waiting], return_index=True)
        fits = np.fft.irfft(np.fft.rfft(free) * np.fft.rfft(np.bincount(starts, minlength=size)).conj(), size)
        targets = (starts + np.rint(fits).argmax()) % size
        places[waiting[firsts[free[targets]]]] = targets[free[targets]]
        free[targets] = False
    return places


def _larger(x: Any, pairs: Indices, relu: Activation) -> Any:
    if not isinstance(x, Operand):
        first, second = x[..., torch.from_numpy(pairs)].unbind(-1)
        return second + apply(relu, first - second)
    count, width = len(pairs), x.shape[-1]
    # As one map, a difference takes half the rotations of two selections.
    signs = Matrix.from_entries((count, width), np.arange(count).repeat(2), pairs.ravel(), np.tile([1.0, -1.0], count))
    difference, second = (
        x.derived(x.contents.transform(Sparse(matrix), 1, (count,)))
        for matrix in (signs, Matrix.selection(pairs[:, 1], width))
    )
    return add(second, activate(difference, relu))


def _of_two(name: str, input: Any, other: Any) -> Any:
    # A constant goes into the ReLU alone, so one that is far off and never wins costs no precision.
    x, y = (input, other) if isinstance(input, Operand) else (other, input)
    relu = comparison(name)
    return add(x, activate(sub(y, x), relu)) if name == "maximum" else sub(x, activate(sub(x, y), relu))


def _along(name: str, input: Operand, dim: int | Sequence[int] | None = (), keepdim: bool = False) -> Any:
    if name == "amin":
        return neg(_along("amax", neg(input), dim, keepdim))
    dims = [dim] if isinstance(dim, int) else list(dim or range(input.ndim))
    shape = input.contents.index.amax(dims, keepdim).shape
    moved = input.movedim(dims, list(range(-len(dims), 0))).reshape(shape.numel(), -1)
    return window_maxima(moved, np.arange(moved.shape[1])[None], comparison(name)).reshape(shape)


def _overloaded(name: str, input: Any, other: Any = None, keepdim: bool = False, *, dim: int | None = None) -> Any:
    if isinstance(other, Operand | torch.Tensor):
        return _of_two(f"{name}imum", input, other)
    if other is not None or dim is not None:
        raise UnsupportedError(f"{name} along a dimension gives positions too, which stay hidden: use a{name}")
    return _along(f"a{name}", input)


for _name in ("max", "min"):
    implements(_name)(partial(_overloaded, _name))
    implements(f"{_name}imum")(partial(_of_two, f"{_name}imum"))
    implements(f"a{_name}")(partial(_along, f"a{_name}"))
