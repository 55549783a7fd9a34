"""Builds tables from the rows below a header, and reports every skipped row."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa

from gatework.data.io.header import Header, Row
from gatework.data.io.markup import is_remark, is_rule
from gatework.data.tabular.table import Table, format_count, format_line_numbers, format_list
from gatework.data.tabular.type_inference import CellType, infer_cell_type
from gatework.errors import DataError

_MAX_LISTED_LINES = 8


def build_tables(rows: Iterable[Row], header: Header, template: Table, row_count: int) -> Iterator[Table]:
    """Yield one or more tables of up to `row_count` rows, without empty rows, rules and repeated headers."""
    skipped_counts: Counter[str] = Counter()
    skipped_lines: dict[str, list[int]] = {}  # only the first few, so that memory stays bounded

    def record_skipped(reason: str, lines: range) -> None:
        skipped_counts[reason] += len(lines)
        listed_lines = skipped_lines.setdefault(reason, [])
        listed_lines += lines[: _MAX_LISTED_LINES - len(listed_lines)]

    data_rows = _filter_rows(rows, header, template, record_skipped)
    body, notes = list(islice(data_rows, row_count)), [*template.notes, *header.notes]
    while True:
        for reason, count in skipped_counts.items():
            suffix = f" and {count - _MAX_LISTED_LINES:,} more" if count > _MAX_LISTED_LINES else ""
            location = format_line_numbers(skipped_lines.pop(reason), template.unit)
            notes.append(f"skipped {reason} {location}{suffix}")
        skipped_counts.clear()
        texts = zip(*(cells for _, cells in body), strict=True) if body else [()] * len(header.names)
        arrays = (pa.chunked_array([text], pa.string()) for text in texts)
        columns = dict(zip(header.names, arrays, strict=True))
        lines = np.array([line for line, _ in body], dtype=np.uint32)
        yield replace(template, columns=columns, lines=lines, notes=notes)
        body, notes = list(islice(data_rows, row_count)), []
        if not body:
            return


def _filter_rows(
    rows: Iterable[Row], header: Header, template: Table, record_skipped: Callable[[str, range], None]
) -> Iterator[Row]:
    """The data rows, each of the header's width. An input row without cells may represent a run of them."""
    width = len(header.names)
    empty_row = [""] * width
    keep_blank_rows = width == 1 or (header.keep_empty_rows and template.unit == "row")
    # Where every column is numeric, `---,---` is a step whose values are missing.
    is_numeric = set(map(infer_cell_type, header.typical_row)) <= {CellType.NUMBER, CellType.EMPTY}
    blank_start, line = None, 0
    for line, cells in rows:
        if line < header.first_line:
            continue
        # A line of separators, or a quoted empty cell, was written as a row; a blank line was not.
        is_explicit_row = template.unit == "line" and (len(cells) > 1 or cells == empty_row)
        if not (header.keep_empty_rows and is_explicit_row) and not "".join(cells).strip():
            blank_start = blank_start or line
            continue
        if blank_start and keep_blank_rows:
            yield from ((number, empty_row) for number in range(blank_start, line))
        elif blank_start:
            record_skipped("empty", range(blank_start, line))
        blank_start = None
        if header.is_repeated_by(cells) and not (header.keep_empty_rows and width == 1):
            if " ".join(cells).split() != " ".join(header.cells or ()).split():
                raise DataError(
                    f"{template.source}, {template.unit} {line} is a second header, whose columns or column "
                    f"order differ: {format_list(cells)}. Use the same columns throughout the file."
                )
            record_skipped("repeated header", range(line, line + 1))
        elif is_rule(cells, width) and not (is_numeric and len(cells) == width):
            record_skipped("rule", range(line, line + 1))
        # Among numbers, an ellipsis stands for steps. In prediction, a complete row needs its output row.
        elif is_remark(cells, width) and not (is_numeric or (header.keep_empty_rows and len(cells) == width)):
            record_skipped("ellipsis or row count", range(line, line + 1))
        else:
            yield line, cells if len(cells) == width else _resize_row(line, cells, header, template)
    if blank_start:
        record_skipped("empty", range(blank_start, line + 1))


def _resize_row(line: int, cells: list[str], header: Header, template: Table) -> list[str]:
    width = len(header.names)
    # An unquoted 1,200 overflows into a last column that is otherwise empty.
    has_overflow = (
        template.separator == ","
        and len(cells) > width == len(header.typical_row) > 1
        and all(infer_cell_type(cell) is CellType.NUMBER for cell in cells[width - 2 : width])
        and not header.typical_row[-1].strip()
    )
    if not "".join(cells[width:]).strip() and not has_overflow:
        return (cells + [""] * width)[:width]
    cell_types = list(map(infer_cell_type, cells[:width]))
    if header.has_dates and cell_types[0] is CellType.TEXT and CellType.DATE not in cell_types:
        return [(template.separator or " ").join(cells), *[""] * (width - 1)]  # a footer with commas in it
    has_split_number = template.separator == "," and re.search(r"\d,\d{3}\b", ",".join(cells))
    remedy = "such as a number with thousands" if has_split_number else "or specify another `separator`"
    raise DataError(
        f"{template.source}, {template.unit} {line} has {len(cells)} cells, but the table has "
        f"{format_count(width, 'column')}: {format_list(cells)}. "
        f"Put quotes around a cell that holds the separator, {remedy}."
    )
