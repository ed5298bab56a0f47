"""An elementwise function, with the range and the degree of the polynomial that approximates it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from hemm_torch.approx.series import Series
from hemm_torch.approx.sign import GAPS, CompositeRelu
from hemm_torch.approx.step import Decision
from hemm_torch.core import HemmError

Degree: TypeAlias = int | tuple[int, ...]
"""The degree of one Chebyshev series, or the degree of each stage of a composite ReLU."""
Approximation: TypeAlias = Series | CompositeRelu

DEFAULT_DEGREE = 31
MAX_DEGREE = 1023
# A degree of 2^k - 1 is the most that k levels hold.
_SERIES_DEGREES = tuple(2**levels - 1 for levels in range(2, MAX_DEGREE.bit_length() + 1))
# The first composite is closer than the last series, with under half of its products.
_RELU_DEGREES = (*_SERIES_DEGREES[:-1], *GAPS)


@dataclass(frozen=True)
class Activation:
    name: str
    function: Callable[[torch.Tensor], torch.Tensor]
    input_range: tuple[float, float] | None = None
    degree: Degree | None = None
    singular: bool = False
    """Whether the function is not smooth at zero, as roots and reciprocals are. Its range must then exclude zero."""
    domain: tuple[float, float] | None = None
    """The range on which calibration must fit the polynomial, when only its degree is still to be found."""
    settles_ties: bool = False
    """Whether this is the ReLU in a maximum. Ties are common and a fit is worst at zero, so it is made exact there."""
    least: float = 0.0
    """What the input of a singular function is known never to fall below, such as the eps of a norm."""
    copies: int = 1
    """How many features hold each of its inputs, as all of a token hold its variance."""
    exponential: bool = False
    """Whether this is the exponential of a softmax."""
    centred: bool = False
    """Whether this is the exponential of a softmax whose scores have their mean taken off first."""
    reach: float | None = None
    """How many radii from its centre the polynomial may be trusted, where its own error does not tell."""
    flags_ties: bool = False
    """Whether its input leaves its range only where a comparison is too close to call."""
    decision: Decision | None = None
    """How it decides, if it is the step function of a comparison or the first polynomial of one."""

    def __post_init__(self) -> None:
        if self.input_range is not None and not -torch.inf < self.input_range[0] < self.input_range[1] < torch.inf:
            raise HemmError(
                f"{self.name}: input_range={self.input_range} is not an interval. Give a finite (low, high)."
            )
        if self.singular and self.input_range is not None and self.input_range[0] <= 0 <= self.input_range[1]:
            raise HemmError(f"{self.name}: the range {self.input_range} holds zero. Give one that is above zero.")
        if isinstance(self.degree, Sequence):
            if self.function is not torch.relu or self.degree not in list(GAPS):
                remedy = f"Give a number or one of {list(GAPS)}" if self.function is torch.relu else "Give a number"
                raise HemmError(f"{self.name}: there is no composite of degree={self.degree}. {remedy}.")
        elif self.degree is not None and not 1 <= self.degree <= MAX_DEGREE:
            raise HemmError(f"{self.name}: degree={self.degree} is not between 1 and {MAX_DEGREE}.")

    @property
    def degrees(self) -> tuple[Degree, ...]:
        """The degrees that calibration tries, from the cheapest to the most precise."""
        if self.degree is not None:
            return (self.degree,)
        return _RELU_DEGREES if self.function is torch.relu else _SERIES_DEGREES

    @property
    def series(self) -> Approximation | None:
        """The approximating polynomial, or `None` while the input range is unknown."""
        if self.input_range is None:
            return None
        return self.fit(*self.input_range, self.degree or DEFAULT_DEGREE)

    def fit(self, low: float, high: float, degree: Degree) -> Approximation:
        if isinstance(degree, tuple):
            return CompositeRelu(degree, max(-low, high))
        series = (Series.interpolate if self.singular else Series.fit)(self.function, low, high, degree)
        return series.through_origin() if self.settles_ties and low < 0 < high else series

    @staticmethod
    def covering(uses: Sequence[Activation]) -> tuple[tuple[float, float], Degree]:
        """Returns one range and one degree that are enough for all these uses of the same function."""
        ends = [end for use in uses for end in use.input_range or ()]
        # The degree of a composite is the product of those of its stages.
        return (min(ends), max(ends)), max((use.degree or DEFAULT_DEGREE for use in uses), key=np.prod)


def power_of(exponent: float) -> Activation:
    """Returns the activation `x**exponent`, for an exponent that is negative or fractional."""
    name = {-1: "reciprocal", -0.5: "rsqrt", 0.5: "sqrt"}.get(exponent, "pow")
    return Activation(name, partial(torch.pow, exponent=exponent), singular=True)
