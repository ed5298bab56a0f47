"""The primes, levels and rotations of OpenFHE's bootstrapping, known without a context so that planning is quick."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations, count, islice

from hemm_torch.core import BootstrapParameters, Parameters
from hemm_torch.core.parameters import is_prime, primes_below

MAX_RING_DEGREE = 65536
SCALE_BITS = 55
"""The scale of bootstrapping's levels. The first prime may be no smaller, and the sparse secret allows no larger."""
NOMINAL_BITS = 9
"""Bootstrapping takes slot values of up to this many bits."""
LEAST_PERIOD = 16
BABY_STEPS = 8

# OpenFHE takes each prime for the scale itself, and the sine's error is linear in the differences. With these, found by
# least squares over the multiples that raising adds, the errors cancel to 4 bits below those of the nearest primes.
_REDUCTION_OFFSETS = (-65, -35, 1439, -43, 4, -646, -611, 382, -266)
_TO_SLOTS_OFFSET = 119
REDUCTION_LEVELS = len(_REDUCTION_OFFSETS)

_RAISING_PRIME_BITS = 33
_MOST_RATIO_BITS = 11
_MOST_DENSE_LAYERS = 6
_MOST_LAYERS = 5
_TRACE_RADIX = 4
_SPARE_PRIMES = 32


@dataclass(frozen=True)
class Recipe:
    ring_degree: int
    period: int

    @property
    def stages(self) -> int:
        """The number of levels that each of the two transforms, to slots and to coefficients, takes."""
        return 1 if self._layers <= _MOST_DENSE_LAYERS else math.ceil(self._layers / _MOST_LAYERS)

    @property
    def diagonals(self) -> list[int]:
        """The number of diagonals in the matrix of each stage."""
        return [self.period] if self.stages == 1 else [2 ** (layers + 1) - 1 for layers in self._stage_layers]

    @property
    def ratio_bits(self) -> int:
        """The bits by which slots stay below the first prime. More make the sine more linear, but magnify the noise."""
        return _MOST_RATIO_BITS + 1 - self.stages

    @property
    def base(self) -> int:
        return _primes(self.stages)[0]

    @property
    def primes(self) -> tuple[int, ...]:
        """The primes, lowest first, for the return to our scale, ToCoefficients, EvalMod, ToSlots and a division."""
        return _primes(self.stages)[1:]

    @property
    def trace(self) -> list[int]:
        """The rotation steps that clear what raising the modulus adds outside the subring of the period."""
        slots = self.ring_degree // 2
        strides = (self.period * _TRACE_RADIX**power for power in range(slots.bit_length()))
        return [step for stride in strides for step in range(stride, min(_TRACE_RADIX * stride, slots), stride)]

    @property
    def steps(self) -> list[int]:
        """Every rotation step that bootstrapping needs a key for. The step `slots` stands for the conjugation."""
        slots, layers = self.ring_degree // 2, self._stage_layers
        span = min(2 * self.period, slots)
        # The shorter stage has the least stride in one transform, and the greatest in the other.
        stages = [(2 ** sum(order[:i]), own) for order in (layers, layers[::-1]) for i, own in enumerate(order)]
        # It also has its own number of baby steps.
        babies = {own: BABY_STEPS if own == layers[0] else 2 ** (own // 2 + 2) for own in layers}
        steps = {stride * baby % span for stride, own in stages for baby in range(1, babies[own] + 1)}
        if self.stages > 1:
            steps.add((1 - self.period) % span)
        return sorted({*steps, *self.trace, slots} - {0})

    @property
    def _layers(self) -> int:
        return self.period.bit_length() - 1

    @property
    def _stage_layers(self) -> list[int]:
        most = math.ceil(self._layers / self.stages)
        return [most] * (self.stages - 1) + [self._layers - most * (self.stages - 1)]


def recipe_of(parameters: Parameters) -> Recipe | None:
    return Recipe(parameters.ring_degree, parameters.period) if isinstance(parameters, BootstrapParameters) else None


def raising_primes(parameters: Parameters) -> tuple[int, ...]:
    """Returns the primes of the only key that is encrypted under the sparse secret."""
    primes = primes_below(_RAISING_PRIME_BITS, 2 * parameters.ring_degree)
    return *parameters.base, *islice((prime for prime in primes if prime not in parameters.chain), 2)


def follows_the_recipe(parameters: Parameters) -> bool:
    if not isinstance(parameters, BootstrapParameters):
        return True
    recipe = Recipe(parameters.ring_degree, parameters.period)
    return (
        parameters.period >= LEAST_PERIOD
        and (parameters.entry_level, parameters.grade) == (1, 0)
        and parameters.base == (recipe.base,)
        and parameters.rescaling[parameters.exit_level :] == recipe.primes
        and parameters.rescaling[0].bit_length() == parameters.scale_bits
    )


@cache
def _primes(stages: int) -> tuple[int, ...]:
    """Returns the first prime, followed by `Recipe.primes`. They are the same for every ring degree."""

    def prime(offset: int) -> int:
        return (1 << SCALE_BITS) + 1 + 2 * MAX_RING_DEGREE * offset

    offsets = (sign * size for size in count(1) for sign in (-1, 1))
    spare = list(islice((x for x in offsets if x not in _REDUCTION_OFFSETS and is_prime(prime(x))), _SPARE_PRIMES))
    base = next(x for x in spare if x < 0)
    # The way to the slots is linear, so only its gain counts: the first prime's square over the product of the others.
    options = combinations((x for x in spare if x != base), stages + 1)
    to_slots = min(options, key=lambda offsets: abs(sum(offsets) - 2 * base - _TO_SLOTS_OFFSET))
    rest = [x for x in spare if x not in (base, *to_slots)]
    return tuple(map(prime, (base, *rest[: stages + 1], *_REDUCTION_OFFSETS, *to_slots)))
