"""Estimates whether the noise of BFV or BGV stays within its budget.

Noise is the root mean square of a polynomial's coefficients, in units of the plaintext modulus for BGV. It is kept in
bits, since a modulus can pass the range of a double. Sums are taken to add up in step, and products to meet all the
noise in one slot, as they do where key switching is not centred.
"""

import math

from hemm_torch.core.exact import BgvParameters, ExactParameters
from hemm_torch.core.noise import ERROR_DEVIATION
from hemm_torch.core.traits import Traits

# The multiples of its deviation that a Gaussian slot, a product of two such, and a coefficient exceed with a
# probability below 2**-36.
_SLOT_TAIL = 5
_PRODUCT_TAIL = 16
_COEFFICIENT_TAIL = 8
_SECRET_DEVIATION = math.sqrt(2 / 3)
# A rotation is composed of up to 16 keyed ones, whose noises are independent.
_HOPS = math.sqrt(16)


def spare_bits(parameters: ExactParameters, traits: Traits, terms: int) -> float:
    """Returns the fewest bits of noise budget left at any level, which are negative if decryption may fail.

    A level is a product with a ciphertext, a plaintext or a scalar, with a rotation before and after it, and then a
    sum of `terms` such products. An input may be a sum of `terms` different encryptions or rotations.
    """
    switching = _key_switching(parameters, traits)
    fresh = ERROR_DEVIATION * math.sqrt(1 + 4 * parameters.ring_degree / 3)
    noise = math.log2((math.sqrt(terms) if parameters.depth else terms) * (fresh + _HOPS * switching))
    spare = _room(parameters, parameters.depth) - noise
    for level in range(parameters.depth, 0, -1):
        operand = _sum(noise, math.log2(_HOPS * switching)) if level < parameters.depth else noise
        rescaled = _product(parameters, operand) - _bits_divided_out(parameters, level)
        # One more key switch stands for the relinearization and the rescale's rounding. A ciphertext that skips a
        # level keeps its noise.
        noise = max(noise, math.log2(terms) + _sum(rescaled, math.log2((_HOPS + 1) * switching)))
        spare = min(spare, _room(parameters, level - 1) - noise)
        if spare < 0:
            break
    return spare


def _sum(left: float, right: float) -> float:
    return max(left, right) + math.log2(1 + 2 ** -abs(left - right))


def _room(parameters: ExactParameters, level: int) -> float:
    modulus = math.prod(parameters.chain[: parameters.limbs(level)])
    return math.log2(modulus) - math.log2(2 * parameters.plain_modulus * _COEFFICIENT_TAIL)


def _key_switching(parameters: ExactParameters, traits: Traits) -> float:
    """Returns the noise of a key switch. Digits and remainders have a mean of 1/2 for each prime unless centred."""
    special = math.prod(parameters.special)
    digits = math.hypot(
        *(len(digit) * math.prod(digit) / special for digit in parameters.digits(len(parameters.chain)))
    )
    # Where the division rounds down, so does the change of basis in a BFV product, over all the primes.
    remainders = 1 if traits.centred_division else len(parameters.special) + len(parameters.chain) / _HOPS
    deviation = math.hypot(digits * ERROR_DEVIATION, remainders * _SECRET_DEVIATION) / 2
    return _SLOT_TAIL * math.sqrt(parameters.ring_degree) * deviation


def _product(parameters: ExactParameters, operand: float) -> float:
    """Returns the bits of noise in a product of two ciphertexts. A plaintext or scalar adds at most `gain`, so less."""
    gain = math.log2(parameters.plain_modulus * parameters.ring_degree)
    if isinstance(parameters, BgvParameters):
        return gain + 2 * operand
    # Each operand's noise meets the other's mask times the secret.
    return gain + operand + math.log2(2 * _PRODUCT_TAIL * _SECRET_DEVIATION / math.sqrt(12))


def _bits_divided_out(parameters: ExactParameters, level: int) -> float:
    start, end = parameters.limbs(level - 1), parameters.limbs(level)
    correction = abs(parameters.switching_factor(start, end)) if isinstance(parameters, BgvParameters) else 1
    return math.log2(math.prod(parameters.chain[start:end])) - math.log2(correction)
