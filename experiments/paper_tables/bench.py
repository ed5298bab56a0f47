"""Measure what stands for a published row."""

import sys

import hemm_torch as hemm
from experiments.bench import Bench, JobFailedError
from experiments.measurement import Measurement
from experiments.paper_tables.published import Row
from experiments.products import Product, Shape


class PaperBench(Bench):
    def __init__(self, *, long: bool, pairs: int) -> None:
        super().__init__()
        self.long, self.pairs = long, pairs
        self.failed: list[Product] = []

    def ours(self, row: Row, shape: Shape, backend: str = "native", scheme: str = "ckks") -> Measurement | str:
        """Our figures, or why there are none."""
        if not row["algorithm"]:
            return "published only"
        if not (row["quick"] or self.long):
            return "needs --long"
        job = Product(shape, row["algorithm"], backend, scheme)
        if job not in self.measurements and job not in self.failed:
            try:
                self._measure(job, quick=bool(row["quick"]))
            except (JobFailedError, hemm.HemmError) as error:  # the other rows are still worth having
                print(error, file=sys.stderr)
                self.failed.append(job)
        return self.measurements.get(job, "failed")

    def _measure(self, job: Product, *, quick: bool) -> None:
        """A long row may run out of memory, so it gets a process. For a quick one, that would be most of the time."""
        if quick:
            print(f"Measuring {job}", file=sys.stderr)
            self.measurements[job] = job.measure()
        else:
            job.measure_apart(self)
