"""Decides the levels and the weights of the range checks, whose evidence shares one ciphertext.

A value out of range must outweigh all those in range together. Each further squaring doubles the degree of a check's
Chebyshev polynomial, and so squares the growth that its evidence shows at the end of its reach. A check with many
levels below it therefore takes a tiny weight, and leaves most of the limit to those near the end of the program.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from hemm_torch.core import Parameters, noise
from hemm_torch.ir.evidence import RangeCheck

# The limit is this many times the most evidence of rows in range, which leaves the rest for noise.
_LIMIT_ROOM = 1.5
# The limit is at least this many times the noise of a rescale. It is no higher, so that outliers seldom wrap around.
_LEAST_LIMIT = 2**8
# The noise in a slot is a product of two Gaussians, and has long tails.
_DEVIATIONS = 14
# Evidence that is alike in all slots may wrap around to below the limit. This much room makes that rare.
_LEAST_CAPACITY = 2**10
# With this much, the evidence of a variance near zero seldom wraps around and spoils its block.
_WANTED_CAPACITY = 2**18


class Guard(NamedTuple):
    """A value that must be checked, through a Chebyshev polynomial of this `degree` in that many `tiles`."""

    degree: int
    reach: float
    """How many radii from its centre the value may lie before it must be flagged."""
    tiles: int
    telling_tiles: int
    """The tiles that one value has to outweigh: fewer where errors count only through their sum of squares."""
    copies: int = 1
    """How many times the evidence of one value is added to the same slot."""

    def growth(self, squarings: int) -> float:
        """Returns how many times its greatest evidence in range a value shows at the end of its reach."""
        return self.copies * math.cosh(min(2 ** (squarings - 1) * self.degree * math.acosh(self.reach), 100)) ** 2

    def least_squarings(self, peers: float = 1) -> int:
        """Returns the squarings with which it needs no more than its share of the limit, among that many checks."""
        return self.squarings_to_outweigh(self.telling_tiles * peers)

    def squarings_to_outweigh(self, values: float) -> int:
        return next(squarings for squarings in count(1) if self.growth(squarings) >= _LIMIT_ROOM * values)


class _Choice(NamedTuple):
    guard: Guard
    squarings: int
    masked: bool

    @property
    def share(self) -> float:
        """Its weight, relative to those of the others."""
        return 1 / max(self.guard.growth(self.squarings), self.guard.tiles)

    def check(self, factor: float) -> RangeCheck:
        return RangeCheck.weighing(factor * self.share, self.squarings, masked=self.masked)


@dataclass(frozen=True)
class Checks:
    """The range checks of one program, by any key."""

    keys: tuple[Hashable, ...]
    choices: tuple[_Choice, ...]

    @staticmethod
    def at(guards: Mapping[Hashable, tuple[Guard, int]]) -> "Checks":
        """Chooses the squarings of each guard, given the level at which its polynomial lies."""

        def choice(guard: Guard, level: int) -> _Choice:
            if level <= guard.least_squarings():
                return _Choice(guard, level, False)
            return _Choice(guard, min(guard.squarings_to_outweigh(guard.tiles * len(guards)), level - 1), True)

        return Checks(tuple(guards), tuple(choice(*pair) for pair in guards.values()))

    def resolved(self, parameters: Parameters) -> tuple[dict[Hashable, RangeCheck], float]:
        """Returns each check, and the limit on their sum."""
        least = _LEAST_LIMIT * math.sqrt(len(self.choices)) * noise.rounding(parameters) / parameters.scales[0]
        checks = self._checks(least)
        return dict(zip(self.keys, checks, strict=True)), self._limit(checks)

    def headroom(self, *, wanted: bool = False) -> int:
        """Returns the bits by which the base primes must exceed the scale, or had better. Masked checks need none."""
        if all(choice.masked for choice in self.choices):
            return 1
        capacity = max(4 * self._limit(self._checks(0)), _WANTED_CAPACITY if wanted else _LEAST_CAPACITY)
        return math.ceil(math.log2(2 * capacity))

    def excess_noise(self, parameters: Parameters) -> float:
        """Returns the noise of the evidence as a multiple of what the limit leaves for it.

        It is worst where a value is at the centre of its range. `T_2` is then -1, and noise pushes it past that.
        """
        if not self.choices:
            return 0.0
        checks, limit = self.resolved(parameters)
        angle = math.sqrt(2 * _DEVIATIONS * noise.rounding(parameters) / parameters.scales[0])
        errors = [
            check.weight * math.sinh(min(guard.degree * 2 ** (squarings - 2) * angle, 50)) ** 2 * math.sqrt(guard.tiles)
            for (guard, squarings, _), check in zip(self.choices, checks.values(), strict=True)
        ]
        # It grows far faster than the noise, so a few more bits may be enough however large it is.
        return min(math.hypot(*errors) / (limit - limit / _LIMIT_ROOM), 2.0)

    def _checks(self, least_limit: float) -> list[RangeCheck]:
        if not self.choices:
            return []
        # Without a level for it, an amplitude cannot be less than 1.
        unmasked = (RangeCheck(x.squarings, 1.0, masked=False).weight / x.share for x in self.choices if not x.masked)
        total = _LIMIT_ROOM * sum(x.share * x.guard.tiles for x in self.choices)
        factor = max([least_limit / total, *unmasked])
        return [choice.check(factor) for choice in self.choices]

    def _limit(self, checks: list[RangeCheck]) -> float:
        return _LIMIT_ROOM * sum(check.weight * x.guard.tiles for check, x in zip(checks, self.choices, strict=True))
