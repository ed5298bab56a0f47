"""What the experiments' commands have in common: their flags, running the chosen rows, and recording the results."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from examples.tracking import log_run
from experiments.harness.bench import Bench
from experiments.harness.environments import BUILT_OPENFHE, Environments
from experiments.harness.machine import machine
from experiments.harness.measurement import WorkFailedError
from experiments.harness.tables import cost_table, verdict_table
from experiments.harness.verdicts import Verdict

Name = TypeVar("Name")
Result = TypeVar("Result")


def new_parser(experiment: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m experiments {experiment}", description=description)
    add = parser.add_argument
    add("--output", type=Path, default=Path("outputs"), metavar="DIR", help="for the results (default: outputs)")
    return parser


def add_openfhe_option(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--openfhe-python", type=Path, default=BUILT_OPENFHE, metavar="FILE", help="default: .venv-openfhe's")


def add_peer_option(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peer-python", type=Path, metavar="FILE", help="a Python with orion-fhe and tenseal (default: install one)")


def new_bench(options: argparse.Namespace) -> Bench:
    return Bench(Environments(**{x.name: getattr(options, x.name) for x in fields(Environments) if x.name in options}))


def run_rows(names: Iterable[Name], run: Callable[[Name], Iterable[Result]]) -> tuple[list[Result], list[Name]]:
    """Returns the results, and the rows that failed."""
    results: list[Result] = []
    failed = []
    for name in names:
        try:
            results.extend(run(name))
        except WorkFailedError as error:  # the other rows are still worth having
            print(error, file=sys.stderr)
            failed.append(name)
    return results, failed


def exit_if_any(failed: Iterable[object]) -> None:
    if names := ", ".join(map(str, failed)):
        sys.exit(f"error: could not measure {names}")


def runs_of(bench: Bench) -> dict[str, dict[str, Any]]:
    return {str(run): measurement.figures for run, measurement in bench.measurements.items()}


def report(
    experiment: str, directory: Path, bench: Bench, verdicts: Sequence[Verdict] = (), failed: Iterable[object] = ()
) -> None:
    """Prints and records all that the bench has measured, and then exits with an error if any row failed."""
    if bench.measurements:
        print(*[verdict_table(verdicts)] * bool(verdicts), cost_table(bench.measurements), sep="\n\n")
        record(experiment, directory, runs_of(bench), {"targets": list(map(asdict, verdicts))})
    exit_if_any(failed)


def record(
    experiment: str,
    directory: Path,
    runs: Mapping[str, Mapping[str, object]],
    details: Mapping[str, object],
    artifacts: Iterable[Path] = (),
) -> None:
    """Saves the machine, `runs` and `details` as JSON, and logs that to MLflow with each run's numbers as metrics."""
    directory.mkdir(parents=True, exist_ok=True)
    results, own = directory / f"{experiment}.json", machine()
    results.write_text(json.dumps({"machine": own, **details, "runs": runs}, indent=2))
    figures = ((f"{run}/{name}", value) for run, figures in runs.items() for name, value in figures.items())
    metrics = {_metric_name(name): value for name, value in figures if isinstance(value, int | float)}
    name, files = experiment.replace("_", "-"), [results, *artifacts]
    store = log_run(name, directory, parameters=own, metrics=metrics, artifacts=files)
    print(f"Saved {results} and logged it to {store}", file=sys.stderr)


def _metric_name(name: str) -> str:
    """MLflow allows few signs in a name."""
    return re.sub(r"[^\w/.\- ]", "", name.replace("+", "-"))
