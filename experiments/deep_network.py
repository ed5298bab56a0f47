"""Runs one first call of an MNIST network that needs bootstrapping, with no option but its calibration digits."""

from examples.mnist.options import positive
from experiments.harness.bench import Bench
from experiments.harness.command import new_parser, report, run_rows
from experiments.works.layers import Mnist


def main() -> None:
    parser, bench = new_parser("deep_network", __doc__), Bench()
    parser.add_argument("--model", choices=("deep-mlp", "pooling-cnn"), default="deep-mlp", help="default: deep-mlp")
    parser.add_argument("--digits", type=positive, default=32, metavar="N", help="encrypted at once (default: 32)")
    options = parser.parse_args()
    _, failed = run_rows([Mnist(options.model, options.digits, calls=1)], bench.measure)
    report("deep_network", options.output, bench, failed=failed)


if __name__ == "__main__":
    main()
