"""The planner's choice against every forced algorithm, at one shape."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace

import hemm_torch as hemm
from experiments.harness.measurement import Measurement, checked, measure_in_turns
from experiments.works.products import Prediction, Product
from hemm_torch.kernels.cost import USUAL_BANDWIDTH

HOPELESS = 4  # an algorithm that is predicted over this many times slower than the choice is not run


@dataclass(frozen=True)
class Entry:
    predicted: Prediction
    measured: Measurement


@dataclass(frozen=True)
class Contest:
    case: Product
    unforced: Entry
    with_bandwidth: Entry
    """The choice when the usual bandwidth is stated, which lets every algorithm compete."""
    forced: list[Entry]
    skipped: list[Prediction]

    @classmethod
    def at(cls, case: Product) -> "Contest":
        """The plans take turns. The choice's own plan runs once, as a second measurement would only be noise."""
        print(f"Measuring the algorithms at {case.name}", file=sys.stderr)
        chosen = case.predicted(conversion := case.convert())
        trials, forced, skipped = {chosen: case.prepare(conversion)}, [], []
        stated = case.predicted(conversion := replace(case, bandwidth=USUAL_BANDWIDTH).convert())
        trials[stated] = trials.get(stated) or case.prepare(conversion)
        for name in hemm.algorithms():
            with suppress(hemm.HemmError):  # it does not apply
                predicted = case.predicted(conversion := replace(case, algorithm=name).convert())
                if predicted.round_trip_seconds > HOPELESS * chosen.round_trip_seconds:
                    skipped.append(predicted)
                    continue
                forced.append(predicted)
                trials[predicted] = trials.get(predicted) or case.prepare(conversion)
        runs = zip(trials, measure_in_turns([(trial, None) for trial in trials.values()]), strict=True)
        entries = {x: Entry(x, checked(replace(case, algorithm=x.algorithm), run)) for x, run in runs}
        return cls(case, entries[chosen], entries[stated], [entries[x] for x in forced], skipped)

    @property
    def entries(self) -> list[Entry]:
        return [self.unforced, *(entry for entry in self.forced if entry is not self.unforced)]

    @property
    def fastest(self) -> Entry:
        return min(self.forced or self.entries, key=lambda entry: entry.measured.round_trip_seconds)

    @property
    def slowdown(self) -> float:
        return self.over_fastest(self.unforced)

    def over_fastest(self, entry: Entry) -> float:
        return entry.measured.round_trip_seconds / self.fastest.measured.round_trip_seconds
