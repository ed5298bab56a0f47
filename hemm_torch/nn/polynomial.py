"""Polynomial layers, which run exactly."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from hemm_torch.core import HemmError


class EncSquare(nn.Module):
    """Computes `x * x`, which takes one level."""

    def forward(self, x: Any) -> Any:
        return x * x


class EncPolynomial(nn.Module):
    """Computes `Σ coefficients[k] · x**k`, which takes at most ⌈log₂(degree + 1)⌉ levels."""

    def __init__(self, coefficients: Sequence[float]) -> None:
        super().__init__()
        self.coefficients = [float(coefficient) for coefficient in coefficients]
        if not self.coefficients:
            raise HemmError("EncPolynomial needs at least one coefficient, the constant term first.")

    def forward(self, x: Any) -> Any:
        # Estrin's scheme: neighbouring terms pair up, and x is squared, until one term is left.
        terms: list[Any] = [*self.coefficients, 0.0][: max(2, len(self.coefficients))]
        while len(terms) > 1:
            paired = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
            terms = paired + terms[2 * len(paired) :]
            x = x * x if len(terms) > 1 else x
        return terms[0]

    def extra_repr(self) -> str:
        return str(self.coefficients)
