"""How a matrix of real numbers lies in ciphertexts, and under which secrets."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from hemm_torch.backends.coefficients.basis import Basis, contiguous, padded
from hemm_torch.backends.coefficients.ciphertext import Ciphertext, Extents
from hemm_torch.backends.coefficients.secret import Secret, decrypt
from hemm_torch.core.sparse import Floats


def quantized(values: Floats, scale: float) -> Floats:
    """Rounded up or down at random, as the errors of equal values would otherwise add up. The draws are public."""
    result = np.random.default_rng(0).random(values.shape)
    result += values * scale
    return np.floor(result, out=result)


@dataclass(frozen=True)
class Format:
    """RLWE: each row in the coefficients of a polynomial, or of several (shared-s), under the client's own secret."""

    basis: Basis
    scale: float
    transposed: bool
    """Whether the rows of the ciphertexts are the columns of the matrix."""
    group: int = field(default=1, kw_only=True)
    """A row takes a multiple of this many polynomials."""

    def __str__(self) -> str:
        return "RLWE"

    @property
    def families(self) -> tuple[int, ...]:
        return ()

    def polynomials(self, shape: tuple[int, int]) -> tuple[int, int]:
        """How many `b` and `a` have."""
        b, a = self.extents(shape)
        return math.prod(b), math.prod(a)

    def extents(self, shape: tuple[int, int]) -> Extents:
        rows, width = self._oriented(shape)
        return ((rows, math.ceil(width / self.basis.degree / self.group) * self.group),) * 2

    def encode(self, matrix: Floats) -> Floats:
        return self.basis.reduce(self._integers(matrix))

    def encrypt(self, secret: Secret, matrix: Floats) -> Ciphertext:
        message = self.encode(matrix)
        return secret.encrypt(self.basis, message, self._secrets(secret, message.shape[1]))

    def decrypt(self, secret: Secret, x: Ciphertext, shape: tuple[int, int]) -> Floats:
        rows, width = self._oriented(shape)
        matrix = self._matrix(self._decode(decrypt(x, self._secrets(secret, x.b.shape[1]))))[:rows, :width]
        return contiguous(matrix.T if self.transposed else matrix) / self.scale

    def _oriented(self, shape: tuple[int, int]) -> tuple[int, int]:
        return shape[::-1] if self.transposed else shape

    def _integers(self, matrix: Floats) -> Floats:
        return self._polynomials(quantized(contiguous(matrix.T if self.transposed else matrix), self.scale))

    def _decode(self, residues: Floats) -> Floats:
        return self.basis.centred(residues)

    def _secrets(self, secret: Secret, rows: int) -> Floats:
        return secret.own

    def _polynomials(self, matrix: Floats) -> Floats:
        return padded(matrix, 1, self.group * self.basis.degree).reshape(len(matrix), -1, self.basis.degree)

    def _matrix(self, polynomials: Floats) -> Floats:
        return polynomials.reshape(len(polynomials), -1)


@dataclass(frozen=True)
class SharedA(Format):
    """The polynomials of a group share their `a`, and each has a secret of its own."""

    def __str__(self) -> str:
        return "shared-a"

    @property
    def families(self) -> tuple[int, ...]:
        return (self.group,)

    def extents(self, shape: tuple[int, int]) -> Extents:
        rows, blocks = super().extents(shape)[0]
        return (rows, blocks // self.group, self.group), (rows, blocks // self.group, 1)

    def _secrets(self, secret: Secret, rows: int) -> Floats:
        return secret.families[self.group]

    def _polynomials(self, matrix: Floats) -> Floats:
        return super()._polynomials(matrix).reshape(len(matrix), -1, self.group, self.basis.degree)


@dataclass(frozen=True)
class StructuredA(Format):
    """All rows share their `a`, and each has a secret of its own, from a family of at least as many."""

    family: int

    def __str__(self) -> str:
        return "structured-A"

    @property
    def families(self) -> tuple[int, ...]:
        return (self.family,)

    def extents(self, shape: tuple[int, int]) -> Extents:
        rows, blocks = super().extents(shape)[0]
        return (rows, blocks), (1, blocks)

    def _secrets(self, secret: Secret, rows: int) -> Floats:
        return secret.families[self.family][:rows, None]


@dataclass(frozen=True)
class Interleaved(Format):
    """RLWE with `rank` short rows to a polynomial, which ModDecomp separates."""

    rank: int

    def __str__(self) -> str:
        return f"MLWE of rank {self.rank}"

    def extents(self, shape: tuple[int, int]) -> Extents:
        rows, width = self._oriented(shape)
        return ((math.ceil(rows / self.rank), math.ceil(width * self.rank / self.basis.degree)),) * 2

    def _polynomials(self, matrix: Floats) -> Floats:
        groups = padded(padded(matrix, 0, self.rank), 1, self.basis.degree // self.rank)
        interleaved = contiguous(groups.reshape(-1, self.rank, groups.shape[1]).swapaxes(1, 2))
        return interleaved.reshape(len(interleaved), -1, self.basis.degree)

    def _matrix(self, polynomials: Floats) -> Floats:
        groups = len(polynomials)
        return contiguous(polynomials.reshape(groups, -1, self.rank).swapaxes(1, 2)).reshape(groups * self.rank, -1)


@dataclass(frozen=True)
class Raised(Format):
    """RLWE of a matrix that is switched up from the modulus q to pq: the first half of RGSW. p need not be whole."""

    inner: Basis

    def encode(self, matrix: Floats) -> Floats:
        return self.inner.switched(self.inner.reduce(self._integers(matrix)), self.basis)

    def _decode(self, residues: Floats) -> Floats:
        return self.inner.centred(self.basis.switched(residues, self.inner))


@dataclass(frozen=True)
class Rgsw(Raised):
    """The rows of p·M, and then those of p·T·M."""

    def __str__(self) -> str:
        return "RGSW"

    def extents(self, shape: tuple[int, int]) -> Extents:
        (rows, width), degree = self._oriented(shape), self.basis.degree
        return ((rows + math.ceil(rows / degree) * degree, math.ceil(width / degree)),) * 2

    def encrypt(self, secret: Secret, matrix: Floats) -> Ciphertext:
        inner, degree, integers = self.inner, self.basis.degree, self._integers(matrix)
        # T·M has the columns of M times s(X^-1).
        columns = contiguous(padded(self._matrix(integers), 0, degree).T)
        conjugate = np.r_[secret.own[0], -secret.own[:0:-1]]
        products = inner.times(inner.reduce(columns.reshape(len(columns), -1, degree)), conjugate)
        second = products.reshape(len(inner), *integers.shape[1:], -1).transpose(0, 3, 1, 2)
        both = np.concatenate([inner.reduce(integers), contiguous(second)], axis=1)
        return secret.encrypt(self.basis, inner.switched(both, self.basis), secret.own)
