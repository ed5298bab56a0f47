"""Measure what stands for a published row."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

from experiments.harness.bench import Bench
from experiments.harness.long_rows import Figures, RowRunner
from experiments.harness.measurement import Measurement
from experiments.harness.work import Run
from experiments.paper_tables.published import Row
from experiments.works.products import Product, Shape

# For estimates: measuring a row on two cores takes about this share of its published time, after a process has started.
_SHARE_OF_PUBLISHED = {"e2dm": 0.007, "bicyclic-block": 0.01, "bicyclic-strassen": 0.065}
_USUAL_SHARE = 0.2
_QUICK_SECONDS, _PROCESS_SECONDS = 1, 6


class Entry(NamedTuple):
    """A published row, and the product that stands for it."""

    row: Row
    shape: Shape
    published_seconds: float
    scheme: str = "ckks"

    @property
    def job(self) -> Product:
        return Product(self.shape, self.row["algorithm"], "native", self.scheme)

    @property
    def estimated_seconds(self) -> float:
        share = _SHARE_OF_PUBLISHED.get(self.row["algorithm"], _USUAL_SHARE)
        return (_QUICK_SECONDS if self.row["quick"] else _PROCESS_SECONDS) + share * self.published_seconds


class PaperBench(Bench):
    def __init__(self, runner: RowRunner, *, long: bool, pairs: int) -> None:
        super().__init__()
        self.runner, self.long, self.pairs = runner, long, pairs
        self._reasons: dict[Product, str] = {}

    def measure_entries(self, entries: Iterable[Entry]) -> None:
        wanted = [entry for entry in entries if entry.row["algorithm"] and (entry.row["quick"] or self.long)]
        by_job = {entry.job: entry for entry in wanted}
        estimates = {job: entry.estimated_seconds for job, entry in by_job.items()}

        def figures(job: Product) -> Figures:
            """A long row may run out of memory, so it gets a process. That would be most of a quick row's time."""
            return asdict(*self.measure(job, apart=not by_job[job].row["quick"]))

        for job, result in self.runner.run(estimates, figures).items():
            if isinstance(result, str):
                self._reasons[job] = result
            else:
                self.measurements[Run(job)] = Measurement(**result)

    def ours(self, entry: Entry) -> Measurement | str:
        """Our figures, or why there are none."""
        if not entry.row["algorithm"]:
            return "published only"
        return self.measurements.get(Run(entry.job)) or self._reasons.get(entry.job, "needs --long")
