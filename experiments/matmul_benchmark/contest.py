"""The planner's choice against every forced algorithm, at one shape."""

import sys
from contextlib import suppress
from dataclasses import dataclass

import hemm_torch as hemm
from experiments.measurement import Measurement, measure_in_turns
from experiments.pipelines import checked
from experiments.products import Prediction, Product, Shape, calls_for, multiply

HOPELESS = 5  # an algorithm that is predicted over this many times slower than the choice is not run


@dataclass(frozen=True)
class Entry:
    job: Product
    predicted: Prediction
    measured: Measurement


@dataclass(frozen=True)
class Contest:
    unforced: Entry
    forced: list[Entry]
    skipped: list[Prediction]

    @classmethod
    def at(cls, shape: Shape) -> "Contest":
        print(f"Measuring the algorithms at {shape}", file=sys.stderr)
        unforced = Product(shape)
        conversions = {unforced: unforced.convert()}
        for job in (Product(shape, name) for name in hemm.algorithms()):
            with suppress(hemm.HemmError):  # it does not apply
                conversions[job] = job.convert()
        predictions = {job: Prediction.of(conversion.model.plan) for job, conversion in conversions.items()}
        choice = predictions[unforced]

        jobs = [
            job
            for job, predicted in predictions.items()
            if predicted.round_trip_seconds <= HOPELESS * choice.round_trip_seconds
            or predicted.algorithm == choice.algorithm
        ]
        pipelines = [conversions[job].with_keys() for job in jobs]
        runs = measure_in_turns(pipelines, multiply, [unforced.operands()] * calls_for(choice))
        first, *others = (Entry(job, predictions[job], checked(job, run)) for job, run in zip(jobs, runs, strict=True))
        return cls(first, others, [predicted for job, predicted in predictions.items() if job not in jobs])

    @property
    def shape(self) -> Shape:
        return self.unforced.job.shape

    @property
    def entries(self) -> list[Entry]:
        return [self.unforced, *self.forced]

    @property
    def fastest(self) -> Entry:
        return min(self.forced, key=lambda entry: entry.measured.round_trip_seconds)

    @property
    def slowdown(self) -> float:
        return self.unforced.measured.round_trip_seconds / self.fastest.measured.round_trip_seconds
