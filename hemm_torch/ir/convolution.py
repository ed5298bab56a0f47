"""A convolution as a linear map that keeps its structure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from hemm_torch.core import Floats, Indices
from hemm_torch.core.implicit import Axis, ImplicitMatrix
from hemm_torch.core.sparse import as_floats
from hemm_torch.ir.weights import Composition, Grouped, Weights


@dataclass(frozen=True, eq=False)
class Convolution(Weights):
    """A convolution in one to three dimensions, from an image of shape `source` to one of shape `target`.

    Both shapes are `(channels, *pixels)`. `weight` and the options are as PyTorch takes them, except that `padding`
    is what comes before each axis. What comes after it follows from the two shapes.
    """

    weight: Tensor
    source: tuple[int, ...]
    target: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.target), math.prod(self.source)

    @property
    def window_size(self) -> int:
        """How many inputs lie under the window of one pixel, over all channels."""
        return self.source[0] * math.prod(self.weight.shape[2:])

    def apply(self, x: Floats) -> Floats:
        images = as_floats(x).reshape(-1, *self.source)
        return self.convolved(images, self.weight.to(images.dtype)).reshape(len(x), -1).numpy()

    def convolved(self, images: Tensor, weight: Tensor) -> Tensor:
        """Applies the convolution with this `weight` to `(rows, *source)` images."""
        dims, options = len(self.stride), {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        sides = zip(self.padding, self._reached, self._images[1][1:], strict=True)
        margins = [x for before, reached, size in reversed(list(sides)) for x in (before, reached - size - before)]
        if self.transposed:
            return F.pad(getattr(F, f"conv_transpose{dims}d")(images, weight, **options), [-x for x in margins])
        return cast(Tensor, getattr(F, f"conv{dims}d")(F.pad(images, margins), weight, **options))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Weights:
        return replace(self, weight=function(self.weight))

    @cached_property
    def implicit(self) -> ImplicitMatrix:
        """A site is a group of channels and a pixel of the padded image, where a window starts or a tap reads."""
        (windows, image), kernel, none = self._images, self.weight.shape[2:], (0,) * len(self.stride)
        extents = np.maximum(self._reached, np.add(image[1:], self.padding)).tolist()

        def pixels(sizes: Sequence[int], steps: Sequence[int], starts: Sequence[int]) -> Indices:
            axes = (np.arange(size) * step + start for size, step, start in zip(sizes, steps, starts, strict=True))
            return np.ravel_multi_index(np.ix_(*axes), extents).ravel()

        def sites(channels: int, own: Indices) -> Indices:
            return np.arange(channels)[:, None] // (channels // self.groups) * math.prod(extents) + own

        filters, depth = np.arange(windows[0])[:, None], np.arange(image[0])[:, None] % self.weight.shape[1]
        starts = Axis.of(sites(windows[0], pixels(windows[1:], self.stride, none)), filters * self.weight[0].numel())
        reads = Axis.of(sites(image[0], pixels(image[1:], [1] * len(none), self.padding)), depth * kernel.numel())
        values, shifts = self.weight.reshape(-1), pixels(kernel, self.dilation, none)
        if self.transposed:
            return ImplicitMatrix(values, reads, starts, -shifts)
        return ImplicitMatrix(values, starts, reads, shifts)

    @property
    def _images(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape that has a pixel for each window, and that of the image which the windows slide over."""
        return (self.source, self.target) if self.transposed else (self.target, self.source)

    @property
    def _reached(self) -> list[int]:
        """How far the windows reach along each axis of the padded image."""
        axes = zip(self._images[0][1:], self.stride, self.weight.shape[2:], self.dilation, strict=True)
        return [(count - 1) * step + (taps - 1) * gap + 1 for count, step, taps, gap in axes]

    def __str__(self) -> str:
        return f"conv{'_transpose' * self.transposed}{len(self.stride)}d{list(self.weight.shape)}"


def convolution_in(weights: Weights) -> Convolution | None:
    """Returns the convolution that these weights consist of, apart from what was folded into it."""
    if isinstance(weights, Composition):
        return next(filter(None, map(convolution_in, weights.parts)), None)
    if isinstance(weights, Grouped):
        return convolution_in(weights.weights)
    return weights if isinstance(weights, Convolution) else None
