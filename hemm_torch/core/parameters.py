"""Parameters, their primes, and the security table."""

import math
import operator
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import ClassVar

from hemm_torch.core.errors import HemmError

# The largest total modulus in bits, by security level and ring degree, for a uniform ternary secret and
# an error of deviation 3.2. From "Security Guidelines for Implementing Homomorphic Encryption" (2024).
MODULUS_LIMITS = {
    128: {2048: 53, 4096: 106, 8192: 214, 16384: 430, 32768: 868, 65536: 1747, 131072: 3523},
    192: {2048: 36, 4096: 73, 8192: 147, 16384: 297, 32768: 597, 65536: 1199, 131072: 2411},
    256: {2048: 27, 4096: 56, 8192: 114, 16384: 230, 32768: 462, 65536: 929, 131072: 1866},
}
# The same at 128 bits for a secret of weight 32, as Lattigo's parameters apply Bossuat et al. (ACNS 2022).
SPARSE_LIMITS = {32768: 96, 65536: 121, 131072: 121}
# OpenFHE gives the key under that secret two special primes of 33 bits.
_OPENFHE_RAISING = 2**66
DIGIT_ROOM_BITS = 5
"""Special primes that exceed each digit by this many bits keep a key switch's noise at that of a rescale."""
# The least ring that is secure modulo two primes of 50 bits.
_MODULE_DEGREE = 4096


@dataclass(frozen=True)
class Parameters:
    """The ring and the primes of CKKS. The parameters of the other schemes subclass this.

    A ciphertext at level `l` lives modulo the `base` primes and the first `l` of the `rescaling` ones.
    The `special` primes serve key switching.
    """

    scheme: ClassVar[str] = "ckks"

    ring_degree: int
    base: tuple[int, ...]
    rescaling: tuple[int, ...]
    special: tuple[int, ...]
    scale_bits: int

    @property
    def slots(self) -> int:
        return self.ring_degree // 2

    @property
    def depth(self) -> int:
        return len(self.rescaling)

    @property
    def chain(self) -> tuple[int, ...]:
        return self.base + self.rescaling

    @property
    def modulus_bits(self) -> int:
        """The number of bits in the product of all primes, the special ones included."""
        return math.prod(self.chain + self.special).bit_length()

    @property
    def security(self) -> int | None:
        """The highest level of the security table, in bits, that these parameters meet, or `None` if they meet none."""
        met = (level for level, bits in MODULUS_LIMITS.items() if self.modulus_bits <= bits.get(self.ring_degree, 0))
        return max(met, default=None)

    @property
    def description(self) -> str:
        """A phrase that names what the security depends on, written to begin a sentence."""
        return f"A {self.modulus_bits}-bit modulus at ring degree {self.ring_degree}"

    @cached_property
    def scales(self) -> tuple[float, ...]:
        """The scale of each level from level 0 up, chosen so that a rescaled product has the scale of the level below.

        Defined from the bottom up, scales are drawn toward the primes; from the top down they would diverge.
        """
        scales = [2.0**self.scale_bits]
        for prime in self.rescaling:
            scales.append(math.sqrt(scales[-1] * prime))
        return tuple(scales)

    @property
    def capacity(self) -> float:
        """The magnitude at which a value at level 0 wraps around."""
        return math.prod(self.base) / self.scales[0] / 2

    @property
    def special_step(self) -> int:
        """Each special prime must be 1 modulo this number."""
        return 2 * self.ring_degree

    def limbs(self, level: int) -> int:
        """Returns the number of primes that a ciphertext at `level` has."""
        return len(self.base) + level

    def digits(self, limbs: int) -> list[tuple[int, ...]]:
        """Returns the groups of primes into which key switching splits a ciphertext of `limbs` primes."""
        chain = self.chain[:limbs]
        return [chain[start:end] for start, end in pairwise((0, *self._digit_ends)) if start < limbs]

    def special_for(self, limbs: int) -> tuple[int, ...]:
        """Returns the special primes that are enough to switch the key of a ciphertext of `limbs` primes."""
        needed = max(map(math.prod, self.digits(limbs)), default=1) << DIGIT_ROOM_BITS
        return self.special[: 1 + bisect_left(self._special_products, needed)]

    def key_primes(self, limbs: int) -> tuple[int, ...]:
        """Returns the primes of a native switching key that serves up to `limbs` primes."""
        return self.chain[:limbs] + (self.special_for(limbs) if self.has_narrow_keys else self.special)

    @property
    def has_narrow_keys(self) -> bool:
        """Whether a key leaves out the special primes that its levels do without."""
        return False

    @property
    def _digit_ends(self) -> Sequence[int]:
        return range(len(self.special), len(self.chain) + len(self.special), len(self.special))

    @cached_property
    def _special_products(self) -> list[int]:
        return list(accumulate(self.special, operator.mul))

    def validate(self) -> None:
        if self.ring_degree < 16 or self.ring_degree.bit_count() != 1:
            raise HemmError(f"Ring degree {self.ring_degree} is not a power of two from 16. Convert the model again.")
        primes = self.chain + self.special
        if not self.base or not self.special or len(set(primes)) < len(primes):
            raise HemmError(
                "The parameters need distinct primes, a base one and a special one. Convert the model again."
            )
        for prime in primes:
            if not (1 < prime < 2**60 and prime % (2 * self.ring_degree) == 1 and is_prime(prime)):
                raise HemmError(
                    f"{prime} is not a prime that suits ring degree {self.ring_degree}. Convert the model again."
                )


@dataclass(frozen=True)
class BootstrapParameters(Parameters):
    """Adds levels on top that only bootstrapping uses. It takes a ciphertext from `entry_level` to `exit_level`."""

    method: str
    """The name of the backend whose bootstrapping routine the primes were chosen for."""
    period: int
    """The slots of a ciphertext that is bootstrapped must repeat with this period."""
    entry_level: int
    exit_level: int
    grade: int
    """The precision setting of the routine, from 0 up. A higher grade is more precise and slower."""
    digit_ends: tuple[int, ...] = ()
    """Where in the chain each digit of key switching ends. By default each has as many primes as are special."""

    @property
    def has_narrow_keys(self) -> bool:
        return bool(self.digit_ends)

    @property
    def module_degree(self) -> int:
        """The degree of the small ring that a product inside a bootstrap switches to."""
        return min(_MODULE_DEGREE, self.ring_degree // 4)

    @property
    def _digit_ends(self) -> Sequence[int]:
        return self.digit_ends or super()._digit_ends

    @property
    def security(self) -> int | None:
        """At most 128 bits, which is claimed only if the small key under the sparse secret meets its own limit too."""
        sparse_bits = (self.base[0] * (self.special[0] if self.method == "native" else _OPENFHE_RAISING)).bit_length()
        return 128 if super().security and sparse_bits <= SPARSE_LIMITS.get(self.ring_degree, 0) else None

    def validate(self) -> None:
        super().validate()
        periodic = self.period.bit_count() == 1 and 0 < self.period <= self.slots
        ends = (0, *self.digit_ends)
        split = not self.digit_ends or (self.method == "native" and ends[-1] == len(self.chain))
        levels = len(self.base) == 1 and 0 <= self.entry_level < self.exit_level < self.depth
        if not (periodic and levels and split and all(start < end for start, end in pairwise(ends))):
            raise HemmError("The parameters do not suit bootstrapping. Convert the model again.")


def check_security_level(security: int | None) -> None:
    if security is not None and security not in MODULUS_LIMITS:
        raise HemmError(f"security={security!r} is not offered. Use 128, 192 or 256, or None for unit tests.")


def find_primes(ring_degree: int, bits: list[int]) -> list[int]:
    """Returns distinct primes that are 1 modulo 2N: for each size in `bits`, the largest one left below 2**size.

    The list stops short where they run out, as those of under 30 bits can on a large ring.
    """
    unseen = {size: primes_below(size, 2 * ring_degree) for size in bits}
    primes: dict[int, None] = {}
    for size in bits:
        if (prime := next((prime for prime in unseen[size] if prime not in primes), None)) is None:
            break
        primes[prime] = None
    return list(primes)


def primes_below(bits: int, step: int) -> Iterator[int]:
    """Yields the primes below 2**bits that are 1 modulo `step`, from the largest down."""
    limit = 2**bits
    while prime := _prime_below(limit, step):
        yield prime
        limit = prime


@cache
def _prime_below(limit: int, step: int) -> int | None:
    return next(filter(is_prime, range((limit - 2) // step * step + 1, 1, -step)), None)


def is_prime(number: int) -> bool:
    from hemm_torch._native import is_prime as passes_miller_rabin

    return 1 < number < 2**64 and passes_miller_rabin(number)
