"""Measure the rows of the papers' tables, and show each beside the published figure."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from examples.mnist.options import positive
from experiments.harness.command import exit_if_any, new_parser, record, runs_of
from experiments.harness.long_rows import RowRunner, add_row_options
from experiments.harness.tables import markdown
from experiments.paper_tables import bicyclic, smmhe
from experiments.paper_tables.bench import Entry, PaperBench
from experiments.paper_tables.published import Row
from experiments.works.products import NOTES

QUICK_PAIRS, LONG_PAIRS = 2, 20


@dataclass(frozen=True)
class Table:
    title: str
    source: str
    entries: Callable[[PaperBench], Iterable[Entry]]
    rows: Callable[[PaperBench], Iterable[Row]]


TABLES = {
    **{
        number: Table(
            f"Bicyclic {number}: {title}",
            bicyclic.SOURCE,
            partial(bicyclic.entries, number),
            partial(bicyclic.server_times, number),
        )
        for number, title in bicyclic.TITLES.items()
    },
    "II": Table(
        "SMMHE II: encrypt + server + decrypt, as mean / median / maximum",
        smmhe.SOURCE,
        smmhe.random_entries,
        smmhe.round_trips,
    ),
    "IV": Table("SMMHE IV: sizes at 64x64x64", smmhe.SOURCE, smmhe.largest_entries, smmhe.sizes),
}


def parse_options() -> argparse.Namespace:
    parser = new_parser("paper_tables", __doc__)
    add = parser.add_argument
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="by the papers' numbers (default: all)")
    add("--long", action="store_true", help="measure the long rows too")
    add("--pairs", type=positive, metavar="N", help=f"for each group of II ({QUICK_PAIRS}, or {LONG_PAIRS} if long)")
    add_row_options(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    pairs = options.pairs or (LONG_PAIRS if options.long else QUICK_PAIRS)
    bench = PaperBench(RowRunner.of("paper_tables", options), long=options.long, pairs=pairs)
    chosen = [TABLES[number] for number in options.tables]
    bench.measure_entries(entry for table in chosen for entry in table.entries(bench))
    results = {table.title: list(table.rows(bench)) for table in chosen}
    sources = list(dict.fromkeys(table.source for table in chosen))
    text = "\n\n".join([*(f"## {title}\n\n{markdown(rows)}" for title, rows in results.items()), *sources, NOTES])
    print(text)

    page = options.output / "paper_tables.md"
    options.output.mkdir(parents=True, exist_ok=True)
    page.write_text(f"{text}\n", encoding="utf-8")
    # The quick rows share this process, and so its peak memory.
    runs = {job: run | {"peak_memory_bytes": None} for job, run in runs_of(bench).items()}
    record("paper_tables", options.output, runs, {"sources": sources, "tables": results}, [page])
    exit_if_any(bench.runner.failed)


if __name__ == "__main__":
    main()
