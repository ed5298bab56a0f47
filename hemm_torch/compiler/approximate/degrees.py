"""Chooses each activation's polynomial: the lowest degrees that meet the tolerance."""

import math
import warnings
from collections import deque
from functools import cache, partial

import numpy as np
import torch

from hemm_torch.approx.activation import Approximation, Degree
from hemm_torch.compiler.approximate.error_meter import ErrorMeter, Target, errors_on, rows_to_search
from hemm_torch.compiler.approximate.own_errors import own_errors
from hemm_torch.compiler.approximate.widening import widest
from hemm_torch.compiler.calibrate.inputs import FEW_ROWS, row_ranges
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.core import Floats, HemmError, Indices, Interval
from hemm_torch.core.progress import advance
from hemm_torch.ir.graph import Graph, Node, Pointwise, Softmax

# Errors this many times the tolerance do not cancel, so their sum need not be measured.
_HOPELESS = 4
# In a deep model, up to one in this many of the polynomials rise before the whole is measured again.
_SHARE_RAISED = 8
# At the ends of its interval, a function with a pole may err by this many times the tolerance.
_ERROR_AT_THE_ENDS = 2
# A wider polynomial may err by this share of the tolerance. The second is tried if the outputs then err too much.
_SHARES_FOR_WIDENING = (1 / 4, 1 / 32)


def calibrated_nodes(graph: Graph) -> list[Node]:
    """Returns the nodes whose polynomials rest on the calibration."""
    approximated = (x for x in graph.nodes if isinstance(x, Softmax) or (isinstance(x, Pointwise) and not x.exact))
    return [node for node in approximated if isinstance(node, Softmax) or node.activation.input_range is None]


def fitted_nodes(graph: Graph) -> list[Pointwise]:
    """Returns the calibrated nodes that take one polynomial, whose degree or range can be chosen."""
    return [x for x in calibrated_nodes(graph) if isinstance(x, Pointwise) and not x.activation.decision]


def choose_polynomials(
    graph: Graph, inputs: list[Floats], ranges: Ranges, largest: list[float], tolerance: float, *, widen: bool
) -> dict[Node, Approximation]:
    """Returns a polynomial for each function but a step, at the lowest degrees that meet the tolerance.

    The search runs on a few rows, and goes on with the worst of any batch that then misses the tolerance. With
    `widen`, the polynomials spend the precision that they have to spare on wider ranges.
    """
    search, shares = _Search(graph, inputs, ranges, largest, tolerance), [*_SHARES_FOR_WIDENING * widen, 0]
    if not search.calibrated:
        return search.all_polynomials(0)
    total, few = len(inputs[0]), rows_to_search(graph)
    search.raise_degrees(slice(None, None, -(-total // few)))
    # The batches take turns, until all in a row have met the target with the same series.
    batches, passed = deque(row_ranges(graph, total)), 0
    while passed < len(batches) and (total > few or search.chosen(shares[0]) != search.chosen()):
        errors = errors_on(batches[0], graph, inputs, search.target, series := search.chosen(shares[0]))
        if errors.max() > tolerance:
            narrow = search.chosen()
            search.raise_degrees(batches[0].start + np.argsort(-errors, kind="stable")[:few])
            # If these rows need no higher degree, the wider ranges are to blame, or else rounding.
            if narrow == search.chosen() != series:
                shares.pop(0)
                passed = 0
                continue
        passed = passed + 1 if series == search.chosen(shares[0]) else 0
        batches.rotate(-1 if passed else 0)
    return search.all_polynomials(shares[0])


class _Search:
    """Holds the degree of each polynomial, which starts at its least and only rises."""

    def __init__(
        self, graph: Graph, inputs: list[Floats], ranges: Ranges, largest: list[float], tolerance: float
    ) -> None:
        self._graph, self._inputs, self._ranges, self._tolerance = graph, inputs, ranges, tolerance
        nodes = (node for node in graph.nodes if isinstance(node, Pointwise) and not node.activation.decision)
        fits = {node: _sound_fits(node, ranges, tolerance) for node in nodes}
        self._ladders = {node: ladder for node, (ladder, _) in fits.items()}
        self._domains = {node: domain for node, (_, domain) in fits.items()}
        self._rungs = dict.fromkeys(fits, 0)
        self._gains: dict[Pointwise, float] = {}
        self._fit, self._widened = cache(self._new_fit), cache(partial(widest, ranges=ranges))
        self.calibrated = fitted_nodes(graph)
        self.target = Target.of(graph, self.calibrated, ranges, largest, tolerance)

    def chosen(self, share: float = 0) -> dict[Node, Approximation]:
        """Returns the calibrated polynomials. Each may err by this share of the tolerance for a wider range."""
        fits, error = {node: self._current(node) for node in self.calibrated}, share * self._tolerance
        return {node: self._widened(node, own, error=error) if share else own for node, own in fits.items()}

    def all_polynomials(self, share: float) -> dict[Node, Approximation]:
        return {node: self._current(node) for node in self._rungs} | self.chosen(share)

    def raise_degrees(self, rows: slice | Indices) -> None:
        """Gives the polynomials that err most a further level, until these calibration rows meet the tolerance."""
        meter, tolerance = ErrorMeter(self._graph, [x[rows] for x in self._inputs], self.target), self._tolerance
        error_of, worst_error = own_errors(meter, _HOPELESS * tolerance, self._gains), 0.0

        def own_error(node: Pointwise) -> float:
            return error_of(node, self._current(node))

        while worst_error > _HOPELESS * tolerance or meter.error(self.chosen(), tolerance) > tolerance:
            if not (free := [x for x in self.calibrated if self._rungs[x] + 1 < len(self._ladders[x])]):
                raise self._refusal(meter.error(self.chosen()))
            advance(np.mean([self._rungs[x] / len(self._ladders[x]) for x in self.calibrated]).item())
            raised = 1
            if len(free) > 1:
                free.sort(key=own_error, reverse=True)
                least = min(own_error(free[0]) / 2, tolerance)
                raised += sum(own_error(node) >= least for node in free[1 : len(free) // _SHARE_RAISED])
            for node in free[:raised]:
                self._rungs[node] += 1
            worst_error = max(map(own_error, free[raised:]), default=0.0)

    def _current(self, node: Pointwise) -> Approximation:
        return self._fit(node, self._ladders[node][self._rungs[node]])

    def _new_fit(self, node: Pointwise, degree: Degree) -> Approximation:
        # A polynomial needs no margin, and its values there would dwarf those that matter.
        interval = self._ranges.seen[node.sources[0]].widened(0) if node.exact else self._domains[node]
        return _given_series(node, self._ranges) or node.activation.fit(*interval, degree)

    def _refusal(self, error: float) -> HemmError:
        layers = (f"{x.names[0]} (degree {self._ladders[x][-1]} on {self._domains[x]})" for x in self.calibrated)
        return HemmError(
            f"The polynomials for {', '.join(layers)} err by {error:.2g} of the largest output, past "
            f"tolerance={self._tolerance:g}. Raise it, lower the margin, or normalize what reaches these layers."
        )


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
