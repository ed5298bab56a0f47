"""A product of tensors that exist already, under whatever keys they have."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hemm_torch.backends.constants import Constants
from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.core.sparse import Floats, Indices
from hemm_torch.kernels.matmul.algorithm import Shape
from hemm_torch.kernels.matmul.choice import Clock, choose_kernel
from hemm_torch.kernels.matmul.grids.pool import Side
from hemm_torch.kernels.matmul.kernel import Kernel, Task
from hemm_torch.kernels.matmul.routine import Entry, ProductRoutine, result_tiling, wanted_tiling
from hemm_torch.layouts.tiling import Tiling


class Factor(NamedTuple):
    values: Ciphertexts | Floats
    elements: Indices
    """The feature of each element of a stack of matrices."""
    tiling: Tiling
    """Of one row."""
    block: tuple[int, int] | None = None


def multiply_now(
    evaluator: Evaluator, factors: Sequence[Factor], forced: str | None
) -> tuple[Ciphertexts, Tiling, tuple[int, int] | None]:
    """The product, its layout and its block sizes. Levels are the user's to spend, so it takes as few as it can."""
    (batch, n, m), p = factors[0].elements.shape, factors[1].elements.shape[2]
    left, right = (Side.ENCRYPTED if isinstance(x.values, Ciphertexts) else Side.INPUT for x in factors)
    arriving = frozenset(x.block for x in factors if x.block)
    task = Task(batch, Shape(n, m, p), evaluator.parameters.slots, 1, (left, right), arriving)
    level = min(x.values.level for x in factors if isinstance(x.values, Ciphertexts))
    clock = Clock(evaluator.backend, level, evaluator.request, cached=False)

    def entry(kernel: Kernel, operand: int) -> Entry:
        values, elements, tiling, _ = factors[operand]
        wanted = wanted_tiling(kernel, operand, elements, tiling.features)
        return Entry(wanted, tiling if isinstance(values, Ciphertexts) else None)

    def around(kernel: Kernel) -> Iterator[float]:
        yield clock.receiving(kernel.tiles[2])
        yield from (clock.converting(x.source, x.wanted) for x in map(partial(entry, kernel), (0, 1)) if x.source)

    kernel = choose_kernel(task, clock, around, forced, levels=1)
    routine = ProductRoutine(kernel, (entry(kernel, 0), entry(kernel, 1)))
    product = routine.run(evaluator, [x.values for x in factors], Constants())
    return product, result_tiling(kernel), kernel.algorithm.result_block
