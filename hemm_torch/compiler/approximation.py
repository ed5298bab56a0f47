"""Chooses each activation's polynomial: the lowest degrees that meet the tolerance."""

from functools import cache

from hemm_torch.approx.activation import Approximation, Degree
from hemm_torch.compiler.error_meter import ErrorMeter, samples
from hemm_torch.compiler.graph import Graph, Node, Pointwise, Softmax
from hemm_torch.compiler.ranges import Ranges
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats

# Errors this many times the tolerance do not cancel, so their sum need not be measured.
_HOPELESS = 4
# In a deep model, one in this many of the polynomials rises before the whole is measured again.
_SHARE_RAISED = 8


def calibrated_nodes(graph: Graph) -> list[Node]:
    """Those whose polynomials rest on the calibration."""
    return [
        node
        for node in graph.nodes
        if isinstance(node, Softmax)
        or (isinstance(node, Pointwise) and not node.exact and node.activation.input_range is None)
    ]


def approximate(
    graph: Graph, inputs: list[Floats], ranges: Ranges, largest: list[float], tolerance: float
) -> dict[Node, Approximation]:
    """A polynomial for each pointwise node. Those that err most gain a level until the outputs are close enough."""

    @cache
    def fit(node: Pointwise, degree: Degree) -> Approximation:
        # A polynomial needs no margin, and its values there would dwarf those that matter.
        interval = ranges.seen[node.sources[0]].widened(0) if node.exact else ranges.domain(node)
        return _given_series(node, ranges) or node.activation.fit(*interval, degree)

    ladders = {node: node.activation.degrees for node in graph.nodes if isinstance(node, Pointwise)}
    degrees = {node: ladder[0] for node, ladder in ladders.items()}
    calibrated = [node for node in calibrated_nodes(graph) if isinstance(node, Pointwise)]

    def chosen() -> dict[Node, Approximation]:
        return {node: fit(node, degrees[node]) for node in calibrated}

    def search(meter: ErrorMeter) -> None:
        own_error = cache(lambda node, degree: meter.error({node: fit(node, degree)}))
        worst_error = 0.0
        while worst_error > _HOPELESS * tolerance or meter.error(chosen()) > tolerance:
            free = [node for node in calibrated if degrees[node] != ladders[node][-1]]
            if not free:
                layers = ", ".join(
                    f"{node.names[0]} (degree {degrees[node]} on {ranges.domain(node)})" for node in calibrated
                )
                raise HemmError(
                    f"The polynomials for {layers} err by {meter.error(chosen()):.2g} of the largest output, past "
                    f"tolerance={tolerance:g}. Raise it, lower the margin, or normalize what reaches these layers."
                )
            if len(free) > 1:
                free.sort(key=lambda node: -own_error(node, degrees[node]))
            count = max(1, len(free) // _SHARE_RAISED)
            for node in free[:count]:
                degrees[node] = ladders[node][ladders[node].index(degrees[node]) + 1]
            worst_error = max((own_error(node, degrees[node]) for node in free[count:]), default=0.0)

    for meter in samples(graph, inputs, largest, chosen, tolerance) if calibrated else ():
        search(meter)
    return {node: fit(node, degree) for node, degree in degrees.items()}


def _given_series(node: Pointwise, ranges: Ranges) -> Approximation | None:
    series, seen = node.activation.series, ranges.seen[node.sources[0]]
    if series is not None and (seen.low < series.low or seen.high > series.high):
        raise HemmError(
            f"{node.names[0]} has a polynomial for {ranges.domain(node)}, but the input of that covers {seen} on the "
            "calibration inputs. Widen the range, or set it to None to have it calibrated."
        )
    return series
