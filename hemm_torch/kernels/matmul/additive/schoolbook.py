"""The baseline: a scalar multiplication for each weight."""

from functools import cached_property

from hemm_torch.backends.additive.circuit import Circuit
from hemm_torch.kernels.matmul.additive.builder import Builder, bit_lengths, ladder_products
from hemm_torch.kernels.matmul.algorithm import AdditiveAlgorithm
from hemm_torch.kernels.matmul.registry import register_algorithm


@register_algorithm
class Schoolbook(AdditiveAlgorithm):
    """Every ladder is as long as the largest weight."""

    name = "additive-schoolbook"

    @cached_property
    def circuit(self) -> Circuit:
        weights = self.problem.weights
        builder, steps = Builder(weights.shape[1]), bit_lengths(abs(weights.values).max(initial=0))
        return builder.circuit(ladder_products(builder, weights, builder.inputs, steps.repeat(weights.shape[1])))
