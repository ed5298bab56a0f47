"""The search for pairwise coprime block sizes, which the bicyclic encoding needs."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Product
from hemm_torch.kernels.matmul.operands import Shape
from hemm_torch.kernels.matmul.slots.blocks import block_sizes
from hemm_torch.layouts.tiling import power_of_two_above

_MOST_PADDING = 8
# A vector costs about one rotation if the client makes it, and many if it has to be converted.
_VECTOR_COSTS = (1, 3, 40)


def _coprime(n: Indices, m: Indices, p: Indices) -> Any:
    return (np.gcd(n, m) == 1) & (np.gcd(m, p) == 1) & (np.gcd(n, p) == 1)


@lru_cache(maxsize=256)
def paddings(shape: Shape) -> tuple[Indices, ...]:
    """Returns the pairwise coprime shapes that are a little larger than `shape`, as three arrays of n, m and p."""
    sizes = [[*range(size, size + _MOST_PADDING), power_of_two_above(size)] for size in shape]
    mesh = [array.ravel() for array in np.meshgrid(*sizes)]
    return tuple(array[_coprime(*mesh)] for array in mesh)


def best_blocks(
    problem: Product, slots: Callable[..., Any], cost: Callable[..., Any], *, whole: bool = False
) -> list[Shape]:
    """Returns a few coprime blocks whose `slots(n, m, p)` fit a vector. With `whole`, each covers the whole product.

    Each has the least `cost(problem, grid, m)` at one price of a vector, or among blocks that match an operand's.
    """
    mesh = paddings(problem.shape) if whole else _blocks(problem, slots)
    n, m, p = (array[slots(*mesh) <= problem.width] for array in mesh)
    if not len(n):
        return []
    down, inner, across = (-(-size // block) for size, block in zip(problem.shape, (n, m, p), strict=True))
    vectors = inner * (problem.encrypted[0] * down + problem.encrypted[1] * across) + down * across / 2
    # The last term breaks ties in favour of less padding.
    base = cost(problem, (down, inner, across), m) + 1e-6 * (n + m + p)
    rankings = [base + weight * vectors for weight in _VECTOR_COSTS]
    for sides in problem.arriving:
        matches = [(x == sides[0]) & (y == sides[1]) for x, y in ((n, m), (m, n), (m, p), (p, m))]
        rankings += [np.where(match, rankings[-1], np.inf) for match in matches if match.any()]
    return list(dict.fromkeys(Shape(int(n[i]), int(m[i]), int(p[i])) for i in map(np.argmin, rankings)))


def _blocks(problem: Product, slots: Callable[..., Any]) -> list[Indices]:
    """Returns the coprime blocks to choose from, as three arrays of n, m and p."""

    def candidates(size: int) -> Indices:
        padded = np.add.outer(block_sizes(size), np.arange(3)).ravel()
        powers = 2 ** np.arange(power_of_two_above(size).bit_length())
        sizes = np.unique([*padded, *powers, *(side for sides in problem.arriving for side in sides)])
        return np.asarray(sizes[sizes <= problem.width])

    n, m, p = map(candidates, problem.shape)
    i, k = np.nonzero((np.multiply.outer(n, p) <= problem.width) & (np.gcd.outer(n, p) == 1))
    pair, j = np.nonzero(slots(n[i, None], m, p[k, None]) <= problem.width)
    mesh = [n[i[pair]], m[j], p[k[pair]]]
    coprime = np.gcd(mesh[1], mesh[0] * mesh[2]) == 1
    return [np.r_[array[coprime], whole] for array, whole in zip(mesh, paddings(problem.shape), strict=True)]
