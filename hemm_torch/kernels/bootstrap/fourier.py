"""The map between slots and coefficients, factored into sparse stages of one level each.

With n complex slots, slot j is `Σ (m[k] + i·m[k + n]) · ζ^(k·(-3)^j)` for a 4n-th root of unity ζ. That is log₂ n
layers of butterflies on the coefficients in bit-reversed order. The order is never undone: the way back cancels it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hemm_torch.kernels.baby_giant import BabyGiantSteps

Complexes: TypeAlias = NDArray[np.complex128]
_Diagonals: TypeAlias = dict[int, Complexes]

_GENERATOR = -3


@dataclass(frozen=True)
class Stage:
    """The butterflies whose halves are from `stride` up to `period / 2` long. Each stage is unitary."""

    stride: int
    period: int
    wraps: bool
    """Whether the slots repeat with its period too, which halves its diagonals."""
    babies: int
    """How many baby steps its diagonals share."""

    @property
    def multiples(self) -> range:
        """Its diagonals lie at these multiples of the stride."""
        radix = self.period // self.stride
        return range(-radix // 2, radix // 2) if self.wraps else range(1 - radix, radix)

    def steps(self, slots: int) -> BabyGiantSteps:
        tiles = np.zeros(len(self.multiples), np.int64)
        return BabyGiantSteps(tiles, np.array(self.multiples), tiles, self.babies, self.stride, slots, is_complex=True)

    def diagonals(self, *, inverse: bool) -> Complexes:
        """Returns one period of each diagonal, rotated back by its giant step."""
        halves = [self.stride << bit for bit in range((self.period // self.stride).bit_length() - 1)]
        layers = [_butterflies(half, self.period, inverse=inverse) for half in halves]
        rows = np.zeros((len(self.multiples), self.period), dtype=np.complex128)
        for offset, values in reduce(_product, layers if inverse else layers[::-1]).items():
            row = (offset // self.stride - self.multiples[0]) % len(rows)
            rows[row] += np.roll(values, self.multiples[row] // self.babies * self.babies * self.stride)
        return rows


def stages(period: int) -> list[Stage]:
    """Returns the stages from the shortest butterflies to the longest, with at most 64 diagonals in each."""
    bits = period.bit_length() - 1
    count = max(1, math.ceil((bits - 1) / 5))
    ends = [2 ** (bits * i // count) for i in range(count + 1)]
    return [_stage(ends[i], ends[i + 1], wraps=i == count - 1) for i in range(count)]


def first_stages(own: Sequence[Stage], count: int) -> list[Stage]:
    """Returns the stages for slots that repeat with the period of that many of these. They need few other keys."""
    return [*own[: count - 1], _stage(own[count - 1].stride, own[count - 1].period, wraps=True)]


def _stage(stride: int, period: int, *, wraps: bool) -> Stage:
    """With double hoisting, a giant step costs about four baby steps."""
    stage = Stage(stride, period, wraps, 1)
    return replace(stage, babies=min(1 << (len(stage.multiples) - 1).bit_length() // 2 + 1, period // stride // 2))


def _butterflies(half: int, period: int, *, inverse: bool) -> _Diagonals:
    twiddles = np.exp(2j * np.pi * np.array([pow(_GENERATOR, j, 8 * half) for j in range(half)]) / (8 * half))
    ones, zeros = np.ones(half), np.zeros(half)
    if inverse:
        halves = {0: (ones, -twiddles.conj()), half: (ones, zeros), -half: (zeros, twiddles.conj())}
    else:
        halves = {0: (ones, -twiddles), half: (twiddles, zeros), -half: (zeros, ones)}
    return {offset: np.resize(np.r_[block] / math.sqrt(2), period) for offset, block in halves.items()}


def _product(left: _Diagonals, right: _Diagonals) -> _Diagonals:
    result: _Diagonals = defaultdict(lambda: np.zeros_like(left[0]))
    for outer, x in left.items():
        for inner, y in right.items():
            result[outer + inner] += x * np.roll(y, -outer)
    return result
