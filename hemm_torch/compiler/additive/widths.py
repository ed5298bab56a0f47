"""The choice of a bit width, between the error that is tolerated and the size that decrypts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from hemm_torch.backends.additive.parameters import AdditiveParameters
from hemm_torch.compiler.additive.quantization import WholeGraph, is_whole
from hemm_torch.compiler.calibration import chunks
from hemm_torch.compiler.graph import Graph, Linear, Node, Sum
from hemm_torch.compiler.options import BIT_WIDTHS
from hemm_torch.compiler.plan import Quantization
from hemm_torch.compiler.ranges import Interval
from hemm_torch.core.errors import HemmError
from hemm_torch.core.sparse import Floats

_USUAL_BITS = 8


def has_whole_constants(graph: Graph) -> bool:
    return all(is_whole(values) for node in graph.nodes for values in _constants(node))


def _constants(node: Node) -> tuple[Floats, Floats]:
    assert isinstance(node, Linear | Sum)
    return node.weights.values if isinstance(node, Linear) else np.array(node.factors), node.bias


@dataclass(frozen=True)
class Quantizer:
    graph: Graph
    calibration: list[Floats]
    ranges: Sequence[Interval]
    real_inputs: Sequence[bool]
    scheme: type[AdditiveParameters]

    def quantized(self, bits: int | None, tolerance: float) -> tuple[WholeGraph, Quantization | None]:
        """At that width, or at the least from 8 that meets the tolerance."""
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
        """The largest over the outputs, each relative to its own largest value."""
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
