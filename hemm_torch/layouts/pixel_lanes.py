"""A convolution as one dense product for all pixels, each of which keeps to a lane of its own (im2col)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hemm_torch.core import EMPTY, Indices
from hemm_torch.core.implicit import Axis, ImplicitMatrix
from hemm_torch.layouts.tiling import Tiling

_MOST_PLACES = 2**22


class PixelLanes(NamedTuple):
    """A convolution whose target has one channel in each plane. Its `matrix` maps planes of input to those."""

    features: Indices
    """The `(planes, pixels)` features of the input, or `EMPTY`. There is a plane for each channel and each tap."""
    matrix: ImplicitMatrix
    target: Tiling

    @staticmethod
    def of(weights: ImplicitMatrix, target: Tiling) -> "PixelLanes | None":
        """Returns `None` if channels share a plane, or if the weights differ from pixel to pixel."""
        rows = weights.rows.gathered(target.padded_sources)
        present = rows.sites != EMPTY
        # The first plane ends where the second channel begins.
        others = np.flatnonzero(present & (rows.indices != rows.indices[present.argmax()]))
        pixels = min(target.period, 1 << int(others[0]).bit_length() - 1) if len(others) else 1
        if pixels == 1 or (planes := _by_plane(rows, pixels)) is None:
            return None
        # Planes of the same phase and the same group of channels read the same inputs.
        sites, numbers = rows.sites.reshape(-1, pixels), dict[bytes, int]()
        kinds = np.array([numbers.setdefault(plane.tobytes(), len(numbers)) for plane in sites])
        sites, (column_sites, table) = sites[np.unique(kinds, return_index=True)[1]], weights.columns.by_site()
        if sites.size * len(weights.shifts) * table.shape[1] > _MOST_PLACES:
            return None
        reached = sites[:, None] + weights.shifts[:, None]
        found = np.searchsorted(column_sites, reached).clip(max=len(table) - 1)
        exists = (column_sites[found] == reached) & (sites[:, None] != EMPTY)
        features = np.where(exists[..., None], table[found], EMPTY).swapaxes(2, 3)
        kept = (features != EMPTY).any(3)
        if not kept.any() or (columns := _by_plane(weights.columns.gathered(features[kept].ravel()), pixels)) is None:
            return None
        own_kinds, taps, _ = np.nonzero(kept)
        columns = Axis(own_kinds, columns.indices + taps, columns.factors)
        matrix = ImplicitMatrix(weights.values, planes._replace(sites=kinds), columns, np.zeros(1, np.int64))
        return PixelLanes(features[kept], matrix, target)

    def patches(self, source: Tiling) -> Tiling:
        """Returns the layout of the input that has just the planes that the product reads."""
        return Tiling(source.slots, source.lanes, source.features, self.features.ravel())

    def reading(self, source: Tiling) -> tuple[ImplicitMatrix, Tiling, Tiling] | None:
        """Returns the map between two tilings with a lane for each pixel, if `source` has the planes that it reads."""
        count, pixels = self.features.shape
        if source.junk or source.period < pixels:
            return None
        held = source.padded_sources.reshape(-1, pixels)
        in_patches = np.array_equal(held[:count], self.features)
        planes = np.arange(count) if in_patches else source.places[self.features.max(1)] // pixels
        if not np.array_equal(held[planes], self.features):
            return None
        columns = self.matrix.columns.scattered(planes, len(held))
        narrow = [Tiling(x.slots, x.lanes * pixels, -(-x.size // pixels)) for x in (source, self.target)]
        return columns and (replace(self.matrix, columns=columns), narrow[0], narrow[1])


def _by_plane(axis: Axis, pixels: int) -> Axis | None:
    """Returns the axis with one element for each run of `pixels`, if all of a run have the same weights."""
    sites, indices, factors = (part.reshape(-1, pixels) for part in axis)
    first = np.arange(len(sites)), (sites != EMPTY).argmax(1)
    alike = (indices == indices[first][:, None]) & (factors == factors[first][:, None])
    return Axis(sites[first], indices[first], factors[first]) if (alike | (sites == EMPTY)).all() else None
