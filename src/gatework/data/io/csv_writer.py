"""Writes CSV with formula injection escaped."""

import csv
import os
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_csv(
    destination: str | os.PathLike[str] | IO[str],
    columns: Mapping[str, Any] | Any,
    *,
    header: bool = True,
    guard: bool = True,
) -> None:
    """Write a mapping of columns, or a DataFrame, as UTF-8. NaN and None become empty cells.

    With `guard`, text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    if isinstance(destination, str | os.PathLike):
        with open(destination, "w", encoding="utf-8", newline="") as stream:
            write_csv(stream, columns, header=header, guard=guard)
        return
    # csv quotes a carriage return only if its line terminator has one, so CRLF is replaced afterwards.
    writer = csv.writer(SimpleNamespace(write=lambda line: destination.write(line[:-2] + "\n")))
    if header:
        writer.writerow(_format_column(list(columns), guard))
    writer.writerows(zip(*(_format_column(columns[name], guard) for name in columns), strict=True))


def _format_column(column: Any, guard: bool) -> list[Any]:
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and not np.isnan(column).any():
        return list(column.tolist())
    cells = column.tolist() if hasattr(column, "tolist") else list(column)
    cells = ["" if isinstance(cell, float | np.floating) and cell != cell else cell for cell in cells]
    return [f"'{cell}" if _is_formula(cell) else cell for cell in cells] if guard else cells


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)
