"""The table of torch functions that encrypted tensors take."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
_HANDLERS: dict[Callable[..., Any], Callable[..., Any]] = {}


def implements(*functions: Callable[..., Any] | str) -> Callable[[_F], _F]:
    """Registers a handler. A name stands for both `torch.<name>` and `Tensor.<name>`, where they exist."""

    def register(handler: _F) -> _F:
        for function in functions:
            if isinstance(function, str):
                named = (getattr(owner, function, None) for owner in (torch, torch.Tensor))
                _HANDLERS.update(dict.fromkeys(filter(callable, named), handler))
            else:
                _HANDLERS[function] = handler
        return handler

    return register


def name_of(function: Callable[..., Any]) -> str:
    """Returns the name of a function, or that of an ATen operator without its overload."""
    return str(getattr(getattr(function, "overloadpacket", function), "__name__", function))


def is_in_place(function: Callable[..., Any]) -> bool:
    name = name_of(function)
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def handler_of(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """Returns the handler of a function, or for one that works in place, that of the form which does not.

    An ATen operator takes the same arguments as the built-in function of its name, and so shares the handler of that.
    """
    name = name_of(function)[:-1] if is_in_place(function) else name_of(function)
    if function in _HANDLERS or not (is_in_place(function) or getattr(function, "namespace", None) == "aten"):
        return _HANDLERS.get(function)
    named = (getattr(owner, name, None) for owner in (torch.ops.aten, torch.Tensor, torch, torch._C._nn))
    return next((_HANDLERS[own] for own in named if callable(own) and own in _HANDLERS), None)
