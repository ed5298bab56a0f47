"""Runs works in processes of their own, so that each has its memory to itself and can have its own Python."""

import os
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar, cast

from experiments.harness.environments import ROOT, Environments
from experiments.harness.measurement import Measurement, WorkFailedError, measure_runs
from experiments.harness.work import OWN, Run, Work

Result = TypeVar("Result")


class Bench:
    """Measures each run when it is first asked for, and remembers the result."""

    def __init__(self, environments: Environments | None = None) -> None:
        self.environments = environments or Environments()
        self.measurements: dict[Run, Measurement] = {}

    def measure(self, *wanted: Work | Run, apart: bool = True, timeout: float | None = None) -> list[Measurement]:
        """Those that need the same Python take turns in one new process, or unless `apart` in this one.

        Other libraries fix their threads when they start, so they get a process for each number of threads.
        """
        runs, groups = [x if isinstance(x, Run) else Run(x) for x in wanted], defaultdict(list)
        for run in dict.fromkeys(run for run in runs if run not in self.measurements):
            groups[run.work.environment, None if run.work.environment == OWN else run.threads].append(run)
        for (environment, threads), group in groups.items():
            name, function = ", ".join(map(str, group)), partial(measure_runs, group)
            print(f"Measuring {name}", file=sys.stderr)
            if apart or environment != OWN:
                function = partial(run_apart, name, function, self.environments.python(environment), threads, timeout)
            self.measurements.update(zip(group, function(), strict=True))
        return [self.measurements[run] for run in runs]


def run_apart(
    name: str,
    function: Callable[[], Result],
    python: Path = Path(sys.executable),
    threads: int | None = None,
    timeout: float | None = None,
) -> Result:
    """Returns what the function gives in a new process, which starts in the project's root."""
    limits = dict.fromkeys(("OMP_NUM_THREADS", "GOMAXPROCS"), str(threads)) if threads else {}
    with TemporaryDirectory() as scratch:
        (file := Path(scratch, "call")).write_bytes(pickle.dumps(function))
        command = [str(python), "-m", "experiments.harness.worker", str(file)]
        try:
            done = subprocess.run(
                command, cwd=ROOT, env=os.environ | limits, capture_output=True, text=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise WorkFailedError(f"{name} did not end in time. Run it alone.") from None
        if done.returncode:
            cause = "was killed, perhaps for lack of memory" if done.returncode < 0 else "failed"
            raise WorkFailedError(f"{name} {cause}:\n{done.stderr}")
        return cast(Result, pickle.loads(file.read_bytes()))
