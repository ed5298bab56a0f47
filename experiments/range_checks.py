"""Measures what the evidence of range costs: each network with and without it, in turns."""

from collections.abc import Iterator

from experiments.harness.bench import Bench
from experiments.harness.command import new_parser, report, run_rows
from experiments.harness.units import duration
from experiments.harness.verdicts import Verdict
from experiments.works.layers import Mnist

WORKS = [
    Mnist("cnn", 1, calls=100),
    Mnist("mlp", 1, calls=40),
    Mnist("mlp", 64, calls=20),
    Mnist("mlp", 4096, calls=3),
    Mnist("vit", 16, calls=3).converted_with(cache_bytes=0),
]


def main() -> None:
    parser, bench = new_parser("range_checks", __doc__), Bench()
    parser.add_argument("--only", default="", metavar="NAME", help="just this network")
    options = parser.parse_args()

    def judged(work: Mnist) -> Iterator[Verdict]:
        ours, bare = (x.server_seconds for x in bench.measure(work, work.converted_with(check_ranges=False)))
        times = f"{duration(ours)}, {ours / bare:.2f} times as long", f"{duration(bare)} (no evidence)"
        yield Verdict(f"`{work.network}`, {work.batch_size:,} digits, server", *times, None)

    report("range_checks", options.output, bench, *run_rows([x for x in WORKS if options.only in x.network], judged))
