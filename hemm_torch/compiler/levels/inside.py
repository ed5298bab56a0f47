"""Finds the layers that could run inside a bootstrap, and bounds what they would give there."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.core import Floats
from hemm_torch.ir.convolution import convolution_in
from hemm_torch.ir.graph import Graph, Linear, Node, Sum
from hemm_torch.kernels.bootstrap.method import BOOTSTRAP_REACH


@dataclass(frozen=True, eq=False)
class InsideLayer:
    """A layer whose `result` is bootstrapped: its own, or its sum with one other value, such as a residual."""

    layer: Linear
    result: Node
    ranges: Ranges

    @property
    def sources(self) -> tuple[Node, ...]:
        """The layer's input, and then any other term of the sum."""
        others = (x for x in self.result.sources if self.result is not self.layer and x is not self.layer)
        return (*self.layer.sources, *others)

    def factor(self, term: Node) -> float:
        """Returns what the result multiplies the layer or the other term by."""
        return self.result.factors[self.result.sources.index(term)] if isinstance(self.result, Sum) else 1.0

    @cached_property
    def bias(self) -> Floats:
        """The constant part of the result, which is added after the bootstrap."""
        return self.factor(self.layer) * self.layer.bias + (self.result.bias if isinstance(self.result, Sum) else 0)

    @property
    def usual(self) -> float:
        """The largest magnitude, without the bias, that the plan provides for."""
        return self.ranges.bootstrap_bound(self.result) + float(np.abs(self.bias).max())

    @cached_property
    def worst(self) -> float:
        """The largest magnitude, without the bias, that any sources can give which pass their checks."""
        weights = self.layer.weights.magnitudes()
        gain = self.factor(self.layer) * weights.apply(np.ones((1, weights.shape[1]))).max()
        pairs = zip([gain, *map(self.factor, self.sources[1:])], self.sources, strict=True)
        return BOOTSTRAP_REACH * sum(float(abs(factor)) * self.ranges.bootstrap_bound(x) for factor, x in pairs)


def inside_layers(graph: Graph, ranges: Ranges, forced: Collection[Node]) -> dict[Node, InsideLayer]:
    """Returns the candidates by their result. A layer whose algorithm is `forced` keeps that."""

    def suits(node: Node) -> bool:
        if not isinstance(node, Linear) or node in forced:
            return False
        own = convolution_in(node.weights)
        return own.groups == 1 if own else node.weights.is_layer and node.weights.is_dense

    found = {}
    for node in (node for node in graph.nodes if node not in graph.outputs):
        is_pair = isinstance(node, Sum) and len(node.sources) == 2 and all(node.factors)
        layers = filter(suits, [x for x in node.sources if graph.uses[x] == 1] if is_pair else [node])
        if isinstance(layer := next(layers, None), Linear):
            found[node] = InsideLayer(layer, node, ranges)
    return found
