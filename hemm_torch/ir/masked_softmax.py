"""What a softmax with a mask computes."""

from typing import Any, NamedTuple

import torch


class Mask(NamedTuple):
    """The softmax is `exp(scores) · keep + fallback`, normalized, times `shown`. `None` leaves a part out."""

    keep: Any = None
    fallback: Any = None
    """The weights of the rows that keep nothing. They add up to 1 there, and are 0 elsewhere."""
    shown: Any = None


def exact_softmax(scores: torch.Tensor, mask: Mask) -> Any:
    """Computes the masked softmax along the last dimension, which the polynomials of a softmax approximate."""
    if mask.keep is None:
        return scores.softmax(-1)
    keep = mask.keep > 0.5
    alive = keep.any(-1, keepdim=True)
    weights = scores.masked_fill(~keep, -torch.inf).masked_fill(~alive, 0).softmax(-1)
    return masked(masked(weights, alive, mask.fallback), mask.shown)


def masked(x: Any, factor: Any, addend: Any = None) -> Any:
    x = x if factor is None else x * factor
    return x if addend is None else x + addend
