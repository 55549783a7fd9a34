"""Parses CSV, TSV and other delimited text into tables of strings."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gatework.data.io.blocks import READ_SIZE, Block, iter_blocks
from gatework.data.io.body import build_tables
from gatework.data.io.column_types import infer_column_types
from gatework.data.io.context import ReadContext
from gatework.data.io.first_row import is_common_name, is_list_header
from gatework.data.io.header import HEAD_ROWS, Header, Row, find_header
from gatework.data.io.markup import REMARK_START, RULE_START, is_remark, is_rule
from gatework.data.io.stacked_tables import read_stacked_tables
from gatework.data.tabular.table import Table, is_text, to_boolean_mask
from gatework.data.tabular.type_inference import CellType, infer_cell_type, infer_column_type
from gatework.errors import DataError

StreamFactory = Callable[[], io.TextIOWrapper]  # each call returns the text from its start

MAX_STACKED_BYTES = 1 << 22
_SEPARATORS = "\t;|,"
_HEAD_CHARACTERS = 1 << 20
_MAX_CELL_CHARACTERS = (1 << 31) - 1
_SPACED_NUMBER = re.compile(r"\s*-?\d{1,3}(\s\d{3})+([.,]\d+)?\s*")
_FALLBACK_CHUNK_ROWS = 10_000
_HEADER_SEARCH_LINES = 20
_ARROW_BLOCK_BYTES, _MIN_TYPED_BYTES = 1 << 20, 1 << 18
# A run of blank lines is one item, so that millions of them do not cost a row each.
_LINE = re.compile(r"[\r\n]+|[^\r\n]+(?:\r\n?|\n|\Z)")
_COMMA_NUMBER = re.compile(r"(\d+|\d{1,3}([.\s]\d{3})+)(,\d+)?|\d{1,3}(,\d{3})+(\.\d+)?|[\d.]*")
_YEAR_AFTER_COMMA = re.compile(r"\D*\d\d?\D*, (19|20)\d\d\b")


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True
    padded: bool = False  # spaces follow the separator

    def parse_lines(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(
            (line.strip() for line in lines) if self.separator == " " else lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded or self.separator == " ",
            strict=strict,
        )


def iter_delimited_chunks(
    open_stream: StreamFactory, source: str, context: ReadContext, block_size: int
) -> Iterator[Table]:
    """A table for each block of about `block_size` characters; at least one."""
    with _raise_field_size_limit():
        dialect = _find_dialect(open_stream, context)
        context.state.record(separator=dialect.separator)
        stacked_table = _read_stacked_tables(open_stream, dialect, source, context)
        head = list(islice(_iter_rows(_iter_lines(open_stream()), dialect, source), HEAD_ROWS))
    if stacked_table:
        yield stacked_table
        return
    header = find_header(head, source, context)
    template = Table(source, {}, np.empty(0), header.cells is not None, dialect.separator)
    line = next((line for line, _ in head if line >= header.first_line), 0)
    if not line:
        yield from build_tables([], header, template, block_size)
        return
    rows = [cells for number, cells in head if number >= line]
    types = infer_column_types(header.names, rows, context) if context.compact else {}
    with ThreadPoolExecutor(1) as pool:
        blocks, remainder = iter_blocks(open_stream(), line, block_size, pool), b""
        while block := remainder or next(blocks, b""):
            table = None
            if types and len(block) >= _MIN_TYPED_BYTES:
                table = _parse_with_arrow(block, line, dialect, header, template, types)
                types = types if table else {}  # the remaining blocks are not parsed twice
            if table := table or _parse_with_arrow(block, line, dialect, header, template, {}):
                tables, line, remainder = [table], line + len(table), b""
            else:
                tables, line, remainder = _parse_with_csv(block, blocks, line, dialect, header, template)
            yield from tables
            header = replace(header, notes=[])


def _read_stacked_tables(
    open_stream: StreamFactory, dialect: Dialect, source: str, context: ReadContext
) -> Table | None:
    """Only a small file with a blank line or a title between its rows is searched for several tables."""
    if dialect.separator == "\0" or context.hints.free_text:
        return None
    if open_stream().seek(0, io.SEEK_END) > MAX_STACKED_BYTES:
        return None
    text, separator = open_stream().read(), re.escape(dialect.separator)
    break_pattern = rf"\n(?:#|[^\n{separator}]*+[{separator} ]*+\r?\n)"
    if not re.search(break_pattern, text.strip()):
        return None
    rows = list(_iter_rows(_iter_lines(open_stream()), dialect, source))
    return read_stacked_tables(rows, Table(source, {}, np.empty(0), separator=dialect.separator), context)


def _parse_with_csv(
    block: Block, next_blocks: Iterator[Block], line: int, dialect: Dialect, header: Header, template: Table
) -> tuple[list[Table], int, bytes]:
    """The rows that start in `block`, the next line's number, and the remainder of the last block read.

    A quoted cell can continue into `next_blocks`.
    """
    text, position = str(block, "utf-8"), 0
    line_count, consumed_count = _count_lines(text), 0

    def supply_lines() -> Iterator[str]:
        nonlocal text, position, consumed_count
        for part in chain([text], (str(next_block, "utf-8") for next_block in next_blocks)):
            for match in _LINE.finditer(text := part):
                position, consumed_count = match.end(), consumed_count + _count_lines(match[0])
                yield match[0]

    rows = _iter_rows(supply_lines(), dialect, template.source, line)
    block_rows = iter(lambda: next(rows, None) if consumed_count < line_count else None, None)
    with _raise_field_size_limit():
        tables = list(build_tables(block_rows, header, template, _FALLBACK_CHUNK_ROWS))
    return tables, line + consumed_count, text[position:].encode()


def _iter_lines(text: IO[str]) -> Iterator[str]:
    while part := text.read(READ_SIZE) + text.readline():
        yield from _LINE.findall(part)


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n") + (text[-1] not in "\r\n")


@contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    """The csv module's field size limit is process-wide, so it is raised only during parsing."""
    previous_limit = csv.field_size_limit(_MAX_CELL_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _iter_rows(stream: Iterable[str], dialect: Dialect, source: str, line: int = 1) -> Iterator[Row]:
    record: list[str] = []

    def record_lines() -> Iterator[str]:
        for text in stream:
            record.append(text)
            yield text

    for cells in dialect.parse_lines(record_lines()):
        if len(record) > 1:
            try:
                next(dialect.parse_lines(record, strict=True))
            except csv.Error:
                raise DataError(
                    f"{source}, line {line} opens a quotation mark that is never properly closed: "
                    f"{record[0].strip()[:80]!r}. Close it or remove it."
                ) from None
        yield line, cells
        line += sum(map(_count_lines, record))
        record.clear()


def _find_dialect(open_stream: StreamFactory, context: ReadContext) -> Dialect:
    stream = open_stream()
    lines = stream.readlines(READ_SIZE)
    lines = (lines + stream.readlines(_HEAD_CHARACTERS) if len(lines) < 4 * HEAD_ROWS else lines)[
        : 4 * HEAD_ROWS
    ]
    nonempty = [line for line in lines if line.strip()]
    separator = context.options.separator or _resolve_separator(nonempty, context)
    dialect = Dialect(separator, padded=_is_padded(separator, lines))
    if separator == "\0" and nonempty and not context.is_csv:
        # Only a header shows that a single column was written as CSV, and not as plain lines.
        header = context.options.header
        if header is None:
            header = is_list_header(nonempty[0].strip().strip('"'), len(nonempty), context)
        if not header and (context.hints.allow_lines or any(line.count('"') % 2 for line in nonempty)):
            return replace(dialect, quoted=False)
    if separator in "\t\0" and not _quotes_enclose_cells(open_stream, dialect):
        return replace(dialect, quoted=False)
    return dialect


def _is_padded(separator: str, lines: list[str]) -> bool:
    text = "".join(lines)
    return 0 < text.count(separator) == text.count(separator + " ")


def _resolve_separator(lines: list[str], context: ReadContext) -> str:
    """Known or common column names prove a separator. The run's separator decides between plausible ones."""
    prior = context.prior
    for separator in _SEPARATORS:
        for cells in Dialect(separator, padded=True).parse_lines(lines[:_HEADER_SEARCH_LINES]):
            if len(cells) > 1 and (context.count_known_names(cells) > 1 or all(map(is_common_name, cells))):
                return separator
    if prior.separator == "\0" and all(map(_is_single_number, lines[bool(prior.header) :])):
        return "\0"
    separator = _find_separator(lines, prior.separator)
    if not context.hints.allow_lines or separator in "\t\0":
        return separator
    rows = list(Dialect(separator, padded=True).parse_lines(lines[:HEAD_ROWS]))
    if (prior.header, prior.separator, {len(prior.column_names)}) == (False, separator, set(map(len, rows))):
        return separator
    has_known_names = any(context.count_known_names(row) for row in rows[:_HEADER_SEARCH_LINES] if row[1:])
    has_common_names = len(rows[0]) > 1 and any(map(is_common_name, rows[0]))
    is_prose = context.has_prior and prior.separator != separator and _is_padded(separator, lines)
    is_csv_table = context.is_csv and not is_prose and not context.count_known_names(lines[:1])
    return separator if separator != " " and (has_known_names or has_common_names or is_csv_table) else "\0"


def _find_separator(lines: list[str], prior: str | None) -> str:
    """The separator that gives the most consistent width and the most typed cells; NUL for none."""
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        return declared[1]
    if len(lines) > 1:
        first_type = infer_cell_type(lines[0])
        has_name = "," not in lines[0] and first_type is CellType.TEXT
        has_number = first_type is CellType.NUMBER and not all("," in line for line in lines)
        if (has_name or has_number) and all(map(_is_single_number, lines[1:])):
            return "\0"
    scores = {separator: _score_dialect(lines, separator) for separator in _SEPARATORS}
    scores["\t"] = max(scores["\t"], _score_dialect(lines, "\t", quoted=False))
    best = max(scores, key=lambda separator: scores[separator] * (1.1 if separator == prior else 1))
    if scores[best] > 0:
        return "\0" if best in ",;" and _is_punctuation(best, lines) else best
    tail = [line for line in lines[len(lines) // 2 :][:40] if not _SPACED_NUMBER.fullmatch(line)]
    rows = [line.split()[1:20] for line in tail]
    aligned_count = sum(bool(cells) and CellType.TEXT not in map(infer_cell_type, cells) for cells in rows)
    return " " if aligned_count > 0.8 * min(len(lines) - len(lines) // 2, 40) else "\0"


def _is_single_number(line: str) -> bool:
    digits = re.sub(r"^[^\d,]+|[^\d,]+$", "", line)
    is_numeric = infer_cell_type(line) in (CellType.NUMBER, CellType.EMPTY)
    return is_numeric and bool(_COMMA_NUMBER.fullmatch(digits))


def _is_punctuation(separator: str, lines: list[str]) -> bool:
    """Whether `separator` is punctuation inside a single column: `Smith, John` or `Jan 5, 2020`."""
    first, *others = rows = list(Dialect(separator).parse_lines(lines))
    split = [cells for cells in rows if len(cells) > 1]
    has_name = len(first) == 1
    is_date = (infer_cell_type(line) is CellType.DATE and _YEAR_AFTER_COMMA.match(line) for line in lines[1:])
    if has_name and all(is_date):
        return True
    for first_cell, *cells in zip(*split, strict=False):
        has_labels = 1 < len(set(cells)) <= len(cells) / 2 and all(len(cell.split()) == 1 for cell in cells)
        is_label_column = has_labels and not (has_name and first_cell in cells)
        if is_label_column or infer_column_type(cells) is not CellType.TEXT:
            return False
    trailing_cells = [cell for cells in others for cell in cells[1:]]
    is_spaced = sum(cell.startswith(" ") for cell in trailing_cells) > 0.8 * len(trailing_cells)
    is_prose = bool(split) and len(" ".join(split[0]).split()) > 2 * len(split[0])
    return (is_spaced or is_prose) if has_name else (is_spaced and is_prose and '"' not in lines[0])


def _score_dialect(lines: list[str], separator: str, quoted: bool = True) -> float:
    if separator not in "".join(lines):
        return 0
    rows = list(Dialect(separator, quoted, padded=True).parse_lines(lines))
    tail = rows[len(rows) // 2 :]
    width, count = Counter(map(len, tail)).most_common(1)[0]
    split_fraction = sum(len(cells) > 1 for cells in tail) / len(tail)
    max_count = max(sum(bool(cell.strip()) for cell in cells[:50]) for cells in rows)
    if split_fraction < 0.5 or (max_count < 2 and width < 2):
        return 0
    cells = [cell for row in tail[:: len(tail) // 30 + 1] for cell in row[:12] if cell.strip()]
    typed_fraction = sum(infer_cell_type(cell) is not CellType.TEXT for cell in cells) / max(len(cells), 1)
    consistency = count / len(tail)
    if len(rows[0]) == 1 and typed_fraction < 0.2 and (consistency < 0.9 or len(rows) < 8):
        return 0  # one column of sentences
    return (consistency + typed_fraction / 2 + (len(rows[0]) == width) / 10) * (1 if max_count > 1 else 0.1)


def _quotes_enclose_cells(open_stream: StreamFactory, dialect: Dialect) -> bool:
    """Many TSV files never quote, so that a quotation mark in them is only text."""
    stream = open_stream()
    if not any('"' in block for block in iter(lambda: stream.read(1 << 20), "")):
        return True
    try:
        record_count = sum(1 for cells in dialect.parse_lines(open_stream(), strict=True) if cells)
    except csv.Error:
        return False
    widths = Counter(line.count(dialect.separator) for line in open_stream() if line.strip("\r\n"))
    return record_count == widths.total() or len(widths) > 1 or dialect.separator == "\0"


def _parse_with_arrow(
    block: Block, line: int, dialect: Dialect, header: Header, template: Table, types: dict[str, pa.DataType]
) -> Table | None:
    """Parse with Arrow if every line of `block` is one complete data row; otherwise return None."""
    line_count = np.count_nonzero(np.frombuffer(block, np.uint8)[:-1] == ord("\n")) + 1
    is_mostly_blank = 2 * line_count > len(block)
    if is_mostly_blank or dialect.padded or dialect.separator == " ":
        return None
    tail = bytes(block[-READ_SIZE:])
    tail = tail if b"\n" in tail[:-1] else bytes(block)
    last_line = tail[tail.rfind(b"\n", 0, -1) + 1 :].decode()
    if last_line.isspace() or (dialect.quoted and last_line.count('"') % 2):
        return None
    column_types = dict.fromkeys(header.names, pa.string()) | types
    try:
        body = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=header.names, block_size=_ARROW_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator.replace("\0", "\x1f"),
                quote_char=dialect.quoted and '"',
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=column_types, null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    if body.num_rows != line_count or _has_skipped_row(body, header):
        return None
    columns = dict(zip(header.names, body.columns, strict=True))
    lines = np.arange(line, line + line_count, dtype=np.uint32)
    return replace(template, columns=columns, lines=lines, notes=header.notes)


def _has_skipped_row(body: pa.Table, header: Header) -> bool:
    """Whether any row is empty, is a rule or a remark, or repeats the header."""
    if any(not is_text(column) and not column.null_count for column in body.itercolumns()):
        return False
    empty_masks = (
        to_boolean_mask(pc.equal(c, "") if is_text(c) else c.is_null()) for c in body.itercolumns()
    )
    if all(mask.any() for mask in accumulate(empty_masks, np.logical_and)):
        return True
    if not all(map(is_text, body.itercolumns())):
        return False  # a header would not have been converted
    is_candidate = pc.is_in(body.column(0), pa.array(header.cells or [], pa.string()))
    is_candidate = pc.or_(
        is_candidate, pc.match_substring_regex(body.column(0), f"{RULE_START}|{REMARK_START}")
    )
    rows = body.filter(is_candidate).to_pylist() if pc.any(is_candidate).as_py() else []
    cells = (list(row.values()) for row in rows)
    return any(
        header.is_repeated_by(row) or is_rule(row, len(row)) or is_remark(row, len(row)) for row in cells
    )
