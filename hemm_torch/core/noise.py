"""The noise that each operation adds to a slot: its standard deviation, before division by the scale."""

import math
from functools import cache

import numpy as np

from hemm_torch.core.parameters import Parameters
from hemm_torch.core.sparse import Floats
from hemm_torch.core.traits import Traits

ERROR_DEVIATION = 3.24


def _in_slots(parameters: Parameters, coefficient_variance: float) -> float:
    # Half of the variance falls in the imaginary parts, which are not used.
    return math.sqrt(parameters.slots * coefficient_variance)


# Drawing would take most of the time that emulating a large model does.
_FRESH_DRAWS, _SAMPLE_SIZE = 2**14, 2**21


def encoding(parameters: Parameters) -> float:
    # Rounding keeps the symmetry of real slots, so all of its variance falls in the real parts.
    return _in_slots(parameters, 2 / 12)


def encryption(parameters: Parameters) -> float:
    return math.hypot(_in_slots(parameters, ERROR_DEVIATION**2), encoding(parameters))


def rounding(parameters: Parameters) -> float:
    """Returns the noise of a rescale, which rounds both parts of a ciphertext. The secret multiplies one's error."""
    return _in_slots(parameters, (1 + 2 * parameters.ring_degree / 3) / 12)


def public_encryption(parameters: Parameters, traits: Traits) -> float:
    if traits.divides_public_encryptions:
        return rounding(parameters)
    # The key's error meets a ternary mask, and a new error meets the secret.
    return _in_slots(parameters, (1 + 4 * parameters.ring_degree / 3) * ERROR_DEVIATION**2)


def key_switching(parameters: Parameters, limbs: int, traits: Traits) -> float:
    """Returns the noise of a key switch: each digit times its key's error, plus the rounding of the final division."""
    degree, special = parameters.ring_degree, math.prod(parameters.special)

    def variance(primes: int, centred: bool) -> float:
        # Unless it is centred, a residue has a mean of 1/2 for each prime, which peaks in the first slot at N/pi.
        return 1 / 12 if centred else primes**2 * degree / math.pi**2

    digits = sum(
        (math.prod(digit) / special) ** 2 * variance(len(digit), traits.centred_digits)
        for digit in parameters.digits(limbs)
    )
    division = (1 + 2 * degree / 3) * variance(len(parameters.special), traits.centred_division)
    return _in_slots(parameters, degree * digits * ERROR_DEVIATION**2 + division)


def added(values: Floats, deviation: Floats | float, generator: np.random.Generator) -> Floats:
    """Returns the values with Gaussian noise. A large array takes it from a random stretch of one fixed sample."""
    if not _FRESH_DRAWS < values.size <= _SAMPLE_SIZE // 2:
        return values + deviation * generator.standard_normal(values.shape)
    start = generator.integers(_SAMPLE_SIZE - values.size)
    return values + deviation * _sample()[start : start + values.size].reshape(values.shape)


@cache
def _sample() -> Floats:
    return np.random.default_rng(0).standard_normal(_SAMPLE_SIZE)
