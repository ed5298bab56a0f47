"""Estimates how far a model's own result may lie from the exact one, since it rounds in its dtype."""

from collections.abc import Sequence

import numpy as np

from hemm_torch.core import Floats
from hemm_torch.ir.graph import Graph, Linear, MatMul, Node, Softmax

_DRAWS = 3
_FEW_OUTPUTS = 64


def rounding_errors(graph: Graph, inputs: Sequence[Floats], epsilon: float) -> list[float]:
    """Returns the largest change in each output when every value is off by a relative error of up to `epsilon / 2`."""
    generator, exact = np.random.default_rng(0), graph.evaluate(inputs)

    def rounded(values: Floats) -> Floats:
        return values * (1 + epsilon * (generator.random(values.shape) - 0.5))

    def errors() -> list[float]:
        values: dict[Node, Floats] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            sources = [values[source] for source in node.sources]
            # A sum of many terms rounds each of them, which matters where they cancel.
            sums = (isinstance(node, Linear) and node.entries > node.features) or isinstance(node, MatMul | Softmax)
            values[node] = rounded(node.evaluate(*(map(rounded, sources) if sums else sources)))
        return [float(np.abs(values[node] - exact[node]).max()) for node in graph.outputs]

    draws = _DRAWS * (1 + _FEW_OUTPUTS // min(exact[node].size for node in graph.outputs))
    return list(np.max([errors() for _ in range(draws)], axis=0))
