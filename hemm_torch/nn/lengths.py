"""Euclidean norms, normalization and cosine similarity, with which embedding models end."""

from typing import Any

import torch
import torch.nn.functional as F

from hemm_torch.core import UnsupportedError
from hemm_torch.tensor import implements
from hemm_torch.tensor.statistics import spread

# A calibrated range keeps well clear of zero, so a floor this low under a length never takes effect.
_LARGEST_EPS = 1e-6


def _squared_length(x: Any, dim: Any, keepdim: bool, order: Any = 2, eps: float = 0) -> Any:
    if order not in (2, "fro") or eps > _LARGEST_EPS:
        raise UnsupportedError(f"a norm of an encrypted tensor is Euclidean, with an eps of at most {_LARGEST_EPS:g}")
    return x.square().sum(dim, keepdim)


@implements("norm")
def _norm(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None) -> Any:
    if out is not None:
        raise UnsupportedError("norm on an encrypted tensor takes no out")
    return _squared_length(input, dim, keepdim, p).sqrt().to(dtype or input.dtype)


@implements(torch.linalg.vector_norm)
def _vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:  # noqa: A002
    return _norm(x, ord, dim, keepdim)


@implements(F.normalize)
def _normalize(input: Any, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Any:
    if out is not None:
        raise UnsupportedError("normalize on an encrypted tensor takes no out")
    return input * spread(_squared_length(input, dim, True, p, eps), input).rsqrt()


@implements(F.cosine_similarity)
def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    shape = torch.broadcast_shapes(x1.shape, x2.shape)
    first, second = (x.expand(shape) for x in (x1, x2))
    return (F.normalize(first, dim=dim, eps=eps) * F.normalize(second, dim=dim, eps=eps)).sum(dim)


@implements(torch.cdist)
def _cdist(x1: Any, x2: Any, p: float = 2, compute_mode: Any = None) -> Any:
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    return differences.abs().sum(-1) if p == 1 else _norm(differences, p, -1)
