"""Means and variances at the least depth, on encrypted and plain tensors alike."""

import math
from collections.abc import Sequence
from typing import Any

from hemm_torch.core import HemmError
from hemm_torch.tensor import view
from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.table import implements

# Up to this many elements, a sum and its broadcast are one small matrix, in one level.
SMALL_GROUP = 64


def spread(reduced: Any, x: Any) -> Any:
    """Prepares a reduction of `x` for use with `x`. A small group's is broadcast at once, to save a level later."""
    if isinstance(x, Operand) and x.numel() <= SMALL_GROUP * reduced.numel():
        return reduced.derived(view.placed_like(reduced.contents, x.contents))
    return reduced


def _variance(
    input: Any,
    dim: int | Sequence[int] | bool | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    mean = input.mean(dim, keepdim)
    count = math.prod(input.shape) // math.prod(mean.shape)
    freedom = count - ((unbiased is not False) if correction is None else correction)
    if freedom <= 0:
        raise HemmError(f"The variance of {count} element(s) has no degrees of freedom. Lower the correction.")
    # Unlike the mean of squared deviations, this needs no broadcast and so takes two levels.
    variance = input.square().mean(dim, keepdim) - mean.square()
    return variance if freedom == count else variance * (count / freedom)


implements("var")(_variance)
implements("std")(lambda *args, **kwargs: _variance(*args, **kwargs).sqrt())
