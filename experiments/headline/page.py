"""Writes the tables of the performance page, each between its two markers."""

import re
from collections.abc import Mapping
from pathlib import Path

from experiments.headline.results import Result
from experiments.headline.works import HEADLINES, SERIES
from experiments.tables import markdown, price_cells
from experiments.units import duration, size


def tables(results: Mapping[str, Result]) -> dict[str, str]:
    headlines = {name: results[name] for name in HEADLINES if name in results}
    rows = {
        "times": [{"Work": name, **_times(x), "Beside": _beside(x)} for name, x in headlines.items()],
        "costs": [{"Work": name, **_costs(x)} for name, x in headlines.items()],
        "growth": [
            {"Work": name, **_times(results[name]), **price_cells(results[name].two_threads)}
            for name in (f"{series}: {size}" for series, sizes in SERIES.items() for size in sizes)
            if name in results
        ],
    }
    return {name: markdown(found) for name, found in rows.items() if found}


def rewrite(page: Path, new_tables: Mapping[str, str]) -> None:
    text = page.read_text(encoding="utf-8")
    for name, table in new_tables.items():
        if not (old := re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)):
            raise ValueError(f"{page} has no marker for the table of {name}")
        text = f"{text[: old.start(1)]}\n{table}\n\n{text[old.end(1) :]}"
    page.write_text(text, encoding="utf-8")


def _times(result: Result) -> dict[str, str]:
    one, two = result.seconds
    return {"One thread": duration(one), "Two threads": duration(two), "Gain": f"{one / two:.2f}"}


def _beside(result: Result) -> str:
    ours = result.seconds[1]
    return "; ".join(f"{peer} {duration(x)}: {comparison(ours, x)}" for peer, x in result.peers.items())


def comparison(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.3g}× faster" if ours <= theirs else f"{ours / theirs:.2g}× its time"


def _costs(result: Result) -> dict[str, str]:
    run = result.two_threads
    return {**price_cells(run), "Set-up": duration(run.setup_seconds), "Peak memory": size(run.peak_memory_bytes)}
