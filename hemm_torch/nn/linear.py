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
