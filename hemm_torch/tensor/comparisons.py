"""Comparisons, whose results are encrypted booleans, and the logic on those."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hemm_torch.approx.activation import Activation
from hemm_torch.approx.step import Decision
from hemm_torch.core import UnsupportedError
from hemm_torch.tensor.arithmetic import constant, logical_not, sub
from hemm_torch.tensor.operand import Operand
from hemm_torch.tensor.store import Variable
from hemm_torch.tensor.table import implements

BETWEEN_WHOLE_NUMBERS = Decision(0.5, whole=True)


def step(x: Any, decision: Decision = Decision(), at_zero: float = 0.0) -> Any:  # noqa: B008
    """Returns 1 where `x` is positive, and 0 where it is negative, as a tensor of floats."""
    if not x.contents.store.is_traced:
        raise UnsupportedError(
            "A comparison needs the range of the tensor's value, which is encrypted. Put it in a model, whose ranges "
            "hemm.convert calibrates."
        )
    activation = Activation("A comparison", partial(_heaviside, at_zero), decision=decision)
    return x.derived(x.contents.activate(activation)).relabelled(torch.get_default_dtype())


def _heaviside(at_zero: float, x: torch.Tensor) -> torch.Tensor:
    return torch.heaviside(x, x.new_tensor(at_zero))


def _is_whole(x: Any) -> bool:
    if isinstance(x, Operand | Variable):
        return not x.dtype.is_floating_point
    return bool((constant(x).double() % 1 == 0).all())


def _difference(input: Any, other: Any) -> tuple[Any, bool]:
    """Returns `input - other`, and whether that is a whole number. A client would compare its own ones for free."""
    difference, whole = sub(input, other), _is_whole(input) and _is_whole(other)
    if not any(x.dtype.is_floating_point for x in (input, other) if isinstance(x, Operand)):
        difference.contents.store.prefer_client(floats=False)
    return difference, whole


def _greater(input: Any, other: Any, *, or_equal: bool) -> Any:
    difference, whole = _difference(input, other)
    result = step(difference + (or_equal - 0.5), BETWEEN_WHOLE_NUMBERS) if whole else step(difference, at_zero=or_equal)
    return result.relabelled(torch.bool)


implements("gt", "greater")(lambda input, other: _greater(input, other, or_equal=False))
implements("ge", "greater_equal")(lambda input, other: _greater(input, other, or_equal=True))
implements("lt", "less")(lambda input, other: _greater(other, input, or_equal=False))
implements("le", "less_equal")(lambda input, other: _greater(other, input, or_equal=True))


@implements("eq")
def _equal(input: Any, other: Any) -> Any:
    # Masks are often tested with `== 0`, which takes no comparison for a boolean.
    if isinstance(input, Operand) and input.dtype == torch.bool and isinstance(other, int) and other in (0, 1):
        return input.clone() if other else logical_not(input)
    difference, whole = _difference(input, other)
    if not whole:
        raise UnsupportedError(
            "real numbers carry noise, so their equality cannot be told: test abs(a - b) < tolerance"
        )
    above, below = (step(difference + half, BETWEEN_WHOLE_NUMBERS) for half in (0.5, -0.5))
    return (above - below).relabelled(torch.bool)


implements("ne", "not_equal")(lambda input, other: logical_not(_equal(input, other)))


@implements("sign", "sgn")
def _sign(input: Any) -> Any:
    real = input.dtype.is_floating_point
    return (2 * step(input, at_zero=0.5) - 1 if real else (input > 0).long() - (input < 0).long()).relabelled(
        input.dtype
    )


def _logical(of_numbers: Callable[[Any, Any], Any], bitwise: bool, input: Any, other: Any) -> Any:
    a, b = (x if isinstance(x, Operand) else torch.as_tensor(x) for x in (input, other))
    next(x for x in (a, b) if isinstance(x, Operand)).contents.store.prefer_client(floats=False)
    if bitwise and {a.dtype, b.dtype} != {torch.bool}:
        raise UnsupportedError("bitwise operations take encrypted booleans only")
    return of_numbers(a.bool().float(), b.bool().float()).relabelled(torch.bool)


_LOGIC = {"and": operator.mul, "or": lambda a, b: a + b - a * b, "xor": lambda a, b: a + b - 2 * a * b}
for _name, _function in _LOGIC.items():
    implements(f"logical_{_name}")(partial(_logical, _function, False))
    implements(f"bitwise_{_name}", f"__{_name}__")(partial(_logical, _function, True))


@implements("any")
def _any(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return input.bool().sum(dim, keepdim) > 0


implements("all")(lambda input, dim=None, keepdim=False: ~_any(~input.bool(), dim, keepdim))
