"""Chooses the parameters of the schemes of whole numbers, which follow from the proved ranges."""

import math
from collections.abc import Sequence

from hemm_torch.backends.additive.parameters import CURVES, PAILLIER_BITS, ElGamalParameters, PaillierParameters
from hemm_torch.compiler.levels.scaling import Scaling
from hemm_torch.compiler.parameters.chooser import ParameterChooser
from hemm_torch.compiler.parameters.exact_moduli import exact_parameters
from hemm_torch.compiler.parameters.moduli import ring_degrees
from hemm_torch.compiler.problem import PlanningProblem
from hemm_torch.core import LARGEST, HemmError, Parameters
from hemm_torch.core.exact import MAX_PLAIN_BITS
from hemm_torch.ir.graph import Linear, Sum

# Interval bounds are worked out in doubles.
_ROUNDING_ROOM = 1 + 1e-9


class ExactChooser(ParameterChooser):
    """The plaintext modulus holds every value that any allowed input can give, so nothing can wrap around."""

    def __init__(self, problem: PlanningProblem) -> None:
        graph, proved, options = problem.graph, problem.ranges.proved, problem.options
        self._options, self.rings = options, ring_degrees(options.backend_type, options.security)
        nodes = (*graph.inputs, *graph.nodes)
        reaches = {node: proved[node].magnitude * _ROUNDING_ROOM if node in proved else LARGEST for node in nodes}
        for node in (node for node, reach in reaches.items() if reach >= 2 ** (MAX_PLAIN_BITS - 2)):
            raise HemmError(
                f"{node.names[0] if node.names else 'An input'} could reach {reaches[node]:.3g} on the allowed inputs, "
                f"and so wrap around: scheme={options.scheme!r} is exact up to 2**{MAX_PLAIN_BITS - 2}. Use smaller "
                "numbers, lower the margin, or use 'ckks'."
            )
        self._reach, self._bounds = max(reaches.values()), [reaches[node] for node in graph.outputs]
        self.demand = f"values up to {self._reach:.3g}"

    def estimate(self, ring: int, scalings: Sequence[Scaling]) -> Parameters | None:
        depth, bound = max(scaling.depth for scaling in scalings), max(map(self._bound, scalings))
        terms = max(_terms(scaling, ring // 2) for scaling in scalings)
        return exact_parameters(self._options.backend_type, self._options.security, ring, depth, bound, terms)

    def bounds(self, parameters: Parameters, scaling: Scaling) -> list[float]:
        return self._bounds

    def _bound(self, scaling: Scaling) -> float:
        """Plain operands have to fit too, after an algorithm has added some of them up."""
        nodes, gains = scaling.graph.nodes, {node: cost.noise_gain for node, cost in scaling.costs.items()}
        weights = [
            abs(x.weights.matrix.values).max(initial=0) * gains.get(x, 1) for x in nodes if isinstance(x, Linear)
        ]
        return float(max(1, self._reach, *weights, *(abs(x.bias).max() for x in nodes if isinstance(x, Linear | Sum))))


def _terms(scaling: Scaling, slots: int) -> int:
    """Returns the most that one level adds up: a whole row or ciphertext, and then every sum that takes no level."""
    gain, addends = (
        max((cost.noise_gain for cost in scaling.costs.values()), default=1),
        dict.fromkeys(scaling.depths, 1),
    )
    for node in (node for node in scaling.graph.nodes if isinstance(node, Sum)):
        addends[node] = sum(addends[source] for source in node.sources)
    return math.ceil(max(slots, *(node.features for node in addends)) * gain**2 * max(addends.values()))


class AdditiveChooser(ParameterChooser):
    """An additive scheme has a single slot, and its parameters follow from the largest whole value."""

    def __init__(self, problem: PlanningProblem) -> None:
        options, proved = problem.options, problem.ranges.proved
        self.rings, self.demand = [1], "its values"
        self._bounds = [proved[node].magnitude * _ROUNDING_ROOM for node in problem.graph.outputs]
        bits = max(round(own.magnitude / node.unit) for node, own in proved.items()).bit_length()
        self._parameters: Parameters
        if options.scheme == PaillierParameters.scheme:
            self._parameters = PaillierParameters(value_bits=bits, key_bits=PAILLIER_BITS[options.security])
        elif (options.security or 0) > 128:
            raise HemmError(
                f"Both curves give 128-bit security. For security={options.security}, use scheme='paillier'."
            )
        else:
            self._parameters = ElGamalParameters(value_bits=bits, curve=options.curve or CURVES[0])
        self._parameters.validate()

    def estimate(self, ring: int, scalings: Sequence[Scaling]) -> Parameters | None:
        return self._parameters

    def bounds(self, parameters: Parameters, scaling: Scaling) -> list[float]:
        return self._bounds
