"""An input layout that repeats features, so that a convolution needs few rotations (im2col)."""

import numpy as np

from hemm_torch.core.sparse import Indices, Matrix
from hemm_torch.layouts.tiling import power_of_two_above

# The client's work and upload grow with the repeats.
_MAX_GROWTH = 16


def unroll(weights: Matrix) -> tuple[Indices, Indices] | None:
    """The features for the client to lay out, and the place that each weight reads; `None` if nothing is gained.

    If outputs `windows` apart read the same inputs, the k-th input of output i goes to `k * windows + i % windows`.
    Only the pattern of `weights` is used, never their values.
    """
    height, width = weights.shape
    ranks = np.arange(len(weights.rows)) - weights.starts[weights.rows]
    taps = int(ranks.max(initial=0)) + 1
    for windows in (2**bit for bit in range(power_of_two_above(height).bit_length())):
        if taps * windows > _MAX_GROWTH * width:
            return None
        places = ranks * windows + weights.rows % windows
        sources = np.zeros(taps * windows, dtype=np.int64)
        sources[places] = weights.columns
        if np.array_equal(sources[places], weights.columns):
            break
    if windows == 1:
        return None
    # Features that no output reads are kept too, so that the tensor still decrypts whole.
    return np.r_[sources, np.setdiff1d(np.arange(width), sources)], places
