"""Layers that are expressed through others: batch norm and dropout in eval mode, and group and instance norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hemm_torch.core import UnsupportedError
from hemm_torch.nn.registry import EncLayer
from hemm_torch.tensor import implements


class EncBatchNorm1d(EncLayer, nn.BatchNorm1d, twin=nn.BatchNorm1d):
    """Computes `nn.BatchNorm1d` in eval mode. `convert` folds it into a neighbouring layer."""


class EncBatchNorm2d(EncLayer, nn.BatchNorm2d, twin=nn.BatchNorm2d):
    """Computes `nn.BatchNorm2d` in eval mode. `convert` folds it into a neighbouring layer."""


@implements(F.batch_norm)
def _batch_norm(
    input: Any,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if running_mean is None or running_var is None:
        raise UnsupportedError("batch norm needs running statistics: train it with track_running_stats=True")
    if training:
        raise UnsupportedError("batch norm is in training mode: call eval() on the model first")
    factor = torch.rsqrt(running_var.double() + eps) * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - running_mean * factor
    shape = (-1, *[1] * (input.ndim - 2))
    return input.derived(input.contents.scale(factor.reshape(shape)).shift(offset.reshape(shape)))


@implements(F.group_norm)
def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    groups = input.reshape(input.shape[0], num_groups, -1)
    result, shape = F.layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape), (-1, *[1] * (input.ndim - 2))
    result = result if weight is None else result * weight.reshape(shape)
    return result if bias is None else result + bias.reshape(shape)


@implements(F.instance_norm)
def _instance_norm(
    input: Any,
    running_mean: torch.Tensor | None = None,
    running_var: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if use_input_stats and running_mean is None:
        return _group_norm(input, input.shape[1], weight, bias, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, use_input_stats, eps=eps)


@implements(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p > 0:
        raise UnsupportedError("dropout is in training mode: call eval() on the model first")
    return input


# An exported program has these forms, whose arguments come in another order.
@implements(torch.batch_norm)
def _native_batch_norm(input: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    return _batch_norm(input, mean, variance, weight, bias, *options[:3])


implements(torch.group_norm)(lambda input, *options: _group_norm(input, *options[:4]))
implements(torch.dropout, torch.feature_dropout)(lambda input, p, train: _dropout(input, p, train))
