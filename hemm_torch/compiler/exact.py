"""What the exact integer schemes ask of a model, and the parameters that follow."""

import math
from collections.abc import Sequence

import numpy as np

from hemm_torch.compiler.exact_moduli import exact_parameters
from hemm_torch.compiler.graph import Graph, Linear, MatMul, Product, Sum
from hemm_torch.compiler.moduli import ring_degrees
from hemm_torch.compiler.options import Options
from hemm_torch.compiler.program import LinearOperation, MatMulOperation, Program, SumOperation
from hemm_torch.compiler.ranges import LARGEST, Ranges
from hemm_torch.compiler.sizing import Sizer
from hemm_torch.core.errors import HemmError
from hemm_torch.core.exact import MAX_PLAIN_BITS
from hemm_torch.core.parameters import Parameters
from hemm_torch.core.sparse import Floats

# Interval bounds are worked out in doubles.
_ROUNDING_ROOM = 1 + 1e-9


def require_whole(what: str, values: Floats, scheme: str) -> None:
    for value in values[values != np.rint(values)][:1]:
        raise HemmError(
            f"{what} holds {value:g}, but scheme={scheme!r} computes on whole numbers. Quantize it, or use 'ckks'."
        )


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
            require_whole(f"{node.names[0]}: a weight or factor", node.weights.values, scheme)
        if isinstance(node, Linear | Sum):
            require_whole(f"{node.names[0]}: a bias or constant", node.bias, scheme)


class ExactSizer(Sizer):
    """The plaintext modulus holds every value that any allowed input can give, so nothing can wrap around."""

    def __init__(self, graph: Graph, ranges: Ranges, options: Options) -> None:
        self._options, self._backend = options, options.backend_type
        self.rings = ring_degrees(self._backend, options.security)
        reaches = {
            node: ranges.proved[node].magnitude * _ROUNDING_ROOM if node in ranges.proved else LARGEST
            for node in (*graph.inputs, *graph.nodes)
        }
        for node in (node for node, reach in reaches.items() if reach >= 2 ** (MAX_PLAIN_BITS - 2)):
            raise HemmError(
                f"{node.names[0] if node.names else 'An input'} could reach {reaches[node]:.3g} on the allowed inputs, "
                f"and so wrap around: scheme={options.scheme!r} is exact up to 2**{MAX_PLAIN_BITS - 2}. Use smaller "
                "numbers, lower the margin, or use 'ckks'."
            )
        self._reach, self._bounds = max(reaches.values()), [reaches[node] for node in graph.outputs]

    def estimate(self, ring: int, program: Program) -> Parameters | None:
        return self.parameters(ring, [program])

    def parameters(self, ring: int, programs: Sequence[Program]) -> Parameters | None:
        depth, bound = max(program.depth for program in programs), max(map(self._bound, programs))
        terms = max(_terms(program, ring // 2) for program in programs)
        return exact_parameters(self._backend, self._options.security, ring, depth, bound, terms)

    def serves(self, parameters: Parameters, program: Program) -> bool:
        return self.parameters(parameters.ring_degree, [program]) == parameters

    def bounds(self, parameters: Parameters, program: Program) -> list[float]:
        return self._bounds

    @property
    def demand(self) -> str:
        return f"values up to {self._reach:.3g}"

    def _bound(self, program: Program) -> float:
        """Plain operands have to fit too, after an algorithm has added some of them up."""
        layers = [x for x in program.operations if isinstance(x, LinearOperation)]
        weights = [float(np.abs(x.weights.values).max(initial=0)) * x.noise_gain for x in layers]
        biases = [
            float(np.abs(x.bias).max()) for x in program.operations if isinstance(x, LinearOperation | SumOperation)
        ]
        return max(1.0, self._reach, *weights, *biases)


def _terms(program: Program, slots: int) -> int:
    """The most that one level adds up: a whole row or ciphertext, and then every sum that takes no level."""
    gain = max(
        (x.noise_gain for x in program.operations if isinstance(x, LinearOperation | MatMulOperation)), default=1
    )
    addends = [1] * len(program.input_features)
    for operation in program.operations:
        addends.append(sum(addends[x] for x in operation.sources) if isinstance(operation, SumOperation) else 1)
    return math.ceil(max(slots, *program.features) * gain**2 * max(addends))
