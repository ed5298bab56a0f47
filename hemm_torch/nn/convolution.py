"""Convolutions, as sparse matrices over channels and positions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from hemm_torch.backends.sparse import Matrix, check_entries
from hemm_torch.errors import HemmError, UnsupportedError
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
    if isinstance(weight, Operand):
        raise UnsupportedError("a convolution with encrypted weights is not supported")
    filters, group_channels, *kernel = weight.shape
    if input.ndim - dims not in (1, 2) or input.shape[-dims - 1] != group_channels * groups or len(kernel) != dims:
        raise HemmError(
            f"A convolution over {group_channels * groups} channels in {dims}-D got shape {tuple(input.shape)}."
        )
    patches = _patches(
        input.shape[-dims - 1 :], kernel, per_dimension(stride, dims), padding, per_dimension(dilation, dims)
    )
    positions = patches.shape[1 : dims + 1]
    check_entries(weight.numel() * positions.numel())

    # Both become (filter, position, tap), where a tap is a channel of the group and a place in the kernel.
    by_group = patches.reshape(groups, group_channels, positions.numel(), -1).transpose(1, 2).flatten(2)
    columns = by_group.repeat_interleave(filters // groups, 0).numpy()
    values = np.broadcast_to(to_floats(weight).reshape(filters, 1, -1), columns.shape)
    inside = columns >= 0
    rows = np.flatnonzero(inside) // columns.shape[2]
    matrix = Matrix(
        (filters * positions.numel(), input.shape[-dims - 1 :].numel()), rows, columns[inside], values[inside]
    )

    result = input.derived(input.contents.transform(matrix, dims + 1, (filters, *positions), weighted=True), weight)
    return result if bias is None else result + bias.reshape(-1, *[1] * dims)


def _patches(
    shape: torch.Size, kernel: list[int], stride: list[int], padding: Any, dilation: list[int]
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


implements(F.conv1d)(partial(_convolve, 1))
implements(F.conv2d)(partial(_convolve, 2))
