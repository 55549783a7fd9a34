"""The parsed table, with the source line of each row, and helpers for its Arrow columns."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gatework.data.tabular.schema import ParseState, TableSchema
from gatework.errors import DataError
from gatework.preprocessing.categories import fold_text

_SLICE_ROWS = 1 << 17


@dataclass(frozen=True, eq=False)
class Table:
    """Arrow columns: verbatim strings from a text file or workbook, or typed from Parquet or a DataFrame."""

    source: str
    columns: dict[str, pa.ChunkedArray]
    lines: np.ndarray
    has_header: bool = True
    separator: str | None = None
    unit: str = "line"
    notes: list[str] = field(default_factory=list)
    categorical: frozenset[str] = frozenset()  # columns that the source declares categorical
    prior: TableSchema = field(default_factory=TableSchema)  # the training schema; empty during training
    state: ParseState = field(default_factory=ParseState)

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def names(self) -> list[str]:
        return list(self.columns)

    def get_schema(self) -> TableSchema:
        """The schema resolved so far. Call it after numbers and dates have been parsed."""
        return replace(self.state.schema, units=dict(self.state.units))

    def record_date_order(self, order: str | None) -> None:
        if order:
            self.state.record(date_order=order)

    def lookup_column(self, name: str) -> str | None:
        """The column of that name, ignoring case and whitespace."""
        if name in self.columns:
            return name
        for key in (normalize_column_name, lambda text: re.sub(r"[_.\-]", "", normalize_column_name(text))):
            matches = [column for column in self.names if key(column) == key(name)]
            if len(matches) > 1:
                raise DataError(
                    f"{self.source}: {name!r} matches {format_list(matches)}. Use the exact name."
                )
            if matches:
                return matches[0]
        return None

    def find_column(self, name: str, option: str = "") -> str:
        """The column with that name or 1-based position. `option` is shown in the error."""
        if match := self.lookup_column(name):
            return match
        if name.isdecimal() and 1 <= int(name) <= len(self.names):
            return self.names[int(name) - 1]
        suggestions = get_close_matches(name, self.names, n=1)
        # Unmatched non-ASCII names suggest the wrong encoding.
        is_garbled = (
            self.separator and not suggestions and not (name.isascii() or "".join(self.names).isascii())
        )
        raise DataError(
            f"{self.source} has no column {name!r}{f' ({option})' if option else ''}. "
            + (f"Did you mean {suggestions[0]!r}? " if suggestions else "")
            + f"Its columns are {format_list(self.names, 30)}."
            + (" If those look garbled, specify `encoding`." if is_garbled else "")
        )

    def find_columns(self, names: str, option: str = "") -> list[str]:
        """The columns in a comma-separated list, unless the whole string is one column's name."""
        parts = [names] if self.lookup_column(names) else names.split(",")
        return list(dict.fromkeys(self.find_column(part.strip(), option) for part in parts))

    def get_texts(self, name: str) -> list[str]:
        return cast_to_text(self.columns[name]).to_pylist()

    def get_cell(self, row: int, name: str) -> str:
        return cast_to_text(self.columns[name].slice(int(row), 1))[0].as_py()

    def sample_cells(self, name: str, size: int = 200) -> list[str]:
        """The non-empty cells of evenly spaced rows, trimmed."""
        rows = np.linspace(0, len(self) - 1, min(size, len(self))).astype(np.int64)
        column = self.columns[name]
        chunks = [chunk for row in rows for chunk in column.slice(int(row), 1).chunks]
        texts = cast_to_text(pa.chunked_array(chunks, column.type).combine_chunks()).to_pylist()
        return [text.strip() for text in texts if text.strip()]

    def format_location(self, row: int, name: str) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}, column {name!r}"

    def format_rows(self, rows: Iterable[int] | np.ndarray) -> str:
        return format_line_numbers([int(self.lines[row]) for row in rows], self.unit)

    def filter_rows(self, row_mask: np.ndarray) -> Self:
        if row_mask.all():
            return self
        mask = pa.array(row_mask)
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[row_mask])


def is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def cast_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not is_text(column):
        try:
            is_opaque = isinstance(column.type, pa.BaseExtensionType) or "binary" in str(column.type)
            column = format_cells(column) if is_opaque else column.cast(pa.string())
        except pa.ArrowException:  # nested types and intervals have no cast
            column = format_cells(column)
    return column.fill_null("") if column.null_count else column


def format_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert each cell with `str`, which supports every Arrow type."""
    texts = [None if cell is None else str(cell) for cell in column.to_pylist()]
    return pa.chunked_array([texts], pa.string())


def dictionary_encode(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """A column's distinct texts in order of first appearance, trimmed, and each row's index into them."""
    codes = np.empty(len(column), np.int32)

    def encode_slice(rows: slice) -> pa.Array:
        encoded = pc.dictionary_encode(cast_to_text(column[rows])).combine_chunks()
        codes[rows] = encoded.indices
        return pc.utf8_trim_whitespace(encoded.dictionary)

    texts = _map_slices(encode_slice, len(column)) or [pa.array([], pa.string())]
    merged = pc.dictionary_encode(pa.concat_arrays(texts))
    code_maps = np.split(merged.indices.to_numpy(), np.cumsum(list(map(len, texts)))[:-1])
    _map_slices(
        lambda rows: code_maps[rows.start // _SLICE_ROWS].take(codes[rows], out=codes[rows]), len(column)
    )
    return merged.dictionary, codes


def _map_slices(function: Callable[[slice], Any], row_count: int) -> list[Any]:
    """Apply `function` to slices of `row_count` rows in parallel, with Arrow's thread count."""
    parts = [slice(start, start + _SLICE_ROWS) for start in range(0, row_count, _SLICE_ROWS)]
    if len(parts) < 2:
        return list(map(function, parts))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, parts))


def cast_to_numpy(column: pa.ChunkedArray, data_type: pa.DataType, fill_value: float) -> np.ndarray:
    """Cast to float64 or int64 times, with `fill_value` for empty cells. It may raise ArrowInvalid."""
    storage_type = pa.float64() if data_type == pa.float64() else pa.int64()
    result = np.empty(len(column), np.float64 if data_type == pa.float64() else np.int64)

    def cast_slice(rows: slice) -> None:
        cells = column[rows]
        if is_text(cells) and pc.min(pc.binary_length(cells)).as_py() == 0:
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        values = cells.cast(data_type, safe=False).cast(storage_type)
        result[rows] = (values.fill_null(fill_value) if values.null_count else values).to_numpy()

    _map_slices(cast_slice, len(column))
    return result


def to_boolean_mask(booleans: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def match_regex(texts: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    return to_boolean_mask(pc.match_substring_regex(texts, pattern))


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Trimmed names, with empty ones numbered by position and repeated ones by occurrence."""
    unique_names: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        base = name = " ".join(name.split()) or f"column{position}"
        occurrence = 1
        while name in unique_names:
            occurrence += 1
            name = f"{base} ({occurrence})"
        unique_names[name] = None
    return list(unique_names)


def normalize_column_name(name: str) -> str:
    return fold_text(name)


def canonicalize_id(text: str) -> str:
    """Remove differences of case, width, whitespace and integer format: 1, 01 and 1.0 are one id."""
    match = re.fullmatch(r"(\d+)(\.00?)?", key := normalize_column_name(text))
    return match[1].lstrip("0") or "0" if match else key


def format_list(items: Sequence[object], max_items: int = 8) -> str:
    text = ", ".join(
        repr(item if len(item) <= 80 else item[:77] + "...") if isinstance(item, str) else str(item)
        for item in items[:max_items]
    )
    return text if len(items) <= max_items else f"{text} and {len(items) - max_items:,} more"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_line_numbers(lines: Sequence[int], unit: str) -> str:
    return f"{unit}{'' if len(lines) == 1 else 's'} {format_list(lines)}"
