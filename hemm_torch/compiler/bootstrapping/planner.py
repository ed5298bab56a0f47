"""Decides the ring, the parameters and the packings of a plan with bootstraps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from hemm_torch.compiler.bootstrapping.draft import LeveledDraft, needs_of
from hemm_torch.compiler.bootstrapping.placement import Placement
from hemm_torch.compiler.graph import Graph
from hemm_torch.compiler.moduli import modulus_limit
from hemm_torch.compiler.options import Options
from hemm_torch.compiler.packing import Packer
from hemm_torch.compiler.planner import Decisions, Lower, new_drafter, new_packer
from hemm_torch.compiler.ranges import Ranges
from hemm_torch.compiler.sizing import CkksSizer
from hemm_torch.core.errors import HemmError
from hemm_torch.kernels.bootstrap.method import Wish
from hemm_torch.kernels.bootstrap.registry import METHODS
from hemm_torch.kernels.matmul.choice import Clock

# Each grade is tried with the scales whose noise is about its own.
_SCALE_BITS = (34, 39, 44)
_BASE_BITS = 50
_USUAL_LEVELS = 14
_MOST_LEVELS = 30
_MOST_ENTRY_LEVELS = 3


@dataclass(frozen=True)
class _Candidate:
    wish: Wish
    packer: Packer
    parts: list[tuple[LeveledDraft, Placement]]
    """One for each size of batch."""
    seconds: float

    @property
    def drafts(self) -> list[list[LeveledDraft]]:
        return [[draft] for draft, _ in self.parts]


class BootstrapPlanner:
    def __init__(
        self, graph: Graph, ranges: Ranges, lower: Lower, sizer: CkksSizer, options: Options, rows: Sequence[int]
    ) -> None:
        self._graph, self._lower, self._sizer, self._options, self._rows = graph, lower, sizer, options, rows
        self._magnitudes = [ranges.allowed[node].magnitude for node in graph.nodes]
        self._method = METHODS[options.backend_type.traits.bootstrapping or ""]
        self._packer = cache(self._new_packer)
        needs = [(max(needs_of(operation)), operation.names[0]) for operation in lower(()).operations]
        self._least_levels, self._deepest = max([(1, "a layer"), *needs])
        self._least_excess: float | None = None

    @property
    def is_pointless(self) -> bool:
        """Whether the levels that a bootstrap takes and gives would hold the whole model."""
        return self._lower(()).depth <= self._least_levels + _MOST_ENTRY_LEVELS

    def could_beat(self, leveled: Decisions) -> bool:
        """Not if bootstrapping alone needs a longer chain of primes, or takes longer."""
        cheapest = next(filter(None, (self._packer(self._least_wish(ring)) for ring in self._sizer.rings)), None)
        return bool(
            cheapest
            and cheapest.bootstrapper
            and leveled.parameters.depth > cheapest.parameters.depth
            and leveled.seconds_for(self._rows) > 2 * cheapest.bootstrapper.seconds(1)
        )

    def decide(self, to_beat: float = math.inf) -> Decisions | None:
        best = None
        for ring in self._sizer.rings:
            if self._packer(self._least_wish(ring)) and (found := self._on_ring(ring, to_beat)):
                best, to_beat = found, found.seconds_for(self._rows)
        return best

    def refusal(self) -> HemmError:
        """Why `decide` found nothing."""
        if self._least_excess is not None:
            reachable = self._options.precision - math.log2(self._least_excess)
            remedy = f"Convert with precision={math.floor(reachable)}, or" if reachable >= 1 else "To lessen it,"
            return HemmError(
                f"With bootstrapping, the noise of this model is too large for precision={self._options.precision}. "
                f"{remedy} normalize values of very different sizes."
            )
        if self.is_pointless:
            return HemmError("This model is too shallow for a bootstrap to come anywhere. Leave out bootstrap=.")
        return HemmError(
            f"No parameters give the {self._least_levels} levels of {self._deepest} between two bootstraps "
            f"at security={self._options.security}. Raise the tolerance, or use a polynomial of lower degree."
        )

    def _least_wish(self, ring: int) -> Wish:
        return Wish(ring, modulus_limit(self._options.security, ring), 1, self._least_levels, _SCALE_BITS[0], 0)

    def _new_packer(self, wish: Wish) -> Packer | None:
        parameters = self._method.design(wish)
        secure = parameters and (self._options.security is None or parameters.security)
        return new_packer(self._graph, self._options, parameters) if parameters and secure else None

    def _on_ring(self, ring: int, to_beat: float) -> Decisions | None:
        """The layouts are chosen first, then the precision, and last the levels between bootstraps."""
        least = self._least_wish(ring)
        drafts = self._drafts(least)
        periods = sorted({period for options in drafts for draft in options for period in draft.periods})
        first = _fastest([self._with_usual_levels(replace(least, period=period), drafts) for period in periods])
        if first is None:
            return None
        for wish in self._ever_more_precise(first):
            usual = self._with_usual_levels(wish, first.drafts)
            if not usual or usual.seconds > 2 * to_beat or not (precise := self._if_precise(usual)):
                continue
            levels = range(self._least_levels, _MOST_LEVELS + 1)
            tuned = _fastest([self._candidate(replace(wish, levels=count), usual.drafts) for count in levels])
            decisions = (tuned and tuned.wish != usual.wish and self._if_precise(tuned)) or precise
            return decisions if decisions.seconds_for(self._rows) < to_beat else None
        return None

    def _drafts(self, wish: Wish) -> list[list[LeveledDraft]]:
        """For each size of batch. Their algorithms are chosen for a middling level."""
        packer, level = self._packer(wish), wish.levels // 2 + 1
        assert packer
        clock = Clock(packer.backend, level)
        drafter = new_drafter(self._graph, self._options, lambda _: clock, packer.parameters.slots)
        return [
            [
                LeveledDraft(blueprint, program, packer.routines(blueprint, program, level), self._magnitudes)
                for blueprint in drafter.blueprints(count, short_periods=True)
                for program in [self._lower(blueprint.tolls)]
            ]
            for count in self._rows
        ]

    def _ever_more_precise(self, candidate: _Candidate) -> Iterator[Wish]:
        most = _BASE_BITS - max(self._sizer.least_headroom(draft.program) for draft, _ in candidate.parts)
        for grade in range(self._method.grades):
            scales = _SCALE_BITS[grade : grade + 2 if grade + 1 < self._method.grades else None]
            for bits in sorted({max(min(bits, most), _SCALE_BITS[0] - 8) for bits in scales}):
                yield replace(candidate.wish, scale_bits=bits, grade=grade)

    def _with_usual_levels(self, wish: Wish, drafts: list[list[LeveledDraft]]) -> _Candidate | None:
        """Or with the nearest that fit the ring and leave a bootstrap to do."""
        usual = max(_USUAL_LEVELS, *(max(map(max, draft.needs)) for options in drafts for draft in options))
        counts = range(usual, self._least_levels - 1, -1)
        return next(filter(None, (self._candidate(replace(wish, levels=count), drafts) for count in counts)), None)

    def _candidate(self, wish: Wish, drafts: list[list[LeveledDraft]]) -> _Candidate | None:
        if (packer := self._packer(wish)) is None:
            return None
        parts, total = [], 0.0
        for count, options in zip(self._rows, drafts, strict=True):
            placed = [(draft, x) for draft in options if (x := draft.placement(packer)) and any(x.bootstrapped)]
            if not placed:
                return None
            times = [-(-count // draft.blueprint.lanes) * placement.seconds for draft, placement in placed]
            parts.append(placed[times.index(min(times))])
            total += min(times)
        return _Candidate(wish, packer, parts, total)

    def _if_precise(self, candidate: _Candidate) -> Decisions | None:
        packer, parameters = candidate.packer, candidate.packer.parameters
        packings = [draft.packed(packer, placement) for draft, placement in candidate.parts]
        if not all(self._sizer.serves(parameters, packing.program) for packing in packings):
            excess = max(self._sizer.excess_noise(parameters, packing.program) for packing in packings)
            self._least_excess = min(self._least_excess or math.inf, excess if excess > 1 else math.inf)
            return None
        bounds = [self._sizer.bounds(parameters, packing.program) for packing in packings]
        return Decisions(packer, packings, packer.key_request(packings), bounds)


def _fastest(candidates: Sequence[_Candidate | None]) -> _Candidate | None:
    return min(filter(None, candidates), key=lambda candidate: candidate.seconds, default=None)
