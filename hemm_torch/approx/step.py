"""The step function of a comparison, as a chain of polynomials that is exact outside a gap around zero."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from hemm_torch.approx.series import Series
from hemm_torch.approx.sign import CEILING, minimax_sign

SHARE_FOR_ERRORS = 1 / 8
"""Earlier polynomials may move the input of a comparison by this share of its gap, and noise by as much again."""
SURE = 0.72
"""A chain takes every input outside the gap to at least this magnitude."""
_FIRST_DEGREE, _DEGREES = 13, (3, 7, 15)
# This share of the gap is left for the noise of each stage.
_NOISE_ROOM = 1 / 16


@dataclass(frozen=True)
class Decision:
    """How a comparison treats an input near zero."""

    gap: float = 0.0
    """Inputs of at least this magnitude give 0 or 1 exactly. Calibration chooses it, unless the input is `whole`."""
    whole: bool = False
    """Whether the input lies halfway between whole numbers."""
    flags: bool = True
    """Whether a row is flagged within the gap. Otherwise the result rises to 1 between -3/4 and -1/4 of the gap."""


@dataclass(frozen=True, eq=False)
class CompositeStep:
    """Approximates the step function on `[-high, high]`. A flagging one ends with a check, which `signs` leaves out."""

    decision: Decision
    high: float

    @property
    def signs(self) -> list[Series]:
        """The polynomials in order. The last gives the sign of the input, with a magnitude from `SURE` to 1."""
        gap, flags = self.decision.gap, self.decision.flags
        centre, least = (0.0, gap * (1 - 2 * SHARE_FOR_ERRORS)) if flags else (-gap / 2, gap / 4)
        radius = self.high - centre
        first, *others = _signs(min(least / radius, SURE))
        return [replace(first, low=centre - radius, high=centre + radius), *others]


def clean_step() -> Series:
    """Returns the polynomial that takes a sign from `SURE` on to 0 or 1, within a millionth."""
    return Series(np.r_[1, minimax_sign(_DEGREES[-1], SURE)[0][1:]] / 2, -1.0, 1.0)


def half_over_root(squares: torch.Tensor) -> torch.Tensor:
    return 0.5 * squares.rsqrt()


@cache
def _signs(gap: float) -> tuple[Series, ...]:
    stages: list[Series] = []
    while gap < SURE or not stages:
        options = [_stage(degree, gap) for degree in (_DEGREES if stages else [_FIRST_DEGREE])]
        stage, gap = next((option for option in options if option[1] >= SURE), options[-1])
        stages.append(stage)
    return tuple(stages)


def _stage(degree: int, gap: float) -> tuple[Series, float]:
    """Returns a stage, and the least magnitude that it takes inputs outside the gap to."""
    coefficients, error = minimax_sign(degree, gap)
    factor = CEILING / (1 + error)
    return Series(coefficients * factor, -1.0, 1.0), (1 - error) * factor * (1 - _NOISE_ROOM)
