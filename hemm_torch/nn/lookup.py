"""Lookups by encrypted whole numbers. A client prepares those of its own inputs; these are for the server's results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from hemm_torch.core import UnsupportedError
from hemm_torch.nn.ranking import if_exactly_one
from hemm_torch.tensor import Operand, checked_constant, implements


def require_classes(count: int) -> int:
    if count < 1:
        raise UnsupportedError("one_hot needs num_classes, since the largest number is encrypted")
    return count


def with_max_norm(weight: Any, max_norm: float | None, norm_type: float) -> torch.Tensor:
    """Returns a table with its rows shortened as PyTorch does when it looks them up."""
    if isinstance(weight, Operand):
        raise UnsupportedError("a lookup by an encrypted index needs a table in the clear")
    table = checked_constant(weight)
    return table if max_norm is None else table.renorm(norm_type, 0, max_norm)


def bag_of(
    embedding: Callable[..., Any],
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Computes `F.embedding_bag` for `(bags, length)` indices, given a function that looks each of them up."""
    if input.ndim != 2:
        raise UnsupportedError("embedding_bag takes no offsets here: give a row for each bag, filled with padding_idx")
    rows = embedding(input, weight, None, max_norm, norm_type)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[..., None]
    if padding_idx is None:
        return {"sum": rows.sum, "mean": rows.mean, "max": rows.amax}[mode](1)
    kept = (input != padding_idx % len(weight)).to(rows.dtype)[..., None]
    if mode == "max":
        least = float(weight.detach().min())
        return (rows * kept + least * (1 - kept)).amax(1) * kept.amax(1)
    return (rows * (kept if mode == "sum" else kept / kept.sum(1, keepdim=True).clamp(min=1))).sum(1)


@implements(F.one_hot)
def _one_hot(tensor: Any, num_classes: int = -1) -> Any:
    tensor.contents.store.prefer_client(floats=False)
    matches = (tensor[..., None] == torch.arange(require_classes(num_classes))).long()
    return (matches * if_exactly_one(matches)[..., None]).relabelled(torch.int64)


@implements(F.embedding)
def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, norm_type: float = 2, *_: Any, **__: Any
) -> Any:
    table = with_max_norm(weight, max_norm, norm_type)
    return _one_hot(input, len(table)).to(table.dtype) @ table


implements(F.embedding_bag)(partial(bag_of, _embedding))
