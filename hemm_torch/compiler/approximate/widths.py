"""The choice of a bit width, between the error that is tolerated and the size that decrypts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from hemm_torch.backends.additive.parameters import AdditiveParameters, ElGamalParameters, PaillierParameters
from hemm_torch.compiler.approximate.quantization import WholeGraph, are_whole
from hemm_torch.compiler.calibrate.inputs import chunks
from hemm_torch.compiler.calibrate.ranges import Ranges
from hemm_torch.compiler.options import BIT_WIDTHS, Options
from hemm_torch.core import Floats, HemmError, Interval
from hemm_torch.ir.graph import Graph, Linear, Node, Sum
from hemm_torch.model.plan import Quantization

_USUAL_BITS = 8


def quantize(
    graph: Graph, inputs: list[Floats], ranges: Ranges, floats: Sequence[bool], options: Options
) -> tuple[Graph, Ranges, Quantization | None, list[bool]]:
    """Returns the graph in whole numbers, its ranges, its error, and which inputs are rounded.

    `floats` says of each input whether its dtype is a real one.
    """
    # A float tensor is taken for whole numbers only if the entire model is one of whole numbers.
    rounds = options.bits is not None or not (has_whole_constants(graph) and all(map(are_whole, inputs)))
    allowed, real = [ranges.allowed[node] for node in graph.inputs], [rounds and x for x in floats]
    scheme = ElGamalParameters if options.scheme == ElGamalParameters.scheme else PaillierParameters
    whole, quantization = Quantizer(graph, inputs, allowed, real, scheme).quantized(options.bits, options.tolerance)
    proved = {node: Interval(-reach * node.unit, reach * node.unit) for node, reach in whole.reaches.items()}
    own = proved | dict(zip(whole.graph.inputs, allowed, strict=True))
    return whole.graph, Ranges(own, {}, own, proved, ranges.margin), quantization, real


def has_whole_constants(graph: Graph) -> bool:
    return all(are_whole(values) for node in graph.nodes for values in _constants(node))


def _constants(node: Node) -> tuple[Floats, Floats]:
    assert isinstance(node, Linear | Sum)
    return node.weights.matrix.values if isinstance(node, Linear) else np.array(node.factors), node.bias


@dataclass(frozen=True)
class Quantizer:
    graph: Graph
    calibration: list[Floats]
    ranges: Sequence[Interval]
    real_inputs: Sequence[bool]
    scheme: type[AdditiveParameters]

    def quantized(self, bits: int | None, tolerance: float) -> tuple[WholeGraph, Quantization | None]:
        """Returns the graph at that width, or else at the least from 8 that meets the tolerance."""
        if not any(self.real_inputs) and has_whole_constants(self.graph):
            return self._exact(), None
        closest = None
        for width in [bits] if bits else range(_USUAL_BITS, BIT_WIDTHS.stop):
            if not self._fits(whole := self._at(width)):
                break
            closest = Quantization(width, self._error(whole))
            if bits or closest.error <= tolerance:
                return whole, closest
        if closest:
            raise HemmError(
                f"Quantization misses tolerance={tolerance:g}: {closest.bits} bits are the most that suit "
                f"scheme={self.scheme.scheme!r} here, and leave an error of {closest.error:.2g}. Raise the tolerance, "
                "set bits=, or lower the margin."
            )
        fitting = list(takewhile(lambda width: self._fits(self._at(width)), BIT_WIDTHS))
        raise self._too_large(whole, f"bits={fitting[-1]} or fewer would fit" if fitting else "No bit width would fit")

    def _exact(self) -> WholeGraph:
        if self._fits(whole := self._at(_USUAL_BITS)):
            return whole

        def fits_inputs(bits: int) -> bool:
            return self._fits(replace(whole, ranges=[Interval(0, 2**bits - 1)] * len(self.ranges)))

        have = int(max(allowed.magnitude for allowed in self.ranges)).bit_length()
        fitting = list(takewhile(fits_inputs, range(1, have)))
        excess = whole.value_bits - self.scheme.max_value_bits
        inputs = f", or inputs of {fitting[-1]} bits in place of {have} (margin included)," if fitting else ""
        raise self._too_large(whole, f"Weights and biases that are {excess} bit(s) shorter{inputs} would fit")

    def _at(self, bits: int) -> WholeGraph:
        return WholeGraph.of(self.graph, self.ranges, self.real_inputs, bits)

    def _fits(self, whole: WholeGraph) -> bool:
        return whole.value_bits <= self.scheme.max_value_bits

    @cached_property
    def _expected(self) -> list[list[Floats]]:
        values = map(self.graph.evaluate, chunks(self.graph, self.calibration))
        return [[chunk[node] for node in self.graph.outputs] for chunk in values]

    def _error(self, whole: WholeGraph) -> float:
        """Returns the largest error of the outputs, each relative to its own largest value."""
        results = map(whole.evaluate, chunks(self.graph, self.calibration))
        peaks = [
            [(abs(x - y).max(), abs(y).max()) for x, y in zip(*chunk, strict=True)]
            for chunk in zip(results, self._expected, strict=True)
        ]
        return max(float(error / (largest or 1)) for error, largest in np.max(peaks, axis=0))

    def _too_large(self, whole: WholeGraph, what_fits: str) -> HemmError:
        node = max(whole.reaches, key=whole.reaches.__getitem__)
        place = f"{node.names[0]}: a result" if node.names else "An input"
        other = "'paillier' or 'ckks'" if self.scheme.scheme == "elgamal" else "'ckks'"
        return HemmError(
            f"{place} could need {whole.value_bits} bits on the allowed inputs, but "
            f"scheme={self.scheme.scheme!r} decrypts at most {self.scheme.max_value_bits}. {what_fits}. "
            f"Otherwise lower the margin, or use {other}."
        )
