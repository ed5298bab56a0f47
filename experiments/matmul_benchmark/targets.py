"""The rows of the benchmark: what each measures, and the figures that it is held to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from experiments.harness.bench import Bench
from experiments.harness.units import duration, size
from experiments.harness.verdicts import Verdict, compared
from experiments.matmul_benchmark.contest import Contest
from experiments.matmul_benchmark.sweep import Point
from experiments.works.layers import Mnist
from experiments.works.products import AttentionScores, Chain, Product, Shape

LARGEST_SLOWDOWN = 1.3
LARGEST_CHAIN_RATIO = 4
LONGEST_CONVERSION_SECONDS = 10

ON_EACH_BACKEND = [("bicyclic", Shape(43, 45, 44)), ("smmhe", Shape.cube(64))]
EXACT = Shape.cube(64)
LARGE = Shape.cube(256)
ENCRYPTED_CNN = Mnist("cnn", 64, calls=8).converted_with(encrypt_weights=True)
ONE_PRODUCT = Chain("A @ B", (128,) * 3)
CHAINS_OF_TWO = [Chain("A @ B @ C", (128,) * 4), Chain("A @ (B @ C)", (128,) * 4)]
OTHER_CHAINS = [
    *(Chain(formula, (128,) * 4) for formula in ("(A @ B).T @ C", "(A @ B).square() @ C")),
    Chain("A @ B @ C", (100, 300, 60, 120)),
    *(Chain(formula, (128,) * 5) for formula in ("A @ B @ C @ D", "A @ (B @ C @ D)", "(A @ B) @ (C @ D)")),
]


@dataclass
class Findings:
    """The products that the rows `choice` and `sweep` are to try, and what all rows have found."""

    bench: Bench
    contest_cases: Sequence[Product]
    sweep_cases: Sequence[Product]
    contests: list[Contest] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)


def backends(findings: Findings) -> Iterator[Verdict]:
    """SEAL computes on one thread, so all do."""
    for peer in ("tenseal", "openfhe"):
        for algorithm, shape in ON_EACH_BACKEND:
            ours, theirs = findings.bench.measure(*(Product(shape, algorithm, x).on(1) for x in ("native", peer)))
            yield from compared(f"`{algorithm}` at {shape}, one thread", ours, peer, theirs)


def bfv(findings: Findings) -> Iterator[Verdict]:
    works = (Product(EXACT, "smmhe", backend, "bfv") for backend in ("native", "tenseal", "tenseal+native"))
    ours, theirs, _ = findings.bench.measure(*(work.on(1) for work in works))
    yield from compared(f"`smmhe` at {EXACT} on BFV, one thread", ours, "tenseal", theirs, server=10)


def large(findings: Findings) -> Iterator[Verdict]:
    (ours,), (theirs,) = (findings.bench.measure(Product(LARGE, name)) for name in ("bicyclic-block", "e2dm"))
    work, peak = f"`bicyclic-block` at {LARGE}", ours.peak_memory_bytes
    yield from compared(work, ours, "`e2dm`", theirs)
    yield Verdict(f"{work}, peak memory", size(peak), "", None, "within 4 GB", peak <= 4e9)


def attention(findings: Findings) -> Iterator[Verdict]:
    ours, theirs = findings.bench.measure(AttentionScores(), AttentionScores("e2dm"))
    yield from compared(AttentionScores().labels["Work"], ours, "`e2dm`", theirs)


def choice(findings: Findings) -> Iterator[Verdict]:
    findings.contests += map(Contest.at, findings.contest_cases)
    for right in dict.fromkeys(case.right for case in findings.contest_cases):
        own = [contest for contest in findings.contests if contest.case.right == right]
        worst = max(own, key=lambda contest: contest.slowdown)
        ours, theirs = (
            f"{duration(entry.measured.round_trip_seconds)} (`{entry.predicted.algorithm}`)"
            for entry in (worst.unforced, worst.fastest)
        )
        yield Verdict(
            f"The planner's worst choice of {len(own)}, at {worst.case.name}, round trip",
            f"{ours}, {worst.slowdown:.2f} times as long",
            theirs,
            None,
            f"at most {LARGEST_SLOWDOWN} times as long",
            worst.slowdown <= LARGEST_SLOWDOWN,
        )


def chains(findings: Findings) -> Iterator[Verdict]:
    one, *runs = findings.bench.measure(ONE_PRODUCT, *CHAINS_OF_TWO, *OTHER_CHAINS)
    target = f"at most {LARGEST_CHAIN_RATIO} times as long"
    for chain, run in zip(CHAINS_OF_TWO, runs, strict=False):
        for what, ours, theirs in [
            ("server", run.server_seconds, one.server_seconds),
            ("round trip", run.round_trip_seconds, one.round_trip_seconds),
        ]:
            times = f"{duration(ours)}, {ours / theirs:.2f} times as long", f"{duration(theirs)} (one product)"
            yield Verdict(f"{chain}, {what}", *times, None, target, ours <= LARGEST_CHAIN_RATIO * theirs)


def sweep(findings: Findings) -> Iterator[Verdict]:
    findings.points += map(Point.at, findings.sweep_cases)
    worst = max(findings.points, key=lambda point: point.conversion_seconds)
    work, seconds = f"The slowest conversion of {len(findings.points)}, at {worst.case.name}", worst.conversion_seconds
    target = f"within {LONGEST_CONVERSION_SECONDS} s"
    yield Verdict(work, duration(seconds), "", None, target, seconds <= LONGEST_CONVERSION_SECONDS)


def weights(findings: Findings) -> Iterator[Verdict]:
    (run,) = findings.bench.measure(ENCRYPTED_CNN)
    model = f"{size(run.notes['model_bytes'])}, in {duration(run.notes['model_encryption_seconds'])}"
    work, seconds = f"`cnn` with encrypted weights ({model})", run.round_trip_seconds / run.batch_size
    yield Verdict(f"{work}, round trip for each image", duration(seconds), "", None, "under 5 ms", seconds < 5e-3)


ROWS: dict[str, Callable[[Findings], Iterator[Verdict]]] = {
    row.__name__: row for row in (backends, bfv, large, attention, chains, sweep, choice, weights)
}
