"""Properties that the planner works out once, and that a file then stores."""

from functools import cached_property
from typing import Any, TypeVar

_T = TypeVar("_T")

decided = cached_property
"""Marks a choice of the planner. A loaded model gets its value from the file, and never runs the property's code."""


def with_decisions(target: _T, **values: Any) -> _T:
    """Gives `target` these values for its `decided` properties, and returns it."""
    vars(target).update(values)
    return target
