"""The `blas` algorithm: a layer as a GEMM on the residues of its input ciphertexts, in slots or in coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.core import Counts, Matrix, Work
from hemm_torch.core.sparse import MAX_ENTRIES
from hemm_torch.ir.cipher import Context, Data
from hemm_torch.kernels.matmul.algorithm import Kernel, MatrixProduct
from hemm_torch.kernels.matmul.blas.weights import SharedSecret
from hemm_torch.kernels.matmul.layer import LayerKernel, placed_weights
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.task import Layer, Task


@register_algorithm
@dataclass(frozen=True, eq=False)
class Blas(LayerKernel):
    """With a ciphertext for each feature, an output is a weighted sum of ciphertexts: no rotation, and no key."""

    windows: int | None
    products: int
    """How many weights it multiplies by."""

    name = "blas"

    @classmethod
    def objection_to(cls, task: Task) -> str | None:
        if task.coefficients:
            return SharedSecret.objection_to(task)
        if not task.layer or task.slots == 1:
            return super().objection_to(task)
        if task.sides[1] is Side.ENCRYPTED_WEIGHTS:
            return "it needs the weights in the clear"
        if task.width > 1:
            return "it needs a ciphertext for each feature, which hemm.convert(..., algorithm='blas') arranges"
        too_many = len(task.layer.groups) * task.layer.weights.entries > MAX_ENTRIES
        return f"its matrix would have more than the limit of {MAX_ENTRIES:,} entries" if too_many else None

    @classmethod
    def kernels_for(cls, task: Task) -> Sequence[Kernel]:
        if (layer := task.layer) is None:
            return SharedSecret.kernels_for(task)
        matrix = placed_weights(layer)[0]
        products = len(matrix.values) if isinstance(matrix, Matrix) else matrix.entries
        return [cls(layer.source, layer.target, layer.windows, products)]

    @property
    def work(self) -> Work:
        counts = Counts(0, 0, self.products, scalar_multiplications=self.products, rescales=self.target.size)
        return Work({0: counts}, depth=1)

    def run(self, context: Context, product: MatrixProduct, operands: Sequence[Data]) -> Ciphertexts:
        evaluator, x = context.evaluator, operands[0]
        evaluator.level_after(x.level, 1)

        def whole_weights() -> Matrix:
            matrix = placed_weights(Layer(product.weights, product.left[0], self.source, self.target, self.windows))[0]
            matrix = matrix if isinstance(matrix, Matrix) else matrix.written_out()
            return matrix.with_values(np.rint(matrix.values * evaluator.parameters.scales[x.level]))

        weights, blocks = context.constants.derived(whole_weights), x.split(self.source.tiles)
        sums = (evaluator.backend.combine(evaluator.keys, weights, block.items) for block in blocks)
        return Ciphertexts.join([evaluator.rescale(own, x.level) for own in sums])
