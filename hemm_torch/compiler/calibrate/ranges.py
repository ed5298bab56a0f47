"""The range of every value: seen on the calibration inputs and widened, or proved by interval arithmetic."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hemm_torch.compiler.calibrate.intervals import proved_ranges
from hemm_torch.compiler.calibrate.observation import Observed
from hemm_torch.core import Floats, HemmError, Interval
from hemm_torch.ir.graph import Graph, Node, Pointwise

# Room for the noise and the error of approximation in a proved range.
_SLACK = 0.05
# A polynomial takes a proved range if that is at most this much wider than the calibrated one.
_AFFORDABLE = 1.25
# Each factor of 4 in the range of a root costs a level.
_NEAR_LEAST = 2
# A score a little past the calibration's takes its exponential far past it, and so their sum.
_ROOM_FOR_EXPONENTIALS = 2
# A tail is judged by its extreme rows, if they are few among all, and is followed for this many of their mean excesses.
LEAST_ROWS_FOR_TAILS, _TAIL_EXCESSES = 256, 4


def default_margin(rows: int) -> float:
    """Few rows say little about the extremes, so it is 1.5 for one row, 0.5 for a hundred, 0.35 for ten thousand."""
    return 0.2 + 2 / math.log2(2 + rows)


@dataclass(frozen=True)
class Ranges:
    seen: dict[Node, Interval]
    """The range on the calibration inputs."""
    results: dict[Node, Floats]
    """The `(rows, features)` values on the calibration inputs: of the outputs, the decisions and their inputs."""
    allowed: dict[Node, Interval]
    """The range that the plan provides for. The client enforces it on the inputs."""
    proved: dict[Node, Interval]
    """The range that holds for all allowed inputs that pass the checks. It is missing after an unchecked polynomial."""
    margin: float
    gaps: dict[Node, float] = field(default_factory=dict)
    """For each decision, the magnitude of its input from which on it is exact."""

    def domain(self, node: Pointwise) -> Interval:
        """Returns the interval on which the polynomial of `node` must follow its function."""
        activation, seen = node.activation, self.seen[node.sources[0]]
        if given := activation.input_range or activation.domain:
            return Interval(*given)
        if not activation.singular:
            return self.allowed[node.sources[0]]
        if seen.low > 0 or seen.high < 0:
            low, high = seen.widened_by_factors(self.margin)
            # A variance cannot fall below eps, so a range that comes near it may as well end there.
            return Interval(activation.least * (1 - _SLACK) if 0 < low < _NEAR_LEAST * activation.least else low, high)
        if seen.low == 0:
            # The function is finite there, or calibration would have failed.
            return Interval(0.0, seen.widened(self.margin).high)
        raise HemmError(
            f"{node.names[0]}: the input of {activation.name} covers {seen} on the calibration inputs, and no "
            "polynomial follows it across zero. Keep the input on one side, as an added eps does."
        )

    def bootstrap_bound(self, node: Node) -> float:
        """Returns the magnitude that a bootstrap of `node` provides for."""
        return self.allowed[node].magnitude * (_ROOM_FOR_EXPONENTIALS if node in self._exponentials else 1)

    @cached_property
    def _exponentials(self) -> set[Node]:
        """Those of softmaxes, and all that is made of them until a reciprocal normalizes it."""
        found: set[Node] = set()
        for node in self.seen:
            if isinstance(node, Pointwise):
                if node.activation.exponential:
                    found.add(node)
            elif not found.isdisjoint(node.sources) and all(
                x in found for x in node.sources if isinstance(x, Pointwise)
            ):
                found.add(node)
        return found

    def is_proved(self, node: Node, interval: Interval) -> bool:
        return node in self.proved and interval.covers(self.proved[node])


def find_ranges(graph: Graph, observed: Observed, margin: float, *, checked: bool, tails: bool) -> Ranges:
    """Widens what calibration has seen, and proves what interval arithmetic can.

    `checked` says that the server will check the range of each polynomial, which later proofs may then rely on. With
    `tails`, a range also grows by how far its largest values stand out from each other.
    """
    extremes = {node: observed.extremes[node] for node in (*graph.inputs, *graph.nodes)}
    seen = {node: Interval(-float(x[0, -1]), float(x[1, -1])) for node, x in extremes.items()}
    seen |= dict.fromkeys(graph.decisions, Interval(0.0, 1.0))
    allowed = {node: interval.widened(margin) for node, interval in (seen | _pooled(graph, seen)).items()}
    if tails:
        allowed = {node: _with_tails(interval, extremes[node]) for node, interval in allowed.items()}
    ranges = Ranges(seen, observed.results, allowed, {node: allowed[node] for node in graph.inputs}, margin)

    def image(node: Pointwise, source: Interval) -> Interval | None:
        if not node.exact and not (domain := ranges.domain(node)).covers(source):
            if not checked:
                return None
            source = domain
        samples = node.evaluate(np.linspace(*source, 4097))
        return Interval(samples.min(), samples.max()).stretched(1 + 2 * _SLACK)

    for node, hull in proved_ranges(graph, allowed, image):
        ranges.proved[node], padded = hull, hull.widened(_SLACK)
        if padded.high - padded.low <= _AFFORDABLE * (allowed[node].high - allowed[node].low):
            allowed[node] = padded
    return ranges


def _with_tails(allowed: Interval, extremes: Floats) -> Interval:
    """Takes the extremes of rows to fall off exponentially, so that each further mean excess is e times rarer."""
    ordered = np.sort(extremes, axis=1)
    below, above = ordered[:, -1] + _TAIL_EXCESSES * (ordered[:, 1:].mean(1) - ordered[:, 0])
    tailed = Interval(-below, above)
    return allowed if allowed.covers(tailed) else allowed.hull(tailed).widened(0)


def _pooled(graph: Graph, seen: dict[Node, Interval]) -> dict[Node, Interval]:
    """One layer may cut a plain input into slices, each too small to calibrate alone. Only those inputs have names."""
    largest: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for node in graph.inputs:
        largest[node.names] = max(largest[node.names], seen[node].magnitude)
    return {node: Interval(-largest[node.names], largest[node.names]) for node in graph.inputs if node.names}
