"""Locates the header among a file's first rows, below any titles and above any unit rows."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import mode

from gatework.data.io.context import ReadContext
from gatework.data.io.first_row import (
    is_common_name,
    is_list_header,
    is_numeric_header,
    is_text_header,
    is_text_row,
)
from gatework.data.io.header_levels import find_header_levels, find_metadata_header
from gatework.data.io.markup import is_remark, is_rule
from gatework.data.tabular.table import format_count, format_list, make_unique_names
from gatework.data.tabular.type_inference import CellType, infer_cell_type, infer_column_type
from gatework.errors import DataError

Row = tuple[int, list[str]]  # a line number and its cells
_Indices = tuple[int | None, int]  # of the header, or None, and of the first data row

HEAD_ROWS = 300
MAX_COLUMNS = 200_000
_MAX_SAMPLED_COLUMNS, _MAX_TITLE_ROWS = 24, 50
_TIME_NAME = re.compile("date|time", re.IGNORECASE)
_UNTYPED = (CellType.EMPTY, CellType.TEXT)
_MALFORMED_NUMBER = re.compile(r"[<>~]?[\d.,]+\D?[\d.,]*")
_UNIT_CELL = re.compile(r"[(\[].*[)\]]|.*[°%℃].*|units?|ticker|symbol|단위|yyyy.*|[-=_ ]{3,}|", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    names: list[str]
    cells: list[str] | None  # verbatim; None if the file has no header
    first_line: int  # the line at which the body starts
    has_dates: bool
    notes: list[str]
    typical_row: list[str]  # a row of the modal width
    keep_empty_rows: bool  # see ReadContext

    @cached_property
    def _text_cells(self) -> frozenset[str]:
        """The header cells that could not be a number or a date in a data row."""
        return frozenset(cell for cell in self.cells or () if infer_cell_type(cell) is CellType.TEXT)

    def is_repeated_by(self, row: list[str]) -> bool:
        """Whether `row` repeats the header, or most of its names in any order."""
        if not self.cells or row[0] not in self.cells:
            return False
        min_count = max(1, len(self._text_cells) / 2)
        return row == self.cells or len(self._text_cells.intersection(row)) > min_count


def find_header(head: list[Row], source: str, context: ReadContext) -> Header:
    """Infer the header from `head`, the first rows of `source`."""
    rows = [(line, cells) for line, cells in head if _count_nonempty(cells)]
    if not rows:
        raise DataError(f"{source} is empty.")
    search = _HeaderSearch(rows)
    header_index, body_index = search.restore_data_rows(*search.infer_from_types())
    header_index, body_index = search.apply_context(header_index, body_index, context)
    levels = None
    if context.options.header is not False and not context.hints.free_text and search.typed:
        levels = find_header_levels(search.rows, search.lines, search.types)
        levels = levels or find_metadata_header(search.rows)
    if levels:
        header_index = levels.first_index
    while header_index is None and body_index and search.matches_types(body_index - 1, search.width):
        body_index -= 1  # without a header, only its width or its types can mark a row as a title
    notes = []
    if title_rows := search.rows[: body_index if header_index is None else header_index]:
        titles = [" ".join(" ".join(cells).split()) for cells in title_rows]
        notes.append(f"skipped {format_count(len(titles), 'title line')} ({format_list(titles, 2)})")
    if header_index is None:
        # Only a table with one named series per row has rows of different lengths.
        is_ragged = search.types[0] is CellType.TEXT and len(search.typed) > 1 and not search.has_dates
        width = max(map(len, search.rows[body_index:])) if is_ragged else search.width
        is_list = width == 1 and context.keep_empty_rows and not title_rows  # blank lines are rows
        first_line = max(head[0][0], context.first_line) if is_list else rows[body_index][0]
        cells, names = None, [""] * width
        if not (is_list and context.hints.allow_lines):
            notes.append("no header: columns are numbered")
    elif levels:
        cells, names, first_line = (
            search.rows[header_index],
            levels.names,
            search.lines[levels.last_index] + 1,
        )
        notes.append(f"lines {search.lines[header_index]} to {first_line - 1} are the header")
    else:
        cells = search.rows[header_index]
        names, first_line = search.parse_names(header_index, body_index, notes)
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{source} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
    names = make_unique_names(names)
    full_rows = [row for row in reversed(search.rows) if len(row) == search.width]
    data_rows = (row for row in full_rows if not (is_rule(row, len(row)) or is_remark(row, len(row))))
    typical_row = next(data_rows, full_rows[0])
    return Header(names, cells, first_line, search.has_dates, notes, typical_row, context.keep_empty_rows)


class _HeaderSearch:
    """The non-empty first rows of a file, with the shape and column types of their second half."""

    def __init__(self, rows: list[Row]) -> None:
        self.lines, self.rows = [line for line, _ in rows], [cells for _, cells in rows]
        self.counts = list(map(_count_nonempty, self.rows))
        self.tail = self.rows[len(rows) // 2 :]
        self.width, self.modal_count = mode(map(len, self.tail[::-1])), mode(self.counts[len(rows) // 2 :])
        self.types = [
            infer_column_type(cells[column] for cells in self.tail if column < len(cells))
            for column in range(min(max(map(len, self.tail)), _MAX_SAMPLED_COLUMNS))
        ]
        self.typed = [column for column, cell_type in enumerate(self.types) if cell_type not in _UNTYPED]
        self.has_dates = CellType.DATE in self.types

    def infer_from_types(self) -> _Indices:
        rows, body_index = self.rows, self._find_first_data_row() if self.typed else None
        if body_index is None:
            body_index = next(i for i, count in enumerate(self.counts) if count >= min(self.modal_count, 2))
            body_index += not is_text_row(rows[body_index], rows[body_index + 1 :])
        elif is_numeric_header(rows[body_index], rows[-1]):
            body_index += 1
        candidates = list(filter(self._is_full, range(body_index)))
        # pandas leaves the header cell of its index empty.
        candidates = candidates or [i for i in range(body_index) if rows[i][1:] and not rows[i][0].strip()]
        # Below the header, only a row with an invalid or missing value is not recognized as data.
        candidates = [i for i in candidates if not _has_values(rows[i])] or candidates
        if not candidates:
            return None, body_index
        index = candidates[-1]
        while index - 1 in candidates and _is_subheader(rows[index], has_dates=False):
            if self.counts[index - 1] < self.counts[index]:  # a title
                break
            index -= 1
        return (self._skip_unit_rows if self.has_dates else self._skip_malformed_rows)(index), body_index

    def restore_data_rows(self, header_index: int | None, body_index: int) -> _Indices:
        """Extend the body upwards over rows whose typed cells are empty or hold a word such as `pending`."""
        rows, body = self.rows, self.rows[body_index:]
        if not self.typed or not body:
            return header_index, body_index
        widths = set(map(len, body))
        text_columns = [i for i in range(min(max(widths), _MAX_SAMPLED_COLUMNS)) if i not in self.typed]
        texts = [_select_cells(cells, text_columns) for cells in rows]

        def is_data(index: int) -> bool:
            if len(rows[index]) not in widths or all(re.fullmatch(r"[-=_ ]*", cell) for cell in rows[index]):
                return False
            if self.matches_types(index, len(rows[index])):
                return True
            has_row_above = self._is_full(index - 1) and len(rows[index - 1]) == len(rows[index])
            return has_row_above and is_text_row(texts[index], texts[body_index:])

        start = body_index
        while start > 0 and is_data(start - 1):
            start -= 1
        if start == body_index or is_numeric_header(rows[body_index - 1], rows[-1]):
            return header_index, body_index
        limit = body_index if header_index is None else header_index
        if self._is_full(start - 1):
            return min(limit, start - 1), start
        start = next(filter(self._is_full, range(start, body_index)), limit if limit >= start else body_index)
        if start == body_index:
            return header_index, body_index
        cells = filter(None, map(str.strip, rows[start]))
        has_names = body[0][0] == "0" or any(" " not in cell or is_common_name(cell) for cell in cells)
        is_header = has_names and not is_text_row(texts[start], texts[body_index:])
        return (start, start + 1) if is_header else (None, start)

    def apply_context(self, index: int | None, body_index: int, context: ReadContext) -> _Indices:
        """Revise the inferred header `index` and `body_index` by the options, known names and hints."""
        rows, header_option = self.rows, context.options.header
        full_rows = [i for i, cells in enumerate(rows) if self._is_full(i) and len(cells) >= self.width - 1]
        start = body_index if index is None else index
        first_full = min([start, *(i for i in full_rows[:1] if len(rows[i]) == self.width)])
        if header_option is False:
            return None, first_full
        if self.width == 1 and context.hints.allow_lines:
            return (0, 1) if header_option or is_list_header(rows[0][0], len(rows), context) else (None, 0)
        # One known name can also be a cell's value, so below the inferred header two are required.
        counts = {i: context.count_known_names(rows[i]) for i in {*full_rows[:_MAX_TITLE_ROWS], start}}
        if index is None and counts[start] == 1 and any(map(context.count_known_names, rows[start + 1 :])):
            del counts[start]
        if named_rows := sorted(i for i, count in counts.items() if count > (i > start)):
            best = max(named_rows, key=lambda i: (counts[i], len(rows[i]) == self.width, i == index))
            is_in_header = index is not None and (best == index or index < best < body_index)
            return (index, body_index) if is_in_header else (best, best + 1)
        if header_option:
            return (index, body_index) if first_full == index else (first_full, first_full + 1)
        if context.hints.free_text:
            is_inferred = index is not None and (first_full == index or bool(self.typed))
            has_header = is_text_header(rows[first_full], rows[first_full + 1 :], is_inferred, context)
            return (first_full, first_full + 1) if has_header else (None, first_full)
        has_same_shape = context.prior.header is False and len(context.prior.column_names) == self.width
        if has_same_shape and not (self.typed or index is None or any(map(is_common_name, rows[index]))):
            return None, start
        return index, body_index

    def parse_names(self, header_index: int, body_index: int, notes: list[str]) -> tuple[list[str], int]:
        """The column names, merged with any unit rows below them, and the body's first line."""
        names, last_index = [cell.strip() for cell in self.rows[header_index]], header_index
        if names[0] == "#" and len(names) == self.width + 1:  # a header written as a comment
            del names[0]
        elif re.fullmatch(r"# ?(?!of )\w+", names[0]) and len(names) > 1:
            names[0] = names[0][1:]
        for index in range(header_index + 1, body_index):
            is_index_name = self.counts[index] == 1 and self.rows[index][0].strip()
            is_named = last_index == header_index and names[0].lower() not in ("", "ticker", "price")
            if not _is_subheader(self.rows[index], self.has_dates) or (is_index_name and is_named):
                break
            names, last_index = _merge_header_rows(names, self.rows[index]), index
            notes.append(f"line {self.lines[index]} is part of the header")
        body = self.rows[last_index + 1 :]
        if body and all(len(row) == len(names) + 1 and row[0] == str(i) for i, row in enumerate(body, 1)):
            names.insert(0, "")  # R writes no header cell for its row numbers
        return names, self.lines[last_index] + 1

    def matches_types(self, index: int, width: int) -> bool:
        is_valid = (value in (CellType.EMPTY, self.types[i]) for i, value in self._infer_types(index).items())
        return len(self.rows[index]) == width and all(is_valid)

    def _is_full(self, index: int) -> bool:
        """Whether the row has enough non-empty cells to be a header."""
        return index >= 0 and self.counts[index] >= max(min(self.modal_count, 2), self.modal_count // 2)

    def _infer_types(self, index: int) -> dict[int, CellType]:
        cell_types = map(infer_cell_type, _select_cells(self.rows[index], self.typed))
        return dict(zip(self.typed, cell_types, strict=True))

    def _find_first_data_row(self) -> int | None:
        """A title that resembles data, such as a single date, is rejected if a header follows it."""
        first_index = None
        for index, cells in enumerate(self.rows):
            cell_types = self._infer_types(index)
            matches = [column for column in self.typed if cell_types[column] is self.types[column]]
            is_data = self.typed[0] in matches or 2 * len(matches) > len(self.typed)
            if self.has_dates:
                # A malformed date beside valid values is still data, and is reported as an error later.
                column = self.types.index(CellType.DATE)
                is_malformed = cell_types[column] is CellType.TEXT and re.match(r"\s*\d", cells[column])
                is_data = column in matches or bool(is_malformed and matches)
            if first_index is None and is_data:
                first_index = index
            elif len(self.typed) > 1 and set(cell_types.values()) == {CellType.TEXT}:
                first_index = None
            if first_index is not None and len(matches) >= min(len(self.typed), 2):
                break
        return first_index

    def _skip_unit_rows(self, header_index: int) -> int:
        """Move the header index above the unit and format rows that data loggers write."""
        header, column = self.rows[header_index], self.types.index(CellType.DATE)
        if len(header) <= max(column, 2) or _TIME_NAME.search(header[column]):
            return header_index
        for index in range(header_index - 1, max(header_index - 4, -1), -1):
            cells = self.rows[index]
            if self.lines[index] + 1 != self.lines[index + 1] or len(cells) != len(header):
                break
            if _TIME_NAME.search(cells[column]) and self.counts[index] == len(header):
                return index if set(map(infer_cell_type, cells)) == {CellType.TEXT} else header_index
        return header_index

    def _skip_malformed_rows(self, index: int) -> int:
        """Without dates, move the header `index` above data rows with an invalid value or a text label."""
        columns = zip(*self.tail, strict=False)
        has_prose = any(3 * sum(" " in cell.strip() for cell in cells) > len(self.tail) for cells in columns)
        while index and self.typed:
            above, cells = self.rows[index - 1 : index + 1]
            cell_types = self._infer_types(index)
            values = [cells[i] for i in self.typed if cell_types[i] is not CellType.EMPTY]
            is_malformed = all(_MALFORMED_NUMBER.fullmatch(cell.strip()) for cell in values)
            is_adjacent = self.lines[index - 1] + 1 == self.lines[index]
            has_same_shape = is_adjacent and self.counts[index - 1] == len(above) == len(cells)
            if not (has_same_shape and (is_malformed or (has_prose and len(self.typed) < len(cells)))):
                break
            index -= 1
        return index


def _select_cells(cells: list[str], columns: list[int]) -> list[str]:
    return [cells[column] if column < len(cells) else "" for column in columns]


def _count_nonempty(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell and not cell.isspace())


def _has_values(cells: list[str]) -> bool:
    cells = cells[:_MAX_SAMPLED_COLUMNS]
    return any(infer_cell_type(cell) is CellType.NUMBER or cell.strip() in ("NA", "NaN") for cell in cells)


def _is_subheader(cells: list[str], has_dates: bool) -> bool:
    """Whether a row holds units, tickers or the index's name."""
    first, *others = (cell.strip() for cell in cells)
    if first.lower() in ("ticker", "price") or all(_UNIT_CELL.fullmatch(cell) for cell in (first, *others)):
        return True
    if not has_dates and not (_UNIT_CELL.fullmatch(first) and others):
        return False
    return infer_cell_type(first) in _UNTYPED and not _has_values(cells)


def _merge_header_rows(names: list[str], below: list[str]) -> list[str]:
    below = [cell.strip() for cell in below] + [""] * len(names)
    if below[0] and not any(below[1:]):
        return [below[0], *names[1:]]
    if names[0].lower() == "ticker" and len(set(names[1:])) == 1:
        return below[: len(names)]
    counts = Counter(names)
    return [f"{name} {below[i]}" if counts[name] > 1 or not name else name for i, name in enumerate(names)]
