"""Lets one observer, such as MLflow's autolog, watch the calls that users make."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(repr=False)
class Call:
    stage: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None


Observer: TypeAlias = Callable[[Call], AbstractContextManager[object]]
"""Returns a context manager for the call to run in. It may change `kwargs` on entry, and read `result` on exit."""

_observer: Observer | None = None
_within_call = ContextVar("within_call", default=False)


def set_observer(observer: Observer | None) -> None:
    global _observer
    _observer = observer


def observed(stage: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a function so that the observer sees its calls, except those made inside another observed function."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if (observer := _observer) is None or _within_call.get():
                return function(*args, **kwargs)
            call, token = Call(stage, args, kwargs), _within_call.set(True)
            try:
                with observer(call):
                    call.result = result = function(*args, **kwargs)
            finally:
                _within_call.reset(token)
            return result

        return wrapper

    return decorate
