"""The algorithms by name."""

from collections.abc import Mapping
from typing import TypeVar

from hemm_torch.core.errors import HemmError
from hemm_torch.kernels.matmul.algorithm import AdditiveAlgorithm, Algorithm, MapAlgorithm, ProductAlgorithm

_A = TypeVar("_A", bound=Algorithm)
_Class = TypeVar("_Class", bound=type[Algorithm])
_ALGORITHMS: dict[str, type[Algorithm]] = {}

ON_COEFFICIENTS = dict.fromkeys(
    ("blas-mlwe", "blas-precomputed", "blas-rgsw", "blas-shared-a", "blas-transpose"),
    "it needs keys and formats of its own, which hemm.convert arranges for a model that is one product",
)
"""The algorithms that never run on slots, and their objection to it."""


class NotApplicable(HemmError):
    """A forced algorithm does not take this problem."""

    objection = ""

    @staticmethod
    def among(forced: str, objections: Mapping[str, str | None]) -> "NotApplicable":
        usable = sorted(name for name, objection in objections.items() if objection is None)
        error = NotApplicable(f"The {forced!r} algorithm does not apply: {objections[forced]}. These do: {usable}.")
        error.objection = objections[forced] or ""
        return error

    def at(self, place: str) -> "NotApplicable":
        self.args = (f"{place}: {self}",)
        return self


def register_algorithm(algorithm: _Class) -> _Class:
    """Class decorator that offers an algorithm to the planner under its `name`."""
    kinds = (AdditiveAlgorithm, MapAlgorithm, ProductAlgorithm)
    if not (isinstance(algorithm, type) and issubclass(algorithm, kinds) and hasattr(algorithm, "name")):
        raise HemmError(f"{algorithm!r} is not an algorithm. Subclass hemm.ProductAlgorithm, and give it a name.")
    if algorithm.name in ON_COEFFICIENTS or _ALGORITHMS.setdefault(algorithm.name, algorithm) is not algorithm:
        raise HemmError(f"An algorithm is already registered as {algorithm.name!r}. Choose another name.")
    return algorithm


def algorithms() -> list[str]:
    """The names of the registered algorithms."""
    return sorted({*_ALGORITHMS, *ON_COEFFICIENTS})


def registered(kind: type[_A]) -> dict[str, type[_A]]:
    """Those of one kind, in the order of their registration, which settles ties."""
    return {name: algorithm for name, algorithm in _ALGORITHMS.items() if issubclass(algorithm, kind)}


def check_name(name: str | None) -> None:
    if name is not None and name not in algorithms():
        raise HemmError(f"There is no algorithm {name!r}. Use one of {algorithms()}.")
