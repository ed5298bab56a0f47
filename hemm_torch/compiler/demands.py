"""What the outputs ask of the parameters."""

from dataclasses import dataclass

import numpy as np

from hemm_torch.compiler.calibration import FEW_ROWS
from hemm_torch.compiler.graph import Graph, Linear, Node, Pointwise, Sum
from hemm_torch.compiler.ranges import LARGEST, Ranges
from hemm_torch.compiler.tracing import Output
from hemm_torch.core.sparse import Floats

# How far past its calibrated range an output may lie before decryption calls it an overflow.
_OUTPUT_ROOM = 2
_SHUFFLES = 16


@dataclass(frozen=True)
class Demands:
    """For each output, in real numbers."""

    largest: list[float]
    """As calibrated. Precision and tolerance are relative to it."""
    least_bounds: list[float]
    """What must decrypt."""
    wanted_bounds: list[float]
    """What should decrypt, if the ring has bits to spare."""


def find_demands(graph: Graph, outputs: list[Output], inputs: list[Floats], ranges: Ranges) -> Demands:
    largest = [
        float(ranges.peaks[node][output.columns].max()) or 1.0
        for output, node in zip(outputs, graph.outputs, strict=True)
    ]
    affine = all(isinstance(node, Linear | Sum) for node in graph.nodes)
    approximated = any(isinstance(node, Pointwise) and not node.exact for node in graph.nodes)
    likely = _on_shuffled_inputs(graph, inputs) if len(inputs[0]) < FEW_ROWS and not approximated else {}

    def bounds(node: Node) -> tuple[float, float]:
        least = _OUTPUT_ROOM * max(ranges.allowed[node].magnitude, likely.get(node, 0))
        if node not in ranges.proved:
            # A tight bound is what exposes a polynomial that has left its range.
            return least, least if approximated else LARGEST
        proved = max(least, ranges.proved[node].widened(0.05).magnitude)
        return proved if affine else least, proved

    least, wanted = zip(*map(bounds, graph.outputs), strict=True)
    return Demands(largest, list(least), list(wanted))


def _on_shuffled_inputs(graph: Graph, inputs: list[Floats]) -> dict[Node, float]:
    """The outputs of one example may be small by chance. Those of its shuffles show their usual size."""
    generator = np.random.default_rng(0)
    values = graph.evaluate(
        [generator.permuted(np.resize(rows, (_SHUFFLES, rows.shape[1])), axis=1) for rows in inputs]
    )
    peaks = {node: float(np.abs(values[node]).max()) for node in graph.outputs}
    return {node: float(2 ** np.ceil(np.log2(peak))) for node, peak in peaks.items() if 0 < peak < LARGEST}
