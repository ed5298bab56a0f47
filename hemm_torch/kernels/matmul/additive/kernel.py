"""What the algorithms of the additive schemes share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from hemm_torch.backends.additive.backend import AdditiveBackend
from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.backends.evaluator import Ciphertexts
from hemm_torch.core import Matrix, Work
from hemm_torch.ir.cipher import Context, Data
from hemm_torch.kernels.matmul.algorithm import Kernel, MatrixProduct
from hemm_torch.kernels.matmul.layer import LayerKernel
from hemm_torch.kernels.matmul.task import Task


@dataclass(frozen=True, eq=False)
class CircuitKernel(LayerKernel):
    """Compiles whole `weights` into a circuit of sums and ladders, which both additive schemes run."""

    weights: Matrix
    vectors: int
    """About how many vectors a call multiplies them by."""

    @classmethod
    def objection_to(cls, task: Task) -> str | None:
        return None if task.slots == 1 else "it needs hemm.convert with scheme='elgamal' or 'paillier'"

    @classmethod
    def kernels_for(cls, task: Task) -> Sequence[Kernel]:
        assert task.layer
        layer = task.layer
        return [cls(layer.source, layer.target, layer.weights.matrix, layer.rows * len(layer.groups))]

    @property
    @abstractmethod
    def circuit(self) -> Circuit:
        """The circuit, which takes one vector, or a few one after another."""

    @property
    def depth(self) -> int:
        return 0

    @property
    def runs(self) -> int:
        return -(-self.vectors * self.weights.shape[1] // self.circuit.inputs)

    @property
    def work(self) -> Work:
        counts = self.circuit.counts
        return Work({0: counts * self.runs}, ladder_steps=(self.circuit.operations - counts.additions) * self.runs)

    def fits(self, product: MatrixProduct) -> bool:
        return super().fits(product) and self.weights.shape == product.weights.shape

    def run(self, context: Context, product: MatrixProduct, operands: Sequence[Data]) -> Ciphertexts:
        backend, items = cast(AdditiveBackend, context.evaluator.backend), operands[0].items
        picked = np.fromiter(items, object, len(items)).reshape(context.rows, -1)[:, product.left].ravel()
        # A circuit that takes several vectors has its last run filled up with repeats.
        filled = np.resize(picked, len(picked) + -len(picked) % self.circuit.inputs).tolist()
        results = backend.evaluate(context.evaluator.keys, self.circuit, filled)
        return Ciphertexts(results[: context.rows * self.target.features], 0)
