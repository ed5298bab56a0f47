"""The range of every value: seen on the calibration inputs and widened, or proved by interval arithmetic."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from hemm_torch.compiler.calibrate.inputs import chunks
from hemm_torch.core import LARGEST, Floats, HemmError, Interval
from hemm_torch.ir.graph import Graph, Linear, MatMul, Node, Pointwise, Product, Sum
from hemm_torch.ir.weights import apply_to_groups

_Bounds: TypeAlias = tuple[Floats, Floats]
# Room for the noise and the error of approximation in a proved range.
_SLACK = 0.05
# A polynomial takes a proved range if that is at most this much wider than the calibrated one.
_AFFORDABLE = 1.25


def default_margin(rows: int) -> float:
    """Few rows say little about the extremes, so it is 1.5 for one row, 0.5 for a hundred, 0.35 for ten thousand."""
    return 0.2 + 2 / math.log2(2 + rows)


@dataclass(frozen=True)
class Ranges:
    seen: dict[Node, Interval]
    """The range on the calibration inputs."""
    peaks: dict[Node, Floats]
    """The largest magnitude of each feature of the outputs."""
    allowed: dict[Node, Interval]
    """The range that the plan provides for. The client enforces it on the inputs."""
    proved: dict[Node, Interval]
    """The range that holds for all allowed inputs. It is missing after a polynomial whose range is only calibrated."""
    margin: float

    def domain(self, node: Pointwise) -> Interval:
        """Returns the interval on which the polynomial of `node` must follow its function."""
        activation, seen = node.activation, self.seen[node.sources[0]]
        if given := activation.input_range or activation.domain:
            return Interval(*given)
        if not activation.singular:
            return self.allowed[node.sources[0]]
        if seen.low > 0 or seen.high < 0:
            return seen.widened_by_factors(self.margin)
        if seen.low == 0:
            # The function is finite there, or calibration would have failed.
            return Interval(0.0, seen.widened(self.margin).high)
        raise HemmError(
            f"{node.names[0]}: the input of {activation.name} covers {seen} on the calibration inputs, and no "
            "polynomial follows it across zero. Keep the input on one side, as an added eps does."
        )

    def is_proved(self, node: Node, interval: Interval) -> bool:
        return node in self.proved and interval.low <= self.proved[node].low and self.proved[node].high <= interval.high


def find_ranges(graph: Graph, inputs: list[Floats], margin: float) -> Ranges:
    """Runs the graph on the inputs in batches, widens what it sees, and proves what interval arithmetic can."""
    seen, peaks = _observe(graph, inputs)
    allowed = {node: interval.widened(margin) for node, interval in (seen | _pooled(graph, seen)).items()}
    bounds = {x: (np.full(x.features, allowed[x].low), np.full(x.features, allowed[x].high)) for x in graph.inputs}
    proved = {node: allowed[node] for node in graph.inputs}
    ranges = Ranges(seen, peaks, allowed, proved, margin)
    for node in graph.nodes:
        source = node.sources[0]
        if not all(source in proved for source in node.sources):
            continue
        if isinstance(node, Pointwise) and not node.exact:
            low, high = ranges.domain(node)
            if proved[source].low < low or proved[source].high > high:
                continue
        bounds[node] = _propagate(node, [bounds[source] for source in node.sources])
        hull = Interval(float(bounds[node][0].min()), float(bounds[node][1].max()))
        if hull.magnitude < LARGEST:
            proved[node] = hull
            padded = hull.widened(_SLACK)
            if padded.high - padded.low <= _AFFORDABLE * (allowed[node].high - allowed[node].low):
                allowed[node] = padded
    return ranges


def _pooled(graph: Graph, seen: dict[Node, Interval]) -> dict[Node, Interval]:
    """One layer may cut a plain input into slices, each too small to calibrate alone. Only those inputs have names."""
    largest: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for node in graph.inputs:
        largest[node.names] = max(largest[node.names], seen[node].magnitude)
    return {node: Interval(-largest[node.names], largest[node.names]) for node in graph.inputs if node.names}


def _observe(graph: Graph, inputs: list[Floats]) -> tuple[dict[Node, Interval], dict[Node, Floats]]:
    seen: dict[Node, Interval] = {}
    peaks = {node: np.zeros(node.features) for node in graph.outputs}
    for chunk in chunks(graph, inputs):
        for node, values in graph.evaluate(chunk).items():
            interval = Interval(float(values.min()), float(values.max()))
            if not interval.magnitude < LARGEST:
                place = node.names[0] if node.names else "An input"
                raise HemmError(
                    f"{place} reaches {interval.magnitude:.3g} on the calibration inputs. Scale the values down."
                )
            seen[node] = interval.hull(seen.get(node, interval))
            if node in peaks:
                peaks[node] = np.maximum(peaks[node], np.abs(values).max(0))
    return seen, peaks


def _propagate(node: Node, sources: list[_Bounds]) -> _Bounds:
    if isinstance(node, Linear):
        low, high = sources[0]
        centre = node.evaluate((high + low)[None] / 2)[0]
        radius = apply_to_groups(node.weights.magnitudes(), node.groups, (high - low)[None] / 2)[0]
        return centre - radius, centre + radius
    if isinstance(node, MatMul) and not any(np.ptp(end) for bounds in sources for end in bounds):
        # Where all elements have the same bounds, so have all terms, and no product of matrices is needed.
        ends = [node.left.shape[2] * a[0] * b[0] for a in sources[0] for b in sources[1]]
        return np.full(node.features, min(ends)), np.full(node.features, max(ends))
    if isinstance(node, MatMul):
        (a, a_radius), (b, b_radius) = (((high + low)[None] / 2, (high - low)[None] / 2) for low, high in sources)
        centre = node.evaluate(a, b)
        radius = node.evaluate(abs(a) + a_radius, b_radius) + node.evaluate(a_radius, abs(b))
        return (centre - radius)[0], (centre + radius)[0]
    if isinstance(node, Sum):
        terms = [np.multiply(factor, bounds) for factor, bounds in zip(node.factors, sources, strict=True)]
        return node.bias + np.min(terms, axis=1).sum(0), node.bias + np.max(terms, axis=1).sum(0)
    if isinstance(node, Product):
        corners = [[a * b for a in x for b in y] for x, y in zip(sources[::2], sources[1::2], strict=True)]
        return np.min(corners, axis=1).sum(0), np.max(corners, axis=1).sum(0)
    samples = node.evaluate(np.linspace(sources[0][0].min(), sources[0][1].max(), 4097))
    slack = _SLACK * np.ptp(samples)
    return np.full(node.features, samples.min() - slack), np.full(node.features, samples.max() + slack)
