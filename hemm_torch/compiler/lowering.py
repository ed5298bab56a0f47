"""From the graph to a program: gives each value a unit, and counts the levels.

Slots hold a value divided by its unit, so that they stay near 1 whatever the model's scale. A linear layer or a
series can produce any unit for free, so those produce the one that their consumer needs; a scalar factor merely
changes the unit.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hemm_torch.approx.series import Series
from hemm_torch.backends.evaluator import is_whole
from hemm_torch.compiler.graph import Graph, Linear, MatMul, Node, PlainInput, Pointwise, Product, Sum
from hemm_torch.compiler.program import (
    LinearOperation,
    MatMulOperation,
    Operation,
    ProductOperation,
    Program,
    SeriesOperation,
    SumOperation,
)
from hemm_torch.compiler.ranges import Ranges
from hemm_torch.kernels.polynomial import ScaledSeries

# A leading coefficient below this share of the values would, as the unit, cost too much of the modulus.
_SMALLEST_LEAD = 2.0**-12


class Toll(NamedTuple):
    """What the routine of a matrix product asks of the program."""

    levels: tuple[int, ...] = (1, 1)
    """From each operand to the result."""
    noise_gain: float = 1.0
    scales: bool = False
    """Whether it can multiply its result by a factor for free."""


def lower(
    graph: Graph, ranges: Ranges | None, series: Mapping[Node, Series], tolls: Iterable[tuple[int, Toll]] = ()
) -> Program:
    """`tolls` go by position. Without `ranges` every unit is 1, as exact arithmetic needs."""
    return _Lowering(graph, ranges, series, {graph.nodes[position]: toll for position, toll in tolls}).program


class _Lowering:
    def __init__(
        self, graph: Graph, ranges: Ranges | None, series: Mapping[Node, Series], tolls: Mapping[Node, Toll]
    ) -> None:
        self._ranges, self._series, self._tolls, self._uses = ranges, series, tolls, graph.uses
        self._numbers = {node: number for number, node in enumerate([*graph.inputs, *graph.nodes])}
        self._units: dict[Node, float] = {}
        for node in reversed(graph.nodes):
            self._request_units(node)
        for node in graph.inputs:
            self._units.setdefault(node, self._natural_unit(node))
        self._depths = dict.fromkeys(graph.inputs, 0)
        factors = (source for node in graph.nodes if isinstance(node, MatMul) for source in node.sources)
        self.program = Program(
            tuple(node.features for node in graph.inputs),
            frozenset(self._numbers[source] for source in factors if isinstance(source, PlainInput)),
            tuple(self._operation(node) for node in graph.nodes),
            tuple(self._numbers[node] for node in graph.outputs),
            tuple(self._units[node] for node in self._numbers),
        )

    def _natural_unit(self, *nodes: Node) -> float:
        if self._ranges is None:
            return 1.0
        return 2.0 ** round(math.log2(max(self._ranges.seen[node].magnitude for node in nodes) or 1.0))

    def _request_units(self, node: Node) -> None:
        """Asks the sources for the units that make `node` free of scaling."""
        if isinstance(node, MatMul) and node in self._units:
            self._share_unit(self._units[node], *node.sources)
        unit = self._units.setdefault(node, self._natural_unit(node))
        if isinstance(node, Pointwise):
            self._units[node.sources[0]] = self._series[node].radius
        elif isinstance(node, Sum):
            for source, factor in zip(node.sources, node.factors, strict=True):
                # A term far from the size of its sum keeps its own unit, or one of them would lose its precision.
                least = 2**-8 if self._uses[source] > 1 or not source.sources else 0
                if factor and least <= self._natural_unit(source) * abs(factor) / unit <= 2**8:
                    self._units.setdefault(source, unit / abs(factor))
        elif isinstance(node, Product):
            if len(node.sources) == 2:
                self._share_unit(unit, *node.sources)
            for side in (node.sources[::2], node.sources[1::2]):
                for source in side:
                    self._units.setdefault(source, self._natural_unit(*side))

    def _share_unit(self, unit: float, x: Node, y: Node) -> None:
        """Asks two factors for units whose product is `unit`.

        A value and its normalizer are never large together. With their natural units, the product would be tiny.
        """
        if x is y:
            self._units.setdefault(x, math.sqrt(unit))
            return
        free = [node for node in (x, y) if node not in self._units]
        excess = math.prod(self._units.get(node, self._natural_unit(node)) for node in (x, y)) / unit
        for node in free if 2**-4 <= excess <= 2**16 else ():
            self._units[node] = self._natural_unit(node) / excess ** (1 / len(free))

    def _operation(self, node: Node) -> Operation:
        match node:
            case Linear():
                operation = self._linear(node)
            case MatMul():
                operation = self._matmul(node)
            case Sum():
                operation = self._sum(node)
            case Pointwise():
                operation = self._pointwise(node)
            case _:
                operation = self._product(node)
        self._depths[node] = operation.depth
        return operation

    def _head(self, node: Node, depth: int) -> tuple[tuple[str, ...], tuple[int, ...], int, int]:
        return node.names, tuple(self._numbers[source] for source in node.sources), node.features, depth

    def _linear(self, node: Linear) -> Operation:
        source, unit = node.sources[0], self._units[node]
        weights, toll = node.weights.scaled(self._units[source] / unit), self._tolls.get(node, Toll())
        head = self._head(node, self._depths[source] + toll.levels[0])
        return LinearOperation(*head, node.bias / unit, weights, node.groups, toll.noise_gain)

    def _matmul(self, node: MatMul) -> Operation:
        toll, size = self._tolls.get(node, Toll()), math.prod(self._units[source] for source in node.sources)
        if not toll.scales:
            self._units[node] = size
        depth = max(self._depths[source] + levels for source, levels in zip(node.sources, toll.levels, strict=True))
        return MatMulOperation(
            *self._head(node, depth), node.left, node.right, size / self._units[node], toll.noise_gain
        )

    def _common_unit(self, node: Node, sizes: list[float], depths: list[int]) -> tuple[tuple[float, ...], int]:
        """Gives `node` the unit in which its deepest terms have whole factors. Returns the factors and the depth."""

        def outcome(unit: float) -> tuple[tuple[float, ...], int]:
            factors = tuple(float(round(size / unit)) if is_whole(size / unit) else size / unit for size in sizes)
            return factors, max(depth + (not is_whole(factor)) for depth, factor in zip(depths, factors, strict=True))

        requested = self._units[node]
        deepest = sorted(abs(size) for size, depth in zip(sizes, depths, strict=True) if depth == max(depths))
        # Any other unit than the requested one must leave the stored values within reach of the modulus.
        units = [requested, *(size for size in deepest if size > requested * _SMALLEST_LEAD)]
        self._units[node] = min(units, key=lambda unit: outcome(unit)[1])
        return outcome(self._units[node])

    def _sum(self, node: Sum) -> Operation:
        sizes = [factor * self._units[source] for source, factor in zip(node.sources, node.factors, strict=True)]
        factors, depth = self._common_unit(node, sizes, [self._depths[source] for source in node.sources])
        return SumOperation(*self._head(node, depth), node.bias / self._units[node], factors)

    def _product(self, node: Node) -> Operation:
        pairs = list(zip(node.sources[::2], node.sources[1::2], strict=True))
        sizes = [self._units[x] * self._units[y] for x, y in pairs]
        self._units[node] = min(sizes)
        factors, depth = self._common_unit(node, sizes, [self._depths[x] for x, _ in pairs])
        return ProductOperation(*self._head(node, max(depth, *(self._depths[y] for _, y in pairs)) + 1), factors)

    def _pointwise(self, node: Pointwise) -> Operation:
        source, series = node.sources[0], self._series[node]
        if node.exact:
            # A polynomial holds on any interval, so it takes the one that needs no scaling.
            radius = self._units[source]
            series = Series.fit(node.activation.function, series.centre - radius, series.centre + radius, series.degree)
            lead = abs(float(series.coefficients[-1]))
            if series.degree.bit_count() == 1 and lead > self._units[node] * _SMALLEST_LEAD:
                self._units[node] = lead
        scaled = ScaledSeries(series, self._units[source], self._units[node])
        head = self._head(node, self._depths[source] + scaled.depth)
        return SeriesOperation(*head, scaled, node.exact, node.activation.function)
