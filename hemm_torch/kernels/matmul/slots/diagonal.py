"""The diagonal method of Halevi and Shoup."""

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core.counts import Work
from hemm_torch.kernels.matmul.algorithm import LinearMap, MapAlgorithm
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.layouts.slot_map import SlotMap


@register_algorithm
class Diagonal(MapAlgorithm):
    """Hoisted baby steps and summed giant steps, for any shape and any number of rows to a ciphertext."""

    name = "diagonal"

    def __init__(self, problem: LinearMap) -> None:
        super().__init__(problem)
        self._map = SlotMap(
            problem.weights,
            problem.source,
            problem.target,
            encrypted=problem.encrypted,
            hoists_sums=problem.hoists_sums,
        )

    @property
    def work(self) -> Work:
        return self._map.work

    def run(self, evaluator: Evaluator, x: Ciphertexts, constants: Constants) -> Ciphertexts:
        return self._map.run(evaluator, x, constants)
