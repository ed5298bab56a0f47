"""The shape of a matrix product, and what its operands are to the server."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Side(Enum):
    """What an operand is to the server."""

    ENCRYPTED = auto()
    WEIGHTS = auto()
    ENCRYPTED_WEIGHTS = auto()
    """Weights that are moved about in the clear, and encrypted as each product needs them."""
    INPUT = auto()
    """Plain values that differ from call to call."""
    MASK = auto()


class Shape(NamedTuple):
    """The sizes of a product of an n × m matrix and an m × p one."""

    n: int
    m: int
    p: int

    def blocks_of(self, block: Shape) -> Shape:
        return Shape(*(-(-size // part) for size, part in zip(self, block, strict=True)))

    def __str__(self) -> str:
        return f"({self.n}, {self.m}, {self.p})"
