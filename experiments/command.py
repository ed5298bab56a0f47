"""What the scripts have in common: run the chosen rows, and record them."""

import argparse
import json
import platform
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch

from examples.tracking import log_run
from experiments.bench import ROOT, Bench, JobFailedError

Name = TypeVar("Name")
Result = TypeVar("Result")


def new_parser(script: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m experiments.{script}", description=description)
    add = parser.add_argument
    add("--output", type=Path, default=Path("outputs"), metavar="DIR", help="for the results (default: outputs)")
    return parser


def add_openfhe_option(parser: argparse.ArgumentParser) -> None:
    add, built = parser.add_argument, ROOT / ".venv-openfhe" / "bin" / "python"
    add("--openfhe-python", type=Path, default=built, metavar="FILE", help="default: .venv-openfhe's")


def add_peer_option(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peer-python", type=Path, metavar="FILE", help="a Python with orion-fhe and tenseal (default: install one)")


def run_rows(names: Iterable[Name], run: Callable[[Name], Iterable[Result]]) -> tuple[list[Result], list[Name]]:
    """The results, and the rows that failed."""
    results: list[Result] = []
    failed = []
    for name in names:
        try:
            results.extend(run(name))
        except JobFailedError as error:  # the other rows are still worth having
            print(error, file=sys.stderr)
            failed.append(name)
    return results, failed


def exit_if_any(failed: Iterable[object]) -> None:
    if names := ", ".join(map(str, failed)):
        sys.exit(f"error: could not measure {names}")


def runs_of(bench: Bench) -> dict[str, dict[str, Any]]:
    return {str(job): asdict(measurement) for job, measurement in bench.measurements.items()}


def record(
    script: str,
    directory: Path,
    runs: Mapping[str, Mapping[str, float | None]],
    details: Mapping[str, object],
    artifacts: Iterable[Path] = (),
) -> None:
    """Save `runs` and `details` as JSON, and log that to MLflow with each run's figures as metrics."""
    machine = {"platform": platform.platform(), "torch": str(torch.__version__), "threads": torch.get_num_threads()}
    directory.mkdir(parents=True, exist_ok=True)
    results = directory / f"{script}.json"
    results.write_text(json.dumps({"machine": machine, **details, "runs": runs}, indent=2))
    figures = ((f"{job}/{name}", value) for job, run in runs.items() for name, value in run.items())
    metrics = {re.sub(r"[^\w/.\- ]", "", name): value for name, value in figures if value is not None}
    experiment = script.replace("_", "-")
    store = log_run(experiment, directory, parameters=machine, metrics=metrics, artifacts=[results, *artifacts])
    print(f"Saved {results} and logged it to {store}", file=sys.stderr)
