"""The public keys of coefficient formats, and key switching.

A switching key is `(limbs, rows, digits · sources, N)` in the NTT domain. Its last prime is the special one, and each
of the others is a digit. A packing key has a single prime, and its digits are runs of bits.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypeAlias

import numpy as np

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.basis import Basis
from hemm_torch.backends.coefficients.ciphertext import Ciphertext, Extents, polynomial_bytes
from hemm_torch.backends.coefficients.secret import Secret
from hemm_torch.core import Floats

GENERATOR = 5
_RESIDUES_AT_ONCE = 2**19


class Kind(Enum):
    """The secret that a key switches from. All kinds but `MERGE` switch to the client's own secret."""

    PUBLIC = "nothing: it is an encryption of zero"
    SQUARE = "the secret's square"
    AUTOMORPHISMS = "each of the secret's N images"
    IDENTITY = "the secret itself"
    GENERATORS = "the secret's images under X^5 and under X^-1"
    PARTS = "the `fan` parts, as a module, of each of a family of `size` secrets"
    PACKING = "the secret's image under each X^(1 + N/2^i), in `fan` digits"
    FAMILY = "each of a family of `size` secrets"
    MERGE = "`fan` groups under one family, to a family of `size` secrets that share an `a`"


@dataclass(frozen=True)
class KeySpec:
    kind: Kind
    basis: Basis
    size: int = 1
    fan: int = 1

    @property
    def families(self) -> tuple[int, ...]:
        return (self.size, self.size // self.fan) if self.kind is Kind.MERGE else (self.size,)

    @property
    def rows(self) -> int:
        degree = self.basis.degree
        rows = {Kind.AUTOMORPHISMS: degree, Kind.GENERATORS: 2, Kind.PACKING: degree.bit_length() - 1}
        return rows.get(self.kind, self.size)

    @property
    def bits(self) -> tuple[int, int]:
        """The bits of each digit of a packing key, and the low ones that it drops. Both add about as much noise."""
        total = self.basis.modulus.bit_length()
        digit = min((total - 2 + (self.fan + 1) // 2) // (self.fan + 1), total // self.fan)
        return digit, total - self.fan * digit

    @property
    def extents(self) -> Extents:
        if self.kind is Kind.PUBLIC:
            return (1,), (1,)
        terms = max(1, len(self.basis) - 1) * self.fan
        return (self.rows, terms), (1 if self.kind is Kind.MERGE else self.rows, terms)

    @property
    def nbytes(self) -> int:
        return math.prod(self.extents[0]) * polynomial_bytes(self.basis)

    @property
    def seconds(self) -> float:
        """The predicted time of a key switch that gives one ciphertext."""
        basis, terms = self.basis, (len(self.basis) - 1) * self.fan
        division = costs.conversion_seconds(basis, basis.without_last)
        return (terms + 2) * (costs.ntt_seconds(basis) + costs.pass_seconds(basis)) + 2 * division

    def noise(self, key_noise: float = costs.ERROR) -> float:
        """Returns the standard deviation of the noise that one key switch adds."""
        if self.kind is Kind.PACKING:
            digit, dropped = (2**bits * costs.ROUNDING for bits in self.bits)
            products = key_noise * digit * math.sqrt(self.fan * self.basis.degree)
            return math.hypot(products, dropped * costs.secret_gain(self.basis.degree))
        *digits, special = self.basis.primes
        products = key_noise * costs.ROUNDING * math.hypot(*digits) * math.sqrt(self.fan * self.basis.degree)
        return math.hypot(products / special, costs.rounding_noise(self.basis.degree))

    def generate(self, secret: Secret) -> Ciphertext:
        basis, degree = self.basis, self.basis.degree
        if self.kind is Kind.PUBLIC:
            return in_ntt_domain(secret.encrypt(basis, np.zeros((len(basis), 1, degree)), secret.own))
        if self.kind is Kind.PACKING:
            own, (digit, dropped) = basis.reduce(secret.own[None]), self.bits
            images = basis.substituted(own, [1 + (degree >> i) for i in range(self.rows)])
            digits = np.stack([basis.scaled(images, 2 ** (dropped + i * digit)) for i in range(self.fan)], axis=2)
            return in_ntt_domain(secret.encrypt(basis, digits, secret.own))
        sources = basis.scaled(self._sources(secret), basis.primes[-1])
        digits = np.zeros((*sources.shape[:2], len(basis) - 1, self.fan, degree))
        for digit in range(len(basis) - 1):
            digits[digit, :, digit] = sources[digit]
        target = secret.families[self.size][:, None] if self.kind is Kind.MERGE else secret.own
        return in_ntt_domain(secret.encrypt(basis, digits.reshape(*digits.shape[:2], -1, degree), target))

    def _sources(self, secret: Secret) -> Floats:
        """Returns the secrets that the key switches from, with the shape `(limbs, rows, fan, N)`."""
        basis, degree = self.basis, self.basis.degree
        own = basis.reduce(secret.own[None, None])
        match self.kind:
            case Kind.SQUARE:
                return basis.times(own, secret.own)
            case Kind.AUTOMORPHISMS:
                return basis.substituted(own, range(1, 2 * degree, 2))
            case Kind.GENERATORS:
                return basis.substituted(own, [GENERATOR, 2 * degree - 1])
            case Kind.PARTS:
                # Part i holds the coefficients of X^i·s at the multiples of `fan`.
                family, parts = secret.families[self.size], np.zeros((self.size, self.fan, degree))
                places = np.arange(0, degree, self.fan) - np.arange(self.fan)[:, None]
                parts[..., :: self.fan] = np.hstack([family, -family])[:, places]
                return basis.reduce(parts)
            case Kind.MERGE:
                # Row `i · len(family) + j` has secret `j` as its source `i`, and zero as the others.
                diagonal = np.eye(self.fan)[:, None, :, None] * secret.families[self.size // self.fan][:, None]
                return basis.reduce(diagonal.reshape(-1, self.fan, degree))
            case _:
                return basis.reduce(secret.families[self.size][:, None])


Keys: TypeAlias = Mapping[KeySpec, Ciphertext]


def in_ntt_domain(key: Ciphertext) -> Ciphertext:
    """Transforms a key to the NTT domain, and keeps the seed from which the coefficients of its `a` expand."""
    return replace(key.map(key.basis.transformed), seed=key.seed)


def in_coefficients(key: Ciphertext) -> Ciphertext:
    return replace(key.map(lambda part: key.basis.transformed(part, inverse=True)), seed=key.seed)


def switch(key: Ciphertext, polynomials: Floats) -> Ciphertext:
    """Returns an encryption of `Σ polynomial · source`, summed over the key's `fan` source secrets.

    `polynomials` is `(limbs, rows, blocks, fan, N)`, and broadcasts with the rows and the blocks of the key.
    """
    extended, basis = key.basis, key.basis.without_last
    shapes = [np.broadcast_shapes(polynomials.shape[1:3], part.shape[1:3]) for part in (key.b, key.a)]
    results = [basis.empty((*shape, basis.degree), polynomials) for shape in shapes]
    rows, blocks = shapes[0]
    step = max(1, _RESIDUES_AT_ONCE // (max(blocks, polynomials[0, 0].size // basis.degree) * basis.degree))
    for start in range(0, rows, step):
        chunk, *parts = (x[:, start : start + step] if x.shape[1] > 1 else x for x in (polynomials, key.b, key.a))
        if not start or polynomials.shape[1] > 1:
            digits = extended.transformed(np.moveaxis(chunk, 0, 2).reshape(1, *chunk.shape[1:3], -1, basis.degree))
        for result, part in zip(results, parts, strict=True):
            result[:, start : start + step] = extended.switched(extended.convolved(digits, part), basis)
    return Ciphertext(basis, results[0], results[1])


def by_row(key: Ciphertext) -> Ciphertext:
    """Reshapes a key for `switch`, so that each of its rows serves one row of ciphertexts."""
    return key.map(lambda part: part[:, :, None])


def by_block(key: Ciphertext) -> Ciphertext:
    """Reshapes a key for `switch`, so that each of its rows serves one block in every row of ciphertexts."""
    return key.map(lambda part: part[:, None])


def rekeyed(key: Ciphertext, x: Ciphertext) -> Ciphertext:
    """Returns `x`, of shape `(limbs, rows, blocks, N)`, under the secret that the key switches to."""
    result = switch(key, x.a[..., None, :])
    x.basis.add(result.b, x.b)
    return result
