"""Parses JSON Lines and JSON documents into tables of strings."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from gatework.data.io.context import ReadContext
from gatework.data.io.delimited import StreamFactory
from gatework.data.io.json_document import Record, expand_arrays, find_tables, flatten_record, is_whole_series
from gatework.data.tabular.table import Table, format_list, make_unique_names, normalize_column_name
from gatework.data.tabular.type_inference import is_decimal_literal
from gatework.errors import DataError

# Above this many cells, a table may have at most MAX_CELLS_PER_VALUE cells for each value in the file.
MAX_SPARSE_CELLS, MAX_CELLS_PER_VALUE = 2_000_000, 100
JSON_START = re.compile(r'(?:\s*(?:#|//).*\n)*+\s*(?:(?:\[\s*)?\{\s*"|\[\s*\[\s*(?:"|-?[\d.]+\s*,))')
_COMMENT = re.compile(r"\s*(#|//|$)")
_BATCH_ROWS = 100_000


class _JsonNumber(str):
    """A JSON number with its original spelling, distinguishable from a JSON string."""


_DECODER = json.JSONDecoder(parse_int=str, parse_float=_JsonNumber, parse_constant=str)


def iter_json_chunks(open_stream: StreamFactory, name: str, context: ReadContext) -> Iterator[Table]:
    notes: list[str] = []
    records: Iterator[tuple[int, Record]]
    try:
        if is_lines := _is_json_lines(open_stream):
            lines = enumerate(open_stream(), 1)
            records = (
                (line, _parse_line(text, line, name)) for line, text in lines if not _COMMENT.match(text)
            )
        else:
            document = _parse_document(open_stream, name)
            records = enumerate(_select_table(document, name, context, notes), 1)
        records = ((line, flatten_record(record)) for line, record in records)
        if context.hints.expand_arrays:
            records = _expand_series(records, context)
        yield from _build_tables(records, Table(name, {}, np.empty(0), notes=notes), is_lines, context)
    except RecursionError:
        raise DataError(f"{name} holds JSON that is nested too deeply.") from None


def blank_comment(line: str) -> str:
    """Replace a comment, which JSON does not allow, by a blank line."""
    return "\n" if _COMMENT.match(line) else line


def _is_json_lines(open_stream: StreamFactory) -> bool:
    first, *others = islice((text for text in open_stream() if not _COMMENT.match(text)), 2)
    return bool(others) and first.lstrip().startswith("{") and others[0].lstrip().startswith("{")


def _parse_line(text: str, line: int, name: str) -> Record:
    try:
        record = _DECODER.decode(text)
    except json.JSONDecodeError:
        record = None
    if not isinstance(record, dict):
        raise DataError(f"{name}, line {line} is not a JSON object on one line: {text[:60]!r}.")
    return record


def _parse_document(open_stream: StreamFactory, name: str) -> Any:
    try:
        return _DECODER.decode("".join(map(blank_comment, open_stream())))
    except json.JSONDecodeError as error:
        excerpt = error.doc[error.pos : error.pos + 60]
        raise DataError(
            f"{name}, line {error.lineno} is not valid JSON: {error.msg}, at {excerpt!r}."
        ) from None


def _select_table(document: Any, name: str, context: ReadContext, notes: list[str]) -> list[Record]:
    """The table that `sheet` names, or else the longest of those with the most known column names."""
    tables = dict(find_tables(document))
    if isinstance(document, dict) and _is_record(document, name, context):
        tables = {}
    if not tables:
        if not isinstance(document, dict):
            raise DataError(f"{name} holds no table: its items must all be objects, or equally long arrays.")
        return [document]
    if (requested := context.options.sheet) is not None:
        paths = {normalize_column_name(key): path for path in tables for key in (path.split(".")[-1], path)}
        if (path := paths.get(normalize_column_name(requested))) is None:
            raise DataError(f"{name} has no table {requested!r}. Its tables are {format_list(list(tables))}.")
    else:
        known_counts = {
            key: context.count_known_names(flatten_record(rows[0])) for key, rows in tables.items()
        }
        path = max(tables, key=lambda key: (known_counts[key], key == context.prior.sheet, len(tables[key])))
    context.state.record(sheet=path or None)
    if other_paths := [key for key in tables if key != path]:
        notes.append(f"read the table {path!r}, not {format_list(other_paths)} (see `sheet`)")
    return tables[path]


def _is_record(document: Record, name: str, context: ReadContext) -> bool:
    """Whether an object is the only row, as in JSON Lines of one line, and not an envelope."""
    if context.hints.expand_arrays:
        return False
    scalar_keys = [key for key, value in flatten_record(document).items() if not isinstance(value, list)]
    return bool(context.count_known_names(scalar_keys) or re.search(r"(?i)\.(jsonl|ndjson)\b", name))


def _expand_series(
    records: Iterator[tuple[int, Record]], context: ReadContext
) -> Iterator[tuple[int, Record]]:
    """The first record determines whether records are whole series."""
    is_series = None
    for line, record in records:
        if is_series is None:
            is_series = is_whole_series(record, context.options.target)
        yield from ((line, step) for step in (expand_arrays(record) if is_series else [record]))


def _build_tables(
    records: Iterator[tuple[int, Record]], template: Table, is_lines: bool, context: ReadContext
) -> Iterator[Table]:
    keys: dict[str, None] = {}
    row_count = value_count = 0
    while batch := list(islice(records, context.chunk_rows or _BATCH_ROWS)):
        for _, record in batch:
            keys.update(dict.fromkeys(record))
            row_count, value_count = row_count + 1, value_count + len(record)
        if row_count * len(keys) > max(MAX_SPARSE_CELLS, MAX_CELLS_PER_VALUE * value_count):
            raise DataError(
                f"{template.source} has {len(keys):,} distinct keys in {row_count:,} records, with only "
                f"{value_count:,} values; the limit is {MAX_CELLS_PER_VALUE} cells per value. Use the same "
                "keys in every record."
            )
        columns = {}
        for column_name, key in zip(make_unique_names(keys), keys, strict=True):
            values = [record.get(key) for _, record in batch]
            columns[column_name] = pa.chunked_array([["" if cell is None else str(cell) for cell in values]])
            strings = (value for value in values if type(value) is str)
            numeric = map(str.strip, filter(is_decimal_literal, strings))
            context.state.numeric_strings.setdefault(column_name, set()).update(numeric)
        lines = np.array([line for line, _ in batch])
        notes = template.notes if row_count == len(batch) else []
        yield Table(template.source, columns, lines, unit="line" if is_lines else "record", notes=notes)
