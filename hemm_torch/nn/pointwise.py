"""The less common activations. They have no layer of their own, so only `convert` can find their range."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from hemm_torch.approx.activation import Activation
from hemm_torch.core import UnsupportedError
from hemm_torch.nn.activation import activate
from hemm_torch.tensor import Operand, Variable, implements, name_of

_AS_ONE_SERIES = (
    *(F.elu, F.selu, F.celu, F.softplus, F.logsigmoid, F.mish, F.softsign, F.tanhshrink),
    *(F.hardtanh, F.relu6, F.hardswish, F.hardsigmoid),
)


def _series(function: Callable[..., torch.Tensor], input: Operand, *args: Any, **options: Any) -> Any:
    inplace = options.pop("inplace", False)
    if not all(isinstance(x, int | float | None) for x in (*args, *options.values())):
        raise UnsupportedError(f"{name_of(function)} on an encrypted tensor takes only numbers besides")
    return activate(input, Activation(name_of(function), partial(_called, function, args, options)), inplace)


def _called(function: Callable[..., torch.Tensor], args: Any, options: Any, x: torch.Tensor) -> torch.Tensor:
    return function(x, *args, **options)


def _leaky(input: Any, slope: Any) -> Any:
    """Computes a leaky ReLU through a ReLU, whose composite polynomials are more precise than any single series."""
    return slope * input + (1 - slope) * input.relu()


@implements(F.leaky_relu)
def _leaky_relu(input: Operand, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    result = _leaky(input, negative_slope)
    return input.overwrite(result) if inplace else result


@implements("prelu")
def _prelu(input: Any, weight: Any) -> Any:
    if isinstance(weight, Operand | Variable):
        raise UnsupportedError("prelu needs constant slopes")
    return _leaky(input, weight.reshape(-1, *[1] * (input.ndim - 2)) if weight.numel() > 1 else float(weight.detach()))


@implements(F.glu)
def _glu(input: Any, dim: int = -1) -> Any:
    values, gates = input.unflatten(dim, (2, -1)).unbind(dim % input.ndim)
    return values * gates.sigmoid()


@implements("logaddexp")
def _logaddexp(input: Any, other: Any) -> Any:
    return other + F.softplus(input - other)


@implements("logsumexp")
def _logsumexp(input: Any, dim: int, keepdim: bool = False) -> Any:
    """Reduces in pairs, since a sum of exponentials spans a wider range than a polynomial for its logarithm could."""
    if not isinstance(dim, int):
        raise UnsupportedError("logsumexp on an encrypted tensor takes one dimension at a time")
    x = input.movedim(dim, -1)
    while half := x.shape[-1] // 2:
        merged = _logaddexp(x[..., :half], x[..., half : 2 * half])
        x = torch.cat([merged, x[..., -1:]], -1) if x.shape[-1] % 2 else merged
    return x.movedim(-1, dim) if keepdim else x.squeeze(-1)


@implements("log_softmax", F.log_softmax)
def _log_softmax(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Any:
    if dim is None:
        raise UnsupportedError("log_softmax on an encrypted tensor needs its dim")
    return (input - _logsumexp(input, dim, keepdim=True)).to(dtype or input.dtype)


implements("abs", "absolute")(partial(_leaky, slope=-1))
implements("log1p")(lambda input: (input + 1).log())
for _function in _AS_ONE_SERIES:
    implements(_function)(partial(_series, _function))
for _name in ("sin", "cos", "clamp", "clip", "clamp_min", "clamp_max"):
    implements(_name)(partial(_series, getattr(torch, _name)))
