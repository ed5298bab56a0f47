"""The products of attention in the fewest levels, which also take a plain operand."""

import numpy as np

from hemm_torch.core import Indices
from hemm_torch.kernels.matmul.grids import Grid, runs, total
from hemm_torch.kernels.matmul.slots.attention.layout import HeadLayout
from hemm_torch.kernels.matmul.slots.blocks import PRODUCT_COST, RELINEARIZATION_COST, UNHOISTED_COST

_WRAPPED = np.array([0, 1])
# A cyclic shift of the tokens takes two rotations, two masks and a rescale.
_SHIFT_COST = 2.7


class _Direct(HeadLayout):
    def rotations_for(self, x: Grid, shifts: Indices) -> Grid:
        """Returns the two rotations (..., shifts, 2) that make up a shift. The second serves the tokens that wrap."""
        return x[..., None, None].where(shifts[:, None] >= _WRAPPED).rotated(shifts[:, None] - self.length * _WRAPPED)

    def shift_masks(self, x: Grid, shifts: Indices) -> Grid:
        """Returns the masks (shifts, 2) that pick each token from one of the two `rotations_for` its shift."""
        return x.masks(
            lambda t, shift, wrapped: (t % self.length + shift) // self.length == wrapped, shifts[:, None], _WRAPPED
        )


class Scores(_Direct):
    """Computes Q · Kᵀ in three levels. Diagonal d is the sum over the features of Q[i] ⊙ K[i + d].

    With d = giant + baby, the keys are shifted by `baby` and the queries by −`giant`, which is undone on the sums.
    """

    gives_scores = True

    @property
    def stride(self) -> int:
        """The number of vectors of the result that share a shift of the queries."""
        return max(1, (1 << self.length.bit_length() // 2) // self.diagonals)

    @property
    def rough_cost(self) -> float:
        shifts = np.dot(self.problem.encrypted, (self.gap // self.stride, self.stride * self.diagonals))
        per_diagonal = PRODUCT_COST * (self.feature_vectors + self.ranks) + RELINEARIZATION_COST + UNHOISTED_COST
        return float(self.feature_vectors * shifts * _SHIFT_COST + self.length * per_diagonal)

    def multiply(self, a: Grid, b: Grid) -> Grid:
        giants = np.arange(0, self.gap, self.stride)
        babies = np.add.outer(np.arange(self.stride), np.arange(self.diagonals) * self.gap).ravel()
        back = -giants % self.length
        query_masks, key_masks = self.shift_masks(a, back), self.shift_masks(b, babies)

        def partial_sums(part: Indices) -> Grid:
            queries = self.rotations_for(a[part], back).dot(query_masks).transpose(1, 0)
            return queries[:, None].dot(self.rotations_for(b[part], babies).dot(key_masks).transpose(1, 0))

        room = self.problem.room // (3 * (len(giants) + len(babies)))
        products = total(map(partial_sums, runs(self.feature_vectors, room)))
        return self._sum_ranks(products.reshape(len(giants), self.stride, self.diagonals), giants).reshape(-1)

    def _sum_ranks(self, products: Grid, giants: Indices) -> Grid:
        """Turns products (giants, stride, diagonals) into the vectors (giants, stride) of the result.

        Each product is summed over its ranks into the rank of its diagonal, and shifted by its giant step. Products
        share the rotations: masks pick from each the rank that lies k past its own, and one rotation by k moves all.
        """
        count, shifts = self.diagonals, giants[:, None, None]
        masks = products.masks(
            lambda t, shift, wrapped, rank: (
                ((t % self.length < shift) == wrapped) & (t // self.segment % count == rank)
            ),
            shifts,
            _WRAPPED[:, None],
            np.arange(count),
        )
        giant, wrapped = np.nonzero(giants[:, None] >= _WRAPPED)
        rolled = np.add.outer(np.arange(count), np.arange(count)) % count
        parts = products[giant, :, None].dot(masks[giant, wrapped][:, None, rolled])
        summed = parts.rotated_sum(np.arange(count) * self.segment)
        # The first giant step is 0, so none of its tokens wrap.
        pairs = summed[np.maximum(0, 2 * np.arange(len(giants))[:, None] - 1 + _WRAPPED)].transpose(0, 2, 1)
        unshifted = pairs.where(shifts >= _WRAPPED).rotated_sum(shifts - self.length * _WRAPPED)
        return unshifted.folded(count * self.segment, self.ranks // count)


class Context(_Direct):
    """Computes W · V as Σ_d (diagonal d of W) ⊙ V[i + d]. W spends one level, and V, which is ready sooner, three."""

    gives_scores = False

    @property
    def head_starts(self) -> tuple[int, int]:
        return 0, 2 * all(self.problem.encrypted)

    @property
    def rough_cost(self) -> float:
        weights, values = self.problem.encrypted
        return self.length * (weights + self.feature_vectors * (values * _SHIFT_COST + PRODUCT_COST))

    def multiply(self, a: Grid, b: Grid) -> Grid:
        # Rank k of V is first shifted by k·gap. After a further shift by s, it pairs with diagonal k·gap + s, which
        # one rotation of a vector of W brings to rank k, for all k at once.
        starts, shifts = np.arange(self.diagonals) * self.gap, np.arange(self.length)
        skew_masks = b.masks(
            lambda t, shift, wrapped: (
                ((t % self.length + shift) // self.length == wrapped) & (self.diagonal_at(t) == shift)
            ),
            starts[:, None],
            _WRAPPED,
        )
        weights = a[shifts % self.gap].rotated(shifts // self.gap * self.segment)
        masks = self.shift_masks(b, shifts)

        def context(part: Indices) -> Grid:
            skewed = self.rotations_for(b[part], starts).dot(skew_masks, axes=2)
            return self.rotations_for(skewed, shifts).dot(masks).dot(weights)

        return Grid.concatenate(
            [context(part) for part in runs(self.feature_vectors, self.problem.room // (3 * self.length))]
        )
