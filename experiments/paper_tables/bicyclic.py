"""Tables 7 to 14 of the bicyclic paper."""

from collections.abc import Iterator

from experiments.harness.tables import price_cells
from experiments.harness.units import duration
from experiments.paper_tables.bench import Entry, PaperBench
from experiments.paper_tables.published import Row, published
from experiments.works.products import Shape

SOURCE = """\
Published: Chen, Yang, Wu, Liu and Feng, "Homomorphic Matrix Operations under Bicyclic Encoding"; CKKS on SEAL, one
thread of a Core i9-12900K. Key generation is taken out where they give its time; Algorithm 8's times in tables 9 and 11
may still include it. Tables 9 and 10 show the faster of their two rings.
Ours: CKKS on native, on all of PyTorch's threads. The planner picks the ring and the blocks, and for `bicyclic-block`
either of Algorithms 5 and 6, as the plan says. Each run stands in one row only. A product that is predicted to take
5 s or more is timed once, with no warm-up."""

TITLES = {
    "7": "small matrices",
    "8": "small matrices, beside E2DM",
    "9": "128 × 128",
    "10": "256 × 256",
    "11": "512 × 512 and 1024 × 1024",
    "12": "one thin side",
    "13": "a long inner side",
    "14": "a long last side",
}


def entries(table: str, _: PaperBench) -> Iterator[Entry]:
    for row in published("bicyclic"):
        if row["table"] == table:
            yield Entry(row, Shape.parse(row["shape"]), float(row["seconds"]) - float(row["keygen_seconds"] or 0))


def server_times(table: str, bench: PaperBench) -> Iterator[Row]:
    for entry in entries(table, bench):
        row, theirs, run = entry.row, entry.published_seconds, bench.ours(entry)
        cells = {"Method": row["method"], "Shape": row["shape"], "Their ring": row["ring_degree"]}
        cells |= {"Published": duration(theirs), "Our algorithm": row["algorithm"]}
        if isinstance(run, str):
            yield cells | {"Server": run}
        else:
            ratio = f"{theirs / run.server_seconds:.1f}×"
            cells |= {"Server": duration(run.server_seconds), "Theirs over ours": ratio}
            yield cells | price_cells(run) | {"Our plan": run.notes["plan"]}
