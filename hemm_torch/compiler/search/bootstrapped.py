"""The search for a plan in slots with bootstraps: the layouts first, then the levels, and last the precision."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple, cast

from hemm_torch.compiler.layout.candidates import LayoutCandidates
from hemm_torch.compiler.levels.placement import place
from hemm_torch.compiler.parameters.chooser import ParameterChooser
from hemm_torch.compiler.parameters.ckks import CkksChooser
from hemm_torch.compiler.parameters.moduli import modulus_limit
from hemm_torch.compiler.problem import PlanningProblem
from hemm_torch.compiler.schedule.estimate import Candidate
from hemm_torch.compiler.schedule.slots import Design
from hemm_torch.compiler.search.jobs import Jobs
from hemm_torch.compiler.search.search import Search
from hemm_torch.core import HemmError, Parameters
from hemm_torch.core.progress import advance
from hemm_torch.ir.graph import Node
from hemm_torch.kernels.bootstrap.method import Bootstrapper, BootstrapRequest
from hemm_torch.kernels.bootstrap.registry import METHODS, bootstrapper_for

# Each grade is tried with the scales whose noise is about its own.
_SCALE_BITS = (34, 39, 44)
_BASE_BITS = 50
_USUAL_LEVELS = 14
_MOST_LEVELS = 30
_MOST_ENTRY_LEVELS = 3
_SHARE_KEPT_OUT = 1 / 4


class _Placed(NamedTuple):
    """A design for each number of rows, with its bootstraps placed for the parameters that a request gives."""

    seconds: float
    request: BootstrapRequest
    parameters: Parameters
    designs: list[Design]

    @property
    def options(self) -> list[list[Design]]:
        """Its designs, as the only choice for each number of rows."""
        return [[design] for design in self.designs]

    @property
    def inside(self) -> list[Node]:
        """The results that are computed inside their bootstraps, from the one with the widest range."""
        problem = self.designs[0].problem
        pairs = chain(*(zip(problem.graph.nodes, design.placement.inside, strict=True) for design in self.designs))
        nodes = dict.fromkeys(node for node, is_inside in pairs if is_inside)
        return sorted(nodes, key=lambda node: -problem.inside[node].usual)


class BootstrappedSearch(Search):
    chooser: CkksChooser

    def __init__(self, problem: PlanningProblem, chooser: ParameterChooser) -> None:
        super().__init__(problem, chooser)
        self._method = METHODS[self.options.backend_type.traits.bootstrapping or ""]
        self._bootstrapper = cache(self._new_bootstrapper)
        self._jobs = Jobs(self.backend)
        self._least_excess = math.inf

    def best(self, incumbent: Candidate | None) -> Candidate | None:
        is_pointless = self.problem.scaling(()).depth <= self._deepest[0] + _MOST_ENTRY_LEVELS
        if not self._could_beat(incumbent) if incumbent else is_pointless and not self.options.bootstrap:
            return None
        best, to_beat = None, incumbent.rank.seconds if incumbent and not incumbent.rank.too_many_keys else math.inf
        for ring in self.chooser.rings:
            if self._bootstrapper(self._least_request(ring)) and (found := self._on_ring(ring, to_beat)):
                best = min(found, best or found, key=lambda candidate: candidate.rank)
                to_beat = to_beat if best.rank.too_many_keys else best.rank.seconds
        if best or incumbent:
            return best
        if self._least_excess < math.inf:
            reachable = self.options.precision - math.log2(self._least_excess)
            remedy = f"Convert with precision={math.floor(reachable)}, or" if reachable >= 1 else "To lessen it,"
            raise HemmError(
                f"With bootstrapping, the noise of this model is too large for precision={self.options.precision}. "
                f"{remedy} normalize values of very different sizes."
            )
        if is_pointless:
            raise HemmError("This model is too shallow for a bootstrap to come anywhere. Leave out bootstrap=.")
        raise HemmError(
            f"No parameters give the {self._deepest[0]} levels of {self._deepest[1]} between two bootstraps "
            f"at security={self.options.security}. Raise the tolerance, or use a polynomial of lower degree."
        )

    @cached_property
    def _deepest(self) -> tuple[int, str]:
        """The levels and the name of the operation that needs the most."""
        return max([(1, "a layer"), *((max(x), node.names[0]) for node, x in self.problem.scaling(()).needs.items())])

    def _could_beat(self, incumbent: Candidate) -> bool:
        """Bootstraps cannot win if they alone need a longer chain of primes, or take longer."""
        cheapest = next(filter(None, (self._bootstrapper(self._least_request(x)) for x in self.chooser.rings)), None)
        deeper = cheapest and incumbent.backend.parameters.depth > cheapest.parameters.depth
        rank = incumbent.rank
        return bool(cheapest and deeper and (rank.too_many_keys or rank.seconds > 2 * cheapest.seconds(1)))

    def _least_request(self, ring: int) -> BootstrapRequest:
        limit = modulus_limit(self.options.security, ring)
        return BootstrapRequest(ring, limit, 1, self._deepest[0], _SCALE_BITS[0], 0)

    def _new_bootstrapper(self, request: BootstrapRequest) -> Bootstrapper | None:
        parameters = self._method.design(request)
        is_secure_enough = parameters and (self.options.security is None or parameters.security)
        return bootstrapper_for(parameters) if parameters and is_secure_enough else None

    def _on_ring(self, ring: int, to_beat: float) -> Candidate | None:
        least = self._least_request(ring)
        parameters = cast(Bootstrapper, self._bootstrapper(least)).parameters
        # Kernels are chosen for a middling level.
        cost = self.problem.cost_model(self.backend(parameters), least.levels // 2 + 1)
        layouts = LayoutCandidates(self.problem.layout_context(lambda _: cost, parameters.slots))
        options = [self.designs(layouts.context, layouts.assignments(x, short_periods=True)) for x in self.problem.rows]
        advance(0.3)
        periods = sorted({design.period(node) for design in chain(*options) for node in self.problem.graph.nodes})
        usual = max(_USUAL_LEVELS, *(max(x) for design in chain(*options) for x in design.scaling.needs.values()))
        if (first := _fastest(self._fitted(replace(least, period=x, levels=usual), options) for x in periods)) is None:
            return None
        for grade in range(self._method.grades):
            advance(0.5 + grade / 10)
            hopeful = (x for x in self._at_grade(first, grade) if x.seconds < 2 * to_beat)
            if chosen := next(filter(self._is_precise, hopeful), None):
                found = self.candidate(chosen.parameters, chosen.designs, self.problem.rows)
                return found if found.rank.seconds < to_beat else None
        return None

    def _at_grade(self, first: _Placed, grade: int) -> list[_Placed]:
        """Returns the placements at each scale that suits the grade, from the fastest."""
        most, options = _BASE_BITS - max(self.chooser.headroom(x.scaling) for x in first.designs), first.options
        scales = _SCALE_BITS[grade : grade + 2 if grade + 1 < self._method.grades else None]
        scales = tuple(sorted({max(min(bits, most), _SCALE_BITS[0] - 8) for bits in scales}))
        request = replace(first.request, scale_bits=scales[0], grade=grade)
        counts = range(self._deepest[0], _MOST_LEVELS + 1)
        if (tuned := _fastest(self._placed(replace(request, levels=count), options) for count in counts)) is None:
            return []
        found = list(filter(None, (self._fitted(replace(tuned.request, scale_bits=bits), options) for bits in scales)))
        quieter = [placed for x in found for placed in self._with_fewer_inside(x)]
        return sorted(filter(None, found + quieter), key=lambda placed: placed.seconds)

    def _with_fewer_inside(self, placed: _Placed) -> Iterator[_Placed | None]:
        """A layer inside a bootstrap is noisier than one in slots, and the more so the wider its range."""
        if inside := placed.inside:
            widest = set(inside[: int(len(inside) * _SHARE_KEPT_OUT)])
            for kept_out in filter(None, (widest, self.problem.inside.keys())):
                yield self._placed(placed.request, placed.options, kept_out)

    def _fitted(self, request: BootstrapRequest, options: list[list[Design]]) -> _Placed | None:
        """Places the bootstraps the requested levels apart, or the nearest that fit the ring and leave one to do."""
        counts = range(request.levels, self._deepest[0] - 1, -1)
        return next(filter(None, (self._placed(replace(request, levels=count), options) for count in counts)), None)

    def _placed(
        self, request: BootstrapRequest, options: list[list[Design]], kept_out: Collection[Node] = ()
    ) -> _Placed | None:
        """Chooses one of the `options` for each number of rows."""
        if (bootstrapper := self._bootstrapper(request)) is None:
            return None
        designs, total, top = [], 0.0, bootstrapper.parameters.exit_level
        for rows, own in zip(self.problem.rows, options, strict=True):
            fitting = (x for x in own if all(max(needs) <= top for needs in x.scaling.needs.values()))
            placements = ((x, place(self._jobs.of(x, bootstrapper, kept_out), top)) for x in fitting)
            if not (
                placed := [replace(x, placement=found) for x, found in placements if found and any(found.bootstrapped)]
            ):
                return None
            times = [-(-rows // x.assignment.lanes) * x.placement.seconds for x in placed]
            designs.append(placed[times.index(min(times))])
            total += min(times)
        return _Placed(total, request, bootstrapper.parameters, designs)

    def _is_precise(self, placed: _Placed) -> bool:
        if all(self.chooser.serves(placed.parameters, design) for design in placed.designs):
            return True
        excess = max(self.chooser.excess_noise(placed.parameters, design) for design in placed.designs)
        self._least_excess = min(self._least_excess, excess if excess > 1 else math.inf)
        return False


def _fastest(options: Iterable[_Placed | None]) -> _Placed | None:
    return min(filter(None, options), key=lambda placed: placed.seconds, default=None)
