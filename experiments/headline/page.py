"""Writes the tables of the performance page, each between its two markers. A run stands in one row only."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from experiments.harness.measurement import Measurement
from experiments.harness.tables import markdown, network_cells, price_cells
from experiments.harness.units import duration, size
from experiments.harness.verdicts import compared
from experiments.harness.work import Run
from experiments.headline.entries import ALGORITHMS, BACKENDS, GROWTH, NETWORKS, SMALL, Entry

Results: TypeAlias = Mapping[Entry, Mapping[Run, Measurement]]
Row: TypeAlias = dict[str, str]


def tables(results: Results) -> dict[str, str]:
    def among(entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if entry in results]

    rows = {
        "networks": [_own(x, results) | network_cells(results[x][x.runs[-1]]) for x in among(NETWORKS)],
        "works": [_own(x, results) for x in among(SMALL)],
        "peers": [{"Work": x.name} | row for x in among(SMALL) for row in _others(x, results)],
        "algorithms": [row for x in among(ALGORITHMS) for row in _contest(x, results)],
        "backends": [row for x in among(BACKENDS) for row in _contest(x, results)],
        "growth": [
            {"Work": x.name} | _costs(results[x][x.runs[-1]]) for series in GROWTH.values() for x in among(series)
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


def ratios(entry: Entry, other: Run, results: Results) -> list[float]:
    """Returns the other's time for each input over ours at the same threads: on the server, and for the round trip."""
    return [x.ratio or 0 for x in compared("", results[entry][entry.work.on(other.threads)], "", results[entry][other])]


def comparison(ratio: float) -> str:
    return f"{ratio:.3g}× ours" if ratio >= 1 else f"ours is {1 / ratio:.3g}×"


def _own(entry: Entry, results: Results) -> Row:
    run, alone = results[entry][entry.runs[-1]], results[entry].get(entry.work.on(1))
    cells = {"Work": entry.name, **_costs(run), "Set-up": duration(run.setup_seconds)}
    cells["Peak memory"] = size(run.peak_memory_bytes)
    return cells | ({"Server, one thread": duration(alone.server_seconds)} if alone else {})


def _others(entry: Entry, results: Results) -> Iterator[Row]:
    for name, other in entry.comparisons:
        server, trip = map(comparison, ratios(entry, other, results))
        run = results[entry][other]
        costs = _costs(run) if run.precision_bits or run.client_seconds else {"Server": duration(run.server_seconds)}
        yield {"Beside": name, "Threads": str(run.threads), "Its server": server, "Its round trip": trip} | costs


def _contest(entry: Entry, results: Results) -> Iterator[Row]:
    yield {"Work": entry.name} | _costs(results[entry][entry.runs[0]])
    for row in _others(entry, results):
        yield {"Work": f"The same with {row['Beside']}"} | {
            x: y for x, y in row.items() if x not in ("Beside", "Threads")
        }


def _costs(run: Measurement) -> Row:
    return {"Server": duration(run.server_seconds), **price_cells(run)}
