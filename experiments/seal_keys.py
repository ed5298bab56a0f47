"""Measures `cnn` on one image with SEAL's keys on the native server, beside each backend alone, on one thread."""

from examples.mnist.options import positive
from experiments.harness.bench import Bench
from experiments.harness.command import new_parser, report
from experiments.harness.verdicts import compared
from experiments.works.layers import Mnist

BACKENDS = ("tenseal", "tenseal+native", "native")


def main() -> None:
    parser, bench = new_parser("seal_keys", __doc__), Bench()
    parser.add_argument("--images", type=positive, default=16, metavar="N", help="run after a warm-up (default: 16)")
    options = parser.parse_args()
    works = (Mnist("cnn", calls=1 + options.images).converted_with(backend=name) for name in BACKENDS)
    theirs, ours, _ = bench.measure(*(work.on(1) for work in works), apart=False)
    # The client converts the ciphertexts, so only the round trip includes that.
    report("seal_keys", options.output, bench, list(compared("`cnn`, one image", ours, "`tenseal`", theirs, trip=5)))


if __name__ == "__main__":
    main()
