"""A straight-line program of sums, differences and whole multiples: all that an additive scheme can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from hemm_torch.core import Counts

ADD, SUBTRACT, MULTIPLY = range(3)
ZERO = 0
"""The register that holds zero. The inputs follow it. A sum with it on the left is a copy, and costs nothing."""

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Circuit:
    inputs: int
    registers: int
    code: NDArray[np.uint32]
    """Rows of an operation, its target and two operands. A product's second operand is a position in `ladders`."""
    ladders: NDArray[np.uint64]
    """Rows of a positive scalar and the steps that its Montgomery ladder takes."""
    outputs: NDArray[np.uint32]

    @cached_property
    def counts(self) -> Counts:
        operation, _, left, _ = self.code.T
        products = int(np.count_nonzero(operation == MULTIPLY))
        copies = int(np.count_nonzero((operation == ADD) & (left == ZERO)))
        return Counts(
            plain_multiplications=products, scalar_multiplications=products, additions=len(left) - products - copies
        )

    @cached_property
    def operations(self) -> int:
        """Additions and doublings of ciphertexts, those within ladders included."""
        operation, _, _, right = self.code.T
        return self.counts.additions + 2 * int(self.ladders[right[operation == MULTIPLY], 1].sum())

    def interpret(
        self,
        xs: Sequence[_T],
        zero: _T,
        add: Callable[[_T, _T], _T],
        negate: Callable[[_T], _T],
        multiply: Callable[[_T, int], _T],
    ) -> list[_T]:
        """Runs it in any group whose operations are slow enough to hide the interpreter."""
        registers = [zero, *xs, *[zero] * (self.registers - 1 - self.inputs)]
        scalars, fields = self.ladders[:, 0].tolist(), iter(self.code.ravel().data)
        for operation, target, left, right in zip(fields, fields, fields, fields, strict=True):
            if operation == MULTIPLY:
                registers[target] = multiply(registers[left], scalars[right])
            else:
                term = registers[right] if operation == ADD else negate(registers[right])
                registers[target] = term if left == ZERO else add(registers[left], term)
        return [registers[output] for output in self.outputs.tolist()]
