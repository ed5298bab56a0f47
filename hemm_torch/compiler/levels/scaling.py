"""Gives each value a unit, and counts the levels that lead to it.

Slots hold a value divided by its unit, so that they stay near 1 whatever the model's scale. A linear layer or a
series can produce any unit for free, so those produce the one that their consumer needs. A scalar factor merely
changes the unit.
"""

import math
import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from hemm_torch.approx.series import Series
from hemm_torch.backends.evaluator import is_whole
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.compiler.levels.placement import Placement
from hemm_torch.ir.graph import Graph, Linear, MatMul, Node, Pointwise, Product, Sum
from hemm_torch.kernels.arithmetic import SumOfProducts, WeightedSum
from hemm_torch.kernels.polynomial import ScaledSeries

# A leading coefficient below this share of the values would, as the unit, cost too much of the modulus.
_SMALLEST_LEAD = 2.0**-12


class LevelCost(NamedTuple):
    """What the kernel of a matrix product, with its conversions, asks of the levels."""

    needs: tuple[int, ...]
    """The levels from each operand to the result."""
    noise_gain: float = 1.0
    scales: bool = False
    """Whether it can multiply its result by a factor for free."""


class Scaling:
    """The unit and the depth of every node, and its constants in those units.

    Without `ranges` every unit is 1, as exact arithmetic needs. A product that `costs` leaves out takes one level.
    The depth includes `spare` levels below the outputs, which range checks may need.
    """

    def __init__(
        self,
        graph: Graph,
        ranges: Ranges | None,
        series: Mapping[Node, Series],
        costs: Mapping[Node, LevelCost],
        spare: int = 0,
    ) -> None:
        self.graph, self.costs, self._ranges, self._series, self._uses = graph, costs, ranges, series, graph.uses
        self.units: dict[Node, float] = {} if ranges else dict.fromkeys((*graph.inputs, *graph.nodes), 1.0)
        self.depths = dict.fromkeys(graph.inputs, 0)
        self.needs: dict[Node, tuple[int, ...]] = {}
        """The levels from each of a node's sources to the node."""
        self.constants: dict[Node, Any] = {}
        """A layer's weights, the factors of a sum or a product, or the series of a pointwise function."""
        for node in reversed(graph.nodes):
            self._request_units(node)
        for node in graph.inputs:
            self.units.setdefault(node, self._natural_unit(node))
        for node in graph.nodes:
            self.constants[node], self.needs[node] = self._scaled(node)
            self.depths[node] = max(map(operator.add, map(self.depths.get, node.sources), self.needs[node]))
        self.depth = max(self.depths.values()) + spare
        levels = [self.depth - self.depths[node] for node in graph.nodes]
        self.leveled = Placement(0.0, self.depth, levels, [False] * len(levels), [False] * len(levels))
        """The placement without bootstraps, in which every node runs as early as it can."""

    def levels_by_layer(self) -> dict[str, int]:
        """Returns the levels that each layer takes along the deepest path, so that they add up to the depth."""
        levels: Counter[str] = Counter()
        node = max(self.depths, key=self.depths.__getitem__)
        while node.sources:
            source = max(node.sources, key=self.depths.__getitem__)
            levels[node.names[0]] += self.depths[node] - self.depths[source]
            node = source
        return {name: count for name, count in reversed(levels.items()) if count}

    def _natural_unit(self, *nodes: Node) -> float:
        largest = self._ranges and max(self._ranges.seen[node].magnitude for node in nodes)
        return 2.0 ** round(math.log2(largest or 1.0))

    def _request_units(self, node: Node) -> None:
        """Asks the sources for the units that make `node` free of scaling."""
        if isinstance(node, MatMul) and node in self.units:
            self._share_unit(self.units[node], *node.sources)
        unit = self.units.setdefault(node, self._natural_unit(node))
        if isinstance(node, Pointwise):
            self.units[node.sources[0]] = self._series[node].radius
        elif isinstance(node, Sum):
            for source, factor in zip(node.sources, node.factors, strict=True):
                # A term far from the size of its sum keeps its own unit, or one of them would lose its precision.
                least = 2**-8 if self._uses[source] > 1 or not source.sources else 0
                if factor and least <= self._natural_unit(source) * abs(factor) / unit <= 2**8:
                    self.units.setdefault(source, unit / abs(factor))
        elif isinstance(node, Product):
            if len(node.sources) == 2:
                self._share_unit(unit, *node.sources)
            for side in (node.sources[::2], node.sources[1::2]):
                for source in side:
                    self.units.setdefault(source, self._natural_unit(*side))

    def _share_unit(self, unit: float, x: Node, y: Node) -> None:
        """Asks two factors for units whose product is `unit`.

        A value and its normalizer are never large together. With their natural units, the product would be tiny.
        """
        if x is y:
            self.units.setdefault(x, math.sqrt(unit))
            return
        free = [node for node in (x, y) if node not in self.units]
        excess = math.prod(self.units.get(node, self._natural_unit(node)) for node in (x, y)) / unit
        for node in free if 2**-4 <= excess <= 2**16 else ():
            self.units[node] = self._natural_unit(node) / excess ** (1 / len(free))

    def _scaled(self, node: Node) -> tuple[Any, tuple[int, ...]]:
        """Settles the unit of a node whose sources have theirs. Returns its constants, and the levels that it needs."""
        units, depths = [self.units[x] for x in node.sources], [self.depths[x] for x in node.sources]
        cost = self.costs.get(node, LevelCost((1,) * len(units)))
        match node:
            case Linear():
                return node.weights.scaled(units[0] / self.units[node]), cost.needs
            case MatMul():
                self.units[node] = self.units[node] if cost.scales else math.prod(units)
                return math.prod(units) / self.units[node], cost.needs
            case Sum():
                factors = self._common_unit(node, list(map(operator.mul, node.factors, units)), depths)
                return factors, WeightedSum.needs(factors)
            case Pointwise():
                series = self._scaled_series(node)
                return series, (series.depth,)
        sizes = list(map(operator.mul, units[::2], units[1::2]))
        self.units[node] = min(sizes)
        factors = self._common_unit(node, sizes, depths[::2])
        return factors, SumOfProducts.needs(factors)

    def _common_unit(self, node: Node, sizes: list[float], depths: list[int]) -> tuple[float, ...]:
        """Gives `node` the unit in which its deepest terms have whole factors, and returns the factors."""

        def factors(unit: float) -> tuple[float, ...]:
            return tuple(float(round(size / unit)) if is_whole(size / unit) else size / unit for size in sizes)

        requested = self.units[node]
        deepest = sorted(abs(size) for size, depth in zip(sizes, depths, strict=True) if depth == max(depths))
        # Any other unit than the requested one must leave the stored values within reach of the modulus.
        units = [requested, *(size for size in deepest if size > requested * _SMALLEST_LEAD)]
        self.units[node] = min(units, key=lambda unit: max(map(operator.add, depths, WeightedSum.needs(factors(unit)))))
        return factors(self.units[node])

    def _scaled_series(self, node: Pointwise) -> ScaledSeries:
        source, series = node.sources[0], self._series[node]
        if node.exact:
            # A polynomial holds on any interval, so it takes the one that needs no scaling.
            radius = self.units[source]
            series = Series.fit(node.activation.function, series.centre - radius, series.centre + radius, series.degree)
            lead = abs(float(series.coefficients[-1]))
            if series.degree.bit_count() == 1 and lead > self.units[node] * _SMALLEST_LEAD:
                self.units[node] = lead
        return ScaledSeries(series, self.units[source], self.units[node])
