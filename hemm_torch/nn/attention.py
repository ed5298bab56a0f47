"""Scaled dot-product attention, and the layer for its two products."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from hemm_torch.core import HemmError
from hemm_torch.kernels.matmul.registry import check_name
from hemm_torch.nn.softmax import masked_softmax
from hemm_torch.tensor import Operand, Variable, implements, matmul


class EncAttentionMatMul(nn.Module):
    """Computes `a @ b` for two encrypted tensors of shapes `(..., n, m)` and `(..., m, p)`.

    Attention calls it as `layer(q, k.mT)` and `layer(weights, v)`. `algorithm` forces a name from `hemm.algorithms()`.
    """

    def __init__(self, algorithm: str | None = None) -> None:
        super().__init__()
        check_name(algorithm)
        self.algorithm = algorithm

    def forward(self, a: Any, b: Any) -> Any:
        return matmul(a, b, self.algorithm)

    def extra_repr(self) -> str:
        return "" if self.algorithm is None else f"algorithm={self.algorithm!r}"


class Steps(NamedTuple):
    """The functions for the three parts of attention. A layer gives its own modules, so that the plan names them."""

    scores: Callable[[Any, Any], Any] = operator.matmul
    softmax: Callable[[Any, Any], Any] = lambda scores, keep: masked_softmax(scores, -1, keep)
    context: Callable[[Any, Any], Any] = operator.matmul


def causal_mask(queries: int, keys: int) -> torch.Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril()


def attention_weights(query: Any, key: Any, masks: Sequence[Any], scale: float | None, steps: Steps) -> Any:
    """Returns the weights `(..., queries, keys)` for a `query` `(..., queries, size)` and a `key` `(..., keys, size)`.

    A boolean mask is true where a score counts, and any other mask is added. A row that keeps no score gives zeros.
    """
    if any(isinstance(mask, Operand) and not mask.contents.store.is_traced for mask in masks):
        raise HemmError(
            "Attention takes an encrypted mask only inside hemm.convert: here a boolean one cannot be told from one "
            "to add. Convert the layer, or give the mask to hemm.nn.EncSoftmax."
        )
    keeps = [mask for mask in masks if mask.dtype == torch.bool]
    terms = [mask for mask in masks if mask.dtype != torch.bool]
    if wrong := [term.dtype for term in terms if not term.dtype.is_floating_point]:
        raise HemmError(f"An attention mask is boolean or floating-point, not {wrong[0]}. Call bool() on it.")
    scores = steps.scores(query, key.mT) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    # Softmax alone weighs a row of -inf evenly. With these masks it gives zeros, as attention does.
    plain = [term for term in terms if not isinstance(term, Operand)]
    keeps += [term > -torch.inf for term in plain if isinstance(term, Variable) or term.isneginf().any()]
    return steps.softmax(reduce(operator.add, terms, scores), reduce(operator.mul, keeps) if keeps else None)


@implements(F.scaled_dot_product_attention)
def _scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    masks = [] if attn_mask is None else [attn_mask]
    if is_causal:
        masks.append(causal_mask(query.shape[-2], key.shape[-2]))
    return F.dropout(attention_weights(query, key, masks, scale, Steps()), dropout_p) @ value
