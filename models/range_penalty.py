"""A regularizer that keeps an encoder layer's activations in narrow ranges, where low-degree polynomials suffice."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LARGEST_SCORE = 2.0
LARGEST_LOG_VARIANCE = 0.2
LARGEST_GELU_INPUT = 3.0
STRENGTH = 1.0


class RangePenalty:
    """Watches each `nn.TransformerEncoderLayer` of a network. Without one, the penalty is zero."""

    def __init__(self, net: nn.Module) -> None:
        self._terms: list[Tensor] = []
        for layer in net.modules():
            if isinstance(layer, nn.TransformerEncoderLayer):
                layer.self_attn.register_forward_hook(self._watch_scores)
                layer.norm1.register_forward_hook(self._watch_variances)
                layer.norm2.register_forward_hook(self._watch_variances)
                layer.linear1.register_forward_hook(self._watch_gelu_inputs)

    def collect(self) -> Tensor:
        """The penalty of the forward passes since the last call."""
        terms, self._terms = self._terms, []
        return STRENGTH * sum(terms, torch.zeros(()))

    def _watch_scores(self, attention: nn.MultiheadAttention, inputs: tuple[Tensor, ...], _: Any) -> None:
        projected = F.linear(inputs[0], attention.in_proj_weight, attention.in_proj_bias)
        queries, keys, _ = projected.unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        self._limit(queries @ keys.mT / attention.head_dim**0.5, LARGEST_SCORE)

    def _watch_variances(self, _: nn.Module, inputs: tuple[Tensor, ...], __: Tensor) -> None:
        self._limit(inputs[0].var(-1, correction=0).log(), LARGEST_LOG_VARIANCE)

    def _watch_gelu_inputs(self, _: nn.Module, __: tuple[Tensor, ...], output: Tensor) -> None:
        self._limit(output, LARGEST_GELU_INPUT)

    def _limit(self, values: Tensor, largest: float) -> None:
        # A polynomial has to cover the extremes, so those count and not the mean.
        self._terms.append(F.relu(values.abs().flatten(1).amax(1) - largest).square().mean())
