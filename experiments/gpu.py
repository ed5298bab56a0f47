"""Runs the CUDA tests and benchmarks on a GPU, within ten minutes. It downloads nothing."""

import subprocess
import sys
from collections.abc import Iterator
from time import monotonic

import torch

from experiments.harness.bench import Bench
from experiments.harness.command import new_parser, report, run_rows
from experiments.harness.environments import ROOT
from experiments.harness.measurement import WorkFailedError
from experiments.harness.units import duration
from experiments.harness.verdicts import Verdict
from experiments.harness.work import Work
from experiments.works.bootstraps import Bootstrap
from experiments.works.cnns import Cnn
from experiments.works.transformers import UntrainedDistilbert
from hemm_torch.backends.cuda.opening import open_device
from hemm_torch.core import HemmError

# The rest of the ten minutes is for starting and for recording.
_SECONDS = 560


def works(device: str) -> dict[str, tuple[Work, float]]:
    """Returns each work with its target on an H100, in seconds."""
    return {
        "bootstrap": (Bootstrap(device=device), 0.05),
        "resnet20": (Cnn("resnet20", device=device, calls=3), 2.0),
        "distilbert": (UntrainedDistilbert(device), 5.0),
    }


def main() -> None:
    parser, rows, deadline = new_parser("gpu", __doc__), ["tests", *works("cpu")], monotonic() + _SECONDS
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, help="default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu gives a baseline")
    options, bench, hardware = parser.parse_args(), Bench(), "the CPU"
    if options.device == "cuda":
        try:
            hardware = torch.cuda.get_device_name(open_device(torch.device("cuda")).location)
        except HemmError as error:
            sys.exit(f"error: {error}")

    def judged(name: str) -> Iterator[Verdict]:
        if name == "tests":
            _run_tests(deadline - monotonic())
            return
        work, most = works(options.device)[name]
        seconds = bench.measure(work, timeout=deadline - monotonic())[0].server_seconds
        yield Verdict(f"`{name}` on {hardware}", duration(seconds), "", None, duration(most), seconds <= most)

    report("gpu", options.output, bench, *run_rows(options.rows, judged))


def _run_tests(seconds: float) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "tests/backends/cuda"]
    try:
        subprocess.run(command, cwd=ROOT, check=True, timeout=seconds)
    except subprocess.SubprocessError as error:
        raise WorkFailedError(str(error)) from None
