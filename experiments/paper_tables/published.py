"""The papers' figures, which the CSV files here hold as printed.

Two columns are ours: the `algorithm` that stands for a method, if we have one, and whether it is `quick` to measure.
"""

import csv
from pathlib import Path
from typing import TypeAlias

Row: TypeAlias = dict[str, str]


def published(name: str, beside: str = __file__) -> list[Row]:
    with Path(beside).with_name(f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
