"""The less common activations. They have no layer of their own, so only `convert` can find their range."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from hemm_torch.approx.activation import Activation
from hemm_torch.core import UnsupportedError
from hemm_torch.nn.activation import activate
from hemm_torch.tensor import Operand, Variable, implements, name_of

aten = torch.ops.aten

_AS_ONE_SERIES = (
    *(F.elu, F.selu, F.celu, F.softplus, F.logsigmoid, F.mish, F.softsign, F.tanhshrink),
    *(F.hardtanh, F.relu6, F.hardswish, F.hardsigmoid),
    *(aten.elu, aten.selu, aten.celu, aten.mish, aten.silu, aten.hardtanh, aten.hardswish, aten.hardsigmoid),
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
def _logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    """Reduces in pairs, since a sum of exponentials spans a wider range than a polynomial for its logarithm could."""
    dims = [dim] if isinstance(dim, int) else list(dim)
    shape = input.contents.index.amax(dims, keepdim).shape
    x = input.reshape(input.shape or (1,)).movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    while half := x.shape[-1] // 2:
        merged = _logaddexp(x[..., :half], x[..., half : 2 * half])
        x = torch.cat([merged, x[..., -1:]], -1) if x.shape[-1] % 2 else merged
    return x.reshape(shape)


@implements("log_softmax", F.log_softmax)
def _log_softmax(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Any:
    if dim is None:
        raise UnsupportedError("log_softmax on an encrypted tensor needs its dim")
    return (input - _logsumexp(input, dim, keepdim=True)).to(dtype or input.dtype)


@implements(F.threshold, torch.threshold)
def _threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Any:
    # Without a jump it needs no comparison, and so flags no row.
    result = (input - value).relu() + value if value == threshold else torch.where(input > threshold, input, value)
    return input.overwrite(result) if inplace else result


@implements(F.softshrink)
def _softshrink(input: Any, lambd: float = 0.5) -> Any:
    return (input - lambd).relu() - (-input - lambd).relu()


@implements("hardshrink")
def _hardshrink(input: Any, lambd: float = 0.5) -> Any:
    return input * ((input > lambd).float() + (input < -lambd).float())


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:  # noqa: A002
    if all(isinstance(bound, int | float | None) for bound in (min, max)):
        return _series(torch.clamp, input, min, max)
    raised = input if min is None else torch.maximum(input, min)
    return raised if max is None else torch.minimum(raised, max)


implements("clamp", "clip", "clamp_min")(_clamp)
implements("clamp_max")(lambda input, max: _clamp(input, None, max))  # noqa: A006
implements("abs", "absolute")(partial(_leaky, slope=-1))
implements("log1p")(lambda input: (input + 1).log())
implements("log2")(lambda input: input.log() / math.log(2))
implements("log10")(lambda input: input.log() / math.log(10))
implements(aten._softmax)(lambda input, dim, half_to_float: input.softmax(dim))
implements(aten._log_softmax)(lambda input, dim, half_to_float: input.log_softmax(dim))
implements(aten.leaky_relu)(_leaky_relu)
for _function in _AS_ONE_SERIES:
    implements(_function)(partial(_series, _function))
for _name in ("sin", "cos", "sinh", "cosh", "atan", "asinh", "erfc", "expm1", "exp2", "sinc"):
    implements(_name)(partial(_series, getattr(torch, _name)))
