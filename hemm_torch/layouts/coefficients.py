"""How the features of rows lie in the coefficients of polynomials."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hemm_torch.backends.coefficients.formats import Format
from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core import Floats
from hemm_torch.layouts.window import Window


class Stack(NamedTuple):
    """The matrices that `window` cuts out of the features, each encrypted in `format`."""

    window: Window
    format: Format

    @property
    def kind(self) -> Stack:
        """Stacks of one kind differ at most in their scales."""
        return self.at_scale(1.0)

    def at_scale(self, scale: float) -> Stack:
        return Stack(self.window, replace(self.format, scale=scale))

    @property
    def flipped(self) -> Stack:
        """The same matrices with ciphertexts for their columns instead of their rows, or the other way round."""
        return Stack(self.window, replace(self.format, transposed=not self.format.transposed))

    @property
    def is_rlwe(self) -> bool:
        """Whether it is in plain RLWE, which is the format that can be transposed."""
        return type(self.format) is Format and self.format.group == 1

    def shape(self, rows: int) -> tuple[int, int, int]:
        """Returns the number of matrices, the rows of ciphertexts in each, and the values in such a row."""
        count, height, width = self.window.shape(rows)
        return (count, width, height) if self.format.transposed else (count, height, width)

    def lies_like(self, other: Stack) -> bool:
        """Tells whether both are in plain RLWE under one modulus, with each feature in the same coefficient."""
        alike = self.is_rlwe and other.is_rlwe and self.format.basis == other.format.basis
        return alike and self.window.features == other.window.features and self._axes == other._axes

    @property
    def _axes(self) -> list[tuple[tuple[int, ...], bool]]:
        """The offsets along each axis of `shape`, and whether the rows of a batch extend that axis."""
        window = self.window
        stack, *matrix = zip(window.offsets, (not window.joins_rows, window.joins_rows, False), strict=True)
        return [stack, *matrix[:: -1 if window.transposed != self.format.transposed else 1]]


@dataclass(frozen=True)
class CoefficientLayout:
    """One stack of encrypted matrices after another. Only an input that is read in several ways has more than one."""

    stacks: tuple[Stack, ...]

    @property
    def features(self) -> int:
        return self.stacks[0].window.features

    @property
    def fingerprint(self) -> str:
        return f"{self!r}{[window.offsets for window, _ in self.stacks]}"

    def block_rows(self, rows: int) -> int:
        """Returns how many of these rows make one product: all of them if they are one tall matrix."""
        return rows if self.stacks[0].window.joins_rows else 1

    def selected(self, x: Ciphertexts, first: int, part: CoefficientLayout, rows: int) -> Ciphertexts:
        """Returns the matrices of stack number `first`."""
        starts = [0, *accumulate(window.shape(rows)[0] for window, _ in self.stacks)]
        return Ciphertexts(x.items[starts[first] : starts[first + 1]], x.level)

    def add_constant(
        self, evaluator: Evaluator, x: Ciphertexts, values: Floats, constants: Constants, rows: int
    ) -> Ciphertexts:
        """Adds the `(1, features)` constant to each of that many rows."""
        ((window, form),) = self.stacks

        def encoded() -> list[Floats]:
            matrices = window.take(np.broadcast_to(values, (rows, self.features)))
            return [constants.cache.placed(form.encode(matrix)) for matrix in matrices]

        pairs = list(zip(x.items, constants.derived(encoded, version=rows), strict=True))
        return Ciphertexts(constants.add(evaluator, pairs), x.level)

    def __str__(self) -> str:
        return " and ".join(str(form) for _, form in self.stacks)
