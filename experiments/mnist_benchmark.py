"""Measures the MNIST networks and a linear layer beside Orion and TenSEAL, with every core free for each library.

The peers run the same layers with untrained weights, which suit their small moduli. Orion cannot serialize its
ciphertexts or whole sets of keys, so its sizes are missing.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from experiments.harness.bench import Bench
from experiments.harness.command import add_peer_option, new_bench, new_parser, report, run_rows
from experiments.harness.measurement import Measurement
from experiments.harness.units import size
from experiments.harness.verdicts import Verdict, compared, faster
from experiments.works.layers import Linear, Mnist
from experiments.works.peers import Peer

_TEST_SET_BATCH_SIZE = 2500  # divides the 10,000 images evenly


def latency(bench: Bench, _: Path) -> Iterator[Verdict]:
    for peer, factor in [("Orion", 25), ("TenSEAL", 60)]:
        ours, theirs = bench.measure(Mnist("cnn"), Peer(peer.lower(), "cnn"))
        yield from compared("`cnn`, one image", ours, peer, theirs, server=factor)


def throughput(bench: Bench, _: Path) -> Iterator[Verdict]:
    (ours,) = bench.measure(Mnist("cnn", 4096))
    yield from compared("`cnn`, each of 4096 images", ours, *_orion_at_its_best(bench, "cnn"), trip=100)
    peak = ours.peak_memory_bytes
    yield Verdict("`cnn`, 4096 images, peak memory", size(peak), "", None, "within 3 GB", peak <= 3e9)


def accuracy(bench: Bench, data: Path) -> Iterator[Verdict]:
    for name, least in [("cnn", 0.999), ("mlp", 0.995)]:
        (run,) = bench.measure(Mnist(name, _TEST_SET_BATCH_SIZE, data=data.absolute()))
        work = f"`{name}`, all 10,000 test images, PyTorch's class"
        yield Verdict(work, f"{run.agreement:.2%}", "", None, f"at least {least:.1%}", run.agreement >= least)


def linear(bench: Bench, _: Path) -> Iterator[Verdict]:
    ours, theirs = bench.measure(Linear(), Peer("orion", "linear"))
    yield from compared("`Linear(768, 768)`, one row", ours, "Orion", theirs, server=10)


def tokens(bench: Bench, _: Path) -> Iterator[Verdict]:
    (ours,) = bench.measure(Linear(128))
    yield from compared("`Linear(768, 768)` alone, each of 128 rows", ours, *_orion_at_its_best(bench, "linear"), 8)


def setup(bench: Bench, _: Path) -> Iterator[Verdict]:
    (ours, orion), (tenseal,) = bench.measure(Mnist("cnn"), Peer("orion", "cnn")), bench.measure(Peer("tenseal", "cnn"))
    work = "`cnn`, one image, convert + key generation"
    yield faster(work, ours.setup_seconds, "Orion, fit + compile", orion.setup_seconds, 5)
    keys, their_keys = ours.key_bytes, tenseal.key_bytes
    assert keys is not None
    assert their_keys is not None
    peer = f"{size(their_keys)} (TenSEAL)"
    yield Verdict("`cnn`, one image, public keys", size(keys), peer, their_keys / keys, "under 25 MB", keys < 25e6)


def _orion_at_its_best(bench: Bench, workload: str) -> tuple[str, Measurement]:
    runs = (run for batch_size in (1, 8) for run in bench.measure(Peer("orion", workload, batch_size)))
    best = min(runs, key=lambda run: run.round_trip_seconds / run.batch_size)
    return f"Orion, batch of {best.batch_size}", best


ROWS: dict[str, Callable[[Bench, Path], Iterator[Verdict]]] = {
    row.__name__: row for row in (latency, throughput, accuracy, linear, tokens, setup)
}


def main() -> None:
    parser = new_parser("mnist_benchmark", __doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="what to measure (default: everything)")
    add("--data", type=Path, default=Path("data"), metavar="DIR", help="torchvision's MNIST folder, for accuracy")
    add_peer_option(parser)
    bench = new_bench(options := parser.parse_args())
    report("mnist_benchmark", options.output, bench, *run_rows(options.rows, lambda x: ROWS[x](bench, options.data)))


if __name__ == "__main__":
    main()
