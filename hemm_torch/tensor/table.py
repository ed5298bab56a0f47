"""The table of torch functions that encrypted tensors take."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hemm_torch.core import HemmError, UnsupportedError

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
    return str(getattr(function, "__name__", function))


def is_in_place(function: Callable[..., Any]) -> bool:
    return name_of(function).endswith("_") and not name_of(function).endswith("__")


def call_handler(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the handler of `function`. For an in-place function it runs that of the out-of-place form."""
    name = name_of(function)
    handler = _HANDLERS.get(getattr(torch.Tensor, name[:-1], function) if is_in_place(function) else function)
    if handler is None:
        raise UnsupportedError(f"{name} is not supported on encrypted tensors")
    try:
        inspect.signature(handler).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"{name} on encrypted tensors does not take these arguments ({error})") from None
    try:
        return handler(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError) as error:
        raise HemmError(f"{name}: {error}") from error
