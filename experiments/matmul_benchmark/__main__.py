"""Measure products of encrypted matrices against their targets, in one run."""

import argparse
from dataclasses import asdict
from pathlib import Path

from examples.mnist.options import positive
from experiments.harness.command import (
    add_openfhe_option,
    exit_if_any,
    new_bench,
    new_parser,
    record,
    run_rows,
    runs_of,
)
from experiments.harness.tables import cost_table, verdict_table
from experiments.harness.verdicts import Verdict
from experiments.matmul_benchmark.shapes import DRAWN, LONGEST, SHAPES, drawn, swept
from experiments.matmul_benchmark.tables import choice_table, prediction_table, sweep_table
from experiments.matmul_benchmark.targets import ROWS, Findings
from experiments.works.products import NOTES, Product


def parse_options() -> argparse.Namespace:
    parser = new_parser("matmul_benchmark", __doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="what to measure (default: everything)")
    add("--longest", type=positive, default=LONGEST, metavar="N", help=f"side in the row `sweep` (default: {LONGEST})")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--shapes", nargs="+", type=Product.parse, default=SHAPES, metavar="NxMxP[:weights]", help="for `choice`")
    add("--seed", type=int, help=f"draw {DRAWN} shapes for the row `choice`")
    add_openfhe_option(parser)
    return parser.parse_args()


def report(findings: Findings, verdicts: list[Verdict], directory: Path) -> None:
    bench, contests, points = findings.bench, findings.contests, findings.points
    tables = [prediction_table(contests), choice_table(contests)] if contests else []
    tables += [sweep_table(points)] if points else []
    tables += [cost_table(bench.measurements)] if bench.measurements else []
    print(*tables, verdict_table(verdicts), NOTES, sep="\n\n")

    slowdowns = {f"choice/{contest.case.name}": {"slowdown": contest.slowdown} for contest in contests}
    details = {
        "targets": list(map(asdict, verdicts)),
        "contests": {contest.case.name: asdict(contest) for contest in contests},
        "sweep": list(map(asdict, points)),
    }
    record("matmul_benchmark", directory, runs_of(bench) | slowdowns, details)


def main() -> None:
    options = parse_options()
    cases = options.shapes if options.seed is None else drawn(options.seed)
    findings = Findings(new_bench(options), cases, swept(options.longest))
    verdicts, failed = run_rows(options.rows, lambda row: ROWS[row](findings))
    if verdicts:
        report(findings, verdicts, options.output)
    exit_if_any(failed)


if __name__ == "__main__":
    main()
