"""Section 5.1 of the bicyclic paper: the schoolbook product of blocks, for matrices of any size."""

from collections.abc import Iterator

from hemm_torch.kernels.matmul.grids import Product, ProductAlgorithm
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.bicyclic import Bicyclic
from hemm_torch.kernels.matmul.slots.bicyclic_log import BicyclicLog


@register_algorithm
class BicyclicBlock(Bicyclic):
    """Offers Algorithms 5 and 6 on blocks. Unlike the paper, it rotates a block once for all products that use it."""

    name = "bicyclic-block"

    @classmethod
    def objection(cls, problem: Product) -> str | None:
        return None

    @classmethod
    def variants(cls, problem: Product, *, whole: bool = False) -> Iterator[ProductAlgorithm]:
        yield from Bicyclic.variants(problem, whole=whole)
        yield from BicyclicLog.variants(problem, whole=whole)
