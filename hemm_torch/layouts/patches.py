"""An input layout that repeats features, so that a convolution needs few rotations (im2col)."""

import numpy as np

from hemm_torch.core import Indices, Matrix
from hemm_torch.layouts.tiling import power_of_two_above

# The client's work and upload grow with the repeats.
_MAX_GROWTH = 16


def unroll(weights: Matrix) -> tuple[Indices, int] | None:
    """Returns the features for the client to lay out and the number of windows, or `None` if nothing is gained.

    Outputs that are `windows` apart must read the same inputs. Only the pattern of `weights` is used, not their values.
    """
    height, width = weights.shape
    taps = int(np.diff(weights.starts).max(initial=1))
    for windows in (2**bit for bit in range(power_of_two_above(height).bit_length())):
        if taps * windows > _MAX_GROWTH * width:
            return None
        sources, places = np.zeros(taps * windows, dtype=np.int64), patch_places(weights, windows)
        sources[places] = weights.columns
        if np.array_equal(sources[places], weights.columns):
            break
    # Features that no output reads are kept too, so that the tensor still decrypts whole.
    return (np.r_[sources, np.setdiff1d(np.arange(width), sources)], windows) if windows > 1 else None


def patch_places(weights: Matrix, windows: int) -> Indices:
    """Returns the place that each entry reads: the k-th input of output i lies at `k * windows + i % windows`."""
    return (np.arange(len(weights.rows)) - weights.starts[weights.rows]) * windows + weights.rows % windows
