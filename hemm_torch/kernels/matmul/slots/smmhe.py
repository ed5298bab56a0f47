"""Algorithm 1 of Wang, Xue, Liang, Guan and Koç, "An Efficient FHE-based Ciphertext Matrix Multiplication Algorithm".

The paper's shape (m, l, n) is our (n, m, p). With inner indices modulo m, its equation (2) is

    C = Σₖ εᵏ(σ(A)) ⊙ ωᵏ(τ(B)),    0 ≤ k < m,    σ(A)[i, j] = A[i, i + j],    τ(B)[i, j] = B[i + j, j]

where εᵏ shifts columns left by k and ωᵏ shifts rows up by k. The steps below are section IV's. Our departures:

- We apply τ. Section IV and Algorithm 1 leave it out, and as printed give a wrong product.
- The paper masks both factors of every term. Our layouts repeat m − 1 more columns of σ(A) and rows of τ(B), so that
  εᵏ and ωᵏ are bare rotations, and the product takes one level. `Masked` is for columns with no room for those rows.
- `Shifting` splits the rotations into baby and giant steps to save keys, and sums over blocks if there are several.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Grid, Product, ProductAlgorithm
from hemm_torch.kernels.matmul.operands import Shape
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.blocks import RELINEARIZATION_COST, Cell, Shifting, block_sizes
from hemm_torch.layouts.tiling import power_of_two_above

_BLOCKS_PRICED = 2


@register_algorithm
@dataclass(frozen=True, eq=False)
class Smmhe(Shifting):
    """Lays blocks out by columns (the paper's vec_F): place j·height + i holds [i, j]. Needs n + m − 1 ≤ `height`."""

    height: int

    name = "smmhe"

    @classmethod
    def variants(cls, problem: Product) -> Iterator[ProductAlgorithm]:
        drafts = [
            (Masked if block.n + block.m - 1 > height else Smmhe)(
                problem, block, math.isqrt(block.m - 1) + 1, True, height
            )
            for height, block in _blocks(problem)
        ]
        # The cheapest few of each kind are kept: with masks and without, in blocks and whole.
        kinds = [[draft for draft in drafts if type(draft) is kind] for kind in (Smmhe, Masked)]
        kinds += [[draft for draft in kind if draft.as_published] for kind in kinds]
        # Operands that lie by columns already are cheap to convert if their height is kept.
        kinds += [[draft for draft in drafts if draft.height == max(sides)] for sides in problem.arriving]
        for draft in dict.fromkeys(draft for kind in kinds for draft in sorted(kind, key=_price)[:_BLOCKS_PRICED]):
            for stride, giant_steps in draft.schedules(draft.terms):
                yield replace(draft, stride=stride, giant_steps=giant_steps)

    @property
    def layout_key(self) -> Hashable:
        return super().layout_key, self.height

    @property
    def as_published(self) -> bool:
        return self.grid == (1, 1, 1) and self.block.m == self.problem.shape.m

    @property
    def result_block(self) -> tuple[int, int]:
        return self.height, self.height

    def left_cell(self, place: Indices) -> Cell:
        j, i = np.divmod(place, self.height)
        return np.where((i < self.block.n) & (j < self.block.p + self.block.m - 1), i, -1), (i + j) % self.block.m

    def right_cell(self, place: Indices) -> Cell:
        j, i = np.divmod(place, self.height)
        return np.where((j < self.block.p) & (i < self.block.n + self.block.m - 1), (i + j) % self.block.m, -1), j

    def result_cell(self, place: Indices) -> Cell:
        j, i = np.divmod(place, self.height)
        return np.where((i < self.block.n) & (j < self.block.p), i, -1), j

    def multiply(self, a: Grid, b: Grid) -> Grid:
        # Steps 1 and 2, which apply σ and τ, repeat and flatten, are in `left_cell` and `right_cell`.
        k = self.numbers
        # Step 3.1. εᵏ rotates by k columns. A vector needs p + m − 1 columns, unless m divides their number.
        epsilon = k * self.height
        # Step 3.2. ωᵏ rotates by k places. Rows i < n read row i + k < height, and so stay in their own column.
        omega = k
        # Step 3.3, Mult and Add. The sum is rescaled once, so line 13's ModSwitch in every pass is not needed.
        return self.sum_of_rotated_products(a, epsilon, b, omega)


class Masked(Smmhe):
    """Needs only max(n, m) ≤ `height`. ωᵏ then takes masks, and with them a second level if B is encrypted.

    Where row i + k is past the end of its column, ωᵏ reads the equal row i + k − m. To save rotations of B, both
    factors of term k = giant + baby are rotated `baby` places less, and each sum is rotated by its `baby` at the end.
    """

    @staticmethod
    def schedules(terms: int) -> Iterator[tuple[int, bool]]:
        yield math.isqrt(terms - 1) + 1, True

    @property
    def rough_cost(self) -> float:
        return self.cost_of(self.terms - 1, self.terms + 2 * self.stride, self.stride * (RELINEARIZATION_COST + 0.5))

    def multiply(self, a: Grid, b: Grid) -> Grid:
        m, height, k, wrapped = self.block.m, self.height, self.numbers.T, np.array([0, 1])
        giants, babies = k[0], k[:, 0]

        def epsilon(x: Grid) -> Grid:
            """Step 3.1 rotates by k·height − baby, giving (..., babies, giants), at the level of ω's result."""
            starts = x.lowered(self.problem.encrypted[1])[..., None, None].rotated(giants * height)
            return starts.where(k < m).rotated(babies[:, None] * (height - 1))

        def omega(x: Grid) -> Grid:
            """Step 3.2 takes each row from the rotation by giant, or by giant − m if it wraps, in the same shape."""
            starts, terms = x[..., None, None].rotated(giants[:, None] - wrapped * m), np.arange(m)
            masks = x.masks(lambda t, k, up: ((t + k - k % self.stride) % height < k) == up, terms[:, None], wrapped)
            return starts[..., terms // self.stride, :].dot(masks)[..., k % m].where(k < m)

        # Step 3.3, Mult and Add, and then the baby steps.
        return self.sum_of_products(a, epsilon, b, omega).rotated_sum(babies)


def _price(variant: Smmhe) -> float:
    """Counts each block of A, B and C as one more rotation, so that fewer vectors win a close call."""
    down, inner, across = variant.grid
    return variant.rough_cost + inner * (down + across) + down * across


def _blocks(problem: Product) -> Iterator[tuple[int, Shape]]:
    """Yields each height of a column with the largest blocks that it allows, with and without masks."""
    n, m, p = problem.shape
    inner_sizes = {*block_sizes(m), *(2**bit for bit in range(power_of_two_above(m).bit_length()))}
    for height in (2**bit for bit in range(min(problem.width, power_of_two_above(n + m)).bit_length())):
        columns = problem.width // height
        for inner in sorted(size for size in inner_sizes if size <= min(height, columns)):
            across = min(p, columns if columns % inner == 0 else columns - inner + 1)
            yield from ((height, Shape(down, inner, across)) for down in {min(n, height), min(n, height - inner + 1)})
