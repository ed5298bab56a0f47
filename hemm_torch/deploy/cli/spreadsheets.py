"""Tables of numbers in CSV files, as spreadsheets save them. No error quotes what a cell holds."""

import csv
import io
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hemm_torch.core import HemmError
from hemm_torch.model.tables import Table

_SEPARATORS = "\t;|,"
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_TRUTHS = {"true": "1", "false": "0"}
# These stand in for numbers, so a row of them is no header.
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "-", "?"}


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_csv(path: Path) -> Table | torch.Tensor:
    """Returns a table if the file has a header, and else its `(rows, columns)` numbers. It skips titles."""
    rows, separator = _rows(path)
    first = next((i for i, row in enumerate(rows) if any(map(_is_value, row.cells))), None)
    if first is None:
        raise HemmError(f"{path} has no numbers. Separate them by commas, semicolons or tabs, without units.")
    data, above = rows[first:], rows[first - 1].cells if first else []
    used = sorted({column for row in data for column, cell in enumerate(row.cells) if cell})
    names = [above[column] if column < len(above) else "" for column in used]
    numbers = partial(_numbers, path, data, _decimal_mark(path, data, separator))
    if len(used) > 1 and sum(map(bool, above)) < 2:
        names = []
    elif names and not names[0] and len(used) > 1 and (np.diff(numbers(used[0])) == 1).all():
        used, names = used[1:], names[1:]  # These are the row numbers that pandas and R write.
    if not any(names):
        _require_no_numbered_header(path, data[0])
        return torch.from_numpy(np.stack([numbers(column) for column in used], 1))
    if "" in names:
        raise HemmError(f"{path} has no name for column {used[names.index('')] + 1}. Name it, or delete it.")
    # A column with a name and no cells must not pass for one that is not there.
    columns = dict(zip(used, names, strict=True)) | {column: name for column, name in enumerate(above) if name}
    positions = sorted(columns)
    return Table(tuple(columns[x] for x in positions), lambda position: numbers(positions[position]))


def csv_bytes(tensors: Mapping[str, torch.Tensor], path: Path) -> bytes:
    """Returns a row for each item of the batch. Several tensors stand side by side, under a header of their names."""
    tables = {name: x.reshape(len(x) if x.ndim else 1, -1) for name, x in tensors.items()}
    if len({len(x) for x in tables.values()}) > 1:
        raise HemmError(f"{path} cannot hold {list(tensors)}, whose rows differ. Write to a .safetensors file.")
    writer = csv.writer(text := io.StringIO())
    if len(tables) > 1:
        names = (f"{name}.{i}" if x.shape[1] > 1 else name for name, x in tables.items() for i in range(x.shape[1]))
        # A spreadsheet would run a name that starts like a formula.
        writer.writerow(name if name[0].isalnum() else f"'{name}" for name in names)
    arrays = [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in tables.values()]
    writer.writerows([str(value) for part in parts for value in part] for parts in zip(*arrays, strict=True))
    return text.getvalue().encode()


def _rows(path: Path) -> tuple[list[_Row], str]:
    """Returns the rows that are not empty, and the separator: the first that splits the last line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        last = [text.rstrip().rpartition("\n")[2]]
        separator = next((x for x in _SEPARATORS if len(next(csv.reader(last, delimiter=x), ())) > 1), ",")
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except UnicodeDecodeError:
        raise HemmError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise HemmError(f"{path} cannot be read as CSV ({error}). Save it again.") from None
    return [row for row in rows if any(row.cells)], separator


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in _TRUTHS or cell.lower() in _MISSING


def _decimal_mark(path: Path, rows: list[_Row], separator: str) -> str:
    """Returns the mark of the first number that shows it. One such as 1,234 does not."""
    doubtful = None
    for line, cells in rows:
        for cell in filter(_NUMBER.fullmatch, cells):
            if mark := next((x for x in ".," if x in cell), None):
                if not _THOUSANDS.fullmatch(cell) or (mark == "." and separator != ";"):
                    return mark
                doubtful = doubtful or (line, mark)
    if doubtful:
        raise HemmError(
            f"{path} has a number in line {doubtful[0]} whose {doubtful[1]!r} may mark decimals or thousands. Save it "
            "without separators of thousands, and with more or fewer than three decimals."
        )
    return "."


def _numbers(path: Path, rows: list[_Row], mark: str, column: int) -> NDArray[Any]:
    texts = []
    for line, cells in rows:
        cell = cells[column] if column < len(cells) else ""
        cell = _TRUTHS.get(cell.lower(), cell).replace("\N{MINUS SIGN}", "-")
        if not _NUMBER.fullmatch(cell) or ".,".replace(mark, "") in cell:
            what = "another decimal mark" if _NUMBER.fullmatch(cell) else "text" if cell else "an empty cell"
            raise HemmError(
                f"{path} has {what} in line {line}, column {column + 1}. Give a finite number in each cell, without "
                "units, brackets or separators of thousands."
            )
        texts.append(cell.replace(",", "."))
    values = np.array(texts, np.float64)
    return values.astype(np.int64) if all(x.lstrip("+-").isdigit() and len(x) < 16 for x in texts) else values


def _require_no_numbered_header(path: Path, row: _Row) -> None:
    if len(cells := [cell for cell in row.cells if cell]) > 1 and cells == [str(i) for i in range(len(cells))]:
        raise HemmError(
            f"Line {row.line} of {path} counts 0, 1, ..., as a header of pandas does. Delete it, or if it is data, add "
            "a header of names."
        )
