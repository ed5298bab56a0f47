"""Chooses the parameters of CKKS, by the noise that an emulation of the program shows."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from hemm_torch.compiler.levels.scaling import Scaling
from hemm_torch.compiler.parameters.bounds import output_bounds
from hemm_torch.compiler.parameters.chooser import ParameterChooser
from hemm_torch.compiler.parameters.moduli import Budget, modulus_limit, precise_parameters, ring_degrees
from hemm_torch.compiler.parameters.noise_meter import NoiseMeter
from hemm_torch.compiler.problem import PlanningProblem
from hemm_torch.compiler.schedule.slots import Design
from hemm_torch.core import BootstrapParameters, Parameters
from hemm_torch.ir.graph import Pointwise
from hemm_torch.ir.stand_ins import Noise

# Results may reach this share of the modulus; the rest is room in which to notice an overflow.
_USABLE_CAPACITY = 0.25
# An output that has wrapped around falls within its bound with a chance of at most 2 to the minus this.
_GUARD_BITS = 12
# Real noise has heavier tails than the Gaussian that is drawn, and other inputs may amplify it more.
_NOISE_SAFETY = 8
# Bits of a bootstrap are dear, and those far below the polynomials' error are wasted.
_SHARE_OF_TOLERANCE = 1 / 2
_NOISE_ROWS = 128
_NOISE_VALUES = 2**17


class CkksChooser(ParameterChooser):
    """Raises the scale until the emulated noise is within the precision."""

    def __init__(self, problem: PlanningProblem) -> None:
        self._problem, self._options, self._backend = problem, problem.options, problem.options.backend_type
        self.rings = ring_degrees(self._backend, problem.options.security)
        self.demand = f"precision={problem.options.precision}"
        self._found: dict[Hashable, Parameters | None] = {}
        self._excesses: dict[Hashable, float] = {}

    def estimate(self, ring: int, scalings: Sequence[Scaling]) -> Parameters | None:
        return self._search(ring, scalings, [])

    def choose(self, ring: int, designs: Sequence[Design]) -> Parameters | None:
        return self._search(ring, [design.scaling for design in designs], designs)

    def serves(self, parameters: Parameters, design: Design) -> bool:
        bounds = zip(self.bounds(parameters, design.scaling), self._bounds, strict=True)
        roomy = design.placement.top <= parameters.depth and all(bound >= least for bound, (least, _) in bounds)
        roomy = roomy and parameters.capacity >= 2 ** (design.checks.headroom() - 2)
        return roomy and self.excess_noise(parameters, design) <= 1

    def bounds(self, parameters: Parameters, scaling: Scaling) -> list[float]:
        usable = (parameters.capacity * _USABLE_CAPACITY * scaling.units[node] for node in scaling.graph.outputs)
        triples = zip(self._bounds, usable, self._room, strict=True)
        return [wanted if wanted <= own else own / room for (_, wanted), own, room in triples]

    def headroom(self, scaling: Scaling, *, wanted: bool = False) -> int:
        """Returns the bits by which the base primes must exceed the scale, or by which they had better do so."""
        pairs = zip(self._bounds, self._room, strict=True)
        sizes = (most if wanted else min(most, least * room) for (least, most), room in pairs)
        stored = max(size / scaling.units[node] for size, node in zip(sizes, scaling.graph.outputs, strict=True))
        return max(1, math.floor(math.log2(2 * stored / _USABLE_CAPACITY)) + 1)

    def excess_noise(self, parameters: Parameters, design: Design) -> float:
        """Returns the emulated noise as a multiple of what is allowed. Designs with the same levels share it."""
        if (key := (parameters, design.placement)) not in self._excesses:
            noise = Noise(parameters, self._backend.traits, np.random.default_rng(0), self._options.encrypt_weights)
            at_outputs, at_decisions = self._meter.errors(design.scheduled(parameters), noise)
            self._excesses[key] = float(np.max([at_outputs / self._allowed_noise(parameters), at_decisions]))
        return float(np.max([self._excesses[key], design.checks.excess_noise(parameters)]))

    def _allowed_noise(self, parameters: Parameters) -> float:
        """Returns the largest error that an emulation may show, relative to the largest output."""
        options, nodes = self._options, self._problem.graph.nodes
        approximates = any(isinstance(node, Pointwise) and not node.exact for node in nodes)
        shared = options.shares_tolerance and approximates and isinstance(parameters, BootstrapParameters)
        return max(2.0**-options.precision / _NOISE_SAFETY, shared * _SHARE_OF_TOLERANCE * options.tolerance)

    def _search(self, ring: int, scalings: Sequence[Scaling], designs: Sequence[Design]) -> Parameters | None:
        def excess_noise(parameters: Parameters) -> float:
            return float(np.max([self.excess_noise(parameters, design) for design in designs], initial=0))

        least, wanted = (max(self.headroom(x, wanted=wanted) for x in scalings) for wanted in (False, True))
        least, depth = max([least, *(x.checks.headroom() for x in designs)]), max(x.depth for x in scalings)
        # Every result grows with the headroom, so only the first packing may ask for more than it needs.
        wanted = max([wanted, *(x.checks.headroom(wanted=True) for x in designs[:1])])
        key = ring, depth, least, wanted, frozenset((x.placement, x.checks) for x in designs)
        if key not in self._found:
            budget = Budget(self._backend, ring, modulus_limit(self._options.security, ring), depth, least)
            self._found[key] = precise_parameters(budget, wanted, excess_noise)
        return self._found[key]

    @cached_property
    def _bounds(self) -> list[tuple[float, float]]:
        return output_bounds(self._problem.graph, self._problem.inputs, self._problem.ranges)

    @cached_property
    def _room(self) -> list[float]:
        """The further room that each output needs to show an overflow, where the modulus cannot hold its proved bound.

        A single row is repeated in all slots, so each of its features is all that can show a wrap-around.
        """
        bits = _GUARD_BITS * self._options.check_ranges
        return [max(1.0, 2 ** (bits / node.features) * _USABLE_CAPACITY) for node in self._problem.graph.outputs]

    @cached_property
    def _meter(self) -> NoiseMeter:
        """It has the rows with the largest inputs and an even spread of the others, repeated if there are few."""
        graph, inputs = self._problem.graph, self._problem.inputs
        widest = max(node.features for node in (*graph.inputs, *graph.nodes))
        # A row or two with many outputs sample the noise well enough.
        least = 8 if min(node.features for node in graph.outputs) < 2**10 else min(2, len(inputs[0]))
        count = max(least, min(_NOISE_ROWS, _NOISE_VALUES // widest))
        largest = np.argsort(-np.linalg.norm(inputs[0], axis=1), kind="stable")[: count // 2]
        spread = np.linspace(0, len(inputs[0]) - 1, count - len(largest)).round().astype(int)
        return NoiseMeter([values[np.r_[largest, spread]].astype(float) for values in inputs], self._problem.largest)
