"""The products of attention with a half to a third of the rotations, for up to two more levels.

Both first skew the keys or the values: rank k is shifted by k·gap tokens. After that, one shift of a whole vector
serves a different diagonal in each rank, as in the product of Jiang, Kim, Lauter and Song. What a diagonal has beyond a
multiple of `gap` is a giant step, which the other operand takes and the sums undo.
"""

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Grid
from hemm_torch.kernels.matmul.slots.attention.layout import HeadLayout

_LEAST_DIAGONALS = 4
# A cyclic shift of the tokens takes a mask, a rescale and one rotation that is not hoisted.
_SHIFT_COST = 2.1


class _Skewed(HeadLayout):
    @property
    def applies(self) -> bool:
        if not all(self.problem.encrypted) or self.diagonals < _LEAST_DIAGONALS:
            return False
        return self.feature_vectors * self.diagonals <= self.problem.room

    @property
    def stride(self) -> int:
        """The number of baby steps among the ranks. It is the same for both products, so that they share their keys."""
        return 1 << (max(1, self.diagonals // self.feature_vectors).bit_length() - 1) // 2

    @property
    def head_starts(self) -> tuple[int, int]:
        return 0, 2 - (self.gap > 1)

    @property
    def rough_cost(self) -> float:
        return self.feature_vectors * self.diagonals * _SHIFT_COST

    def unwrapped(self, x: Grid, shifts: Indices) -> Grid:
        """Returns the vectors whose plain rotation by `shifts` is a cyclic shift of the tokens of `x`, in one level."""
        earlier = x.rotated(-self.length)
        own = (x - earlier) * x.masks(lambda t, shift: t % self.length >= shift, shifts)
        return own + earlier.lowered(1).where(np.ones(own.shape, bool))

    def skewed_shifts(self, x: Grid, diagonals: Indices) -> Grid:
        """Skews each vector, and shifts it to each of the two-dimensional `diagonals`. This takes two levels.

        The result for diagonal n is also rotated by −n modulo `stride` ranks, which costs nothing more.
        """

        def is_source(t: Indices, offset: Indices) -> Indices:
            return np.equal((t + self.diagonal_at(t)) % self.length - t % self.length, offset * self.gap)

        count, shifts = self.diagonals, diagonals * self.gap
        skewed = x.transformed(range(1 - count, count), self.gap, 1 << (count.bit_length() + 1) // 2, is_source)
        return self.unwrapped(skewed[:, None, None], shifts).rotated(shifts + -diagonals % self.stride * self.segment)

    def giant_steps(self, x: Grid) -> Grid:
        """Shifts the vectors along the last axis back by 0, 1, ... `gap` − 1 tokens."""
        back = -np.arange(self.gap) % self.length
        return self.unwrapped(x, back).rotated(back) if self.gap > 1 else x


class SkewedScores(_Skewed):
    """Computes Q · Kᵀ as Σ_j (Q ⊙ skewed K shifted by −j·gap), with term j rotated by j ranks."""

    gives_scores = True

    def multiply(self, a: Grid, b: Grid) -> Grid:
        giants, babies = np.arange(0, self.diagonals, self.stride), np.arange(self.stride)
        keys = self.skewed_shifts(b, -np.add.outer(giants, babies) % self.diagonals).transpose(1, 0, 2)
        queries, shifts = self.giant_steps(a[:, None]), np.arange(self.gap)

        def diagonals(shift: int) -> Grid:
            products = keys.dot(queries[:, shift, None].rotated(babies * self.segment), axes=2)
            return products[None].rotated_sum(giants * self.segment)

        sums = Grid.concatenate([diagonals(shift) for shift in range(self.gap)])
        sums = sums.folded(self.diagonals * self.segment, self.ranks // self.diagonals)
        return self.unwrapped(sums, shifts).rotated(shifts) if self.gap > 1 else sums


class SkewedContext(_Skewed):
    """Computes W · V as Σ_j (W rotated by j ranks) ⊙ (skewed V shifted by j·gap)."""

    gives_scores = False

    def multiply(self, a: Grid, b: Grid) -> Grid:
        giants, babies = np.arange(0, self.diagonals, self.stride), np.arange(self.stride)
        values = self.skewed_shifts(b, np.add.outer(-babies, giants) % self.diagonals)
        weights, shifts = self.giant_steps(a), np.arange(self.gap)

        def context(shift: int) -> Grid:
            products = values.dot(weights[shift, None].rotated(giants * self.segment))
            return products.rotated_sum(-babies * self.segment)[:, None]

        sums = Grid.concatenate([context(shift) for shift in range(self.gap)], axis=1)
        return self.unwrapped(sums, shifts).rotated_sum(shifts) if self.gap > 1 else sums[:, 0]
