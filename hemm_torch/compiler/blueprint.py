"""One way to lay a graph out on a ring: its lanes, a kernel for each product, and each value's layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from hemm_torch.compiler.families import Family, complete_layouts, find_families
from hemm_torch.compiler.graph import Graph, Linear, MatMul, Node, PlainInput, Pointwise, Product
from hemm_torch.compiler.lowering import Toll
from hemm_torch.core.sparse import Indices
from hemm_torch.kernels.matmul.algorithm import Shape
from hemm_torch.kernels.matmul.choice import Clock, choose_kernel, objections_to
from hemm_torch.kernels.matmul.grids.pool import Side
from hemm_torch.kernels.matmul.kernel import Kernel, Task
from hemm_torch.kernels.matmul.routine import Entry, ProductRoutine, result_tiling, wanted_tiling
from hemm_torch.layouts.tiling import Tiling

# A layer on groups with more entries than this keeps its inner lanes, and is not written out for another layout.
_SMALL_LAYER = 2**18


@dataclass(frozen=True, eq=False)
class Blueprint:
    """It holds no weights. Values and positions are numbered as in the program."""

    lanes: int
    tilings: tuple[Tiling, ...]
    products: dict[int, ProductRoutine]
    patches: dict[int, Indices]
    """For a layer whose input the client lays out in patches, the place that each weight reads."""

    @property
    def tolls(self) -> tuple[tuple[int, Toll], ...]:
        return tuple(
            (position, Toll(routine.levels, routine.kernel.algorithm.noise_gain, routine.target is not None))
            for position, routine in self.products.items()
        )


class Hopeless(Exception):
    """A draft cannot beat the best plan so far."""


@dataclass(eq=False)
class Setting:
    """What all drafts on one ring share, with the figures that they have worked out."""

    graph: Graph
    clock: Callable[[Node], Clock]
    slots: int
    forced: Mapping[Node, str]
    weights: Side
    hopeless_seconds: float = math.inf
    """A draft is dropped, before its layouts are built, if one kernel takes longer."""

    def __post_init__(self) -> None:
        self.families = find_families(self.graph)
        self.layouts = cache(self._layouts)
        self._conversions: dict[Hashable, float] = {}

    def converting(self, node: Node, kernel: Kernel, matrix: int, index: Indices | None, other: Tiling) -> float:
        """The time between `other` and the kernel's layout of an operand with that `index`, or of the result."""
        key = node, kernel.layout_key, matrix, other
        if key not in self._conversions:
            own = result_tiling(kernel) if index is None else wanted_tiling(kernel, matrix, index, other.features)
            self._conversions[key] = self.clock(node).converting(*(own, other)[:: 1 if index is None else -1])
        return self._conversions[key]

    def _layouts(self, lanes: int, fixed: tuple[tuple[Family, Tiling], ...]) -> dict[Family, Tiling]:
        return complete_layouts(self.graph, self.families, dict(fixed), self.slots, lanes)


class Draft:
    """One blueprint, as its products are added in order."""

    def __init__(self, setting: Setting, lanes: int, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._setting, self._graph, self._families, self._lanes = setting, setting.graph, setting.families, lanes
        self._fixed: dict[Family, Tiling] = {}
        self._blocks: dict[Family, tuple[int, int]] = {}
        self._copies: dict[Node, list[Tiling]] = {}
        self._products: dict[int, ProductRoutine] = {}

    def add_product(self, node: Node, preferred: str | None, levels: int | None) -> None:
        setting, operands = self._setting, self._operands(node)
        (batch, n, m), p = operands[0][1].shape, operands[1][1].shape[2]
        left, right = (
            setting.weights if x is None else Side.INPUT if isinstance(x, PlainInput) else Side.ENCRYPTED
            for x, _ in operands
        )
        arriving = frozenset(self._blocks[self._families[x]] for x in node.sources if self._families[x] in self._blocks)
        task = Task(batch, Shape(n, m, p), setting.slots, self._lanes, (left, right), arriving)
        name = setting.forced.get(node) or (preferred if preferred and not objections_to(task)[preferred] else None)
        kernel = choose_kernel(task, setting.clock(node), lambda kernel: self._around(node, kernel), name, levels)

        if setting.clock(node).seconds(kernel.work) > setting.hopeless_seconds:
            raise Hopeless

        first, second = (self._entry(kernel, operand, x, index) for operand, (x, index) in enumerate(operands))
        routine = ProductRoutine(kernel, (first, second), self._target(node, kernel))
        self._products[self._graph.nodes.index(node)] = routine

    def finished(self) -> Blueprint:
        layouts = self._layouts()
        tilings = tuple(
            Tiling.joined(self._copies[node]) if node in self._copies else layouts[self._families[node]]
            for node in (*self._graph.inputs, *self._graph.nodes)
        )
        return Blueprint(self._lanes, tilings, self._products, {})

    def _layouts(self) -> dict[Family, Tiling]:
        return self._setting.layouts(self._lanes, tuple(self._fixed.items()))

    def _operands(self, node: Node) -> list[tuple[Node | None, Indices]]:
        """Each one's node, or `None` for weights, and the feature of each element."""
        if isinstance(node, MatMul):
            return list(zip(node.sources, (node.left, node.right), strict=True))
        assert isinstance(node, Linear)
        height, width = node.weights.shape
        groups = np.arange(width)[None] if node.groups is None else node.groups
        return [(node.sources[0], groups[None]), (None, np.arange(height * width).reshape(height, width).T[None])]

    def _is_laid_out_at_will(self, node: Node) -> bool:
        """Whether it is an input that can come in one layout for each of its readers."""
        family = self._families[node]
        return not node.sources and len(family.members) == 1 and not self._has_large_layers(family)

    def _layers(self, family: Family) -> list[Linear]:
        return [layer for layer in family.layers if layer not in self._nodes]

    def _has_large_layers(self, family: Family) -> bool:
        return any(layer.entries > _SMALL_LAYER and layer.group_count > 1 for layer in self._layers(family))

    def _around(self, node: Node, kernel: Kernel) -> Iterator[float]:
        """The time that a kernel's layouts cost elsewhere. A layer that reads or writes one is like a conversion."""
        clock, layouts, family = self._setting.clock(node), self._layouts(), self._families[node]
        converting = partial(self._setting.converting, node, kernel)
        for operand, (x, index) in enumerate(self._operands(node)):
            if x is None or isinstance(x, PlainInput):
                continue
            if self._is_laid_out_at_will(x):
                yield clock.sending(kernel.tiles[operand])
            else:
                yield converting(operand, index, layouts[self._families[x]])
        if family in self._fixed or any(layer.weighted for layer in self._layers(family)):
            yield converting(2, None, layouts[family])
        else:
            products = sum(isinstance(member, Product | Pointwise) for member in family.members)
            yield clock.receiving(kernel.tiles[2]) + clock.seconds_of(relinearizations=products * kernel.tiles[2])

    def _entry(self, kernel: Kernel, operand: int, node: Node | None, index: Indices) -> Entry:
        wanted = wanted_tiling(kernel, operand, index, index.size if node is None else node.features)
        if node is None:
            return Entry(wanted)
        if self._is_laid_out_at_will(node):
            copies = self._copies.setdefault(node, [])
            copies += [wanted] * (wanted not in copies)
            return Entry(wanted, first_tile=sum(copy.tiles for copy in copies[: copies.index(wanted)]))
        family = self._families[node]
        tiling = self._settle(family, wanted if wanted.is_complete else None)
        return Entry(wanted, None if tiling == wanted else tiling)

    def _target(self, node: Node, kernel: Kernel) -> Tiling | None:
        family, result = self._families[node], result_tiling(kernel)
        if family not in self._fixed and (block := kernel.algorithm.result_block):
            self._blocks[family] = block
        tiling = self._settle(family, result if family.tolerates_junk else replace(result, junk=False))
        return None if tiling == result else tiling

    def _settle(self, family: Family, wish: Tiling | None) -> Tiling:
        """Gives the family the layout that it has already, or else the wished one if its layers can take that."""
        if family not in self._fixed:
            usual = self._layouts()[family]
            suits = wish and (not self._has_large_layers(family) or (wish.inner == usual.inner and not wish.junk))
            self._fixed[family] = wish if wish and suits else usual
        return self._fixed[family]
