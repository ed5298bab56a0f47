"""Maxima and minima. The larger of a and b is b + relu(a - b), and the largest of many wins a tournament."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from hemm_torch.approx.activation import Activation, Degree
from hemm_torch.core import Indices, Matrix
from hemm_torch.ir.weights import Sparse
from hemm_torch.nn.activation import activate, apply
from hemm_torch.tensor import Operand, implements
from hemm_torch.tensor.arithmetic import add, neg, sub


def comparison(name: str, differences: tuple[float, float] | None = None, degree: Degree | None = None) -> Activation:
    return Activation(name, torch.relu, differences, degree, settles_ties=True)


def window_maxima(x: Any, windows: Indices, relu: Activation, axis: int = 0, dims: int = 1) -> Any:
    """Returns the largest element in each row of `windows`, for an encrypted or a plain tensor.

    The windows run along this `axis` of the last `dims` dimensions. Every round keeps those, so an image stays one.
    """

    def mapped(matrix: Matrix) -> Any:
        axes = [matrix if i == axis else Matrix.diagonal(np.ones(size)) for i, size in enumerate(x.shape[-dims:])]
        weights = Sparse(reduce(Matrix.kron, axes), "pool" if len(windows) > 1 or dims > 1 else "gather")
        return x.derived(x.contents.transform(weights, dims, [own.shape[0] for own in axes]))

    def picked(positions: Indices) -> Any:
        if isinstance(x, Operand) and not np.array_equal(positions, np.arange(x.shape[axis - dims])):
            return mapped(Matrix.selection(positions, x.shape[axis - dims]))
        return x.index_select(axis - dims, torch.tensor(positions, device=x.device))

    def differences(pairs: Indices) -> Any:
        if not isinstance(x, Operand):
            return picked(pairs[:, 0]) - picked(pairs[:, 1])
        # As one map, they take half the rotations of two selections.
        shape, signs = (len(pairs), x.shape[axis - dims]), np.tile([1.0, -1.0], len(pairs))
        return mapped(Matrix.from_entries(shape, np.arange(len(pairs)).repeat(2), pairs.ravel(), signs))

    odd_ones = []
    while half := windows.shape[1] // 2:
        if windows.shape[1] % 2:
            odd_ones.append(picked(windows[:, -1]))
        # Windows that overlap share their matches.
        pairs = np.stack([windows[:, :half], windows[:, half : 2 * half]], -1).reshape(-1, 2)
        pairs, matches = np.unique(pairs, axis=0, return_inverse=True)
        x, windows = picked(pairs[:, 1]) + apply(relu, differences(pairs)), matches.reshape(len(windows), -1)
    return reduce(lambda a, b: a + apply(relu, b - a), [*odd_ones, picked(windows[:, 0])])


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
    if (dim := other if dim is None else dim) is None:
        return _along(f"a{name}", input)
    # The positions are dear, and often thrown away.
    values, find = _along(f"a{name}", input, dim, keepdim), getattr(input.clone(), f"arg{name}")
    positions = values.deferred(values.shape, torch.int64, partial(find, dim, keepdim))
    return getattr(torch.return_types, name)((values, positions))


for _name in ("max", "min"):
    implements(_name)(partial(_overloaded, _name))
    implements(f"{_name}imum")(partial(_of_two, f"{_name}imum"))
    implements(f"a{_name}")(partial(_along, f"a{_name}"))
