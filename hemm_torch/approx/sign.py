"""ReLU as x times a step, where the step is a chain of minimax polynomials for the sign function.

A single series errs by 0.32 / degree, so each further bit takes a level and half as many products again. In a chain it
takes a level and about two products.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from numpy.polynomial import chebyshev

from hemm_torch.approx.series import Series
from hemm_torch.core import Floats

GAPS: dict[tuple[int, ...], float] = {
    (13, 15, 15): 2**-8.1,
    (29, 15, 15): 2**-9.1,
    (29, 31, 15): 2**-10,
    (29, 31, 31): 2**-11,
    (29, 15, 15, 15): 2**-12.3,
    (29, 31, 15, 15): 2**-13.2,
    (29, 31, 31, 15): 2**-14,
    (29, 31, 31, 31): 2**-14.8,
}
"""Maps the degrees of a chain to the least input whose sign it resolves. These gaps give ReLU the least error.

A first stage of degree 4k + 1 rises past its range, and the others then diverge, which decryption notices. One of
degree 4k + 3 would fall through zero, and quietly give the wrong sign.
"""

# A stage holds a little past 1 and hands on a little less, so that noise neither derails it nor leaves its range.
REACH, CEILING = 1 + 2**-9, 1 - 2**-9
# A stage's ripples dip nearly to zero, and noise of this size may deepen them.
_NOISE = 2**-12
_EXCHANGES = 12


@dataclass(frozen=True, eq=False)
class CompositeRelu:
    """Approximates ReLU on `[-high, high]` as x times a composition of polynomials that is close to a step."""

    degree: tuple[int, ...]
    """The degree of each stage."""
    high: float

    @property
    def low(self) -> float:
        return -self.high

    @property
    def stages(self) -> list[Series]:
        """The polynomials in order. The first takes x, and the last gives 0 if x is negative and 1 if positive."""
        first, *others = _step_stages(self.degree)
        return [replace(first, low=self.low, high=self.high), *others]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        step = x
        for stage in self.stages:
            step = stage(step)
        return x * step


@cache
def _step_stages(degrees: tuple[int, ...]) -> tuple[Series, ...]:
    gap, stages = GAPS[degrees], []
    for degree in degrees[:-1]:
        coefficients, error = minimax_sign(degree, gap)
        stages.append(coefficients * CEILING / (1 + error))
        gap = (1 - error) * CEILING / (1 + error) - _NOISE
    sign, _ = minimax_sign(degrees[-1], gap)
    return tuple(Series(stage, -1.0, 1.0) for stage in (*stages, np.r_[1, sign[1:]] / 2))


def minimax_sign(degree: int, gap: float) -> tuple[Floats, float]:
    """Finds the odd series that is closest to 1 from `gap` to `REACH`, and its error, by the Remez algorithm."""
    count, coefficients = (degree + 1) // 2 + 1, np.zeros(degree + 1)
    extremes = np.sqrt(gap**2 + (REACH**2 - gap**2) * (chebyshev.chebpts2(count) + 1) / 2)
    for _ in range(_EXCHANGES):
        system = np.c_[chebyshev.chebvander(extremes, degree)[:, 1::2], (-1.0) ** np.arange(count)]
        coefficients[1::2] = np.linalg.solve(system, np.ones(count))[:-1]
        turns = np.sort(chebyshev.chebroots(chebyshev.chebder(coefficients)).real)
        extremes = np.r_[gap, turns[len(turns) // 2 :], REACH]
    return coefficients, float(np.abs(chebyshev.chebval(extremes, coefficients) - 1).max())
