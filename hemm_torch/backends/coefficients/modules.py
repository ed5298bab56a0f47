"""Converts between an RLWE ciphertext that interleaves `rank` short rows and one MLWE ciphertext for each row.

An MLWE ciphertext has a `b` of N/rank coefficients and an `a` of N, and its message is `b + (a·s)[::rank]`.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hemm_torch.backends.coefficients.basis import contiguous, padded
from hemm_torch.backends.coefficients.ciphertext import Ciphertext
from hemm_torch.backends.coefficients.keys import by_row, switch


def mod_decomp(x: Ciphertext, rank: int) -> Ciphertext:
    """Separates the rows without a key. Row `j` lies in the coefficients `j::rank`, which X^-j moves to `::rank`."""
    limbs, groups, blocks, degree = x.b.shape
    b = x.b.reshape(limbs, groups, blocks, -1, rank).transpose(0, 1, 4, 2, 3)
    shifts = sliding_window_view(np.concatenate([x.a, -x.a[..., : rank - 1]], axis=-1), degree, axis=-1)
    parts = [contiguous(part).reshape(limbs, groups * rank, blocks, -1) for part in (b, shifts.swapaxes(2, 3))]
    return Ciphertext(x.basis, parts[0], parts[1])


def mod_pack(key: Ciphertext, x: Ciphertext) -> Ciphertext:
    """Interleaves the rows again. Part `i` of each `a` multiplies part `i` of the secret, which the key switches."""
    (limbs, _, blocks, degree), width = x.a.shape, x.b.shape[-1]
    rank = degree // width
    b = padded(x.b, 1, rank).reshape(limbs, -1, rank, blocks, width).transpose(0, 1, 3, 4, 2)
    parts = padded(x.a, 1, rank).reshape(limbs, -1, rank, blocks, width, rank).transpose(0, 1, 3, 5, 4, 2)
    result = switch(by_row(key), contiguous(parts).reshape(limbs, -1, blocks, rank, degree))
    x.basis.add(result.b, contiguous(b).reshape(result.b.shape))
    return result
