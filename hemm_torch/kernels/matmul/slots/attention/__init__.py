"""The two products of attention, with the tokens in the inner lanes, where linear layers and norms keep them."""

from collections.abc import Iterator

from hemm_torch.kernels.matmul.grids import Product, ProductAlgorithm
from hemm_torch.kernels.matmul.operands import Side
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.attention.direct import Context, Scores
from hemm_torch.kernels.matmul.slots.attention.layout import HeadLayout
from hemm_torch.kernels.matmul.slots.attention.skewed import SkewedContext, SkewedScores
from hemm_torch.kernels.matmul.task import Task
from hemm_torch.layouts.tiling import power_of_two_above

__all__ = ["Attention", "Context", "Scores"]


@register_algorithm
class Attention(HeadLayout):
    """Offers any product both as Q · Kᵀ and as W · V."""

    @classmethod
    def objection(cls, problem: Product) -> str | None:
        n, m, p = problem.shape
        needed = max(2, problem.members) * power_of_two_above(max(n, min(m, p)))
        if needed > problem.width:
            return f"the tokens of {problem.shape} need {needed:,} slots in one ciphertext, and have {problem.width:,}"
        return None

    @classmethod
    def is_outclassed(cls, task: Task) -> bool:
        """One row times weights is what `diagonal` does, and takes long here even to count."""
        return task.shape.n == 1 and task.sides[1] is Side.WEIGHTS

    @classmethod
    def variants(cls, problem: Product) -> Iterator[ProductAlgorithm]:
        n, m, p = problem.shape
        scores, context = (problem, power_of_two_above(max(n, p)), m), (problem, power_of_two_above(max(n, m)), p)
        skewed = (x for x in (SkewedScores(*scores), SkewedContext(*context)) if x.applies)
        for variant in (Scores(*scores), Context(*context), *skewed):
            if max(variant.segment, 2 * variant.length) <= problem.width:
                yield variant
