"""The polynomial that takes `I + z / ratio` to `z`, for a whole `I` and |z| ≤ 1.

It is the sine of 2π times its input: a series for the cosine of an eighth of the angle, less a quarter turn, and three
doublings. A higher grade then applies a series for the arcsine, which allows a smaller ratio and so less noise.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from numpy.polynomial import chebyshev

from hemm_torch.approx.series import Series
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core import Floats, Work, noise
from hemm_torch.ir.stand_ins import counted
from hemm_torch.kernels.polynomial import doubled_angle, evaluate_series

REACH = 16.5
"""What the input is divided by. Under a secret of weight 32, |I| cannot exceed 16, so the series never fails."""
SINE_LEVELS = 8
ARCSINE_DEGREES = (1, 3, 7)
"""The degree of the arcsine for each grade."""

_DOUBLINGS = 3
_COSINE_DEGREE = 15
_LIKELY_WRAPS = 8
# The first square is nearly flat at I = 0, so its noise counts this many times over. That is most of the error.
_NOISE_GAIN = 200
_RATIOS = 2 ** np.arange(3, 13, 0.25)


def arcsine_levels(grade: int) -> int:
    return ARCSINE_DEGREES[grade].bit_length() if grade else 0


@dataclass(frozen=True)
class Reduction:
    grade: int
    rounding: float
    """The noise of a rescale, relative to the scale."""
    ratio: float
    """A larger one keeps to where the sine is straight, but magnifies the noise."""

    @staticmethod
    @cache
    def best(grade: int, rounding: float) -> Reduction:
        """Returns the reduction whose ratio gives the least error."""
        grid = np.linspace(0, 1, 65)
        options = (Reduction(grade, rounding, float(ratio)) for ratio in _RATIOS)
        return min(options, key=lambda x: float(np.abs(x._noiseless(grid) - grid).max()) + 4 * x._deviation)

    @property
    def depth(self) -> int:
        return SINE_LEVELS + arcsine_levels(self.grade)

    @cached_property
    def work(self) -> Work:
        """The work on one ciphertext."""
        return counted(lambda evaluator, inputs, _: self.run(evaluator, inputs[0], 1.0), [self.depth])

    def distorted(self, values: Floats, generator: np.random.Generator) -> Floats:
        return noise.added(self._noiseless(values), self._deviation, generator)

    def run(self, evaluator: Evaluator, x: Ciphertexts, gain: float) -> Ciphertexts:
        """Takes slots that hold `(I + z / ratio) / REACH` to `gain · z`."""
        arcsine, amplitude = gain * _arcsine(self.grade, self.ratio), 1 / math.sin(2 * math.pi / self.ratio)
        if not self.grade:
            return _sine(evaluator, x, amplitude * float(arcsine[1]))
        sine = _sine(evaluator, x, amplitude)
        return evaluate_series(evaluator, sine, arcsine, sine.level - arcsine_levels(self.grade))

    @property
    def _deviation(self) -> float:
        return _NOISE_GAIN * self.rounding * self.ratio

    def _noiseless(self, values: Floats) -> Floats:
        sine = np.sin(2 * np.pi / self.ratio * values) / math.sin(2 * math.pi / self.ratio)
        return np.asarray(chebyshev.chebval(sine, _arcsine(self.grade, self.ratio)))


def _sine(evaluator: Evaluator, x: Ciphertexts, amplitude: float) -> Ciphertexts:
    """With `y = a · cos θ`, `y² - a²/2` is `a²/2 · cos 2θ`. So any amplitude comes for free."""
    amplitudes = [amplitude]
    for _ in range(_DOUBLINGS):
        amplitudes.append(math.sqrt(2 * amplitudes[-1]))
    square = doubled_angle(evaluator, evaluator.add_scalars(x, -0.25 / REACH))
    y = evaluate_series(evaluator, square, amplitudes.pop() * _cosine(), square.level - _COSINE_DEGREE.bit_length())
    for following in reversed(amplitudes):
        y = evaluator.add_scalars(evaluator.multiply([(y, y)]), -following)
    return y


@cache
def _cosine() -> Floats:
    """The cosine is even, so it is a series of half the degree in `2x² - 1`. Only the surroundings of each I count."""
    wraps = np.repeat(np.arange(-int(REACH), int(REACH) + 1), 5)
    turns = wraps + np.resize(np.linspace(-1, 1, 5), len(wraps)) / _RATIOS[0] - 0.25
    weights = 0.25 ** np.maximum(0, abs(wraps) - _LIKELY_WRAPS)
    cosines = np.cos(2 * np.pi * turns / 2**_DOUBLINGS)
    return np.asarray(chebyshev.chebfit(2 * (turns / REACH) ** 2 - 1, cosines, _COSINE_DEGREE, w=weights))


@cache
def _arcsine(grade: int, ratio: float) -> Floats:
    """Returns the series that takes the sine, divided by its value at z = 1, to z."""
    angle = 2 * math.pi / ratio
    return Series.fit(lambda s: torch.asin(s * math.sin(angle)) / angle, -1, 1, ARCSINE_DEGREES[grade]).coefficients
