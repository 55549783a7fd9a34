"""Reads tables with a row per token or per sentence, and detects every format that is not CoNLL's."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np

from gatework.data import Table
from gatework.data.io.markup import is_remark, is_rule
from gatework.data.io.readers import open_table_or_text
from gatework.data.tabular.table import canonicalize_id, format_list
from gatework.data.text.conll import MAX_SENTENCE_LENGTH, TAG_NAME, TOKEN_NAME, is_span_header
from gatework.errors import DataError
from gatework.tasks.tagging.positions import argsort_positions, find_position_column
from gatework.tasks.tagging.records import TEXT_NAME, Record, RecordReader, replace_cell

DOCUMENT_NAME = re.compile(r"doc(ument)?[ _-]?(id|#|no|number|idx|index)?")
_SENTENCE_NAME = re.compile(r"sent(ence)?[ _-]?(id|#|no\.?|num(ber)?|idx|index)?")
_EXAMPLE_ID_NAME = re.compile(r"((example|message|review|text|tweet|utterance)[ _-]?)?id")
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")
_QUOTED = re.compile(r'"(?:[^"]|"")+"')
_MIN_UNSORTED_FRACTION, _MIN_UNSORTED_RUNS = 0.7, 20
_MIN_REGULAR_FRACTION, _MAX_TITLE_ROWS = 0.9, 10


@contextmanager
def open_lines(
    path: Any, encoding: str | None, prior_encoding: str | None
) -> Iterator[tuple[io.TextIOWrapper, str]]:
    """Yield a file's text and its display name. A workbook or a Parquet file is converted to CSV."""
    with open_table_or_text(path, encoding, prior_encoding) as (content, source):
        yield _convert_to_csv(content) if isinstance(content, Table) else content, source


def _convert_to_csv(table: Table) -> io.TextIOWrapper:
    lines, previous_number = [_join_cells(table.names, ",")] * table.has_header, np.inf
    for number, *cells in zip(table.lines, *map(table.get_texts, table.names), strict=True):
        # An empty row, which the table omits, ends a sentence.
        lines.append("\n" * bool(number > previous_number + 1) + _join_cells(cells, ","))
        previous_number = number
    return io.TextIOWrapper(io.BytesIO("".join(lines).encode()), "utf-8")


def read_records(reader: RecordReader, head: list[str], lines: Iterable[str]) -> Iterator[Record] | None:
    """Return None, without reading `lines`, for a file of columns or of running text."""
    if reader.options.format == "text" or not any(map(str.strip, head)):
        return None
    return reader.read_json(head, lines) or reader.read_inline(head, lines) or _read_csv(reader, head, lines)


def _read_csv(reader: RecordReader, head: list[str], lines: Iterable[str]) -> Iterator[Record] | None:
    # Title rows above the header become blank lines, which keeps the line numbers.
    title_count = next((index for index, line in enumerate(head[:_MAX_TITLE_ROWS]) if _is_header(line)), 0)
    has_title = any(line.strip() and not line.startswith(("#", "-DOCSTART-")) for line in head[:title_count])
    head = ["\n"] * title_count + head[title_count:]
    texts = [line for line in head if line.strip()]
    delimiter = "\t" if "\t" in texts[0].strip() else max(",;|", key=texts[0].count)
    first, *rows = (_split_line(line, delimiter) for line in texts)
    rows = [row for row in rows if not _is_markup(row, len(first))]
    names = [name.strip().lower() for name in first]
    regular = [row for row in rows if len(row) == len(first) and any(row)]
    if len(first) < 2 or not regular or texts[0].startswith("# "):
        return None
    selected = {str(value).lower() for value in (reader.options.token, reader.options.tag) if value}
    selected = {name for name in selected if not name.isdecimal()} | {reader.get_trained_names()[0]}
    has_tag_name = any(map(TAG_NAME.fullmatch, names))
    is_regular = len(regular) >= _MIN_REGULAR_FRACTION * sum(map(any, rows))
    allows_text = has_tag_name or (bool(reader.tokenize) and is_regular and delimiter != "\t")
    word_indices = [
        index
        for index, name in enumerate(names)
        if TOKEN_NAME.fullmatch(name) or name in selected or (allows_text and TEXT_NAME.fullmatch(name))
    ]
    columns = list(zip(*regular, strict=True))
    has_sentences = word_indices and all(_holds_sentences(columns[index]) for index in word_indices)
    if has_sentences and (has_tag_name or delimiter != "\t"):
        return _read_sentence_rows(reader, chain(head, lines), delimiter, len(first))
    if delimiter == "\t":
        # The CoNLL reader has no titles or quotes, and takes ids only from the first columns.
        id_index = next((index for index, name in enumerate(names) if _SENTENCE_NAME.fullmatch(name)), None)
        has_named_id = id_index is not None and not 0 < id_index < min(word_indices, default=0)
        has_named_id |= any(map(_EXAMPLE_ID_NAME.fullmatch, names[min(word_indices, default=0) + 1 :]))
        # Nor does it sort by position.
        ids = [index for index in range(min(word_indices, default=0)) if _is_id_column(columns[index])]
        position = find_position_column(names, columns, ids, [*range(len(names))])
        is_unsorted = position is not None and not _is_position_column(columns[position])
        is_spreadsheet = is_unsorted or has_title or has_named_id or texts[0].startswith(('"', "\t"))
        has_comments = len(regular) < sum(map(any, rows))
        is_table = bool(word_indices) and (_is_sparse(columns[0]) or (is_spreadsheet and not has_comments))
    elif word_indices:  # running text can start with "Words, ..."
        is_table = is_regular or not reader.tokenize
    else:
        is_table = is_regular and not any(_holds_sentences(c) and not _is_id_column(c) for c in columns)
        is_table &= not reader.tokenize or bool(reader.prior and reader.prior.are_tags(columns[-1]))
    if not is_table:
        return None
    has_header = bool(word_indices) or (has_tag_name and first[-1] not in columns[-1])
    has_header |= columns[0][0].isdecimal() and len(first) > 2 and not first[0].isdecimal()
    has_header |= is_span_header(first[-1], columns[-1])
    if not has_header:
        columns = list(zip(first, *regular, strict=True))
        names = [str(index + 1) for index in range(len(first))]
    if not word_indices:
        is_id = [_is_id_column(column) or all(map(str.isdecimal, column)) for column in columns[:-2]]
        names[[*is_id, False].index(False)] = "token"
    return _read_token_rows(reader, chain(head, lines), delimiter, names, has_header, columns)


def _is_markup(row: Sequence[str], width: int) -> bool:
    """An ellipsis is also a token, whose tag may be itself or empty."""
    is_token = len(row) == width and len(row[0].split()) < 2 and (width < 3 or not all(row))
    return is_rule(row, width) or (not is_token and is_remark(row, width))


def _is_header(line: str) -> bool:
    names = [name.strip(' "\n') for name in re.split("[,;|\t]", line[:1000].lower())]
    return any(map(TOKEN_NAME.fullmatch, names)) and any(map(TAG_NAME.fullmatch, names))


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line.removesuffix("\n")
    if delimiter != "\t":
        with suppress(csv.Error):  # raised for a quotation mark that is an unquoted token
            return next(csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True))
    cells = line.split(delimiter)
    return (
        [c[1:-1].replace('""', '"') if _QUOTED.fullmatch(c) else c for c in cells] if '"' in line else cells
    )


def _holds_sentences(cells: Sequence[str]) -> bool:
    return 2 * sum(" " in cell.strip() or cell.startswith(("['", '["')) for cell in cells) > len(cells)


def _is_sparse(cells: Sequence[str]) -> bool:
    return bool(cells[0].strip()) and 2 * sum(not cell.strip() for cell in cells) >= len(cells)


def _is_id_column(cells: Sequence[str]) -> bool:
    """Whether each value fills one run of rows, or marks the first row of one."""
    runs = [cell for cell, _ in groupby(filter(None, map(canonicalize_id, cells)))]
    return _is_sparse(cells) or 0 < len(runs) == len(set(runs)) <= len(cells) / 2


def _is_position_column(cells: Sequence[str]) -> bool:
    cells = list(map(canonicalize_id, cells))
    if not all(cell.isdecimal() and len(cell) < 10 for cell in cells) or cells[0] not in ("0", "1"):
        return False
    steps = [int(cell) - int(previous) for previous, cell in pairwise(cells) if cell != cells[0]]
    return set(steps) == {1} and 2 * len(steps) >= len(cells)


def _check_row_order(cells: Sequence[str], name: str, source: str) -> None:
    """Raise if the sentence ids recur in runs of about one row, as in a sheet that is sorted by word."""
    runs = [cell for cell, _ in groupby(cells)]
    if all(cells) and len(runs) > max(
        _MIN_UNSORTED_FRACTION * len(cells), len(set(runs)), _MIN_UNSORTED_RUNS
    ):
        raise DataError(
            f"The sentences of {source} are interleaved: column {name!r} starts with {format_list(cells)}. "
            "Sort the rows by sentence, with each one's tokens in order."
        )


def _read_token_rows(
    reader: RecordReader,
    lines: Iterable[str],
    delimiter: str,
    names: list[str],
    has_header: bool,
    columns: Sequence[Sequence[str]],
) -> Iterator[Record]:
    """A sentence ends where an id changes or positions restart, or without sentence ids at an empty row."""
    is_named_id = [bool(_SENTENCE_NAME.fullmatch(name) or DOCUMENT_NAME.fullmatch(name)) for name in names]
    samples = [() if is_id else column for is_id, column in zip(is_named_id, columns, strict=True)]
    token, tag = reader.select_fields(names, samples)
    if not any(columns[token]):
        raise DataError(
            f"{reader.source} has no tokens in column {names[token]!r}. Select them with `token`."
        )
    others = [index for index in range(len(names)) if index not in (token, tag)]
    candidates = [i for i in others if i < token or _EXAMPLE_ID_NAME.fullmatch(names[i])]
    ids = [i for i in others if is_named_id[i] or (i in candidates and _is_id_column(columns[i]))]
    for index in filter(lambda i: _SENTENCE_NAME.fullmatch(names[i]), ids):
        _check_row_order(columns[index], names[index], reader.source)
    sparse_ids = [index for index in ids if _is_sparse(columns[index])]
    order_index = find_position_column(names, columns, ids, [i for i in others if i not in ids])
    candidates = [index for index in others if index < token or index == order_index]
    positions = [index for index in candidates if _is_position_column(columns[index])]
    tag_name = [*names, reader.get_trained_names()[1]][tag]
    has_sentence_ids = any(_SENTENCE_NAME.fullmatch(names[index]) and columns[index][0] for index in ids)
    fields: dict[str, str] = {}

    def make_record(rows: list[list[str]], prefixes: list[str]) -> Record:
        """`prefixes` has the header or blank lines above each row, and a last entry for those below."""
        order = [*range(len(rows))]
        if order_index is not None:
            order = argsort_positions([row[order_index] for row in rows], names[order_index], reader.source)

        def format_with_tags(tags: Sequence[str]) -> str:
            pairs = sorted(zip(order, tags, strict=True))
            tagged = (replace_cell(rows[index], tag, value) for index, value in pairs)
            return "".join(map(str.__add__, prefixes, [*(_join_cells(row, delimiter) for row in tagged), ""]))

        if rows:  # an empty cell continues the value above it
            fields.update({names[index]: rows[0][index] for index in others if rows[0][index].strip()})
            fields.update({str(index + 1): fields.get(names[index], "") for index in others})
        words, tags = ([[*rows[i], ""][index] for i in order] for index in (token, tag))
        words = [word.strip() or word for word in words]  # A token can be a space.
        return Record(words, tags, dict(fields), (names[token], tag_name), format_with_tags)

    prefixes, rows, current_ids = [""], list[list[str]](), dict[int, str]()
    header, get_id = None, lru_cache(canonicalize_id)
    for line_number, line in enumerate(lines, 1):
        row = _split_line(line, delimiter)
        if len(row) == len(names) + 1 and row[token : token + 2] == ["", ""]:
            row[token : token + 2] = [delimiter]  # an unquoted delimiter as a token
        is_blank = not any(map(str.strip, row)) or _is_markup(row, len(names))
        if not is_blank and len(row) != len(names):
            raise DataError(
                f"{reader.source}, line {line_number} has {len(row)} fields, but {len(names)} are expected: "
                f"{line.strip()[:80]!r}. Quote each token that contains {delimiter!r}."
            )
        if has_header and not is_blank:
            prefixes, has_header = [_join_cells(row + [tag_name] * (tag == len(row)), delimiter)], False
            header = row
            continue
        if is_blank:
            prefixes[-1] += line
            continue
        if row == header:
            prefixes[-1] += line
            continue
        marks = {index: get_id(row[index]) for index in ids if row[index].strip()}
        is_start = bool(prefixes[-1]) and not has_sentence_ids
        for index in positions:
            if (first_position := get_id(columns[index][0])) == get_id(row[index]):
                # Among unsorted rows, the first position may come anywhere in a sentence.
                is_start |= not has_sentence_ids or any(get_id(r[index]) == first_position for r in rows)
        is_start |= any(index in sparse_ids or current_ids.get(index) != marks[index] for index in marks)
        current_ids |= marks
        if rows and (is_start or len(rows) >= MAX_SENTENCE_LENGTH):
            yield make_record(rows, prefixes)
            rows, prefixes = [], [""]
        rows.append(row)
        prefixes.append("")
    yield make_record(rows, prefixes)


def _read_sentence_rows(
    reader: RecordReader, lines: Iterable[str], delimiter: str, width: int
) -> Iterator[Record]:
    table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = (row for row in table if any(row) and not _is_markup(row, width))
    header, written_names = next(rows), list[str]()

    def iter_fields() -> Iterator[tuple[str, dict[str, Any]]]:
        try:
            for row in rows:
                if len(row) != len(header):
                    raise csv.Error(f"it has {len(row)} fields, but the header has {len(header)}")
                yield f"line {table.line_num}", dict(zip(header, map(_parse_cell, row), strict=True))
        except csv.Error as error:
            raise DataError(f"{reader.source}, line {table.line_num} is not valid CSV: {error}.") from None

    def serialize(row: dict[str, Any]) -> str:
        text = "" if written_names else _join_cells(list(row), delimiter)
        written_names[:] = written_names or row
        values = (row.get(name, "") for name in written_names)
        to_json = partial(json.dumps, ensure_ascii=False)
        return text + _join_cells([v if isinstance(v, str) else to_json(v) for v in values], delimiter)

    return reader.iter_records(iter_fields(), serialize)


def _parse_cell(cell: str) -> Any:
    """Return the list in a cell as JSON, Python or NumPy prints it. Any other cell is a string."""
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return list(map(ast.literal_eval, _LIST_ITEM.findall(cell[1:-1])))
    return cell


def _join_cells(cells: Sequence[str], delimiter: str) -> str:
    if delimiter == "\t":
        return "\t".join(cells) + "\n"
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerow(cells)
    return buffer.getvalue()
