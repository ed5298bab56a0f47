"""Writes circuits, whole arrays of instructions at a time."""

import numpy as np
from numpy.typing import ArrayLike

from hemm_torch.backends.additive.circuit import ADD, MULTIPLY, SUBTRACT, ZERO, Circuit
from hemm_torch.core import Indices, Matrix

_MOST_STEPS = 64


def bit_lengths(magnitudes: ArrayLike) -> Indices:
    return np.asarray(np.frexp(magnitudes)[1], dtype=np.int64)


def instructions(operation: ArrayLike, target: ArrayLike, left: ArrayLike, right: ArrayLike) -> Indices:
    return np.stack(np.broadcast_arrays(operation, target, left, right), axis=-1).astype(np.int64).reshape(-1, 4)


class CircuitBuilder:
    def __init__(self, inputs: int) -> None:
        self._registers = ZERO + 1
        self._code = [np.zeros((0, 4), dtype=np.uint32)]
        self._ladders: dict[tuple[int, int], int] = {}
        self.inputs = self.fresh(inputs)

    def fresh(self, count: int) -> Indices:
        """Returns new registers with consecutive numbers."""
        self._registers += count
        return np.arange(self._registers - count, self._registers)

    def ladder(self, scalar: int, steps: int) -> int:
        """What a product with `scalar` takes as its second operand."""
        return self._ladders.setdefault((scalar, steps), len(self._ladders))

    def emit(self, code: Indices) -> None:
        self._code.append(code.astype(np.uint32))

    def add(self, left: Indices, right: Indices) -> Indices:
        return self._combined(ADD, left, right)

    def subtract(self, left: Indices, right: Indices) -> Indices:
        return self._combined(SUBTRACT, left, right)

    def circuit(self, outputs: Indices) -> Circuit:
        ladders = np.array(list(self._ladders), dtype=np.uint64).reshape(-1, 2)
        code = np.concatenate(self._code)
        return Circuit(len(self.inputs), self._registers, code, ladders, outputs.astype(np.uint32).ravel())

    def _combined(self, operation: int, left: Indices, right: Indices) -> Indices:
        results, needed = left.copy(), right != ZERO
        results[needed] = self.fresh(int(needed.sum()))
        self.emit(instructions(operation, results[needed], left[needed], right[needed]))
        return results


class Sums:
    """Adds up the terms of a matrix product, a column at a time, without zeros among the weights.

    A row has one sum for its positive weights and one for its negative ones. So products need only magnitudes, and
    a row takes one subtraction, which under Paillier is a dear inversion.
    """

    def __init__(self, builder: CircuitBuilder, weights: Matrix) -> None:
        order = np.argsort(weights.columns, kind="stable")
        self.columns = weights.columns[order]
        self.magnitudes = np.abs(weights.values[order]).astype(np.int64)
        sums, first, sum_of_term = np.unique(
            (2 * weights.rows + (weights.values < 0))[order], return_index=True, return_inverse=True
        )
        self._builder, self._totals = builder, np.full(2 * weights.shape[0], ZERO)
        self._totals[sums] = builder.fresh(len(sums))
        self._targets = self._totals[sums][sum_of_term]
        self._so_far = self._targets.copy()
        self._so_far[first] = ZERO

    def adding(self, terms: slice, products: Indices) -> Indices:
        """The code that adds these terms, given the registers of their products."""
        return instructions(ADD, self._targets[terms], self._so_far[terms], products)

    def results(self) -> Indices:
        return self._builder.subtract(self._totals[::2], self._totals[1::2])


def ladder_products(builder: CircuitBuilder, weights: Matrix, inputs: Indices, steps: Indices) -> Indices:
    """`weights @ inputs`. Each weight but 0 and ±1 takes a ladder with the `steps` of its column."""
    sums = Sums(builder, weights.without_zeros())
    sources, scratch, is_product = inputs[sums.columns], builder.fresh(1), sums.magnitudes > 1
    pairs, pair_of_term = np.unique(sums.magnitudes * _MOST_STEPS + steps[sums.columns], return_inverse=True)
    ladders = np.array([builder.ladder(*divmod(pair, _MOST_STEPS)) for pair in pairs.tolist()])
    products = instructions(MULTIPLY, scratch, sources, ladders[pair_of_term])
    additions = sums.adding(slice(None), np.where(is_product, scratch, sources))
    builder.emit(np.stack([products, additions], axis=1)[np.c_[is_product, np.ones_like(is_product)]])
    return sums.results()


def schoolbook_circuit(weights: Matrix) -> Circuit:
    """Returns the circuit with a scalar multiplication for each weight. Every ladder is as long as the largest."""
    builder, steps = CircuitBuilder(weights.shape[1]), bit_lengths(abs(weights.values).max(initial=0))
    return builder.circuit(ladder_products(builder, weights, builder.inputs, steps.repeat(weights.shape[1])))
