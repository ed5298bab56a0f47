"""Measure large products and the conversions of formats, each as a multiple of a plaintext dgemm."""

import argparse
from dataclasses import replace

from examples.mnist.options import positive
from experiments.blas_tables.rows import TABLES, Row
from experiments.harness.bench import Bench
from experiments.harness.command import exit_if_any, new_parser, record, run_rows
from experiments.harness.measurement import Measurement
from experiments.harness.tables import markdown, price_cells
from experiments.harness.units import duration, size
from experiments.works.products import Dgemm


def parse_options() -> argparse.Namespace:
    parser = new_parser("blas_tables", __doc__)
    add = parser.add_argument
    add(
        "--tables",
        nargs="+",
        choices=TABLES,
        default=list(TABLES),
        help="by the paper's numbers, or by name (default: all)",
    )
    add("--long", action="store_true", help="measure the rows of size 8192 too")
    add("--repeats", type=positive, default=2, metavar="N", help="calls after the first (default: 2)")
    return parser.parse_args()


def cells(row: Row, run: Measurement, dgemm: Measurement) -> dict[str, str]:
    paper, dgemms = (
        duration(row.paper_seconds) if row.paper_seconds else "n/a",
        run.server_seconds / dgemm.server_seconds,
    )
    result = {
        "Work": str(row.work),
        "Plan": run.notes.get("plan", ""),
        "Paper": paper + (f", {row.paper_bits} bits" if row.paper_bits else ""),
        "Server": duration(run.server_seconds),
        "dgemms": f"{dgemms:.3g}",
    }
    if row.most_dgemms:
        result |= {"Target": f"{row.most_dgemms:g}", "Met": "yes" if dgemms <= row.most_dgemms else "**no**"}
    first_call, memory = duration(run.first_server_seconds), size(run.peak_memory_bytes)
    return result | {"Server, first call": first_call, **price_cells(run), "Peak memory": memory}


def main() -> None:
    options, runs, seen = parse_options(), {}, set()

    def measured(row: Row) -> list[dict[str, str]]:
        """A row that an earlier table has shown is left out. Each work takes turns with a `dgemm` of its own."""
        if (row.long and not options.long) or row.work in seen:
            return []
        seen.add(row.work)
        calls = 1 + options.repeats
        run, dgemm = Bench().measure(replace(row.work, calls=calls), Dgemm(row.beside or row.work.shape, calls))
        ratio = {"dgemm_seconds": dgemm.server_seconds, "dgemms": run.server_seconds / dgemm.server_seconds}
        runs[str(row.work)] = run.figures | ratio
        return [cells(row, run, dgemm)]

    results = {name: run_rows(TABLES[name], measured) for name in options.tables}
    tables = {name: rows for name, (rows, _) in results.items() if rows}
    print(*(f"## Table: {name}\n\n{markdown(rows)}" for name, rows in tables.items()), sep="\n\n")
    record("blas_tables", options.output, runs, {"tables": tables})
    exit_if_any(row.work for _, failed in results.values() for row in failed)


if __name__ == "__main__":
    main()
