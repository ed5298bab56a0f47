"""Clears away what is left of the masks that a softmax has taken out of its scores."""

from hemm_torch.compiler.graph import Graph, Sum
from hemm_torch.compiler.tape import Tape
from hemm_torch.core.errors import HemmError
from hemm_torch.tensor.masks import MINUS_INFINITY


def without_spent_masks(graph: Graph, tape: Tape) -> Graph:
    """Drops the results of the tape that nothing reads, from the tape too."""
    for node in graph.nodes:
        if isinstance(node, Sum) and min(node.bias.min(), *node.factors) <= MINUS_INFINITY:
            raise HemmError(
                f"{node.names[0]}: a plaintext operand holds -inf, which only a mask before a softmax can. "
                "Use finite numbers."
            )
    first = len(graph.inputs) - len(tape.results)
    read = {node: result for node, result in zip(graph.inputs[first:], tape.results, strict=True) if graph.uses[node]}
    tape.results[:] = read.values()
    return Graph((*graph.inputs[:first], *read), graph.outputs)
