"""Opens a file, standard input or DataFrame of any supported format as a table."""

import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from gatework.data.io.chunks import cast_iso_timestamps, concat_tables, split_table
from gatework.data.io.context import ReadContext
from gatework.data.io.dataframes import convert_dataframe
from gatework.data.io.date_format import apply_date_format
from gatework.data.io.delimited import iter_delimited_chunks
from gatework.data.io.files import detect_encoding, open_binary, peek_bytes
from gatework.data.io.json_reader import JSON_START, iter_json_chunks
from gatework.data.io.labelled_lines import detect_line_format
from gatework.data.io.markup import strip_markup
from gatework.data.io.parquet import iter_directory_chunks, iter_parquet_chunks
from gatework.data.io.workbook import iter_workbook_chunks
from gatework.data.options import DEFAULTS, ReadOptions
from gatework.data.tabular.schema import NO_HINTS, ParseState, ReadHints, TableSchema
from gatework.data.tabular.table import Table, normalize_column_name
from gatework.errors import DataError

Source = Any  # a path, "-", or a DataFrame

_MAX_BLOCK_CHARACTERS = 1 << 22


def is_table(data: Any) -> bool:
    """Whether `read_table` takes `data`: a path, a DataFrame or a dict of columns."""
    return isinstance(data, str | os.PathLike | dict) or hasattr(data, "columns")


def read_table(
    source: Source,
    options: ReadOptions = DEFAULTS,
    schema: TableSchema | None = None,
    *,
    hints: ReadHints = NO_HINTS,
    compact: bool = False,
) -> Table:
    """Read a path, "-" (standard input), or a pandas or Polars DataFrame into one table.

    `schema` is a run's. It decides what neither `options` nor the file itself determines.
    With `compact`, long columns of ISO 8601 times, step numbers and target values are not kept as text.
    """
    chunks = _iter_chunks(source, options, schema, hints, chunk_rows=None, compact=compact)
    with ThreadPoolExecutor(1) as pool:
        return concat_tables(list(pool.map(cast_iso_timestamps, chunks) if compact else chunks))


def iter_table_chunks(
    source: Source,
    options: ReadOptions = DEFAULTS,
    schema: TableSchema | None = None,
    *,
    hints: ReadHints = NO_HINTS,
    rows: int = 10_000,
) -> Iterator[Table]:
    """Yield tables of up to `rows` rows, in memory that does not grow with the file.

    Unlike `read_table`, it keeps a row of empty cells, so that predictions align with the input rows.
    """
    return _iter_chunks(source, options, schema, hints, rows)


def read_text(
    source: str | os.PathLike[str], encoding: str | None = None, prior_encoding: str | None = None
) -> str:
    """Read a plain text file, compressed or not, with "\\n" for every line ending."""
    with open_text_file(source, encoding, prior_encoding) as (text, _):
        return text.read()


@contextmanager
def open_text_file(
    source: str | os.PathLike[str], encoding: str | None = None, prior_encoding: str | None = None
) -> Iterator[tuple[io.TextIOWrapper, str]]:
    """Yield the text stream of a file, and its display name.

    The stream's `encoding` attribute is the resolved encoding, which a run passes back as `prior_encoding`.
    """
    with open_binary(source) as (stream, name):
        encoding = ReadOptions(encoding=encoding).encoding or detect_encoding(stream, prior_encoding)
        yield _TextView(stream, encoding), name


@contextmanager
def open_table_or_text(
    source: str | os.PathLike[str], encoding: str | None = None, prior_encoding: str | None = None
) -> Iterator[tuple[Table | io.TextIOWrapper, str]]:
    """Like `open_text_file`, but without markup. A workbook or a Parquet file is yielded as a table."""
    with open_binary(source) as (stream, name):
        context = ReadContext(DEFAULTS, TableSchema(), False, NO_HINTS, ParseState(), False, None)
        if chunks := _read_binary_chunks(stream, name, context):
            yield concat_tables(list(chunks)), name
            return
        encoding = ReadOptions(encoding=encoding).encoding or detect_encoding(stream, prior_encoding)
        if plain := strip_markup(_TextView(stream, encoding)):
            stream = io.BytesIO(plain.text.encode(encoding))
        yield _TextView(stream, encoding), name


def _iter_chunks(
    source: Source,
    options: ReadOptions,
    schema: TableSchema | None,
    hints: ReadHints,
    chunk_rows: int | None,
    compact: bool = False,
) -> Iterator[Table]:
    prior = schema or TableSchema()
    state = ParseState(TableSchema.from_options(prior.merge_markers(options)))
    is_path = isinstance(source, str | os.PathLike)
    is_csv = is_path and ".csv" in Path(os.fspath(source).lower()).suffixes
    has_date_format = bool(options.date_format or prior.date_format)
    context = ReadContext(
        options, prior, schema is not None, hints, state, is_csv, chunk_rows, compact and not has_date_format
    )
    if is_path:
        chunks = _iter_file_chunks(source, context)
    else:
        state.record(format="dataframe")
        chunks = split_table(convert_dataframe(source), chunk_rows)
    if has_date_format:
        chunks = apply_date_format(chunks, context)
    for chunk in chunks:
        state.record(separator=chunk.separator, header=chunk.has_header, column_names=tuple(chunk.names))
        state.numeric_strings |= chunk.state.numeric_strings
        yield replace(chunk, prior=prior, state=state)


def _iter_file_chunks(source: Source, context: ReadContext) -> Iterator[Table]:
    if source != "" and (directory := Path(source).expanduser()).is_dir():
        context.state.record(format="parquet")
        yield from iter_directory_chunks(directory, context.chunk_rows)
        return
    with open_binary(source) as (stream, name):
        yield from _read_binary_chunks(stream, name, context) or _iter_text_chunks(stream, name, context)


def _read_binary_chunks(stream: IO[bytes], name: str, context: ReadContext) -> Iterator[Table] | None:
    """Return None unless the magic bytes are those of a Parquet file or a workbook."""
    magic = peek_bytes(stream)
    if magic.startswith(b"PAR1"):
        context.state.record(format="parquet")
        return iter_parquet_chunks(stream, name, context.chunk_rows)
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return iter_workbook_chunks(stream, name, context)
    return None


class _TextView(io.TextIOWrapper):
    """The text of a binary stream, from after any byte-order mark. Closing it leaves the stream open."""

    def __init__(self, stream: IO[bytes], encoding: str, newline: str | None = None) -> None:
        stream.seek(0)
        super().__init__(stream, encoding=encoding, newline=newline)
        if self.read(1) != "\ufeff":
            self.seek(0)

    def close(self) -> None:
        pass


def _iter_text_chunks(stream: IO[bytes], name: str, context: ReadContext) -> Iterator[Table]:
    encoding = context.options.encoding or detect_encoding(stream, context.prior.encoding)
    context.state.record(encoding=encoding)
    notes = [] if normalize_column_name(encoding) in ("utf_8", "utf-8") else [f"decoded as {encoding}"]
    if plain := strip_markup(_TextView(stream, encoding)):
        stream, context = (
            io.BytesIO(plain.text.encode(encoding)),
            replace(context, first_line=plain.first_line),
        )
        notes += plain.notes
    open_stream = partial(_TextView, stream, encoding, newline="")
    prefix = open_stream().read(4096)
    if prefix.count("\0") > len(prefix) // 100:
        raise DataError(f"{name} is not a text table. If it is, specify `encoding`.")
    if line_format := detect_line_format(prefix):
        context.state.record(format=line_format[0])
        chunks = line_format[1](open_stream(), name, context.chunk_rows)
    elif JSON_START.match(prefix):
        context.state.record(format="json")
        chunks = iter_json_chunks(open_stream, name, context)
    else:
        context.state.record(format="delimited")
        block_size = min(_MAX_BLOCK_CHARACTERS, 32 * (context.chunk_rows or _MAX_BLOCK_CHARACTERS))
        chunks = iter_delimited_chunks(open_stream, name, context, block_size)
    for chunk in chunks:
        yield from split_table(replace(chunk, notes=[*notes, *chunk.notes]), context.chunk_rows)
        notes = []
