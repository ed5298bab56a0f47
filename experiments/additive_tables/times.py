"""Tables 9 and 10, which time square products on P-256."""

from collections.abc import Iterator

from experiments.additive_tables.jobs import ALGORITHMS, Job, Run
from experiments.bench import Bench
from experiments.paper_tables.published import Row, published
from experiments.products import Shape
from experiments.units import duration


class AdditiveBench(Bench):
    def __init__(self, largest: int) -> None:
        super().__init__()
        self.largest = largest
        self.runs: dict[Job, Run] = {}

    def on_p256(self, n: int, bits: int, method: str) -> Run:
        job = Job(Shape.cube(n), bits, ALGORITHMS[method], curve="p256")
        if job not in self.runs:
            self.runs[job] = job.run()
        return self.runs[job]


def _rows(bench: AdditiveBench) -> Iterator[tuple[Row, dict[str, Run]]]:
    for row in published("matrices", __file__):
        if int(row["n"]) <= bench.largest:
            yield row, {method: bench.on_p256(int(row["n"]), int(row["bits"]), method) for method in ALGORITHMS}


def server_times(bench: AdditiveBench) -> Iterator[Row]:
    for row, runs in _rows(bench):
        times = {
            ALGORITHMS[method]: f"{duration(run.server_seconds)} ({row[f'{method}_seconds']} s)"
            for method, run in runs.items()
        }
        yield {"Bits": row["bits"], "n": row["n"]} | times | runs["cussen"].price_cells


def speedups(bench: AdditiveBench) -> Iterator[Row]:
    for row, runs in _rows(bench):
        ours = runs.pop("cussen").server_seconds
        yield {"Bits": row["bits"], "n": row["n"]} | {
            f"Over {ALGORITHMS[method]}": f"{run.server_seconds / ours:.2f} ({row[f'over_{method}']})"
            for method, run in runs.items()
        }
