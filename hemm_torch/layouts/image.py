"""Layouts over an image's own axes, in which a convolution has few diagonals whatever its stride.

All images of a network share one *grid* of pixels, so that a window has the same offsets everywhere in an image. After
a stride the pixels lie a *gap* apart on the grid, and further channels fill the places between them. With a gap of 2:

    a0 b0 a1 b1        The letters are channels, and the numbers pixels.
    c0 d0 c1 d1

An image that is finer than the grid is split into *phases*: with a gap of 1/2, into its even and its odd pixels. Each
phase covers the whole picture, so a window never runs off the edge of a ciphertext, and a stride only drops phases.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from hemm_torch.core import EMPTY, Indices
from hemm_torch.layouts.tiling import Tiling, power_of_two_above


@dataclass(frozen=True)
class Image:
    """A value as `(channels, *pixels)`, with the `gaps` between its pixels along each axis of the grid."""

    axes: tuple[tuple[int, int], ...]
    """The size and the stride of each axis among the features. All axes before the pixels count as channels."""
    gaps: tuple[Fraction, ...]

    @property
    def pixels(self) -> list[int]:
        return [size for size, _ in self.axes[-len(self.gaps) :]]

    @property
    def channels(self) -> int:
        return math.prod(size for size, _ in self.axes[: -len(self.gaps)])

    @property
    def spacings(self) -> list[int]:
        """How many points of the grid lie between two pixels of one phase, along each axis."""
        return [max(1, round(gap)) for gap in self.gaps]

    @property
    def phases(self) -> list[int]:
        """How many phases it has along each axis."""
        return [max(1, min(size, round(1 / gap))) for size, gap in zip(self.pixels, self.gaps, strict=True)]

    @property
    def extents(self) -> list[int]:
        """How many points of the grid it needs along each axis."""
        axes = zip(self.pixels, self.phases, self.spacings, strict=True)
        return [-(-size // phases) * spacing for size, phases, spacing in axes]

    def features(self) -> Indices:
        """Returns the feature of each element, as `(channels, all pixels)`."""
        steps = np.ix_(*(np.arange(size) * stride for size, stride in self.axes))
        return np.reshape(sum(steps), (self.channels, -1))

    def on_coarser_grid(self, factors: Iterable[Fraction]) -> Image:
        return replace(self, gaps=tuple(gap / factor for gap, factor in zip(self.gaps, factors, strict=True)))


@dataclass(frozen=True)
class Grid:
    """A grid with these `extents`, whose points in order make a *plane* of places. A ciphertext holds whole planes."""

    extents: tuple[int, ...]

    @staticmethod
    def around(images: Iterable[Image]) -> Grid:
        """Returns the least grid that holds all these images. Its rows are padded to a power of two if that is free."""
        tight = Grid(tuple(map(max, zip(*(image.extents for image in images), strict=True))))
        padded = Grid(tuple(map(power_of_two_above, tight.extents)))
        return padded if padded.plane == tight.plane else tight

    @property
    def plane(self) -> int:
        return power_of_two_above(math.prod(self.extents))

    def tiling(self, image: Image, slots: int, lanes: int) -> Tiling:
        """Lays an image out. Its channels fill the planes of a ciphertext, then the gaps, and then more ciphertexts."""
        between = self._points([np.arange(spacing) for spacing in image.spacings])
        planes = min(slots // lanes // self.plane, power_of_two_above(-(-image.channels // len(between))))
        later, own_planes = np.divmod(np.arange(image.channels), planes)
        tiles, own_gaps = np.divmod(later, len(between))
        channels = (tiles * planes + own_planes) * self.plane + between[own_gaps]

        phase_size = (int(tiles[-1]) + 1) * planes * self.plane
        points, phases = zip(*map(np.divmod, map(np.arange, image.pixels), image.phases), strict=True)
        pixels = self._points(list(map(np.multiply, points, image.spacings)))
        pixels += np.ravel_multi_index(np.ix_(*phases), image.phases).ravel() * phase_size

        features = image.features().ravel()
        places, sources = np.add.outer(channels, pixels).ravel(), np.full(math.prod(image.phases) * phase_size, EMPTY)
        sources[places] = features
        return Tiling(slots, lanes, len(features), None if np.array_equal(places, features) else sources)

    def _points(self, coordinates: list[Indices]) -> Indices:
        return np.ravel_multi_index(np.ix_(*coordinates), self.extents).ravel()
