"""Chebyshev series on an interval."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.polynomial import chebyshev

from hemm_torch._native import evaluate_series
from hemm_torch.core import Floats, Interval

_OVERSAMPLING = 8


@dataclass(frozen=True, eq=False)
class Series:
    """The polynomial `Σ coefficients[k] · T_k((x - centre) / radius)`, which is valid for x from `low` to `high`."""

    coefficients: Floats
    low: float
    high: float

    @classmethod
    def fit(cls, function: Callable[[torch.Tensor], torch.Tensor], low: float, high: float, degree: int) -> Series:
        """Fits by least squares on Chebyshev nodes, which is close to the best uniform fit and exact on polynomials."""
        angles = np.linspace(0, np.pi, _OVERSAMPLING * (degree + 1) + 1)
        samples = function(torch.from_numpy((high + low) / 2 + (high - low) / 2 * np.cos(angles))).numpy()
        coefficients = np.fft.rfft(np.r_[samples, samples[-2:0:-1]]).real[: degree + 1] / (len(angles) - 1)
        coefficients[0] /= 2
        # Rounding dust, as in the even terms of an odd function, would cost products.
        coefficients[np.abs(coefficients) < 1e-14 * np.abs(coefficients).max()] = 0
        return cls(np.trim_zeros(coefficients, "b") if coefficients[1:].any() else coefficients[:2], low, high)

    @classmethod
    def interpolate(
        cls, function: Callable[[torch.Tensor], torch.Tensor], low: float, high: float, degree: int
    ) -> Series:
        """Interpolates `function` at the roots of the Chebyshev polynomial of degree `degree + 1`.

        Of all polynomials this has the least relative error for 1 / x, and it comes close for other powers. A fit in
        absolute error would be far off where they are small.
        """
        angles = np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1)
        samples = function(torch.from_numpy((high + low) / 2 + (high - low) / 2 * np.cos(angles))).numpy()
        spectrum = np.fft.rfft(np.r_[samples, samples[::-1]])[: degree + 1]
        coefficients = (spectrum * np.exp(-1j * angles[0] * np.arange(degree + 1))).real / (degree + 1)
        coefficients[0] /= 2
        return cls(coefficients, low, high)

    def through_origin(self) -> Series:
        """Returns the series that is nearest to this one in least squares among those that are zero at zero."""
        at_zero = chebyshev.chebvander(-self.centre / self.radius, self.degree)[0]
        peak = np.r_[0.5, at_zero[1:]]
        return replace(self, coefficients=self.coefficients - peak * (self.coefficients @ at_zero) / (peak @ at_zero))

    @property
    def degree(self) -> int:
        return len(self.coefficients) - 1

    @property
    def giant(self) -> int:
        """The largest power of two up to the degree, which is the largest giant step of an evaluation."""
        return 1 << self.degree.bit_length() - 1

    @property
    def interval(self) -> Interval:
        return Interval(self.low, self.high)

    @property
    def centre(self) -> float:
        return (self.high + self.low) / 2

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2

    @property
    def at_centre(self) -> float:
        return float(chebyshev.chebval(0.0, self.coefficients))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Evaluates the series, differentiably."""
        if x.requires_grad or x.dtype != torch.float64 or not x.is_cpu:
            return self._clenshaw(x)
        values = x.clone(memory_format=torch.contiguous_format)
        evaluate_series(
            values.view(-1).numpy(), self.coefficients.tolist(), self.centre, self.radius, torch.get_num_threads
        )
        return values

    def _clenshaw(self, x: torch.Tensor) -> torch.Tensor:
        twice = (x - self.centre) * (2 / self.radius)
        current, previous = torch.zeros_like(twice), torch.zeros_like(twice)
        for coefficient in self.coefficients[:0:-1].tolist():
            current, previous = torch.rsub(previous, coefficient).addcmul_(twice, current), current
        return twice / 2 * current - previous + float(self.coefficients[0])
