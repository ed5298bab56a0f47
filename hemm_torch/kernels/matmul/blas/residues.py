"""A layer as a GEMM on the residues of its input ciphertexts."""

import numpy as np

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core.counts import Counts, Work
from hemm_torch.core.sparse import Matrix
from hemm_torch.kernels.matmul.algorithm import LinearMap, MapAlgorithm
from hemm_torch.kernels.matmul.registry import register_algorithm


@register_algorithm
class Blas(MapAlgorithm):
    """With a ciphertext for each feature, an output is a weighted sum of ciphertexts: no rotation, and no key."""

    name = "blas"

    @classmethod
    def objection(cls, problem: LinearMap) -> str | None:
        if problem.encrypted:
            return "it needs the weights in the clear"
        if problem.source.width > 1:
            return "it needs a ciphertext for each feature, which hemm.convert(..., algorithm='blas') arranges"
        return None

    @property
    def _weights(self) -> Matrix:
        assert isinstance(self.problem.weights, Matrix)
        return self.problem.weights

    @property
    def work(self) -> Work:
        products, outputs = len(self._weights.values), self._weights.shape[0]
        return Work(
            {0: Counts(plain_multiplications=products, scalar_multiplications=products, rescales=outputs)}, depth=1
        )

    def run(self, evaluator: Evaluator, x: Ciphertexts, constants: Constants) -> Ciphertexts:
        evaluator.level_after(x.level, 1)
        weights = self._weights
        whole = weights.with_values(np.rint(weights.values * evaluator.parameters.scales[x.level]))
        return evaluator.rescale(evaluator.backend.combine(evaluator.keys, whole, x.items), x.level)
