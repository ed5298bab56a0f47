"""The figures that the library is held to, and the measurements that decide each."""

from collections.abc import Callable, Iterator

from experiments.mnist_benchmark.bench import MnistBench
from experiments.units import size
from experiments.verdicts import Verdict, faster

TEST_SET_BATCH_SIZE = 2500  # divides the 10,000 images evenly


def latency(bench: MnistBench) -> Iterator[Verdict]:
    ours = bench.measure("hemm", "cnn").server_seconds
    for peer, factor in [("Orion", 10), ("TenSEAL", 60)]:
        theirs = bench.measure(peer.lower(), "cnn").server_seconds
        yield faster("`cnn`, one image, server time", ours, peer, theirs, factor)


def throughput(bench: MnistBench) -> Iterator[Verdict]:
    ours = bench.measure("hemm", "cnn", 4096)
    best = min((bench.measure("orion", "cnn", batch) for batch in (1, 8)), key=lambda run: run.seconds_per_input)
    work = "`cnn`, 4096 images, encrypt + server + decrypt, per image"
    yield faster(work, ours.seconds_per_input, f"Orion, batch of {best.batch_size}", best.seconds_per_input, 100)
    peak = ours.peak_memory_bytes
    yield Verdict("`cnn`, 4096 images, peak memory", size(peak), "", None, "within 3 GB", peak <= 3e9)


def accuracy(bench: MnistBench) -> Iterator[Verdict]:
    for name, least in [("cnn", 0.999), ("mlp", 0.995)]:
        agreement = bench.measure("hemm", f"{name}-test-set", TEST_SET_BATCH_SIZE).agreement
        work = f"`{name}`, all 10,000 test images, PyTorch's class"
        yield Verdict(work, f"{agreement:.2%}", "", None, f"at least {least:.1%}", agreement >= least)


def linear(bench: MnistBench) -> Iterator[Verdict]:
    ours, theirs = (bench.measure(library, "linear").server_seconds for library in ("hemm", "orion"))
    yield faster("`Linear(768, 768)`, one row, server time", ours, "Orion", theirs, 10)


def tokens(bench: MnistBench) -> Iterator[Verdict]:
    ours = bench.measure("hemm", "linear", 128).server_seconds / 128
    theirs = {batch: bench.measure("orion", "linear", batch).server_seconds / batch for batch in (1, 8)}
    best = min(theirs, key=theirs.__getitem__)
    yield faster("`Linear(768, 768)`, 128 rows, server time per row", ours, f"Orion, batch of {best}", theirs[best], 8)


def setup(bench: MnistBench) -> Iterator[Verdict]:
    ours, orion, tenseal = (bench.measure(library, "cnn") for library in ("hemm", "orion", "tenseal"))
    work = "`cnn`, one image, convert + key generation"
    yield faster(work, ours.setup_seconds, "Orion, fit + compile", orion.setup_seconds, 5)
    keys, their_keys = ours.key_bytes, tenseal.key_bytes
    assert keys is not None
    assert their_keys is not None
    peer = f"{size(their_keys)} (TenSEAL)"
    yield Verdict("`cnn`, one image, public keys", size(keys), peer, their_keys / keys, "under 25 MB", keys < 25e6)


ROWS: dict[str, Callable[[MnistBench], Iterator[Verdict]]] = {
    row.__name__: row for row in (latency, throughput, accuracy, linear, tokens, setup)
}
