"""Section 5.1 of the bicyclic paper: Strassen's recursion over Algorithm 5."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from hemm_torch.kernels.matmul.grids import Grid, Product, ProductAlgorithm
from hemm_torch.kernels.matmul.operands import Shape
from hemm_torch.kernels.matmul.registry import register_algorithm
from hemm_torch.kernels.matmul.slots.bicyclic import Bicyclic
from hemm_torch.kernels.matmul.slots.coprime import best_blocks


@register_algorithm
@dataclass(frozen=True, eq=False)
class BicyclicStrassen(Bicyclic):
    """Halves all three sizes `halvings` times, until Algorithm 5 fits a vector or a size is 1. It takes one level."""

    halvings: int

    name = "bicyclic-strassen"

    @classmethod
    def objection(cls, problem: Product) -> str | None:
        return None

    @classmethod
    def variants(cls, problem: Product, *, whole: bool = False) -> Iterator[ProductAlgorithm]:
        def leaf(halvings: int) -> Product:
            return replace(problem, shape=problem.shape.blocks_of(Shape(*[2**halvings] * 3)))

        halvings = 0
        while Bicyclic.objection(leaf(halvings)) and min(leaf(halvings).shape) > 1:
            halvings += 1
        fits = Bicyclic.objection(leaf(halvings)) is None
        for block in best_blocks(leaf(halvings), cls.slots, cls.block_cost, whole=fits):
            yield from (cls(problem, block, *schedule, halvings) for schedule in cls.schedules(block.m))

    @cached_property
    def grid(self) -> Shape:
        """The numbers of blocks are rounded up to multiples of 2^halvings, so that every halving is exact."""
        parts = Shape(*[2**self.halvings] * 3)
        return Shape(*(size << self.halvings for size in self.problem.shape.blocks_of(self.block).blocks_of(parts)))

    @property
    def rough_cost(self) -> float:
        leaf = Shape(*(size * count >> self.halvings for size, count in zip(self.block, self.grid, strict=True)))
        one = Bicyclic(replace(self.problem, shape=leaf), self.block, self.stride, self.giant_steps)
        return float(7**self.halvings * one.rough_cost)

    @property
    def noise_gain(self) -> float:
        return 3.0**self.halvings

    def multiply(self, a: Grid, b: Grid) -> Grid:
        return self._recurse(a, b, self.halvings)

    def _recurse(self, a: Grid, b: Grid, halvings: int) -> Grid:
        if halvings == 0:
            return super().multiply(a, b)
        (a11, a12, a21, a22), (b11, b12, b21, b22) = _quarters(a), _quarters(b)
        factors = [
            (a11 + a22, b11 + b22),
            (a21 + a22, b11),
            (a11, b12 - b22),
            (a22, b21 - b11),
            (a11 + a12, b22),
            (a21 - a11, b11 + b12),
            (a12 - a22, b21 + b22),
        ]
        jobs = [partial(self._recurse, *pair, halvings - 1) for pair in factors]
        m1, m2, m3, m4, m5, m6, m7 = (a if a.encrypted else b).alike(jobs)
        upper, lower = [m1 + m4 - m5 + m7, m3 + m5], [m2 + m4, m1 - m2 + m3 + m6]
        return Grid.concatenate([Grid.concatenate(half, axis=1) for half in (upper, lower)])


def _quarters(x: Grid) -> list[Grid]:
    down, across = x.shape[0] // 2, x.shape[1] // 2
    return [x[i : i + down, j : j + across] for i in (0, down) for j in (0, across)]
