"""Measure products of encrypted matrices against their targets, in one run."""

import argparse
from dataclasses import asdict
from pathlib import Path

from experiments.command import add_openfhe_option, exit_if_any, new_parser, record, run_rows, runs_of
from experiments.matmul_benchmark.bench import MatmulBench
from experiments.matmul_benchmark.shapes import SHAPES
from experiments.matmul_benchmark.tables import choice_table, prediction_table
from experiments.matmul_benchmark.targets import ROWS
from experiments.products import NOTES, Shape
from experiments.tables import cost_table, verdict_table
from experiments.verdicts import Verdict


def parse_options() -> argparse.Namespace:
    parser = new_parser("matmul_benchmark", __doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="what to measure (default: everything)")
    add("--shapes", nargs="+", type=Shape.parse, default=SHAPES, metavar="NxMxP", help="for the row `choice`")
    add_openfhe_option(parser)
    return parser.parse_args()


def report(bench: MatmulBench, verdicts: list[Verdict], directory: Path) -> None:
    tables = [prediction_table(bench.contests), choice_table(bench.contests)] if bench.contests else []
    tables += [cost_table(bench.measurements)] if bench.measurements else []
    tables += [verdict_table(verdicts)] if verdicts else []
    print(*tables, NOTES, sep="\n\n")

    contests = {str(contest.shape): asdict(contest) for contest in bench.contests}
    slowdowns = {f"choice/{contest.shape}": {"slowdown": contest.slowdown} for contest in bench.contests}
    details = {"targets": list(map(asdict, verdicts)), "contests": contests}
    record("matmul_benchmark", directory, runs_of(bench) | slowdowns, details)


def main() -> None:
    options = parse_options()
    bench = MatmulBench(options.openfhe_python, options.shapes)
    verdicts, failed = run_rows(options.rows, lambda row: ROWS[row](bench))
    if bench.measurements or bench.contests:
        report(bench, verdicts, options.output)
    exit_if_any(failed)


if __name__ == "__main__":
    main()
