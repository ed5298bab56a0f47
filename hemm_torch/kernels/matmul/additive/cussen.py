"""Cussen's compression: Algorithms 2 and 3 of Ramapragada and Banerjee, "Fast Plaintext-Ciphertext Matrix
Multiplication from Additively Homomorphic Encryption".

One ciphertext meets a whole column of weights. Sorted, their differences are fewer and smaller, and the products of
the weights are running sums of the products of those differences. Signs are left to `Sums`.
"""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hemm_torch.backends.additive.builder import CircuitBuilder, Sums
from hemm_torch.backends.additive.circuit import ADD, MULTIPLY, Circuit
from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.additive.kernel import CircuitKernel
from hemm_torch.kernels.matmul.registry import register_algorithm


class Compression(NamedTuple):
    rounds: list[list[int]]
    """The sorted, distinct, positive values after each round. Only the last are multiplied."""

    @property
    def additions(self) -> int:
        return sum(len(values) - 1 for values in self.rounds[:-1])

    @property
    def operations(self) -> int:
        return self.additions + sum(2 * value.bit_length() for value in self.rounds[-1] if value > 1)


def compressions(magnitudes: Iterable[int]) -> Iterator[Compression]:
    """Yields the compression after one round, then after two, and so on until at most one value is left."""
    rounds = [sorted(set(magnitudes) - {0})]
    yield Compression(rounds)
    while len(rounds[-1]) > 1:
        rounds = [*rounds, sorted(set(_differences(rounds[-1])))]
        yield Compression(rounds)


def cheapest_compression(magnitudes: Iterable[int]) -> Compression:
    candidates = compressions(magnitudes)
    best = next(candidates)
    for candidate in candidates:
        if candidate.additions >= best.operations:
            break
        best = min(best, candidate, key=lambda compression: compression.operations)
    return best


def _differences(values: list[int]) -> list[int]:
    return [high - low for low, high in pairwise([0, *values])]


class _Reconstruction(NamedTuple):
    """The code for one column, on places: 0 is the ciphertext, and instruction `i` writes place `i + 1`."""

    code: Indices
    products: Indices
    """The place of the product with each distinct magnitude."""
    rounds: int


def _reconstruction(builder: CircuitBuilder, magnitudes: tuple[int, ...]) -> _Reconstruction:
    code: list[tuple[int, int, int, int]] = []

    def emit(operation: int, left: int, right: int) -> int:
        code.append((operation, len(code) + 1, left, right))
        return len(code)

    *earlier, last = cheapest_compression(magnitudes).rounds
    places = {x: emit(MULTIPLY, 0, builder.ladder(x, x.bit_length())) if x > 1 else 0 for x in last}
    for values in reversed(earlier):
        first, *steps = (places[difference] for difference in _differences(values))
        sums = [first]
        for step in steps:
            sums.append(emit(ADD, sums[-1], step))
        places = dict(zip(values, sums, strict=True))
    return _Reconstruction(np.array(code, np.int64).reshape(-1, 4), np.array(list(places.values())), len(earlier) + 1)


@register_algorithm
class Cussen(CircuitKernel):
    """Each column takes the number of rounds that leaves it the fewest operations."""

    name = "cussen"

    @property
    def circuit(self) -> Circuit:
        return self._compiled[0]

    @property
    def variant(self) -> str:
        return f"up to {self._compiled[1]} rounds" if self._compiled[1] > 1 else "1 round"

    @cached_property
    def _compiled(self) -> tuple[Circuit, int]:
        builder = CircuitBuilder(self.weights.shape[1])
        sums, scratch, most_rounds = Sums(builder, self.weights.without_zeros()), builder.fresh(0), 1
        # The columns of a convolution repeat.
        reconstruction = cache(lambda magnitudes: _reconstruction(builder, magnitudes))
        columns, starts = np.unique(sums.columns, return_index=True)
        for column, (start, end) in zip(columns, pairwise([*starts, len(sums.columns)]), strict=True):
            magnitudes, pointers = np.unique(sums.magnitudes[start:end], return_inverse=True)
            code, products, rounds = reconstruction(tuple(magnitudes.tolist()))
            scratch = np.r_[scratch, builder.fresh(max(0, len(code) - len(scratch)))]
            registers = np.r_[builder.inputs[column], scratch]
            placed, is_sum = code.copy(), code[:, 0] == ADD
            placed[:, 1:3], placed[is_sum, 3] = registers[code[:, 1:3]], registers[code[is_sum, 3]]
            builder.emit(placed)
            builder.emit(sums.adding(slice(start, end), registers[products][pointers]))
            most_rounds = max(most_rounds, rounds)
        return builder.circuit(sums.results()), most_rounds
