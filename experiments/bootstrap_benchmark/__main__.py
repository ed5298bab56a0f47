"""Measure one bootstrap at ring degree 65536 on `native`, on the `openfhe` backend, and on OpenFHE alone."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from experiments.bench import Bench, require_openfhe
from experiments.bootstrap_benchmark.workload import SLOTS
from experiments.command import add_openfhe_option, exit_if_any, new_parser, record, run_rows, runs_of
from experiments.measurement import Measurement
from experiments.tables import markdown, verdict_table
from experiments.units import duration, precision, size
from experiments.verdicts import Verdict, faster

LEAST_BITS = 14


class Bootstrap(NamedTuple):
    backend: str | None
    """`None` for OpenFHE alone."""
    levels: int
    grade: int = 0
    ciphertexts: int = 1

    @property
    def labels(self) -> dict[str, str]:
        name = f"`{self.backend}`" if self.backend else "OpenFHE alone"
        return {
            "Bootstrap": name + f", grade {self.grade}" * bool(self.grade),
            "Values": f"{self.ciphertexts * SLOTS:,}",
            "Levels left": str(self.levels),
        }

    def __str__(self) -> str:
        return (self.backend or "openfhe-alone") + f"-grade-{self.grade}" * bool(self.grade)


# Alone, OpenFHE gets fewer levels: more would take more digits in each key, and slow it down.
OURS, PRECISE = Bootstrap("native", 10), Bootstrap("native", 10, grade=2, ciphertexts=2)
PEERS = Bootstrap("openfhe", 10), Bootstrap(None, 7)


def measure(bench: Bench, job: Bootstrap, openfhe_python: Path) -> Measurement:
    python = openfhe_python if job in PEERS else None
    if python:
        require_openfhe(job, python)
    if job.backend:
        return bench.run(job, f"{__package__}.backend_runner", *job, python=python)
    return bench.run(job, f"{__package__}.openfhe_runner", job.levels, python=python)


def judged(runs: dict[Bootstrap, Measurement]) -> Iterator[Verdict]:
    if not (ours := runs.get(OURS)):
        return
    bits = ours.precision_bits or 0
    yield Verdict("Precision", precision(bits), "", None, precision(LEAST_BITS), bits >= LEAST_BITS)
    for peer in filter(runs.__contains__, PEERS):
        yield faster("One bootstrap", ours.server_seconds, peer.labels["Bootstrap"], runs[peer].server_seconds, 3)


def cells(run: Measurement) -> dict[str, str]:
    return {
        "Time": duration(run.server_seconds),
        "Precision": precision(run.precision_bits),
        "Public keys": size(run.key_bytes),
        "Set-up": duration(run.setup_seconds),
        "Peak memory": size(run.peak_memory_bytes),
    }


def main() -> None:
    parser = new_parser("bootstrap_benchmark", __doc__)
    add_openfhe_option(parser)
    parser.add_argument("--no-peers", action="store_true", help="measure the native backend alone")
    options, bench = parser.parse_args(), Bench()
    jobs = (OURS, PRECISE, *(() if options.no_peers else PEERS))
    runs, failed = run_rows(jobs, lambda job: [(job, measure(bench, job, options.openfhe_python))])
    verdicts = list(judged(dict(runs)))
    print(verdict_table(verdicts), markdown([job.labels | cells(run) for job, run in runs]), sep="\n\n")
    record("bootstrap_benchmark", options.output, runs_of(bench), {"targets": [asdict(x) for x in verdicts]})
    exit_if_any(failed)


if __name__ == "__main__":
    main()
