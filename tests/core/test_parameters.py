"""The security table, the primes and the scales."""

from dataclasses import replace

import pytest
from tenseal import sealapi

from hemm_torch.core.errors import HemmError
from hemm_torch.core.parameters import MODULUS_LIMITS, check_security_level, find_primes
from tests.backends.support import make_parameters

DEGREES = (2048, 4096, 8192, 16384, 32768, 65536, 131072)
GUIDELINES = {
    128: (53, 106, 214, 430, 868, 1747, 3523),
    192: (36, 73, 147, 297, 597, 1199, 2411),
    256: (27, 56, 114, 230, 462, 929, 1866),
}
PARAMETERS = make_parameters()


@pytest.mark.parametrize(("level", "level_below"), [(128, None), (192, 128), (256, 192)])
def test_one_bit_past_the_guidelines_loses_a_level(level, level_below):
    for degree, bits in zip(DEGREES, GUIDELINES[level], strict=True):
        at_limit = replace(PARAMETERS, ring_degree=degree, base=(2 ** (bits - 10) - 1,), rescaling=(), special=(1023,))
        assert (at_limit.modulus_bits, at_limit.security) == (bits, level)
        assert replace(at_limit, special=(2047,)).security == level_below


@pytest.mark.parametrize("level", GUIDELINES)
def test_the_table_is_no_laxer_than_that_of_seal(level):
    for degree in DEGREES[:5]:
        allowed = sealapi.CoeffModulus.MaxBitCount(degree, getattr(sealapi.SEC_LEVEL_TYPE, f"TC{level}"))
        assert MODULUS_LIMITS[level][degree] <= allowed


def test_a_ring_outside_the_table_has_no_security():
    assert make_parameters(1024, (14,), (), (15,)).security is None


@pytest.mark.parametrize("level", [0, 80, 129, "128"])
def test_other_security_levels_are_refused(level):
    with pytest.raises(HemmError, match="128, 192 or 256"):
        check_security_level(level)


def test_found_primes_are_distinct_and_of_the_asked_size():
    sizes = [50, 30, 30, 60, 30]
    primes = find_primes(8192, sizes)
    assert [prime.bit_length() for prime in primes] == sizes
    assert len(set(primes)) == len(sizes)
    assert all(prime % 16384 == 1 and pow(2, prime - 1, prime) == 1 for prime in primes)


@pytest.mark.parametrize(
    "change",
    [
        {"base": ()},
        {"special": ()},
        {"special": PARAMETERS.base},
        {"base": (513,)},
        {"base": (257,)},
        {"base": (1,)},
        {"base": (2**64 + 1,)},
        {"ring_degree": 0},
        {"ring_degree": -256},
        {"ring_degree": 48, "base": (97,), "rescaling": (), "special": (193,)},
    ],
    ids=str,
)
def test_validate_refuses_unsound_parameters(change):
    PARAMETERS.validate()
    with pytest.raises(HemmError, match="Convert the model again"):
        replace(PARAMETERS, **change).validate()


def test_a_rescaled_product_has_the_scale_of_the_level_below():
    scales = PARAMETERS.scales
    for level, prime in enumerate(PARAMETERS.rescaling):
        assert scales[level + 1] ** 2 / prime == pytest.approx(scales[level], rel=1e-15)
