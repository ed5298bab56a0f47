"""Clears away what is left of the masks that a softmax has taken out of its scores."""

from hemm_torch.core import HemmError
from hemm_torch.ir.graph import Graph, Sum
from hemm_torch.model.plain_program import PlainProgram
from hemm_torch.tensor.masks import MINUS_INFINITY


def without_spent_masks(graph: Graph, plain_program: PlainProgram) -> Graph:
    """Drops the plain inputs that nothing reads, from the graph and from the plain program."""
    for node in graph.nodes:
        if isinstance(node, Sum) and min(node.bias.min(), *node.factors) <= MINUS_INFINITY:
            raise HemmError(
                f"{node.names[0]}: a plaintext operand holds -inf, which only a mask before a softmax can. "
                "Use finite numbers."
            )
    first = len(graph.inputs) - len(plain_program.results)
    results = zip(graph.inputs[first:], plain_program.results, strict=True)
    read = {node: result for node, result in results if graph.uses[node]}
    plain_program.results[:] = read.values()
    return Graph((*graph.inputs[:first], *read), graph.outputs)
