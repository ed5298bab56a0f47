"""The fully connected layer."""

from typing import Any

import torch.nn.functional as F
from torch import nn

from hemm_torch.nn.registry import EncLayer
from hemm_torch.tensor import implements


class EncLinear(EncLayer, nn.Linear, twin=nn.Linear):
    """Computes `nn.Linear` on an encrypted tensor of shape `(..., in_features)`, which takes one level."""


@implements(F.linear)
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = input @ weight.t()
    return product if bias is None else product + bias


@implements(F.bilinear)
def _bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Any:
    halves = F.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    product = (halves * input1.unsqueeze(-2)).sum(-1)
    return product if bias is None else product + bias
