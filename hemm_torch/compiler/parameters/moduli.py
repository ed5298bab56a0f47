"""Chooses the ring and its primes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from hemm_torch.backends.protocol import Backend
from hemm_torch.core import MODULUS_LIMITS, Counts, Parameters, find_primes, noise

_INSECURE_RING = 1024
# Smaller primes that suit the ring grow too scarce to keep the scales together.
_LEAST_SCALE_BITS = 24
_USUAL_SCALE_BITS = 30
_GENERAL_SCALE_BITS = range(40, 34, -1)
# General keys know nothing of what they will compute, so they leave wide room in which to notice an overflow.
_GENERAL_GUARD_BITS = 12
_MOST_SPECIAL_PRIMES = 8


@dataclass(frozen=True)
class Budget:
    """One ring, and the bits that its modulus may have."""

    backend: type[Backend]
    ring_degree: int
    limit: int
    depth: int
    headroom: int
    """The bits by which the base primes exceed the scale."""
    special: int = 1

    def parameters(self, scale: int, *, least_excess: int = 0) -> Parameters | None:
        """Returns parameters if any fit. Their special primes exceed a digit by at least `least_excess` bits."""
        traits = self.backend.traits
        most = traits.max_prime_bits
        base_count = math.ceil((scale + self.headroom) / traits.max_chain_bits)
        chain = [max(_LEAST_SCALE_BITS, math.ceil((scale + self.headroom) / base_count))] * base_count + [
            scale
        ] * self.depth
        digit = max(sum(chain[start : start + self.special]) for start in range(0, len(chain), self.special))
        special = min(most, math.ceil((digit + self.excess) / self.special), (self.limit - sum(chain)) // self.special)
        if scale > traits.max_chain_bits or special * self.special < min(digit + least_excess, most * self.special):
            return None
        # The special primes are found first, so that they are the largest of their size.
        primes = tuple(find_primes(self.ring_degree, [special] * self.special + chain))
        if len(chain_primes := primes[self.special :]) < len(chain):
            return None
        parameters = Parameters(
            self.ring_degree, chain_primes[:base_count], chain_primes[base_count:], primes[: self.special], scale
        )
        return parameters if traits.admits(parameters) else None

    @property
    def excess(self) -> int:
        """The bits past which key switching adds no more noise than rounding does."""
        traits = self.backend.traits
        return max(traits.least_excess, 3 if traits.centred_digits == traits.centred_division else 11)


def ring_degrees(backend: type[Backend], security: int | None) -> list[int]:
    """Returns the rings to try, from the smallest."""
    rings = [_INSECURE_RING] if security is None else MODULUS_LIMITS[security]
    return [ring for ring in rings if ring <= backend.traits.max_ring_degree]


def modulus_limit(security: int | None, ring_degree: int) -> int:
    """Returns the most bits that all primes together may have."""
    return 10**6 if security is None else MODULUS_LIMITS[security].get(ring_degree, 0)


def general_parameters(backend: type[Backend], security: int | None, depth: int, bound: float) -> Parameters | None:
    bound_bits = math.ceil(math.log2(bound))
    # Small values need a larger scale for the same relative precision.
    scales = [min(scale - min(bound_bits, 0), backend.traits.max_chain_bits) for scale in _GENERAL_SCALE_BITS]
    for ring in ring_degrees(backend, security):
        budget = Budget(backend, ring, modulus_limit(security, ring), depth, bound_bits + _GENERAL_GUARD_BITS)
        for scale in scales:
            if parameters := budget.parameters(scale, least_excess=budget.excess):
                return _with_fastest_digits(budget, parameters)
    return None


def precise_parameters(budget: Budget, headroom: int, excess_noise: Callable[[Parameters], float]) -> Parameters | None:
    """Returns parameters whose `excess_noise`, a ratio, is at most 1, or `None` if the ring is too small.

    Bits that are left go to the wanted `headroom` first, and then to faster key switching.
    """
    fitting = (budget.parameters(scale) for scale in range(_USUAL_SCALE_BITS, _LEAST_SCALE_BITS - 1, -1))
    parameters = next(filter(None, fitting), None)
    while parameters and not (excess := excess_noise(parameters)) <= 1:
        # Noise halves with each bit, unless it has driven a polynomial out of its range.
        parameters = budget.parameters(parameters.scale_bits + (math.ceil(math.log2(excess)) if excess < 2**10 else 4))
    return parameters and _with_fastest_digits(*_with_headroom(budget, parameters, headroom))


def _is_as_quiet(budget: Budget, candidate: Parameters, reference: Parameters) -> bool:
    def switching(parameters: Parameters) -> float:
        return noise.key_switching(parameters, len(parameters.chain), budget.backend.traits) / parameters.scales[0]

    return len(candidate.base) == len(reference.base) and switching(candidate) <= 1.2 * switching(reference)


def _with_headroom(budget: Budget, parameters: Parameters, wanted: int) -> tuple[Budget, Parameters]:
    for headroom in range(min(wanted, budget.headroom + budget.backend.traits.max_prime_bits), budget.headroom, -1):
        roomier = replace(budget, headroom=headroom)
        if (candidate := roomier.parameters(parameters.scale_bits)) and _is_as_quiet(budget, candidate, parameters):
            return roomier, candidate
    return budget, parameters


def _with_fastest_digits(budget: Budget, parameters: Parameters) -> Parameters:
    """More special primes make fewer digits, and so smaller keys and fewer transforms."""
    limbs, traits = len(parameters.chain), budget.backend.traits

    def widened(width: int) -> Parameters | None:
        # The noise of a division that rounds down grows with the number of primes, and a larger scale makes up for it.
        extra = 0 if traits.centred_division else math.ceil(math.log2(width))
        return replace(budget, special=width).parameters(parameters.scale_bits + extra)

    widths = range(2, min(limbs, _MOST_SPECIAL_PRIMES) + 1) if traits.hybrid_key_switching else ()
    wider = filter(None, map(widened, widths))
    candidates = [parameters, *(candidate for candidate in wider if _is_as_quiet(budget, candidate, parameters))]
    if len(candidates) == 1:
        return parameters
    rotation = Counts(rotations=1, decompositions=1, divisions=1)
    return min(
        candidates,
        key=lambda candidate: sum(budget.backend(candidate).seconds(rotation, count) for count in range(2, limbs + 1)),
    )
