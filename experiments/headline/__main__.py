"""Measures every headline work beside its peers. Once it has them all, it writes them into the performance page."""

from dataclasses import asdict

from experiments.harness.command import add_openfhe_option, add_peer_option, exit_if_any, new_bench, new_parser, record
from experiments.harness.environments import ROOT
from experiments.harness.long_rows import Figures, RowRunner, add_row_options
from experiments.harness.measurement import Measurement
from experiments.headline import page, plots
from experiments.headline.entries import ENTRIES, Entry

DOCS = ROOT / "docs"


def main() -> None:
    parser = new_parser("headline", __doc__)
    for add_options in (add_row_options, add_peer_option, add_openfhe_option):
        add_options(parser)
    options = parser.parse_args()

    def figures(entry: Entry) -> Figures:
        """Each entry has a new bench, so that both sides of a ratio are measured one right after the other."""
        bench, others = new_bench(options), entry.other_runs
        for runs in [entry.runs + others] if entry.together else [entry.runs, others]:
            bench.measure(*runs)
        return {str(run): asdict(measurement) for run, measurement in bench.measurements.items()}

    runner = RowRunner.of("headline", options)
    rows = runner.run({entry: entry.seconds for entry in ENTRIES}, figures)
    results = {
        entry: {run: Measurement(**row[str(run)]) for run in (*entry.runs, *entry.other_runs)}
        for entry, row in rows.items()
        if not isinstance(row, str)
    }
    tables, pictures = page.tables(results), []
    print(*tables.values(), sep="\n\n")
    if len(results) == len(ENTRIES):
        page.rewrite(DOCS / "performance.md", tables)
        for draw in (plots.beside_peers, plots.growth):
            pictures.append(DOCS / "images" / f"{draw.__name__}.png")
            draw(results).savefig(pictures[-1], dpi=100)
    runs = {f"{entry}/{run}": x.figures for entry, own in results.items() for run, x in own.items()}
    record("headline", options.output, runs, {"tables": tables}, pictures)
    exit_if_any(runner.failed)


if __name__ == "__main__":
    main()
