"""Upsampling and interpolation, which are separable as average pooling is."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from hemm_torch.core import UnsupportedError
from hemm_torch.nn.convolution import per_dimension
from hemm_torch.nn.pooling import along_axes
from hemm_torch.tensor import implements

_ON_ONE_AXIS = {"bilinear": "linear", "trilinear": "linear"}


def _resampled(rows: torch.Tensor, **options: Any) -> Any:
    return F.interpolate(rows[None], **options)[0]


@implements(F.interpolate)
def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", antialias: bool = False, **rest: Any
) -> Any:
    if antialias or mode not in ("nearest", "nearest-exact", "area", "linear", *_ON_ONE_AXIS):
        raise UnsupportedError("interpolate on an encrypted tensor is nearest, area or linear, without antialias")
    resample = partial(_resampled, mode=_ON_ONE_AXIS.get(mode, mode), **rest)
    axes = zip(*(per_dimension(option, input.ndim - 2) for option in (size, scale_factor)), strict=True)
    return along_axes(input, [partial(resample, size=length, scale_factor=factor) for length, factor in axes])
