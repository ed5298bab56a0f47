"""The polynomials of a softmax: an exponential at a temperature, then reciprocals with a squaring between them.

Softmax at temperature t, squared and normalized again, is softmax at t / 2 (Cho et al., 2024). So scores of any
width need no sum of a wide range. A factor that a whole row shares cancels in the next round, and so all
reciprocals but the last can be crude.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from hemm_torch.approx.activation import MAX_DEGREE, Activation, power_of
from hemm_torch.core import HemmError

Range: TypeAlias = tuple[float, float]
Stages: TypeAlias = tuple[Activation, ...]
"""The polynomials of one softmax in order: the exponential, then one reciprocal for each round of normalization."""

TEMPERATURES = (1, 2, 4, 8, 16, 32, 64)

# Noise grows with the ratio of a sum's ends. Past this, the bits that it costs outweigh another round.
_WIDEST_RATIO = 2.0**12
# Room for noise at each end of a later sum, whose range follows from the round before.
_SLACK = 1.03
# A squaring, a sum and a product.
_LEVELS_PER_ROUND = 3


def choose_stages(scores: Sequence[Range], log_sums: Sequence[Range], length: int, error: float) -> Stages:
    """Returns the stages of least depth for rows of `length` scores, leaving the first and the last degree open.

    For each of `TEMPERATURES`, `scores` has the range of the scores and `log_sums` that of `log Σ exp(score / t)`.
    """
    options = []
    for rounds, (low, high) in enumerate(log_sums):
        radius = (high - low) / 2
        if 2 * radius <= math.log(_WIDEST_RATIO):
            levels, reciprocals = _reciprocals((math.exp(-radius), math.exp(radius)), rounds, length, error)
            function = partial(_exponential, TEMPERATURES[rounds], low + radius)
            exponential = Activation("Softmax", function, domain=scores[rounds], exponential=True)
            options.append((levels, (exponential, *reciprocals)))
            if len(options) == 2:
                break
    if not options:
        raise HemmError(
            f"Scores from {scores[0][0]:.4g} to {scores[0][1]:.4g} are too wide for a softmax. Scale them down, "
            "and give a mask as one."
        )
    return min(options, key=lambda option: option[0])[1]


def stages_for(scores: Range, length: int, error: float, *, masked: bool) -> Stages:
    """Returns stages with every degree chosen, whose relative error is within `error` for any scores in the range."""
    low, high = scores
    fewest, room = 1 if masked else length, math.log(_SLACK)
    log_sums = [(low / t + math.log(fewest) - room, high / t + math.log(length) + room) for t in TEMPERATURES]
    exponential, *crude, last = choose_stages([scores] * len(log_sums), log_sums, length, error / 2)
    # Each squaring doubles a relative error.
    return _fixed(exponential, error / 4 / 2 ** len(crude)), *crude, _fixed(last, error / 2)


def _exponential(temperature: float, shift: float, x: torch.Tensor) -> torch.Tensor:
    return torch.exp(x / temperature - shift)


def _reciprocals(sums: Range, rounds: int, length: int, error: float) -> tuple[int, Stages]:
    """Returns the depth and the reciprocals that normalize a sum in the range `sums` and run `rounds` more rounds."""
    reciprocal = replace(power_of(-1), name="Softmax")
    # The best polynomial of degree d errs by 1 / cosh((d + 1) · rate), relative to the reciprocal.
    rate = math.acosh((sums[1] + sums[0]) / (sums[1] - sums[0]))
    if not rounds:
        return _levels(math.acosh(1 / min(error, 0.1)) / rate), (replace(reciprocal, domain=sums),)
    options, least = [], _levels(1.2 / rate)
    for levels in (least + 1, least):
        ripple = 1 / math.cosh(min(2**levels * rate, 20))
        squares = ((1 - ripple) ** 2 / length / _SLACK, (1 + ripple) ** 2 * _SLACK)
        later_levels, later = _reciprocals(squares, rounds - 1, length, error)
        crude = replace(reciprocal, input_range=sums, degree=2**levels - 1)
        options.append((levels + _LEVELS_PER_ROUND + later_levels, (crude, *later)))
    return min(options, key=lambda option: option[0])


def _levels(terms: float) -> int:
    return max(1, math.ceil(math.log2(terms)))


def _fixed(stage: Activation, error: float) -> Activation:
    """Returns `stage` with the degree of least depth that keeps its relative error within `error`."""
    assert stage.domain is not None
    x = torch.from_numpy(np.linspace(*stage.domain, 1025))
    degree = 3
    while degree < MAX_DEGREE and (stage.fit(*stage.domain, degree)(x) / stage.function(x) - 1).abs().max() > error:
        degree = 2 * degree + 1
    return replace(stage, input_range=stage.domain, degree=degree)
