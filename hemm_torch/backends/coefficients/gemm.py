"""Matrix products modulo primes, as floating-point GEMMs.

- *Chopping* splits the factors into digits, and multiplies each pair of digits.
- *CRT* is chopping for primes so small that a residue is one digit: a product for each prime.
- *Truncation* multiplies whole residues and lets the low bits round away, which adds a little noise.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from hemm_torch.backends.coefficients.basis import Basis, contiguous, magnitude
from hemm_torch.backends.coefficients.costs import FLOP, PASS, ROUNDING
from hemm_torch.core import Floats, HemmError

_MOST_DIGITS = 4
# The columns that are split, multiplied and recombined at a time. A thin product keeps its digits in the cache.
_WIDE_TILE = 2048
_THIN_TILE = 256


class Digits(NamedTuple):
    number: int
    bits: int
    largest: int

    @staticmethod
    def of(bound: int, number: int) -> Digits:
        """Describes the split of integers up to `bound` into `number` balanced digits.

        As `bound < 2^(number·bits - 1)`, the last digit, which takes the carries, is at most `2^(bits - 1) + 1`.
        """
        bits = -(-(bound.bit_length() + 1) // number)
        return Digits(number, bits, max(1, bound) if number == 1 else 2 ** (bits - 1) + 1)


class Split(NamedTuple):
    left: Digits
    right: Digits
    run: int
    """The number of terms of the inner dimension that one GEMM sums."""

    @property
    def gemms(self) -> int:
        return self.left.number * self.right.number

    @property
    def strategy(self) -> str:
        return "CRT" if self.gemms == 1 else "chopping"

    def seconds(self, n: int, m: int, p: int) -> float:
        recombining = n * p * -(-m // self.run) * PASS
        splitting = (self.right.number > 1) * self.right.number * m * p * PASS
        return self.gemms * (2 * n * m * p * FLOP + (n * m + m * p) * PASS / 2 + recombining) + splitting


@lru_cache(maxsize=4096)
def split_for(bound: int, prime: int, m: int, *, truncated: bool = False) -> Split:
    """Returns the cheapest split into digits for summing `m` products of integers up to `bound` with residues.

    Unless it is `truncated` it is exact. Whatever the order of summation, and with or without fused multiply-adds,
    each intermediate of a GEMM is a sum of at most `run` products of two digits. So it is an integer of at most
    `run · left.largest · right.largest ≤ 2^53` in magnitude, which a double holds.
    """
    largest_residue = prime // 2 + 1
    splits = []
    for numbers in product(range(1, _MOST_DIGITS + 1), repeat=2):
        left, right = map(Digits.of, (min(bound, largest_residue), largest_residue), numbers)
        if longest := m if truncated else 2**53 // (left.largest * right.largest):
            splits.append(Split(left, right, math.ceil(m / math.ceil(m / longest))))
    return min(splits, key=lambda split: split.seconds(_WIDE_TILE, m, _WIDE_TILE))


def truncation_noise(norm: float, prime: int, m: int) -> float:
    """Estimates the noise of truncation for a row of this 2-norm, as if all `m` additions rounded the whole sum."""
    return 2.0**-53 * norm * ROUNDING * prime * math.sqrt(m)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@dataclass(frozen=True)
class Gemm:
    device: str | None = None
    """The PyTorch device that runs the GEMMs. By default NumPy's BLAS does, which is at least as fast on a CPU."""

    def require_device(self) -> None:
        try:
            torch.zeros(1, dtype=torch.float64, device=self.device).cpu()
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            raise HemmError(
                f"gemm_device={self.device!r} cannot multiply doubles here ({error}). Give 'cuda', 'cpu' or None."
            ) from None

    def __call__(
        self,
        basis: Basis,
        left: Floats,
        right: Floats,
        *,
        truncated: bool = False,
        columns: int | None = None,
        onto: Floats | None = None,
    ) -> Floats:
        """Returns `left @ right` modulo each prime, with the shape `(limbs, n, ...)`.

        `left` holds integers `(n, m)` or residues `(limbs, n, m)`, and `right` residues `(limbs, m, ...)`. If `columns`
        is given, only that many columns are computed, and the rest are zero. The product is added `onto` the
        `(limbs, n, columns)` residues of an earlier one in place, if they are given.
        """
        shape = len(basis), left.shape[-2], math.prod(right.shape[2:])
        result = np.zeros(shape, like=right) if onto is None else onto
        bound = int(magnitude(left)) if left.ndim == 2 else basis.modulus
        with _blas().limit(limits=torch.get_num_threads()):
            for position, prime in enumerate(basis.primes):
                single = Basis(basis.degree, (prime,))
                factor = left[position] if left.ndim == 3 else left if 2 * bound < prime else single.reduce(left)[0]
                split = split_for(bound, prime, left.shape[-1], truncated=truncated)
                residues = right[position].reshape(right.shape[1], -1)[:, :columns]
                self._accumulate(single, split, result[position, :, :columns], factor, residues)
        return result.reshape(*result.shape[:2], *right.shape[2:])

    def _accumulate(self, single: Basis, split: Split, result: Floats, left: Floats, right: Floats) -> None:
        (n, m), (kernel,), (prime,) = left.shape, single.kernels_for(right), single.primes
        width = _WIDE_TILE if n >= _THIN_TILE or split.right.number == 1 else _THIN_TILE
        lefts = [self._placed(x) for x in np.split(split_digits(single, left, split.left), split.left.number, axis=1)]
        scratch = np.empty(n * split.right.number * min(width, right.shape[1]), like=right)
        for start in range(0, right.shape[1], width):
            rights = self._placed(split_digits(single, right[:, start : start + width], split.right))
            products = scratch[: n * rights.shape[1]].reshape(n, -1)
            for (digit, factor), first in product(enumerate(lefts), range(0, m, split.run)):
                _multiply(factor[:, first : first + split.run], rights[first : first + split.run], products)
                terms = [
                    (pow(2, digit * split.left.bits + place * split.right.bits, prime), part)
                    for place, part in enumerate(np.split(products, split.right.number, axis=1))
                ]
                kernel.combine(result[:, start : start + width], terms, True)

    def _placed(self, matrix: Floats) -> Floats | torch.Tensor:
        return matrix if self.device is None else torch.from_numpy(matrix).to(self.device)


def split_digits(single: Basis, matrix: Floats, digits: Digits) -> Floats:
    """Splits an `(n, m)` matrix into its digits, which lie side by side in `(n, digits · m)` with the lowest first."""
    if digits.number == 1:
        return matrix
    result = np.empty((len(matrix), digits.number * matrix.shape[1]), like=matrix)
    rows = matrix if matrix.strides[1] == matrix.itemsize else contiguous(matrix)
    single.kernels_for(matrix)[0].split(result, rows, digits.bits)
    return result


def _multiply(left: Floats | torch.Tensor, right: Floats | torch.Tensor, result: Floats) -> None:
    if isinstance(left, torch.Tensor):
        torch.from_numpy(result).copy_(left @ torch.as_tensor(right))
    else:
        np.matmul(left, right, out=result)
