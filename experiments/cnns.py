"""Converts real CNNs, and compares each with PyTorch on a photo: emulated, or really encrypted."""

from experiments.harness.bench import Bench
from experiments.harness.command import new_parser, report, run_rows
from experiments.works.cnns import NETWORKS, Cnn


def main() -> None:
    parser, bench = new_parser("cnns", __doc__), Bench()
    parser.add_argument("--rows", nargs="+", choices=NETWORKS, default=list(NETWORKS), help="default: all")
    parser.add_argument("--encrypted", action="store_true", help="run each for real, which takes up to an hour")
    options = parser.parse_args()
    _, failed = run_rows([Cnn(name, options.encrypted) for name in options.rows], bench.measure)
    report("cnns", options.output, bench, failed=failed)
