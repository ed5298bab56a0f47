"""Measure the library beside Orion and TenSEAL, in one run."""

import argparse
from dataclasses import asdict
from pathlib import Path

from experiments.command import add_peer_option, exit_if_any, new_parser, record, run_rows, runs_of
from experiments.mnist_benchmark.bench import MnistBench
from experiments.mnist_benchmark.targets import ROWS
from experiments.tables import cost_table, verdict_table

NOTES = """\
Times are medians after a warm-up call. Precision is the worst error, relative to the largest output.
hemm_torch runs the trained networks; the peers run the same layers with untrained weights, to suit their small moduli.
Orion does not serialize ciphertexts or whole key sets, so its sizes are missing."""


def parse_options() -> argparse.Namespace:
    parser = new_parser("mnist_benchmark", __doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="what to measure (default: everything)")
    add("--data", type=Path, default=Path("data"), metavar="DIR", help="torchvision's MNIST folder, for accuracy")
    add_peer_option(parser)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    bench = MnistBench(options.data, options.output, options.peer_python)
    verdicts, failed = run_rows(options.rows, lambda row: ROWS[row](bench))
    if verdicts:
        print(verdict_table(verdicts), cost_table(bench.measurements), NOTES, sep="\n\n")
        record("mnist_benchmark", options.output, runs_of(bench), {"targets": list(map(asdict, verdicts))})
    exit_if_any(failed)


if __name__ == "__main__":
    main()
