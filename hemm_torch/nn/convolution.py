"""Convolutions, as sparse matrices over channels and positions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from hemm_torch.core.errors import HemmError, UnsupportedError
from hemm_torch.core.sparse import Matrix, check_entries
from hemm_torch.nn.registry import EncLayer
from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.table import implements
from hemm_torch.tensor.view import to_floats


class EncConv1d(EncLayer, nn.Conv1d, twin=nn.Conv1d):
    """`nn.Conv1d` on encrypted signals, in one level."""


class EncConv2d(EncLayer, nn.Conv2d, twin=nn.Conv2d):
    """`nn.Conv2d` on encrypted images, in one level."""


def per_dimension(option: Any, dims: int) -> list[Any]:
    """PyTorch lets one value, or a sequence of one, stand for every dimension."""
    values = list(option) if isinstance(option, Sequence) else [option]
    return values * dims if len(values) == 1 else values


def _convolve(
    dims: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    _require_fitting(dims, input, weight, weight.shape[1] * groups)
    shape = input.shape[-dims - 1 :]
    patches = _patches(shape, weight.shape[2:], per_dimension(stride, dims), padding, per_dimension(dilation, dims))
    result_shape = (len(weight), *patches.shape[1 : dims + 1])
    return _applied(_matrix(patches, shape, weight, groups), input, result_shape, weight, bias)


def _convolve_transposed(
    dims: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    """The transpose of the convolution that leads from the result back to the input."""
    _require_fitting(dims, input, weight, weight.shape[0])
    stride, dilation = per_dimension(stride, dims), per_dimension(dilation, dims)
    margins = zip(per_dimension(padding, dims), per_dimension(output_padding, dims), strict=True)
    sides = zip(input.shape[-dims:], weight.shape[2:], stride, dilation, margins, strict=True)
    sizes = [
        (size - 1) * step + gap * (taps - 1) + 1 - 2 * cut + extra for size, taps, step, gap, (cut, extra) in sides
    ]
    shape = torch.Size([weight.shape[1] * groups, *sizes])
    patches = _patches(shape, weight.shape[2:], stride, padding, dilation)
    # Output padding can leave room for windows that no input has.
    back = _matrix(patches[(slice(None), *map(slice, input.shape[-dims:]))], shape, weight, groups)
    return _applied(
        Matrix.from_entries(back.shape[::-1], back.columns, back.rows, back.values), input, shape, weight, bias
    )


def _require_fitting(dims: int, input: Any, weight: Any, channels: int) -> None:
    if isinstance(weight, Operand):
        raise UnsupportedError("a convolution with encrypted weights is not supported")
    if input.ndim - dims not in (1, 2) or input.shape[-dims - 1] != channels or weight.ndim != dims + 2:
        raise HemmError(f"A convolution over {channels} channels in {dims}-D got shape {tuple(input.shape)}.")


def _matrix(patches: torch.Tensor, shape: torch.Size, weight: torch.Tensor, groups: int) -> Matrix:
    filters, positions = len(weight), patches.shape[1 : len(shape)].numel()
    check_entries(weight.numel() * positions)
    # Both become (filter, position, tap), where a tap is a channel of the group and a place in the kernel.
    by_group = patches.reshape(groups, weight.shape[1], positions, -1).transpose(1, 2).flatten(2)
    columns = by_group.repeat_interleave(filters // groups, 0).numpy()
    values = np.broadcast_to(to_floats(weight).reshape(filters, 1, -1), columns.shape)
    inside = columns >= 0
    rows = np.flatnonzero(inside) // columns.shape[2]
    return Matrix((filters * positions, shape.numel()), rows, columns[inside], values[inside])


def _applied(matrix: Matrix, input: Any, shape: Sequence[int], weight: torch.Tensor, bias: Any) -> Any:
    result = input.derived(input.contents.transform(matrix, len(shape), shape, weighted=True), weight)
    return result if bias is None else result + bias.reshape(-1, *[1] * (len(shape) - 1))


def _patches(
    shape: torch.Size, kernel: Sequence[int], stride: list[int], padding: Any, dilation: list[int]
) -> torch.Tensor:
    """The input feature under each tap, as (channel, *position, *kernel); -1 in the padding."""
    reaches = [step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
    if padding == "same":
        margins = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        margins = [(margin, margin) for margin in per_dimension(0 if padding == "valid" else padding, len(kernel))]
    patches = F.pad(
        torch.arange(shape.numel()).reshape(shape), [side for pair in margins[::-1] for side in pair], value=-1
    )
    for dim, reach in enumerate(reaches):
        patches = patches.unfold(dim + 1, reach + 1, stride[dim])[..., :: dilation[dim]]
    return patches


for _dims in (1, 2, 3):
    implements(f"conv{_dims}d")(partial(_convolve, _dims))
    implements(f"conv_transpose{_dims}d")(partial(_convolve_transposed, _dims))
