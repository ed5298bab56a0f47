"""Measures what polynomials add to the outputs' error, on as few calibration rows as will do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import itemgetter

import numpy as np

from hemm_torch.approx.activation import Approximation
from hemm_torch.approx.step import SHARE_FOR_ERRORS
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.core import Floats
from hemm_torch.core.sparse import as_doubles
from hemm_torch.ir.graph import Graph, Node, Pointwise, product_terms

# A search evaluates its rows many times, and keeps every node's values on them.
_MOST_ROWS = 256
_MOST_PRODUCTS = 2**32
_MOST_VALUES = 2**24
_SLOW_PRODUCTS = 2**35
# Earlier polynomials may use up this share of a range's margin. The rest is for noise and for other inputs.
_SHARE_OF_MARGIN = 0.75
# A range without a margin counts as having this share of its width.
_LEAST_MARGIN = 0.02


@dataclass(frozen=True)
class Target:
    """The polynomials of `nodes` must keep each output within `tolerance` of its `largest` value."""

    nodes: list[Pointwise]
    ranges: Ranges
    largest: dict[Node, float]
    tolerance: float

    @staticmethod
    def of(graph: Graph, nodes: list[Pointwise], ranges: Ranges, largest: list[float], tolerance: float) -> "Target":
        """`largest` has a value for each output. Of outputs that share a node, the smallest counts.

        The input of a comparison counts as an output, which has to be right to a share of the gap.
        """
        compared = [(node.sources[0], SHARE_FOR_ERRORS * gap / tolerance) for node, gap in ranges.gaps.items()]
        pairs = sorted([*zip(graph.outputs, largest, strict=True), *compared], key=itemgetter(1), reverse=True)
        return Target(nodes, ranges, dict(pairs), tolerance)

    def errors(
        self, values: Iterable[tuple[Node, Floats]], exact: Mapping[Node, Floats], enough: float = np.inf
    ) -> Floats:
        """Returns the error of each row. Pushing a later polynomial out of its range counts as missing the tolerance.

        The outputs alone would not show that, since a norm undoes the error of the one before it. It stops reading
        `values` as soon as a row errs by more than `enough`.
        """
        worst: Floats = np.zeros(1)
        with np.errstate(over="ignore", invalid="ignore"):
            for node, rows in values:
                errors = [self._excursions(reader, rows) for reader in self._readers.get(node, ())]
                if node in self.largest:
                    errors.append(np.abs(rows - exact[node]).max(1) / self.largest[node])
                if errors and (worst := reduce(np.maximum, errors, worst)).max() > enough:
                    break
        return np.nan_to_num(worst, nan=np.inf, posinf=np.inf)

    def _excursions(self, node: Pointwise, rows: Floats) -> Floats:
        seen, domain = self.ranges.seen[node.sources[0]], self.ranges.domain(node)
        # Near a pole, a share of the width would reach far past it.
        least = _LEAST_MARGIN * (np.abs(domain) if node.activation.singular else np.ptp(domain).repeat(2))
        below = (seen.low - rows.min(1)) / max(seen.low - domain.low, least[0] or least[1])
        above = (rows.max(1) - seen.high) / max(domain.high - seen.high, least[1])
        share = np.maximum(above, below) / _SHARE_OF_MARGIN
        return np.where(share > 1, share * self.tolerance, 0)

    @cached_property
    def _readers(self) -> dict[Node, list[Pointwise]]:
        return {x.sources[0]: [node for node in self.nodes if node.sources == x.sources] for x in self.nodes}


class ErrorMeter:
    """Measures the error on a few rows. It keeps their exact values, so that it need only compute what changes."""

    def __init__(self, graph: Graph, inputs: list[Floats], target: Target) -> None:
        self._graph, self._inputs, self._target = graph, inputs, target
        self._exact = dict(graph.values(inputs))
        self.is_slow = len(target.nodes) * len(inputs[0]) * sum(map(product_terms, graph.nodes)) > _SLOW_PRODUCTS
        """Whether it takes seconds to measure every node on its own."""

    def error(self, series: Mapping[Node, Approximation], enough: float = np.inf) -> float:
        """Returns the largest error with these series in place of their functions, or some error above `enough`."""
        values = self._graph.values(self._inputs, series, self._exact)
        return float(self._target.errors(values, self._exact, enough).max())

    def local_error(self, node: Pointwise, series: Approximation) -> float:
        """Returns the root mean square of the error of a series on its exact input, relative to that of the values."""
        exact = as_doubles(self._exact[node])
        return float((series(as_doubles(self._exact[node.sources[0]])) - exact).norm() / (exact.norm() or 1))


def errors_on(
    rows: slice, graph: Graph, inputs: list[Floats], target: Target, series: Mapping[Node, Approximation]
) -> Floats:
    """Returns the error of these rows of the calibration with these series, up to where the first misses the target."""
    exact = {node: values[rows] for node, values in target.ranges.results.items()}
    return target.errors(graph.values([values[rows] for values in inputs], series, exact), exact, target.tolerance)


def rows_to_search(graph: Graph) -> int:
    """Returns how many rows a meter of this graph may have."""
    products = sum(map(product_terms, graph.nodes))
    values = sum(node.features for node in graph.nodes)
    return max(1, min(_MOST_ROWS, _MOST_PRODUCTS // (1 + products), _MOST_VALUES // (1 + values)))
