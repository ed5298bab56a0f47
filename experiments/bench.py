"""Run jobs one at a time, each in a fresh process so that its peak memory and first call are its own."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from typing import Protocol, TypeVar

from experiments.measurement import Measurement

Result = TypeVar("Result")

ROOT = Path(__file__).parents[1]


class Job(Protocol):
    """Something to measure. As a string, it is its name in the logs."""

    @property
    def labels(self) -> dict[str, str]:
        """Its cells in a table, by heading."""


class JobFailedError(Exception):
    """A job could not run, or gave a wrong result."""


def require_openfhe(job: object, python: Path) -> None:
    if not python.is_file():
        raise JobFailedError(
            f"{job} needs a Python with OpenFHE, and there is none at {python}. "
            "`make test-openfhe` builds one, or name your own with --openfhe-python."
        )


def run_apart(job: object, function: Callable[[], Result]) -> Result:
    """For a job that needs no other Python."""
    print(f"Measuring {job}", file=sys.stderr)
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function).result()
    except (BrokenProcessPool, MemoryError) as error:
        raise JobFailedError(f"{job} ended early, perhaps for lack of memory: {error}") from None


class Bench:
    """Measures a job when it is first asked for, and remembers the result."""

    def __init__(self) -> None:
        self.measurements: dict[Job, Measurement] = {}

    def run(self, job: Job, runner: str, *arguments: object, python: Path | None = None) -> Measurement:
        """`runner` is a module that takes `arguments`, and then the file to save its measurement in."""
        if job not in self.measurements:
            print(f"Measuring {job}", file=sys.stderr)
            # Runners start in the project's root. `resolve` would follow a Python's link out of its environment.
            command = [python.absolute() if python else sys.executable, "-m", runner, *arguments]
            with tempfile.TemporaryDirectory() as scratch:
                result = Path(scratch) / "measurement.json"
                process = subprocess.run([*map(str, command), result], cwd=ROOT, capture_output=True, text=True)
                if process.returncode != 0:
                    raise JobFailedError(f"{job} exited with status {process.returncode}:\n{process.stderr}")
                self.measurements[job] = Measurement.load(result)
        return self.measurements[job]
