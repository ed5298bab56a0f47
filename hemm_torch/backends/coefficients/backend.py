"""The parameters of a plan in coefficient formats, and the part of the backend protocol that holds its keys."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import ClassVar

from hemm_torch.backends.coefficients.basis import PRIME_BITS, Basis
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.keys import Keys, KeySpec, Kind, in_coefficients, in_ntt_domain
from hemm_torch.backends.coefficients.secret import Secret
from hemm_torch.backends.protocol import KeyRequest
from hemm_torch.core import Counts, Floats, HemmError, Parameters
from hemm_torch.core.parameters import is_prime


@dataclass(frozen=True)
class CoefficientParameters(Parameters):
    """`base` is the largest modulus of any key or ciphertext. The client encrypts under no larger one."""

    # It only describes the first input, so models that differ in it share keys.
    scale_bits: int = field(compare=False)
    keys: tuple[KeySpec, ...]
    families: tuple[int, ...]
    """The sizes of the families of further secrets."""
    half_base: tuple[int, ...] = field(default=(), repr=False)
    """The largest modulus on the ring of half the degree, if any ciphertext is of that ring."""

    @property
    def rings(self) -> list[Basis]:
        """The largest modulus on each ring, beginning with the larger ring."""
        own = Basis(self.ring_degree, self.base)
        return [own, Basis(self.ring_degree // 2, self.half_base)] if self.half_base else [own]

    @property
    def half_degree(self) -> int | None:
        return self.ring_degree // 2 if self.half_base else None

    @property
    def security(self) -> int | None:
        return min(x.security or 0 for x in self._of_each_ring) or None

    @property
    def description(self) -> str:
        return min(self._of_each_ring, key=lambda x: x.security or 0).description

    @property
    def _of_each_ring(self) -> list[Parameters]:
        return [Parameters(ring.degree, ring.primes, (), (), 0) for ring in self.rings]

    def covers(self, basis: Basis) -> bool:
        """Tells whether `security` holds for ciphertexts of this ring and modulus."""
        return any(basis.degree == ring.degree and basis.modulus <= ring.modulus for ring in self.rings)

    @property
    def depth(self) -> int:
        return 1

    @property
    def rotation_keys(self) -> int:
        kinds = (Kind.AUTOMORPHISMS, Kind.IDENTITY, Kind.GENERATORS, Kind.PACKING)
        return sum(key.rows for key in self.keys if key.kind in kinds)

    def validate(self) -> None:
        for degree, primes in map(astuple, (*self.rings, *(key.basis for key in self.keys))):
            suits = all(1 < prime < 2**PRIME_BITS and prime % (2 * degree) == 1 and is_prime(prime) for prime in primes)
            if not (suits and 0 < len(set(primes)) == len(primes)):
                raise HemmError(f"The primes {primes} do not suit ring degree {degree}. Convert the model again.")


@dataclass(frozen=True)
class CoefficientBackend:
    """Its ciphertexts are whole matrices. It adds them, and the kernels of products work on them directly."""

    name: ClassVar[str] = "native"
    parameters: CoefficientParameters

    def seconds(self, counts: Counts, limbs: int) -> float:
        """Operations on matrices state their own time, which counts do not describe."""
        return 0.0

    def key_size(self, request: KeyRequest) -> int:
        return sum(key.nbytes for key in self.parameters.keys)

    def add(self, keys: Keys, pairs: Sequence[tuple[Ciphertext, Ciphertext]]) -> list[Ciphertext]:
        return [x.map(lambda part: part.copy()).add(y) for x, y in pairs]

    def add_plain(self, pairs: Sequence[tuple[Ciphertext, Floats]]) -> list[Ciphertext]:
        return [Ciphertext(x.basis, x.basis.add(x.b.copy(), addend), x.a) for x, addend in pairs]

    def generate_keys(self, request: KeyRequest) -> tuple[Secret, Keys]:
        secret = self._secret(None)
        return secret, {key: key.generate(secret) for key in self.parameters.keys}

    def write_secret(self, secret: Secret) -> bytes:
        return secret.to_bytes()

    def read_secret(self, item: bytes) -> Secret:
        return self._secret(item)

    def _secret(self, saved: bytes | None) -> Secret:
        widest, *half = self.parameters.rings
        return Secret(widest, self.parameters.families, saved, *half)

    def write_ciphertexts(self, xs: Sequence[Ciphertext]) -> list[bytes]:
        return [x.to_bytes(with_degree=x.basis.degree != self.parameters.ring_degree) for x in xs]

    def read_ciphertexts(self, items: Sequence[bytes], limbs: int) -> list[Ciphertext]:
        return [Ciphertext.from_bytes(self.parameters.ring_degree, item) for item in items]

    def write_keys(self, keys: Keys) -> Iterator[bytes]:
        return (in_coefficients(keys[key]).to_bytes() for key in self.parameters.keys)

    def read_keys(self, items: Iterable[bytes], request: KeyRequest) -> Keys:
        return {
            key: in_ntt_domain(
                Ciphertext.from_bytes(key.basis.degree, item, (key.basis, key.extents, key.basis.degree))
            )
            for key, item in zip(self.parameters.keys, items, strict=True)
        }
