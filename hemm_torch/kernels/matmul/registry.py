"""The algorithms by name."""

from collections.abc import Sequence
from typing import Any, TypeVar

from hemm_torch.core import HemmError
from hemm_torch.kernels.matmul.algorithm import Algorithm

_Class = TypeVar("_Class", bound=type[Algorithm])

_ALGORITHMS: dict[str, type[Algorithm]] = {}


class NotApplicable(HemmError):
    """A forced algorithm does not take this problem."""

    objection = ""

    @staticmethod
    def because(forced: str, objection: str, usable: Sequence[str] = ()) -> "NotApplicable":
        remedy = f"These do: {sorted(usable)}." if usable else "Leave it out."
        error = NotApplicable(f"The {forced!r} algorithm does not apply: {objection}. {remedy}")
        error.objection = objection
        return error

    def at(self, place: str) -> "NotApplicable":
        self.args = (f"{place}: {self}",)
        return self


def register_algorithm(algorithm: _Class) -> _Class:
    """Offers the decorated class to the planner, under its `name`."""
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm) and hasattr(algorithm, "name")):
        raise HemmError(f"{algorithm!r} is not an algorithm. Subclass hemm.ProductAlgorithm, and give it a name.")
    if _ALGORITHMS.setdefault(algorithm.name, algorithm) is not algorithm:
        raise HemmError(f"An algorithm is already registered as {algorithm.name!r}. Choose another name.")
    return algorithm


def algorithms() -> list[str]:
    """Returns the names of the registered algorithms."""
    return sorted(_ALGORITHMS)


def registered(kind: type = Algorithm) -> dict[str, Any]:
    """Returns the algorithms that subclass `kind` by name, in the order of their registration, which settles ties."""
    return {name: algorithm for name, algorithm in _ALGORITHMS.items() if issubclass(algorithm, kind)}


def check_name(name: str | None) -> None:
    if name is not None and name not in algorithms():
        raise HemmError(f"There is no algorithm {name!r}. Use one of {algorithms()}.")
