"""Measure the rows of a table from the shortest up, within a time budget, and save each as soon as it is done."""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, TypeAlias, TypeVar

import hemm_torch as hemm
from experiments.harness.machine import machine
from experiments.harness.measurement import WorkFailedError

Job = TypeVar("Job")
Figures: TypeAlias = dict[str, Any]
_UNSAFE = re.compile(r"[^\w.-]+")


def add_row_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="TEXT", help="just the rows with one of these in their name")
    add("--budget", type=_minutes, default=math.inf, metavar="MINUTES", help="0 lists the rows with their estimates")
    add("--resume", action="store_true", help="take the rows that an earlier run saved, and measure only the others")


def _minutes(text: str) -> float:
    try:
        if (minutes := float(text)) >= 0:
            return minutes
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of minutes from 0 up")


@dataclass
class RowRunner:
    """A row starts only if its estimate fits what is left of the budget. It is never stopped halfway."""

    folder: Path
    only: Sequence[str] = ()
    budget_seconds: float = math.inf
    resume: bool = False
    failed: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, script: str, options: argparse.Namespace) -> "RowRunner":
        return cls(options.output / f"{script}_rows", options.only, 60 * options.budget, options.resume)

    def run(self, estimates: Mapping[Job, float], measure: Callable[[Job], Figures]) -> dict[Job, Figures | str]:
        """Gives each job's figures, or why there are none. `estimates` are the seconds that measuring each takes."""
        self._require_matches(list(map(str, estimates)))
        end, results = monotonic() + self.budget_seconds, dict[Job, Figures | str]()
        for job in sorted(estimates, key=estimates.__getitem__):
            if self.only and not any(text in str(job) for text in self.only):
                results[job] = "not chosen"
            elif self.resume and self._path(job).is_file():
                results[job] = self._saved(job)
            elif estimates[job] > end - monotonic():
                results[job] = f"not run; about {_rough(estimates[job])}"
                print(f"Past the budget: {job}, about {_rough(estimates[job])}", file=sys.stderr)
            else:
                results[job] = self._measured(job, measure, estimates[job])
        return results

    def _measured(self, job: Job, measure: Callable[[Job], Figures], estimate: float) -> Figures | str:
        start = monotonic()
        try:
            figures = measure(job)
        except (WorkFailedError, hemm.HemmError) as error:  # the other rows are still worth having
            print(f"{job}: {error}", file=sys.stderr)
            self.failed.append(str(job))
            return "failed"
        path, seconds = self._path(job), monotonic() - start
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed last, so that a run which is stopped leaves no half of a file.
        draft = path.with_suffix(".draft")
        draft.write_text(
            json.dumps({"machine": machine(), "seconds": seconds, "estimate": estimate, "figures": figures})
        )
        draft.replace(path)
        return figures

    def _saved(self, job: object) -> Figures:
        try:
            return dict(json.loads(self._path(job).read_bytes())["figures"])
        except (ValueError, KeyError, TypeError):
            sys.exit(f"error: {self._path(job)} is not a saved row. Delete it to measure that row again.")

    def _path(self, job: object) -> Path:
        return self.folder / f"{_UNSAFE.sub('-', str(job).replace('/', '_'))}.json"

    def _require_matches(self, names: Sequence[str]) -> None:
        for text in self.only:
            if not any(text in name for name in names):
                sys.exit(f"error: no row has {text!r} in its name. They are: {'; '.join(names) or 'none'}")


def _rough(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 100 else f"{seconds / 60:.0f} min"
