"""Measures what polynomials add to the outputs' error, on as few calibration rows as will do."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from hemm_torch.approx.activation import Approximation
from hemm_torch.compiler.calibration import chunks
from hemm_torch.compiler.graph import Graph, Linear, Node
from hemm_torch.core.sparse import Floats

# A search evaluates its rows many times, and keeps every node's values on them.
_MOST_ROWS = 256
_MOST_PRODUCTS = 2**32
_MOST_VALUES = 2**24


class ErrorMeter:
    """Errors are relative to the `largest` value of each output."""

    def __init__(self, graph: Graph, inputs: list[Floats], largest: list[float], *, keeps_values: bool) -> None:
        self._graph, self._largest = graph, largest
        self._chunks = [inputs] if keeps_values else list(chunks(graph, inputs))
        self._exact = [
            {node: values for node, values in graph.evaluate(chunk).items() if keeps_values or node in graph.outputs}
            for chunk in self._chunks
        ]
        self._keeps_values = keeps_values

    def error(self, series: Mapping[Node, Approximation]) -> float:
        return float(self.errors(series).max())

    def errors(self, series: Mapping[Node, Approximation]) -> Floats:
        """For each row."""
        parts = []
        for chunk, exact in zip(self._chunks, self._exact, strict=True):
            values = self._graph.evaluate(chunk, series, exact if self._keeps_values else None)
            outputs = zip(self._graph.outputs, self._largest, strict=True)
            with np.errstate(over="ignore", invalid="ignore"):
                parts.append(np.max([np.abs(values[x] - exact[x]).max(1) / most for x, most in outputs], axis=0))
        errors: Floats = np.concatenate(parts)
        return np.where(np.isnan(errors), np.inf, errors)


def samples(
    graph: Graph,
    inputs: list[Floats],
    largest: list[float],
    chosen: Callable[[], Mapping[Node, Approximation]],
    tolerance: float,
) -> Iterator[ErrorMeter]:
    """Meters to search with, until the `chosen` series are within `tolerance` on all rows.

    The first has an even spread of the rows, and each later one those that err most by then.
    """
    products = sum(node.entries for node in graph.nodes if isinstance(node, Linear))
    values = sum(node.features for node in graph.nodes)
    count = max(1, min(_MOST_ROWS, _MOST_PRODUCTS // (1 + products), _MOST_VALUES // values))
    total = len(inputs[0])
    yield ErrorMeter(graph, [rows[:: -(-total // count)] for rows in inputs], largest, keeps_values=True)
    if total <= count:
        return
    everything, measured = ErrorMeter(graph, inputs, largest, keeps_values=False), None
    # Rounding may put a row past the tolerance here, and within it in the search, which then changes nothing.
    while measured != chosen() and (errors := everything.errors(measured := chosen())).max() > tolerance:
        worst = np.argsort(-errors, kind="stable")[:count]
        yield ErrorMeter(graph, [rows[worst] for rows in inputs], largest, keeps_values=True)
