"""Tables II and IV of the SMMHE paper."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from statistics import mean, median

from experiments.harness.measurement import Measurement
from experiments.harness.tables import price_cells
from experiments.harness.units import duration, size
from experiments.paper_tables.bench import Entry, PaperBench
from experiments.paper_tables.published import Row, published
from experiments.works.products import Shape

SOURCE = """\
Published: Wang, Xue, Liang, Guan and Koç, "An Efficient FHE-based Ciphertext Matrix Multiplication Algorithm"; BFV on
Pyfhel at ring degree 4096, two Xeon Silver 4114. Their times for E2DM are modelled, not measured.
Ours: BFV on native, with parameters that hold the exact product of 16-bit integers."""

LONGEST_SIDE = 64
GROUPS: dict[str, Callable[[int, int, int], bool]] = {
    "fewest rows": lambda n, m, p: n < min(m, p),
    "shortest inner side": lambda n, m, p: m < min(n, p),
    "fewest columns": lambda n, m, p: p < min(n, m),
    "rows divide the inner side": lambda n, m, p: m % n == 0,
    "square": lambda n, m, p: n == m == p,
}


def random_shapes(group: str, pairs: int) -> list[Shape]:
    """Uniform within the group, and the same in every run."""
    generator = random.Random(group)
    shapes = (Shape(*generator.choices(range(1, LONGEST_SIDE + 1), k=3)) for _ in count())
    return list(islice((shape for shape in shapes if GROUPS[group](*shape)), pairs))


def random_entries(bench: PaperBench) -> Iterator[Entry]:
    for row in published("smmhe_times"):
        yield from _pairs(row, bench.pairs)


def largest_entries(_: PaperBench) -> Iterator[Entry]:
    for row in published("smmhe_sizes"):
        yield Entry(row, Shape.cube(LONGEST_SIDE), float(row["ms"] or 0) / 1e3, "bfv")


def round_trips(bench: PaperBench) -> Iterator[Row]:
    for row in published("smmhe_times"):
        theirs = " / ".join(duration(float(row[f"{name}_ms"]) / 1e3) for name in ("mean", "median", "max"))
        results = list(map(bench.ours, _pairs(row, bench.pairs)))
        runs = [result for result in results if isinstance(result, Measurement)]
        cells = {"Group": row["group"], "Method": row["method"], "Published": theirs, "Our algorithm": row["algorithm"]}
        if len(runs) < len(results):
            yield cells | {"Ours": next(result for result in results if isinstance(result, str))}
        else:
            yield cells | _statistics(runs)


def sizes(bench: PaperBench) -> Iterator[Row]:
    for entry in largest_entries(bench):
        row, run = entry.row, bench.ours(entry)
        cells = {
            "Method": row["method"],
            "Published memory": f"{row['memory_kb']} KB in {row['ciphertexts']} ciphertexts",
            "Published traffic": f"{row['communication_kb']} KB",
            "Published time": duration(entry.published_seconds) if row["ms"] else "",
            "Our algorithm": row["algorithm"],
        }
        if isinstance(run, str):
            yield cells | {"Our traffic": run}
        else:
            assert run.request_bytes is not None
            assert run.response_bytes is not None
            traffic = size(run.request_bytes + run.response_bytes)
            yield cells | {"Our traffic": traffic, "Server": duration(run.server_seconds)} | price_cells(run)


def _pairs(row: Row, pairs: int) -> list[Entry]:
    return [Entry(row, shape, float(row["mean_ms"]) / 1e3, "bfv") for shape in random_shapes(row["group"], pairs)]


def _statistics(runs: Sequence[Measurement]) -> Row:
    times = [run.round_trip_seconds for run in runs]
    slowest = max(runs, key=lambda run: run.round_trip_seconds)
    ours = " / ".join(map(duration, [mean(times), median(times), max(times)]))
    cells = {"Ours": ours, "Pairs": str(len(runs)), "Slowest pair: server": duration(slowest.server_seconds)}
    return cells | price_cells(slowest)
