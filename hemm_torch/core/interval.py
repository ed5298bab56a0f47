"""Ranges of real numbers, and how calibration widens them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats

RECALIBRATE = "Convert the model with calibration inputs that cover such values, or with a larger margin."
_GRID_BITS = 5
LARGEST = 2.0**200
# A variance that spans orders of magnitude has shown its outliers, and each further factor of 4 costs a level.
_LONGEST_LOG_RADIUS = 2.0
_LOG_GRID = 1 / 32


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    def widened(self, margin: float) -> Interval:
        """Each end moves out by `margin` times the radius, then to a coarse grid, which hides the values seen."""
        radius = (self.high - self.low) / 2 or self.magnitude or 1.0
        grid = 2.0 ** (math.ceil(math.log2(radius * (1 + margin))) - _GRID_BITS)
        reach = margin * radius + (radius if self.low == self.high else 0)
        return Interval(math.floor((self.low - reach) / grid) * grid, math.ceil((self.high + reach) / grid) * grid)

    def widened_logarithm(self, margin: float, longest_radius: float = math.inf) -> Interval:
        """Widens a range of logarithms in the same way, but to an absolute grid."""
        reach = margin * min((self.high - self.low) / 2 or 1.0, longest_radius) + _LOG_GRID
        return Interval(
            math.floor((self.low - reach) / _LOG_GRID) * _LOG_GRID,
            math.ceil((self.high + reach) / _LOG_GRID) * _LOG_GRID,
        )

    def widened_by_factors(self, margin: float) -> Interval:
        """Widens a range that lies on one side of zero, and keeps it on that side."""
        if self.high < 0:
            mirrored = Interval(-self.high, -self.low).widened_by_factors(margin)
            return Interval(-mirrored.high, -mirrored.low)
        logarithms = Interval(math.log(self.low), math.log(self.high)).widened_logarithm(margin, _LONGEST_LOG_RADIUS)
        return Interval(math.exp(logarithms.low), math.exp(logarithms.high))

    def hull(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def require(self, what: str, values: Floats, remedy: str, sizes: Floats | float = 1.0) -> None:
        """Raises unless each column of `values` lies in this interval times its size."""
        sizes = np.broadcast_to(sizes, values.shape[1])
        lowest, highest = values.min(0), values.max(0)
        for column in np.flatnonzero(~((self.low * sizes <= lowest) & (highest <= self.high * sizes)))[:1]:
            allowed = Interval(self.low * sizes[column], self.high * sizes[column])
            value = highest[column] if highest[column] > allowed.high else lowest[column]
            raise HemmError(f"{what} holds {value:g}, outside the allowed range {allowed}. {remedy}")

    def __str__(self) -> str:
        return f"[{self.low:.4g}, {self.high:.4g}]"
