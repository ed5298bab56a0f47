"""Lets one observer, such as MLflow's autolog, watch the calls that users make."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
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
    offers: list[Callable[[], dict[str, float]]] = field(default_factory=list)
    """Each works out figures of the call, which take too long to work out when nobody looks."""


Observer: TypeAlias = Callable[[Call], AbstractContextManager[object]]
"""Returns a context manager for the call to run in. It may change `kwargs` on entry, and read `result` on exit."""

_observer: Observer | None = None
_running: ContextVar[Call | None] = ContextVar("running", default=None)


def set_observer(observer: Observer | None) -> None:
    global _observer
    _observer = observer


def offer(figures: Callable[[], dict[str, float]]) -> None:
    """Lets the observer of the running call, if there is one, work out these figures."""
    if call := _running.get():
        call.offers.append(figures)


def observed(stage: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a function so that the observer sees its calls, except those made inside another observed function."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if (observer := _observer) is None or _running.get():
                return function(*args, **kwargs)
            token = _running.set(call := Call(stage, args, kwargs))
            try:
                with observer(call):
                    call.result = result = function(*args, **kwargs)
            finally:
                _running.reset(token)
            return result

        return wrapper

    return decorate
