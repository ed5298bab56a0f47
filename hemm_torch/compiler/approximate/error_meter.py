"""Measures what polynomials add to the outputs' error, on as few calibration rows as will do."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hemm_torch.approx.activation import Approximation
from hemm_torch.compiler.calibrate.inputs import chunks
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.core import Floats
from hemm_torch.ir.graph import Graph, Linear, Node, Pointwise

# A search evaluates its rows many times, and keeps every node's values on them.
_MOST_ROWS = 256
_MOST_PRODUCTS = 2**32
_MOST_VALUES = 2**24
# Earlier polynomials may use up this share of a range's margin. The rest is for noise and for other inputs.
_SHARE_OF_MARGIN = 0.75
# A range without a margin counts as having this share of its width.
_LEAST_MARGIN = 0.02


@dataclass(frozen=True)
class Target:
    """The polynomials of `nodes` must keep each output within `tolerance` of its `largest` value."""

    nodes: list[Pointwise]
    ranges: Ranges
    largest: list[float]
    tolerance: float

    def errors(self, outputs: tuple[Node, ...], values: Mapping[Node, Floats], exact: Mapping[Node, Floats]) -> Floats:
        """Returns the error of each row. Pushing a later polynomial out of its range counts as missing the tolerance.

        The outputs alone would not show that, since a norm undoes the error of the one before it.
        """
        errors = [np.abs(values[x] - exact[x]).max(1) / most for x, most in zip(outputs, self.largest, strict=True)]
        for node in self.nodes:
            rows, seen, domain = values[node.sources[0]], self.ranges.seen[node.sources[0]], self.ranges.domain(node)
            # Near a pole, a share of the width would reach far past it.
            least = _LEAST_MARGIN * (np.abs(domain) if node.activation.singular else np.ptp(domain).repeat(2))
            below = (seen.low - rows.min(1)) / max(seen.low - domain.low, least[0] or least[1])
            above = (rows.max(1) - seen.high) / max(domain.high - seen.high, least[1])
            share = np.maximum(above, below) / _SHARE_OF_MARGIN
            errors.append(np.where(share > 1, share * self.tolerance, 0))
        worst: Floats = np.nan_to_num(np.max(errors, axis=0), nan=np.inf, posinf=np.inf)
        return worst


class ErrorMeter:
    """Measures the error on some rows of the inputs."""

    def __init__(self, graph: Graph, inputs: list[Floats], target: Target, *, keeps_values: bool) -> None:
        self._graph, self._target, self._keeps_values = graph, target, keeps_values
        self._chunks = [inputs] if keeps_values else list(chunks(graph, inputs))
        self._exact = [
            {node: values for node, values in graph.values(chunk) if keeps_values or node in graph.outputs}
            for chunk in self._chunks
        ]

    def error(self, series: Mapping[Node, Approximation]) -> float:
        return float(self.errors(series).max())

    def errors(self, series: Mapping[Node, Approximation]) -> Floats:
        """Returns the error of each row, with these series in place of their functions."""
        parts = []
        for chunk, exact in zip(self._chunks, self._exact, strict=True):
            values = dict(self._graph.values(chunk, series, exact if self._keeps_values else None))
            with np.errstate(over="ignore", invalid="ignore"):
                parts.append(self._target.errors(self._graph.outputs, values, exact))
        return np.concatenate(parts)


def samples(
    graph: Graph, inputs: list[Floats], target: Target, chosen: Callable[[], Mapping[Node, Approximation]]
) -> Iterator[ErrorMeter]:
    """Yields meters to search with, until the `chosen` series meet the target on all rows.

    The first has an even spread of the rows, and each later one those that err most by then.
    """
    products = sum(node.entries for node in graph.nodes if isinstance(node, Linear))
    values = sum(node.features for node in graph.nodes)
    count = max(1, min(_MOST_ROWS, _MOST_PRODUCTS // (1 + products), _MOST_VALUES // values))
    total = len(inputs[0])
    yield ErrorMeter(graph, [rows[:: -(-total // count)] for rows in inputs], target, keeps_values=True)
    if total <= count:
        return
    everything, measured = ErrorMeter(graph, inputs, target, keeps_values=False), None
    # Rounding may put a row past the tolerance here, and within it in the search, which then changes nothing.
    while measured != chosen() and (errors := everything.errors(measured := chosen())).max() > target.tolerance:
        worst = np.argsort(-errors, kind="stable")[:count]
        yield ErrorMeter(graph, [rows[worst] for rows in inputs], target, keeps_values=True)
