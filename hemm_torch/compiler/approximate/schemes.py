"""Refuses the operators that a scheme of whole numbers does not have."""

from hemm_torch.core import Floats, HemmError
from hemm_torch.ir.graph import Graph, Linear, MatMul, PlainInput, Product, Sum
from hemm_torch.model.spec import require_whole


def require_exact(graph: Graph, inputs: list[Floats], scheme: str) -> None:
    for rows in inputs:
        require_whole("The example or calibration", rows, scheme)
    for node in graph.nodes:
        if not isinstance(node, Linear | Sum | Product | MatMul):
            raise HemmError(
                f"{node.names[0]}: scheme={scheme!r} has only sums and products of whole numbers, and cannot "
                "approximate this function. Use 'ckks', or apply it after decrypting."
            )
        if isinstance(node, Linear):
            require_whole(f"{node.names[0]}: a weight or factor", node.weights.matrix.values, scheme)
        if isinstance(node, Linear | Sum):
            require_whole(f"{node.names[0]}: a bias or constant", node.bias, scheme)


def require_affine(graph: Graph, scheme: str) -> None:
    for node in (node for node in graph.nodes if not isinstance(node, Linear | Sum)):
        if not isinstance(node, Product | MatMul):
            cause, remedy = "has no activation or other non-linear function", "use scheme='ckks'"
        elif any(isinstance(source, PlainInput) for source in node.sources):
            cause, remedy = "compiles its factors at conversion", "make the plain input a constant of the model"
        else:
            cause, remedy = "cannot square an encrypted tensor or multiply two", "use scheme='ckks' or 'bfv'"
        raise HemmError(
            f"{node.names[0]}: scheme={scheme!r} only adds ciphertexts, so it {cause}. Leave this to the client, as "
            f"hemm.hybrid does, or {remedy}."
        )
