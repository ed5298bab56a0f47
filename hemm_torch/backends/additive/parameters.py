"""The parameters of the additive schemes."""

from dataclasses import dataclass, field
from typing import ClassVar

from hemm_torch.core import HemmError, Parameters

CURVES = ("ristretto255", "p256")
"""The curves for ElGamal. Both give 128-bit security, and the first is the default."""

# From NIST SP 800-57, part 1.
PAILLIER_BITS: dict[int | None, int] = {None: 512, 128: 3072, 192: 7680, 256: 15360}


@dataclass(frozen=True, kw_only=True)
class AdditiveParameters(Parameters):
    """What the additive schemes share: a ciphertext holds one value, and there are no primes and no levels."""

    max_value_bits: ClassVar[int]

    value_bits: int
    """Every value lies within `±2**value_bits`."""
    ring_degree: int = field(default=1, init=False, repr=False)
    base: tuple[int, ...] = field(default=(), init=False, repr=False)
    rescaling: tuple[int, ...] = field(default=(), init=False, repr=False)
    special: tuple[int, ...] = field(default=(), init=False, repr=False)
    scale_bits: int = field(default=0, init=False, repr=False)

    @property
    def slots(self) -> int:
        return 1

    @property
    def capacity(self) -> int:
        return 1 << self.value_bits

    def validate(self) -> None:
        if self.value_bits not in range(self.max_value_bits + 1):
            raise HemmError(
                f"scheme={self.scheme!r} decrypts up to 2**{self.max_value_bits}, not 2**{self.value_bits}. "
                "Convert the model again."
            )


@dataclass(frozen=True, kw_only=True)
class ElGamalParameters(AdditiveParameters):
    scheme: ClassVar[str] = "elgamal"
    # Finding the logarithm of one value of this size takes about a second.
    max_value_bits: ClassVar[int] = 40

    curve: str

    @property
    def modulus_bits(self) -> int:
        return 256 if self.curve == "p256" else 255

    @property
    def security(self) -> int | None:
        return 128 if self.curve in CURVES else None

    @property
    def description(self) -> str:
        return f"The curve {self.curve}"

    def validate(self) -> None:
        super().validate()
        if self.curve not in CURVES:
            raise HemmError(f"There is no curve {self.curve!r}. Use one of {list(CURVES)}.")


@dataclass(frozen=True, kw_only=True)
class PaillierParameters(AdditiveParameters):
    scheme: ClassVar[str] = "paillier"
    # Values travel in doubles.
    max_value_bits: ClassVar[int] = 52

    key_bits: int

    @property
    def modulus_bits(self) -> int:
        return self.key_bits

    @property
    def security(self) -> int | None:
        return max((level for level, bits in PAILLIER_BITS.items() if level and self.key_bits >= bits), default=None)

    @property
    def description(self) -> str:
        return f"A {self.key_bits}-bit Paillier modulus"

    def validate(self) -> None:
        super().validate()
        if self.key_bits not in PAILLIER_BITS.values():
            raise HemmError(f"{self.description} is not offered. Convert the model again.")
