"""Arithmetic on arrays of polynomials of shape `(limbs, ..., N)`: one limb for each prime, and N coefficients.

An array is NumPy's, or one on a GPU that takes NumPy's functions. A result lies where its operands do, so the server's
code makes each new array `like` one that it has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, singledispatch
from typing import TYPE_CHECKING

import numpy as np
import torch

from hemm_torch.core import Floats

if TYPE_CHECKING:
    from hemm_torch._native import Prime

LEAST_PRIME = 2**14
PRIME_BITS = 50
# The kernels reduce integers up to 2^50 times their prime.
_LARGEST_REDUCED = LEAST_PRIME * 2.0**50


@lru_cache(maxsize=256)
def _kernel(degree: int, prime: int) -> Prime:
    from hemm_torch._native import Prime

    return Prime(degree, prime, torch.get_num_threads)


@singledispatch
def prime_for(like: object, degree: int, prime: int) -> Prime:
    """Returns the arithmetic modulo one prime for arrays of this kind. A device registers its own."""
    return _kernel(degree, prime)


def contiguous(array: Floats) -> Floats:
    """Returns the array in row-major order. PyTorch copies a transposed array several times faster than NumPy does."""
    if isinstance(array, np.ndarray) and array.flags.writeable:
        return torch.from_numpy(array).contiguous().numpy()
    return np.ascontiguousarray(array, like=array)


def padded(array: Floats, axis: int, multiple: int) -> Floats:
    missing = -array.shape[axis] % multiple
    return np.pad(array, [(0, missing * (dim == axis)) for dim in range(array.ndim)]) if missing else array


def magnitude(array: Floats) -> float:
    return float(max(array.max(), -array.min()))


@dataclass(frozen=True)
class Basis:
    """The ring of degree N modulo a product of primes. Residues are centred on zero and held in doubles."""

    degree: int
    primes: tuple[int, ...]

    @property
    def modulus(self) -> int:
        return math.prod(self.primes)

    @property
    def kernels(self) -> list[Prime]:
        """Those of the CPU, which also sample and serialize."""
        return self.kernels_for(None)

    def kernels_for(self, like: object) -> list[Prime]:
        return [prime_for(like, self.degree, prime) for prime in self.primes]

    @property
    def without_last(self) -> Basis:
        return Basis(self.degree, self.primes[:-1])

    def __len__(self) -> int:
        return len(self.primes)

    def empty(self, shape: Sequence[int], like: Floats | None = None) -> Floats:
        return np.empty((len(self), *shape), like=like)

    def reduce(self, integers: Floats) -> Floats:
        integers, wide = contiguous(integers), magnitude(integers) > _LARGEST_REDUCED
        result = self.empty(integers.shape, integers)
        for kernel, prime, limb in zip(self.kernels_for(result), self.primes, result, strict=True):
            kernel.combine(limb, [(1, np.fmod(integers, prime) if wide else integers)], False)
        return result

    def centred(self, x: Floats) -> Floats:
        """Maps residues `(limbs, ...)` to integers `(...)` by Garner's mixed radix, in which small ones stay exact."""
        digits: list[Floats] = [x[0]]
        for position, (kernel, prime) in list(enumerate(zip(self.kernels, self.primes, strict=True)))[1:]:
            inverses = [pow(math.prod(self.primes[start:position]), -1, prime) for start in range(position)]
            lower = [(-inverse, digit) for inverse, digit in zip(inverses, digits, strict=True)]
            digits.append(np.empty(x.shape[1:]))
            kernel.combine(digits[-1], [(inverses[0], x[position]), *lower], False)
        value = digits.pop()
        while digits:
            value *= self.primes[len(digits) - 1]
            value += digits.pop()
        return value

    def add(self, target: Floats, x: Floats, factor: int = 1) -> Floats:
        """Adds a multiple of `x` to `target`, in place."""
        for kernel, prime, limb, addend in zip(self.kernels_for(x), self.primes, target, x, strict=True):
            kernel.combine(limb, [(factor % prime, addend)], True)
        return target

    def scaled(self, x: Floats, factor: int) -> Floats:
        result = np.empty(x.shape, like=x)
        for kernel, prime, limb, source in zip(self.kernels_for(x), self.primes, result, x, strict=True):
            kernel.combine(limb, [(factor % prime, source)], False)
        return result

    def transformed(self, x: Floats, *, inverse: bool = False) -> Floats:
        """Returns the NTT of `x`, `(limbs, ..., N)`. An `x` with one limb holds integers, used for every prime."""
        result = self.empty(x.shape[1:], x)
        for kernel, limb, source in zip(self.kernels_for(x), result, np.broadcast_to(x, result.shape), strict=True):
            kernel.transform(limb, source, inverse)
        return result

    def convolved(self, x: Floats, y: Floats) -> Floats:
        """Returns the coefficients `(limbs, ..., N)` of `Σ x·y`, for NTT-domain factors `(limbs, ..., terms, N)`."""
        result = self.empty((*np.broadcast_shapes(x.shape[1:-2], y.shape[1:-2]), self.degree), x)
        for kernel, limb, first, second in zip(self.kernels_for(x), result, x, y, strict=True):
            kernel.convolve(limb, first, second)
        return result

    def times(self, x: Floats, integers: Floats) -> Floats:
        """Multiplies `x`, `(limbs, ..., N)`, by polynomials with small integer coefficients, `(..., N)`."""
        return self.convolved(self.transformed(x)[..., None, :], self.transformed(integers[None])[..., None, :])

    def substituted(self, x: Floats, exponents: Sequence[int]) -> Floats:
        """Substitutes X^exponent for X in `x`, `(limbs, rows or 1, ..., N)`, giving a row for each exponent."""
        result = self.empty((len(exponents), *x.shape[2:]), x)
        for kernel, limb, source in zip(self.kernels_for(x), result, x, strict=True):
            kernel.substitute(limb, source, exponents)
        return result

    def tweak(self, x: Floats, *, inverse: bool) -> Floats:
        """Applies Tweak (Algorithm 3) or its inverse to the N rows of a contiguous `(limbs, N, ..., N)`, in place."""
        for kernel, limb in zip(self.kernels_for(x), x, strict=True):
            kernel.tweak(limb.reshape(len(limb), -1), inverse)
        return x

    def uniform(self, seed: bytes, shape: Sequence[int]) -> Floats:
        result = self.empty(shape)
        for position, (kernel, limb) in enumerate(zip(self.kernels, result, strict=True)):
            kernel.expand(limb, seed, position * math.prod(shape[:-1]))
        return result

    def switched(self, x: Floats, target: Basis) -> Floats:
        """Switches the modulus, or divides out a special prime: `x` is scaled by the moduli's ratio and rounded."""
        quotients = [target.modulus // prime for prime in self.primes]
        return self._converted(x, target, [*quotients, 1], [target.modulus % prime / prime for prime in self.primes])

    def lifted(self, x: Floats, target: Basis) -> Floats:
        """Returns the centred integers that `x` stands for, reduced modulo the primes of `target`."""
        cofactors = [self.modulus // prime for prime in self.primes]
        return self._converted(x, target, [*cofactors, -self.modulus], [1 / prime for prime in self.primes])

    def _converted(self, x: Floats, target: Basis, weights: list[int], fractions: list[float]) -> Floats:
        factors = [pow(self.modulus // prime, -1, prime) for prime in self.primes]
        reduced = [[weight % prime for weight in weights] for prime in target.primes]
        result = target.empty(x.shape[1:], x)
        sources = list(zip(kernels := self.kernels_for(x), factors, fractions, strict=True))
        kernels[0].convert(result, x, sources, list(zip(target.kernels_for(x), reduced, strict=True)))
        return result
