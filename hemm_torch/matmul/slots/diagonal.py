"""The diagonal method of Halevi and Shoup."""

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.counts import Work
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.layouts.slot_map import SlotMap
from hemm_torch.matmul.algorithm import LinearMap, MapAlgorithm
from hemm_torch.matmul.registry import register_algorithm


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
