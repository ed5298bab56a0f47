"""Positions by rank: `argmax`, `topk` and sorting. Every pair of values is compared at once, in a fixed depth."""

from functools import partial
from typing import Any

import numpy as np
import torch

from hemm_torch.approx.activation import Activation
from hemm_torch.approx.step import Decision
from hemm_torch.core import Matrix, UnsupportedError
from hemm_torch.ir.weights import Sparse
from hemm_torch.nn.activation import activate
from hemm_torch.tensor import implements
from hemm_torch.tensor.comparisons import BETWEEN_WHOLE_NUMBERS, step

_MOST_VALUES = 2048
# Of equal values the first wins, as in PyTorch. Only the exact graph can tell, and a row with such a tie is flagged.
_HEAD_START = 1e-30
_ONLY_ONE = Activation("A ranking", torch.reciprocal, (0.75, 1.25), 2, singular=True, reach=1.5, flags_ties=True)


def if_exactly_one(one_hots: Any) -> Any:
    """Returns 1 for each one-hot vector along the last dimension. A row with none or several is flagged."""
    return activate(one_hots.sum(-1).float(), _ONLY_ONE)


def _ranked(input: Any, count: int, dim: int, largest: bool) -> tuple[Any, Any]:
    """Returns the first `count` values along `dim`, from the largest or the smallest on, and their positions."""
    x = input.reshape(input.shape or (1,)).movedim(dim, -1)
    if (length := x.shape[-1]) == 1:
        return input.clone(), (input * 0).relabelled(torch.int64)
    if length > _MOST_VALUES:
        raise UnsupportedError(f"ranking compares all pairs, and so takes at most {_MOST_VALUES:,} values")
    own = np.tile(np.arange(length), length - 1)
    others, signs = (own + np.arange(1, length).repeat(length)) % length, np.tile([1.0, -1.0], len(own))
    pairs = Matrix.from_entries((len(own), length), np.arange(len(own)).repeat(2), np.c_[others, own].ravel(), signs)
    leads = x.derived(x.contents.transform(Sparse(pairs.scaled(1 if largest else -1)), 1, (length - 1, length)))
    # A rank counts the values that are not clearly behind, so a close pair leaves the better rank empty.
    head_starts = torch.from_numpy(_HEAD_START * (others < own)).reshape(length - 1, length)
    ranks = step(leads + head_starts, Decision(flags=False)).sum(-2, keepdim=True)
    reached = step(torch.arange(count)[:, None] + 0.5 - ranks, BETWEEN_WHOLE_NUMBERS)
    one_hots = reached.diff(dim=-2, prepend=torch.zeros_like(reached[..., :1, :])) if count > 1 else reached
    checks = if_exactly_one(one_hots)
    values, positions = ((one_hots * y).sum(-1) * checks for y in (x.unsqueeze(-2), torch.arange(length)))
    return values.movedim(-1, dim).relabelled(input.dtype), positions.movedim(-1, dim).relabelled(torch.int64)


def _position(largest: bool, input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    shape = input.contents.index.argmax(dim, keepdim).shape
    return _ranked(input.flatten() if dim is None else input, 1, dim or 0, largest)[1].reshape(shape)


implements("argmax")(partial(_position, True))
implements("argmin")(partial(_position, False))


@implements("topk")
def _topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:  # noqa: A002
    # PyTorch checks the arguments.
    input.aliased(input.contents.index.topk(k, dim).values)
    return torch.return_types.topk(_ranked(input, k, dim, largest))


@implements("sort")
def _sort(input: Any, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return torch.return_types.sort(_ranked(input, input.shape[dim] if input.ndim else 1, dim, descending))


implements("argsort")(lambda *args, **kwargs: _sort(*args, **kwargs).indices)
