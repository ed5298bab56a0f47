"""Refuses a mask that no softmax has taken out of its scores."""

from hemm_torch.core import HemmError
from hemm_torch.ir.graph import Graph, Sum
from hemm_torch.tensor.masks import MINUS_INFINITY


def require_no_masks_left(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node, Sum) and min(node.bias.min(), *node.factors) <= MINUS_INFINITY:
            raise HemmError(
                f"{node.names[0]}: a plaintext operand holds -inf, which only a mask before a softmax can. "
                "Use finite numbers."
            )
