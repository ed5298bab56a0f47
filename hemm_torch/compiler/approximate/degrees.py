"""Chooses each activation's polynomial: the lowest degrees that meet the tolerance."""

import math
import warnings
from functools import cache

import numpy as np
import torch

from hemm_torch.approx.activation import Approximation, Degree
from hemm_torch.compiler.approximate.error_meter import ErrorMeter, Target, samples
from hemm_torch.compiler.calibrate.inputs import FEW_ROWS
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.core import Floats, HemmError, Interval
from hemm_torch.core.progress import advance
from hemm_torch.ir.graph import Graph, Node, Pointwise, Softmax

# Errors this many times the tolerance do not cancel, so their sum need not be measured.
_HOPELESS = 4
# In a deep model, one in this many of the polynomials rises before the whole is measured again.
_SHARE_RAISED = 8
# At the ends of its interval, a function with a pole may err by this many times the tolerance.
_ERROR_AT_THE_ENDS = 2


def calibrated_nodes(graph: Graph) -> list[Node]:
    """Returns the nodes whose polynomials rest on the calibration."""
    approximated = (x for x in graph.nodes if isinstance(x, Softmax) or (isinstance(x, Pointwise) and not x.exact))
    return [node for node in approximated if isinstance(node, Softmax) or node.activation.input_range is None]


def fitted_nodes(graph: Graph) -> list[Pointwise]:
    """Returns the calibrated nodes that take one polynomial, whose degree or range can be chosen."""
    return [x for x in calibrated_nodes(graph) if isinstance(x, Pointwise) and not x.activation.decision]


def choose_polynomials(
    graph: Graph, inputs: list[Floats], ranges: Ranges, largest: list[float], tolerance: float
) -> dict[Node, Approximation]:
    """Returns a polynomial for each function but a step. Those that err most gain a level until the error is small."""

    @cache
    def fit(node: Pointwise, degree: Degree) -> Approximation:
        # A polynomial needs no margin, and its values there would dwarf those that matter.
        interval = ranges.seen[node.sources[0]].widened(0) if node.exact else domains[node]
        return _given_series(node, ranges) or node.activation.fit(*interval, degree)

    ladders, domains = {}, {}
    for node in (node for node in graph.nodes if isinstance(node, Pointwise) and not node.activation.decision):
        ladders[node], domains[node] = _sound_fits(node, ranges, tolerance)
    degrees = {node: ladder[0] for node, ladder in ladders.items()}
    calibrated = fitted_nodes(graph)

    def chosen() -> dict[Node, Approximation]:
        return {node: fit(node, degrees[node]) for node in calibrated}

    def search(meter: ErrorMeter) -> None:
        own_error = cache(lambda node, degree: meter.error({node: fit(node, degree)}, _HOPELESS * tolerance))
        worst_error = 0.0
        while worst_error > _HOPELESS * tolerance or meter.error(chosen(), tolerance) > tolerance:
            free = [node for node in calibrated if degrees[node] != ladders[node][-1]]
            if not free:
                layers = ", ".join(f"{x.names[0]} (degree {degrees[x]} on {domains[x]})" for x in calibrated)
                raise HemmError(
                    f"The polynomials for {layers} err by {meter.error(chosen()):.2g} of the largest output, past "
                    f"tolerance={tolerance:g}. Raise it, lower the margin, or normalize what reaches these layers."
                )
            advance(np.mean([ladders[node].index(degrees[node]) / len(ladders[node]) for node in calibrated]).item())
            if len(free) > 1:
                free.sort(key=lambda node: -own_error(node, degrees[node]))
            count = max(1, len(free) // _SHARE_RAISED)
            for node in free[:count]:
                degrees[node] = ladders[node][ladders[node].index(degrees[node]) + 1]
            worst_error = max((own_error(node, degrees[node]) for node in free[count:]), default=0.0)

    target = Target.of(graph, calibrated, ranges, largest, tolerance)
    for meter in samples(graph, inputs, target, chosen) if calibrated else ():
        search(meter)
    return {node: fit(node, degree) for node, degree in degrees.items()}


def _sound_fits(node: Pointwise, ranges: Ranges, tolerance: float) -> tuple[tuple[Degree, ...], Interval]:
    """Returns the degrees to try, and the interval to fit on.

    A root or a logarithm errs most at the end of its margin, where no calibration row would show it. So its degrees
    start at one that is close there too. If none is, the margin is halved, and rows beyond it are flagged.
    """
    activation, domain, seen = node.activation, ranges.domain(node), ranges.seen[node.sources[0]]
    if not activation.singular or activation.degree or activation.input_range:
        return activation.degrees, domain
    ends = torch.tensor(domain, dtype=torch.float64)
    exact = activation.function(ends)
    # Only a function that falls off serves as a factor, whose relative error counts.
    sizes = exact.abs() if exact.abs().argmax() == ends.abs().argmin() and exact.prod() > 0 else exact.abs().max()
    for position, degree in enumerate(activation.degrees):
        if ((activation.fit(*domain, degree)(ends) - exact).abs() <= _ERROR_AT_THE_ENDS * tolerance * sizes).all():
            return activation.degrees[position:], domain
    if seen.low > 0 and not activation.domain:
        domain = Interval(math.sqrt(domain.low * seen.low), domain.high).widened_by_factors(0)
    return activation.degrees[-1:], domain


def _given_series(node: Pointwise, ranges: Ranges) -> Approximation | None:
    series, seen = node.activation.series, ranges.seen[node.sources[0]]
    if series is not None and (seen.low < series.low or seen.high > series.high):
        raise HemmError(
            f"{node.names[0]} has a polynomial for {ranges.domain(node)}, but the input of that covers {seen} on the "
            "calibration inputs. Widen the range, or set it to None to have it calibrated."
        )
    return series


def warn_of_few_rows(graph: Graph, rows: int) -> None:
    if (nodes := calibrated_nodes(graph)) and rows < FEW_ROWS:
        warnings.warn(
            f"The polynomials for {[node.names[0] for node in nodes]} are calibrated on only {rows} input(s), and "
            "others may fall outside their ranges. Pass calibration= with a few hundred real inputs.",
            stacklevel=5,
        )
