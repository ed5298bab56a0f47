"""The baseline: a scalar multiplication for each weight."""

from functools import cached_property

from hemm_torch.backends.additive.builder import schoolbook_circuit
from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.kernels.matmul.additive.kernel import CircuitKernel
from hemm_torch.kernels.matmul.registry import register_algorithm


@register_algorithm
class Schoolbook(CircuitKernel):
    """Every ladder is as long as the largest weight."""

    name = "additive-schoolbook"

    @cached_property
    def circuit(self) -> Circuit:
        return schoolbook_circuit(self.weights)
