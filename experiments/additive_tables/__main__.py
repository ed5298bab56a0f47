"""Reproduce the tables of the paper on Cussen's algorithm, and measure the additive schemes against their targets."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import asdict

from examples.mnist.options import positive
from experiments.additive_tables import counts, times
from experiments.additive_tables.targets import TARGETS
from experiments.harness.command import exit_if_any, new_parser, record, run_rows, runs_of
from experiments.harness.long_rows import RowRunner, add_row_options
from experiments.harness.tables import markdown, verdict_table
from experiments.harness.units import duration
from experiments.paper_tables.published import Row

SOURCE = """\
Published, in brackets: Ramapragada and Banerjee, "Fast Plaintext-Ciphertext Matrix Multiplication from Additively
Homomorphic Encryption"; EC-ElGamal over P-256 on a Raspberry Pi 5. Our Strassen takes longer ladders as sums of
weights grow, which their counts leave out. Our Cussen picks its rounds, except in tables 1 and 2."""

# Counting is far quicker than running, so table 6 goes this many times as far.
COUNTED_FURTHER = 4

TABLES: dict[str, tuple[str, Callable[[times.AdditiveBench], Iterable[Row]]]] = {
    "1": ("Multiplications for a vector times a scalar", lambda _: counts.vector_table("multiplications")),
    "2": ("Additions for a vector times a scalar", lambda _: counts.vector_table("additions")),
    "6": ("Point operations", lambda bench: counts.point_operations(COUNTED_FURTHER * bench.largest)),
    "9": ("Server time on P-256", times.server_times),
    "10": ("Speed-up of cussen on P-256", times.speedups),
}


def parse_options() -> argparse.Namespace:
    parser = new_parser("additive_tables", __doc__)
    add = parser.add_argument
    add("--tables", nargs="+", choices=TABLES, default=[], help="by the paper's numbers")
    add("--targets", nargs="+", choices=TARGETS, default=[], help="with neither flag, all tables and targets run")
    add("--largest", type=positive, default=32, metavar="N", help="the largest side timed (32); table 6 goes to 4N")
    add_row_options(parser)
    options = parser.parse_args()
    if not options.tables and not options.targets:
        options.tables, options.targets = list(TABLES), list(TARGETS)
    return options


def main() -> None:
    options = parse_options()
    bench = times.AdditiveBench(RowRunner.of("additive_tables", options), options.largest)
    found, failed = run_rows(options.tables, lambda number: [(number, list(TABLES[number][1](bench)))])
    tables = {f"Table {number}: {TABLES[number][0]}": rows for number, rows in found if rows}
    earlier = set(bench.runs)
    verdicts, missing = run_rows(options.targets, lambda name: TARGETS[name](bench))
    costs = [
        job.labels | {"Server": duration(run.server_seconds)} | run.price_cells
        for job, run in bench.runs.items()
        if job not in earlier
    ]

    sections = [*(f"## {title}\n\n{markdown(rows)}" for title, rows in tables.items()), *[SOURCE] * bool(tables)]
    sections += [f"## Targets\n\n{verdict_table(verdicts)}"] * bool(verdicts) + [markdown(costs)] * bool(costs)
    text = "\n\n".join(sections)
    print(text)

    page = options.output / "additive_tables.md"
    options.output.mkdir(parents=True, exist_ok=True)
    page.write_text(f"{text}\n", encoding="utf-8")
    runs = runs_of(bench) | {str(job): asdict(run) for job, run in bench.runs.items()}
    record("additive_tables", options.output, runs, {"tables": tables, "targets": list(map(asdict, verdicts))}, [page])
    exit_if_any(failed + bench.runner.failed + missing)


if __name__ == "__main__":
    main()
