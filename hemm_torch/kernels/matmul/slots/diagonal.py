"""The diagonal method of Halevi and Shoup."""

from collections.abc import Sequence
from dataclasses import dataclass

from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.core import Work
from hemm_torch.ir.cipher import Context, Data
from hemm_torch.kernels.matmul.algorithm import Kernel, MatrixProduct
from hemm_torch.kernels.matmul.blas.residues import Blas
from hemm_torch.kernels.matmul.layer import LayerKernel, placed_weights
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.task import Layer, Task
from hemm_torch.kernels.transform import LinearTransform

_MOST_DIAGONALS = 2**24


@register_algorithm
@dataclass(frozen=True, eq=False)
class Diagonal(LayerKernel):
    """A sum of rotations times diagonals, for any weights and any number of rows to a ciphertext."""

    windows: int | None
    transform: LinearTransform

    name = "diagonal"

    @classmethod
    def objection_to(cls, task: Task) -> str | None:
        if (layer := task.layer) and task.slots > 1:
            fewest = len(layer.groups) * layer.weights.entries // max(layer.source.period, layer.target.period)
            if fewest > _MOST_DIAGONALS:
                return f"its weights would fill more than the limit of {_MOST_DIAGONALS:,} plaintexts"
        return super().objection_to(task)

    @classmethod
    def is_outclassed(cls, task: Task) -> bool:
        """With a ciphertext for each feature, a diagonal is one weight, which `blas` multiplies by as a scalar."""
        return Blas.objection_to(task) is None

    @classmethod
    def kernels_for(cls, task: Task) -> Sequence[Kernel]:
        assert task.layer
        layer, encrypted = task.layer, task.sides[1] is Side.ENCRYPTED_WEIGHTS
        # Skipping the zeros of encrypted weights would show where they are.
        placed = placed_weights(layer, keeps_zeros=encrypted)
        transform = LinearTransform.plan(*placed, encrypted=encrypted, hoists_sums=layer.hoists_sums)
        transforms = transform.with_periods() if layer.encodes_periods and not encrypted else [transform]
        return [cls(layer.source, layer.target, layer.windows, own) for own in transforms]

    @property
    def as_published(self) -> bool:
        return not (self.transform.paired or self.transform.double_hoisted)

    @property
    def variant(self) -> str:
        return "complex" * self.transform.paired

    @property
    def work(self) -> Work:
        return self.transform.work

    def run(self, context: Context, product: MatrixProduct, operands: Sequence[Data]) -> Ciphertexts:
        layer = Layer(product.weights, product.left[0], self.source, self.target, self.windows)
        in_lanes = self.transform.source.lanes > self.source.lanes
        return self.transform.run(context, operands[0], lambda: placed_weights(layer, in_lanes=in_lanes)[0])
