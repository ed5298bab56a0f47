"""The transpose of an encrypted matrix (Algorithm 4), and the products with the secret's matrix that it gives."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from hemm_torch.backends.coefficients import costs
from hemm_torch.backends.coefficients.basis import Basis, contiguous, padded
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.keys import GENERATOR, Keys, KeySpec, Kind, by_row, in_coefficients, rekeyed
from hemm_torch.core import Floats

_KEYS_AT_ONCE = 128
# One stage of a tweak, in passes. Most stages stay in the cache.
_STAGE = 0.4
_CALLS_SECONDS = 1e-4


@dataclass(frozen=True)
class Transposer:
    extended: Basis
    """The primes of the ciphertexts, followed by one special prime."""
    master: Basis | None = None
    """The same with a second special prime. If given, three keys generate the N automorphism keys on every call."""

    @property
    def basis(self) -> Basis:
        return self.extended.without_last

    @property
    def keys(self) -> tuple[KeySpec, ...]:
        if self.master is None:
            return (KeySpec(Kind.AUTOMORPHISMS, self.extended),)
        return KeySpec(Kind.IDENTITY, self.extended), KeySpec(Kind.GENERATORS, self.master)

    @property
    def relinearization(self) -> KeySpec:
        return KeySpec(Kind.SQUARE, self.extended)

    @property
    def noise(self) -> float:
        """The deviation of the noise that a transpose adds. A generated key has been through up to N/2 switches."""
        degree = self.extended.degree
        key_noise = costs.ERROR if self.master is None else self.keys[1].noise() * math.sqrt(degree / 2)
        return self.keys[0].noise(key_noise) * math.sqrt(degree)

    @property
    def secret_noise(self) -> float:
        """The deviation of the noise that `times_secret` adds."""
        gain = costs.second_secret_gain(self.basis.degree)
        return math.hypot(self.noise, gain * self.noise, self.relinearization.noise())

    def seconds(self, squares: int) -> float:
        """Predicts the time to transpose this many blocks of N × N values."""
        basis = self.basis
        passes = (4 * _STAGE * math.log2(basis.degree) + 12) * costs.pass_seconds(basis)
        generating = 0 if self.master is None else len(basis) * self.keys[1].seconds * 1.5 + _CALLS_SECONDS
        return basis.degree * (squares * (passes + self.keys[0].seconds) + generating)

    def secret_seconds(self, squares: int) -> float:
        return self.seconds(2 * squares) + squares * self.basis.degree * self.relinearization.seconds

    def __call__(self, keys: Keys, x: Ciphertext) -> Ciphertext:
        """Transposes the matrix in `x`, `(limbs, rows, blocks, N)`, after padding its rows to a multiple of N."""
        limbs, _, blocks, degree = x.b.shape

        def squares(part: Floats) -> Floats:
            by_square = padded(part, 1, degree).reshape(limbs, -1, degree, blocks, degree).transpose(0, 2, 3, 1, 4)
            return by_square.copy().reshape(limbs, degree, -1, degree)

        return self._transpose(keys, x.map(squares)).map(lambda part: _stacked(part, blocks))

    def times_secret(self, keys: Keys, x: Ciphertext) -> Ciphertext:
        """Turns an encryption of M into one of Tᵗ·M, for each N rows, where T is the secret's Toeplitz matrix.

        Tᵗ·C is the transpose of Cᵗ·T, which `(0, Cᵗ)` encrypts. That serves for C = b, and for C = a with one more T.
        """
        limbs, rows, blocks, degree = x.b.shape
        columns = np.empty((limbs, degree, 2, rows // degree, blocks, degree), like=x.b)
        for position, part in enumerate((x.b, x.a)):
            columns[:, :, position] = contiguous(
                part.reshape(limbs, -1, degree, blocks, degree).transpose(0, 4, 1, 3, 2)
            )
        columns = columns.reshape(limbs, degree, -1, degree)
        both = self._transpose(keys, Ciphertext(x.basis, np.zeros(columns.shape, like=columns), columns))
        (b_b, a_b), (b_a, a_a) = (np.split(part, 2, axis=2) for part in (both.b, both.a))
        result = rekeyed(by_row(keys[self.relinearization]), Ciphertext(x.basis, b_b, a_a))
        x.basis.add(x.basis.add(result.a, b_a), a_b)
        return result.map(lambda part: _stacked(part, rows // degree))

    def to_rgsw(self, keys: Keys, x: Ciphertext) -> Ciphertext:
        """Turns an encryption of M into one of T·M (Algorithm 5). T is Tᵗ between two substitutions of X^-1 for X."""
        degree = x.basis.degree

        def conjugated(part: Floats) -> Floats:
            squares = padded(part, 1, degree).reshape(len(part), -1, degree, *part.shape[2:])
            flipped = np.concatenate([squares[:, :, :1], -np.flip(squares[:, :, 1:], axis=2)], axis=2)
            return flipped.reshape(len(part), -1, *part.shape[2:])

        return self.times_secret(keys, x.map(conjugated)).map(conjugated)

    def _transpose(self, keys: Keys, x: Ciphertext) -> Ciphertext:
        """Transposes `(limbs, N, squares, N)` in place. Row j becomes `Σ_g X^-jg · σ_g(Σ_i X^(i/g) · row[i]) / N`."""
        basis, degree = x.basis, x.basis.degree
        # By exponent, the row of a tweak that holds g, and the one that holds 1/g.
        places = np.arange(degree).reshape([2] * (degree.bit_length() - 1)).T.ravel()  # the bit reversal
        partners = places[[pow(exponent, -1, 2 * degree) // 2 for exponent in range(1, 2 * degree, 2)]]
        x = x.map(partial(basis.tweak, inverse=False))
        for exponents, key in self._automorphism_keys(keys):
            rows = partners[np.array(exponents) // 2]
            divided = (basis.scaled(part[:, rows], pow(degree, -1, basis.modulus)) for part in (x.b, x.a))
            b, a = (basis.substituted(part, exponents) for part in divided)
            images = rekeyed(by_row(key), Ciphertext(basis, b, a))
            x.b[:, rows], x.a[:, rows] = images.b, images.a
        for pairs in np.array_split(np.c_[places, partners][places < partners], -(-degree // _KEYS_AT_ONCE)):
            x.b[:, pairs], x.a[:, pairs] = x.b[:, pairs[:, ::-1]], x.a[:, pairs[:, ::-1]]
        return x.map(partial(basis.tweak, inverse=True))

    def _automorphism_keys(self, keys: Keys) -> Iterator[tuple[list[int], Ciphertext]]:
        """Yields all N automorphism keys in batches, each as its exponents and an array with a row for each."""
        extended = self.extended
        if self.master is None:
            key = keys[self.keys[0]]
            for start in range(0, extended.degree, _KEYS_AT_ONCE):
                stop = min(start + _KEYS_AT_ONCE, extended.degree)
                yield list(range(2 * start + 1, 2 * stop, 2)), key.rows(start, stop)
            return
        generated = self._generated_keys(keys)
        while pairs := list(islice(generated, _KEYS_AT_ONCE // 2)):
            key = Ciphertext.joined([pair for _, pair in pairs]).map(extended.transformed)
            yield [exponent for exponents, _ in pairs for exponent in exponents], key

    def _generated_keys(self, keys: Keys) -> Iterator[tuple[list[int], Ciphertext]]:
        """Yields the keys for 5^i and -5^i. A key is a ciphertext, and its image is the key for the next exponent."""
        extended, order, masters = self.extended, 2 * self.extended.degree, by_row(keys[self.keys[1]])

        def image(key: Ciphertext, exponent: int, row: int) -> Ciphertext:
            substituted = key.map(lambda part: extended.substituted(part, [exponent] * part.shape[1]))
            return rekeyed(masters.rows(row, row + 1), substituted)

        first = in_coefficients(keys[self.keys[0]])
        pair = Ciphertext.joined([first, image(first, order - 1, 1)])
        for power in range(order // 4):
            yield [pow(GENERATOR, power, order), -pow(GENERATOR, power, order) % order], pair
            pair = image(pair, GENERATOR, 0)


def _stacked(squares: Floats, height: int) -> Floats:
    """Rearranges a grid of squares from `(limbs, N, height · width, N)` to `(limbs, height · N, width, N)`."""
    limbs, degree = squares.shape[:2]
    grid = squares.reshape(limbs, degree, height, -1, degree)
    return contiguous(grid.swapaxes(1, 2)).reshape(limbs, height * degree, -1, degree)
