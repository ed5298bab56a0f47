"""Builds an OpenFHE context on primes that we choose.

Asked for a context, OpenFHE picks the primes itself, with special ones of 60 bits that often force a larger ring.
But it loads a saved context with any chain. So a tiny one is saved as JSON, edited and loaded again.
"""

import copy
import json
import math
from functools import lru_cache
from itertools import accumulate, count, islice, repeat
from typing import Any

from hemm_torch.backends.openfhe.library import library, refusing
from hemm_torch.core import Parameters
from hemm_torch.core.parameters import primes_below

LEAST_EXCESS = 4
"""OpenFHE adds special primes until they exceed every digit by this many bits."""

_WORD_BITS = 64
_TEMPLATE_RING_DEGREE = 16
# The format numbers each shared object, and sets the top bit where it defines one.
_FIRST_FREE_ID = 2**31 + 1000


def derives_the_special_primes(parameters: Parameters) -> bool:
    """Tells whether OpenFHE picks these special primes when it is told only their size and the number of digits."""
    chain, special = parameters.chain, parameters.special
    digits, bits = parameters.digits(len(chain)), special[0].bit_length()
    widest = max(math.prod(digit).bit_length() for digit in digits)
    if not len(special) == math.ceil(len(chain) / len(digits)) == math.ceil((widest + LEAST_EXCESS) / bits):
        return False
    unused = (prime for prime in primes_below(bits, parameters.special_step) if prime not in chain)
    return tuple(islice(unused, len(special))) == special


@refusing("use these parameters", "Convert with backend='openfhe'.")
def make_context(parameters: Parameters, settings: Any, plain_modulus: int, period: int | None = None) -> Any:
    """Builds a context whose scheme and techniques `settings` choose. With a `period` it can bootstrap."""
    openfhe = library()
    settings.SetSecretKeyDist(openfhe.SPARSE_ENCAPSULATED if period else openfhe.UNIFORM_TERNARY)
    saved = json.loads(openfhe.Serialize(_template(settings), openfhe.JSON))
    residue_system = _target(_target(saved["value0"])["cc"])["value0"]
    residue_system.update(dnum=len(parameters.digits(len(parameters.chain))), ab=parameters.special[0].bit_length())
    if parameters.scheme == "bgv":
        residue_system["value0"]["ns"] = plain_modulus  # The multiple of every error.
    ring = residue_system["value0"]["value0"]
    _set_chain(_target(ring["elp"]), parameters)
    # Equal contexts are one object, and every file lists the periods that it was set up for. So those must differ.
    _target(ring["enp"]).update(m=plain_modulus, bs=period or parameters.slots)
    return openfhe.DeserializeCryptoContextString(json.dumps(saved), openfhe.JSON)


def _template(settings: Any) -> Any:
    openfhe = library()
    # The client enforces a stricter table than OpenFHE's.
    settings.SetSecurityLevel(openfhe.HEStd_NotSet)
    settings.SetRingDim(_TEMPLATE_RING_DEGREE)
    settings.SetMultiplicativeDepth(3)
    settings.SetKeySwitchTechnique(openfhe.HYBRID)
    context = openfhe.GenCryptoContext(settings)
    for feature in (openfhe.PKE, openfhe.KEYSWITCH, openfhe.LEVELEDSHE):
        context.Enable(feature)
    return context


def _target(pointer: Any) -> Any:
    return pointer["ptr_wrapper"]["data"]


def _set_chain(saved: Any, parameters: Parameters) -> None:
    degree, modulus = parameters.ring_degree, math.prod(parameters.chain)
    words = [(modulus >> shift) % 2**_WORD_BITS for shift in range(0, modulus.bit_length(), _WORD_BITS)]
    saved["value0"].update(co=2 * degree, rd=degree)
    saved["value0"]["cm"].update(v=words, m=modulus.bit_length())
    # Only the first entry of a type carries that type's version.
    first, later = saved["p"][:2]
    saved["p"] = [copy.deepcopy(later if position else first) for position in range(len(parameters.chain))]
    for identity, (entry, prime) in enumerate(zip(saved["p"], parameters.chain, strict=True), _FIRST_FREE_ID):
        entry["ptr_wrapper"]["id"] = identity
        limb = _target(entry)["value0"]
        limb.update(co=2 * degree, rd=degree)
        limb["cm"]["v"], limb["ru"]["v"] = prime, least_root(prime, degree)


@lru_cache(maxsize=1024)
def least_root(prime: int, degree: int) -> int:
    """Returns the primitive 2N-th root of unity that OpenFHE would pick. All its contexts share one table per prime."""
    roots = (pow(number, (prime - 1) // (2 * degree), prime) for number in count(2))
    root = next(root for root in roots if pow(root, degree, prime) == prime - 1)
    return min(accumulate(repeat(root * root, degree - 1), lambda power, step: power * step % prime, initial=root))
