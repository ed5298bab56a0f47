"""Ranges of real numbers, and how calibration widens them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hemm_torch.core.errors import OutOfRange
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

    def covers(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high

    def stretched(self, factor: float) -> Interval:
        """Returns the interval with the same centre, and `factor` times the radius."""
        reach = (factor - 1) * (self.high - self.low) / 2
        return Interval(self.low - reach, self.high + reach)

    def violations(
        self, what: str, values: Floats, sizes: Floats | float = 1.0, remedy: str = RECALIBRATE
    ) -> list[OutOfRange]:
        """Returns one error for all rows of `values` that leave this interval times their column's size, or none."""
        low, high = (np.broadcast_to(end * sizes, values.shape[1]) for end in self)
        if ((low <= values.min(0)) & (values.max(0) <= high)).all():
            return []
        outside = ~((low <= values) & (values <= high))
        row, column = np.unravel_index(outside.argmax(), outside.shape)
        allowed = Interval(low[column], high[column])
        cause = f"{what} holds {values[row, column]:g}, outside the allowed range {allowed}. {remedy}"
        return [OutOfRange(cause, np.flatnonzero(outside.any(1)))]

    def __str__(self) -> str:
        return f"[{self.low:.4g}, {self.high:.4g}]"
