"""Converts between an RLWE ciphertext that interleaves `rank` short rows and one MLWE ciphertext for each row.

An MLWE ciphertext has a `b` of N/rank coefficients and an `a` of N, and its message is `b + (a·s)[::rank]`. That is
`b + Σ a[i::rank]·(X^i·s)[::rank]` in the subring, so part `i` of `a` multiplies part `i` of the secret.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hemm_torch.backends.coefficients.basis import Basis, contiguous, padded
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.gemm import Gemm
from hemm_torch.backends.coefficients.keys import by_row, in_coefficients, in_ntt_domain, switch
from hemm_torch.core import Floats


def separated(b: Floats, rank: int) -> Floats:
    """Turns `(limbs, groups, blocks, N)` into `(limbs, groups · rank, blocks, N / rank)`, with a row for each row."""
    limbs, groups, blocks, _ = b.shape
    rows = contiguous(b.reshape(limbs, groups, blocks, -1, rank).transpose(0, 1, 4, 2, 3))
    return rows.reshape(limbs, groups * rank, blocks, -1)


def mod_decomp(x: Ciphertext, rank: int) -> Ciphertext:
    """Separates the rows without a key. Row `j` lies in the coefficients `j::rank`, which X^-j moves to `::rank`."""
    limbs, groups, blocks, degree = x.b.shape
    shifts = sliding_window_view(np.concatenate([x.a, -x.a[..., : rank - 1]], axis=-1), degree, axis=-1)
    a = contiguous(shifts.swapaxes(2, 3)).reshape(limbs, groups * rank, blocks, degree)
    return Ciphertext(x.basis, separated(x.b, rank), a)


def mod_pack(key: Ciphertext, x: Ciphertext) -> Ciphertext:
    """Interleaves the rows again, with a key for the parts of their secret.

    Rows that share one `a` have many secrets instead, and take the key from `structured_packing_key`.
    """
    (limbs, _, blocks, degree), width = x.a.shape, x.b.shape[-1]
    rank = degree // width
    b = padded(x.b, 1, rank).reshape(limbs, -1, rank, blocks, width).transpose(0, 1, 3, 4, 2)
    parts = padded(x.a, 1, rank).reshape(limbs, -1, rank, blocks, width, rank).transpose(0, 1, 3, 5, 4, 2)
    result = switch(by_row(key), contiguous(parts).reshape(limbs, -1, blocks, rank, degree))
    x.basis.add(result.b, contiguous(b).reshape(result.b.shape))
    return result


def structured_packing_key(gemm: Gemm, key: Ciphertext, weights: Floats, rank: int) -> Ciphertext:
    """Returns the key that packs the product of structured-A MLWE rows with `(outputs, rows)` weights.

    `key` is for the parts of each polynomial's secret s. Part `i` of row j's secret X^-j·s is part `i - j` of s, and
    the weights combine those. The result has a row for each `rank` outputs, whose secrets it interleaves.
    """
    basis, degree = key.basis, key.basis.degree

    def combined(part: Floats) -> Floats:
        limbs, groups, terms, _ = part.shape
        parts = part.reshape(limbs, groups, -1, rank, degree).swapaxes(2, 3)
        # These are the parts from `rank - 1` down to `1 - rank`.
        falling = np.flip(np.concatenate([_shifted(parts[:, :, 1:], -rank), parts], axis=2), axis=2)
        windows = (
            falling[:, :, rank - 1 - i :][:, :, :rank].reshape(limbs, groups * rank, -1, degree) for i in range(rank)
        )
        products = (gemm(basis, weights, rows[:, : weights.shape[1]]) for rows in windows)
        return np.stack([_summed_at_offsets(basis, x, rank) for x in products], axis=3).reshape(
            limbs, -1, terms, degree
        )

    return in_ntt_domain(in_coefficients(key).map(combined))


def _summed_at_offsets(basis: Basis, rows: Floats, rank: int) -> Floats:
    """Returns `Σ X^j · rows[j]` for each `rank` rows of `(limbs, rows, ..., N)`."""
    total = rows[:, ::rank].copy()
    for offset in range(1, min(rank, rows.shape[1])):
        own = _shifted(rows[:, offset::rank], offset)
        basis.add(total[:, : own.shape[1]], own)
    return total


def _shifted(polynomials: Floats, power: int) -> Floats:
    """Multiplies by X^power, where `power` lies between -N and N."""
    low, high = polynomials[..., :-power], polynomials[..., -power:]
    return np.concatenate([-high, low] if power > 0 else [high, -low], axis=-1)
