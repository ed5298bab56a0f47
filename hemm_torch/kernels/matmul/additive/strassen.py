"""The second baseline: Strassen's seven products in place of eight, over the schoolbook method."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hemm_torch.backends.additive.builder import CircuitBuilder, bit_lengths, ladder_products
from hemm_torch.backends.additive.circuit import ZERO, Circuit
from hemm_torch.core import Floats, Indices, Matrix
from hemm_torch.core.decided import decided
from hemm_torch.kernels.cost import CostModel
from hemm_torch.kernels.matmul.additive.kernel import CircuitKernel
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.task import Task

_Stack: TypeAlias = NDArray[Any]
"""Matrices, of weights or of registers."""

# The circuit writes out every weight of the smallest products.
_MOST_WEIGHTS = 2**20
# Sums of weights must stay exact in doubles.
_LARGEST_SUM = 2**53


def _quarters(stack: _Stack) -> list[_Stack]:
    return [quarter for half in np.split(stack, 2, axis=1) for quarter in np.split(half, 2, axis=2)]


def _left_factors(stack: Floats) -> Floats:
    a, b, c, d = _quarters(stack)
    return np.concatenate([a + d, c + d, a, d, a + b, c - a, b - d])


def _right_factors(builder: CircuitBuilder, stack: Indices) -> Indices:
    (a, b, c, d), add, subtract = _quarters(stack), builder.add, builder.subtract
    return np.concatenate([add(a, d), a, subtract(b, d), subtract(c, a), d, add(a, b), add(c, d)])


def _recombined(builder: CircuitBuilder, products: Indices) -> Indices:
    (m1, m2, m3, m4, m5, m6, m7), add, subtract = np.split(products, 7), builder.add, builder.subtract
    top = [subtract(add(add(m1, m4), m7), m5), add(m3, m5)]
    bottom = [add(m2, m4), subtract(add(add(m1, m3), m6), m2)]
    return np.block([top, bottom])


def _repeated(step: Callable[[_Stack], _Stack], stack: _Stack, times: int) -> _Stack:
    for _ in range(times):
        stack = step(stack)
    return stack


@register_algorithm
class Strassen(CircuitKernel):
    """With `levels` of recursion, its circuit takes `2**levels` vectors. A matrix too thin to split takes none."""

    name = "additive-strassen"

    @classmethod
    def objection_to(cls, task: Task) -> str | None:
        if task.slots == 1 and task.shape.m * task.shape.p * 7 / 4 > _MOST_WEIGHTS:
            return f"its products would hold more than {_MOST_WEIGHTS:,} weights"
        return super().objection_to(task)

    @cached_property
    def circuit(self) -> Circuit:
        (height, width), levels = self.weights.shape, self.levels
        leaves, vectors = self._leaves(levels), 1 << levels
        builder = CircuitBuilder(vectors * width)
        padded = np.pad(builder.inputs.reshape(vectors, width).T, [(0, -width % vectors), (0, 0)], constant_values=ZERO)
        factors = _repeated(lambda stack: _right_factors(builder, stack), padded[None], levels)

        count, rows, columns = leaves.shape
        leaf, row, column = np.nonzero(leaves)
        diagonal = Matrix(
            (count * rows, count * columns), leaf * rows + row, leaf * columns + column, leaves[leaves != 0]
        )
        steps = bit_lengths(abs(leaves).max(axis=(1, 2))).repeat(columns)
        products = ladder_products(builder, diagonal, factors.ravel(), steps).reshape(count, rows, 1)
        return builder.circuit(_repeated(lambda stack: _recombined(builder, stack), products, levels)[0, :height].T)

    def least_seconds(self, cost: CostModel) -> float:
        """The circuit is dear to write and seldom wins, so its operations are estimated first."""
        return cost.seconds_of(additions=round(self._estimate(self.levels)))

    @property
    def variant(self) -> str:
        return f"{self.levels} level{'s' * (self.levels != 1)}"

    @decided
    def levels(self) -> int:
        weights = self.weights
        most, largest = min(*weights.shape, self.vectors).bit_length() - 1, abs(weights.values).max(initial=0)
        fitting = [
            levels
            for levels in range(1, most + 1)
            if math.prod(weights.shape) * (7 / 4) ** levels <= _MOST_WEIGHTS and largest * 2**levels < _LARGEST_SUM
        ]
        return min(fitting, key=self._estimate, default=0)

    def _leaves(self, levels: int) -> Floats:
        dense = self.weights.dense()
        return _repeated(_left_factors, np.pad(dense, [(0, -size % 2**levels) for size in dense.shape])[None], levels)

    def _estimate(self, levels: int) -> float:
        magnitudes = abs(self._leaves(levels))
        _, rows, columns = magnitudes.shape
        ladders = 2 * (magnitudes > 1).sum(axis=(1, 2)) @ bit_lengths(magnitudes.max(axis=(1, 2)))
        sums = np.count_nonzero(magnitudes) - np.count_nonzero(magnitudes.any(axis=2))
        around = sum(7**level * 4 ** (levels - 1 - level) for level in range(levels)) * (5 * columns + 8 * rows)
        return float((ladders + sums + around) * math.ceil(self.vectors / 2**levels))
