"""The cost model of the coefficient formats: seconds for one polynomial on two AVX2 cores, and deviations of noise."""

import math

from hemm_torch.backends.coefficients.basis import Basis

FLOP = 1 / 62e9
# For one residue.
PASS = 1e-9
_NTT_STAGE = 0.2e-9
_SAMPLE = 3e-9
_SLOW_START_SECONDS = 0.12

ERROR = math.sqrt(10.5)
DITHER = 0.5
ROUNDING = math.sqrt(1 / 12)


def secret_gain(degree: int) -> float:
    """Returns the factor by which a product with the secret multiplies the standard deviation of noise."""
    return math.sqrt(2 * degree / 3)


def second_secret_gain(degree: int) -> float:
    """Returns that factor for noise that is already a product with the secret, as rounding noise is."""
    return math.sqrt(2) * secret_gain(degree)


def rounding_noise(degree: int) -> float:
    """Returns the standard deviation of the noise that modulus switching adds."""
    return ROUNDING * math.hypot(1, secret_gain(degree))


def encryption_noise(degree: int, *, public: bool) -> float:
    return math.hypot(DITHER, ERROR, public * ERROR * math.sqrt(2) * secret_gain(degree))


def ntt_seconds(basis: Basis) -> float:
    return len(basis) * basis.degree * (_NTT_STAGE * math.log2(basis.degree) + PASS)


def pass_seconds(basis: Basis) -> float:
    return len(basis) * basis.degree * PASS


def conversion_seconds(source: Basis, target: Basis) -> float:
    return (pass_seconds(source) + pass_seconds(target)) * (1 + len(source) / 4)


def with_slow_start(seconds: float) -> float:
    """Corrects the time of a product that has GEMMs. It runs at half speed at first, which its passes do not show."""
    return seconds + min(seconds, _SLOW_START_SECONDS)


def encryption_seconds(basis: Basis) -> float:
    return 1.5 * (len(basis) + 3) * basis.degree * _SAMPLE + 3 * ntt_seconds(basis) + 4.5 * pass_seconds(basis)


def decryption_seconds(basis: Basis) -> float:
    return basis.degree * _SAMPLE + ntt_seconds(basis) + 1.5 * pass_seconds(basis)
