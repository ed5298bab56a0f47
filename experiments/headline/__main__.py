"""Measure every headline workload beside its peers, and write the figures into the performance page."""

import argparse
from dataclasses import asdict
from pathlib import Path

from experiments.bench import ROOT
from experiments.command import add_openfhe_option, add_peer_option, exit_if_any, new_parser, record, run_rows, runs_of
from experiments.headline import page, plots
from experiments.headline.peers import Peers
from experiments.headline.results import measure
from experiments.headline.works import WORKS
from experiments.matmul_benchmark.bench import MatmulBench
from experiments.mnist_benchmark.bench import MnistBench

DOCS = ROOT / "docs"


def parse_options() -> argparse.Namespace:
    parser = new_parser("headline", __doc__)
    add = parser.add_argument
    add("--only", default="", metavar="TEXT", help="just the works with this in their name; the docs stay as they are")
    add_peer_option(parser)
    add_openfhe_option(parser)
    options = parser.parse_args()
    if not any(options.only in name for name in WORKS):
        parser.error(f"no work has {options.only!r} in its name. They are: {'; '.join(WORKS)}")
    return options


def main() -> None:
    options = parse_options()
    peers = Peers(MnistBench(Path(), options.output, options.peer_python), MatmulBench(options.openfhe_python, []))
    names = [name for name in WORKS if options.only in name]
    measured, failed = run_rows(names, lambda name: [(name, measure(name, peers))])
    results = dict(measured)
    tables = page.tables(results)
    print(*tables.values(), sep="\n\n")

    pictures = []
    # The page compares its figures with each other, so they all have to come from one run.
    if len(results) == len(WORKS):
        page.rewrite(DOCS / "performance.md", tables)
        for draw in (plots.beside_peers, plots.growth):
            pictures.append(DOCS / "images" / f"{draw.__name__}.png")
            draw(results).savefig(pictures[-1], dpi=100)
    runs = runs_of(peers.networks) | runs_of(peers.products)
    for name, result in results.items():
        runs |= {f"{name}/1 thread": asdict(result.one_thread), f"{name}/2 threads": asdict(result.two_threads)}
    record("headline", options.output, runs, {"tables": tables}, pictures)
    exit_if_any(failed)


if __name__ == "__main__":
    main()
