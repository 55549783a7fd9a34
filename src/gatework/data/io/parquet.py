"""Reads a Parquet file, or a directory of them with Hive partitions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from gatework.data.io.dataframes import convert_arrow_table, convert_dataframe
from gatework.data.io.files import MAX_BYTES, check_size
from gatework.data.tabular.table import Table
from gatework.errors import DataError

MAX_CELLS = 1 << 30


def iter_parquet_chunks(stream: IO[bytes], name: str, chunk_rows: int | None) -> Iterator[Table]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream)
    is_chunked = _count_cells([file.metadata], name) and chunk_rows
    return _convert_batches(
        map(pa.table, file.iter_batches(chunk_rows)) if is_chunked else [file.read()], name
    )


def iter_directory_chunks(directory: Path, chunk_rows: int | None) -> Iterator[Table]:
    """Files whose names start with `_` or `.` are ignored, and `key=value` directories become columns."""
    from pyarrow import dataset

    name = directory.resolve().name
    try:
        files = dataset.dataset(directory, format="parquet", partitioning="hive")
        fragments = list(files.get_fragments())
        if not _count_cells([fragment.metadata for fragment in fragments], name):
            raise DataError(f"{name} is a directory without Parquet data. Pass a file.")
        # By default the first file's schema applies, and columns that only later files have are lost.
        schemas = [files.schema, *(fragment.physical_schema for fragment in fragments)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        # Partition values stay text, so that the ids 007 and 7 differ.
        keys = [key for key in files.partitioning.schema.names if key not in schemas[1].names]
        key_schema = pa.schema([(key, pa.string()) for key in keys])
        schema = pa.schema([*key_schema, *(f for f in schema if f.name not in keys)], schema.metadata)
        files = dataset.dataset(
            directory, schema, "parquet", partitioning=dataset.HivePartitioning(key_schema)
        )
        batches = map(pa.table, files.to_batches(batch_size=chunk_rows)) if chunk_rows else [files.to_table()]
        yield from _convert_batches(batches, name)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{name} is a directory, and cannot be read as a Parquet dataset: {error}") from None


def _count_cells(files: list[Any], name: str) -> int:
    """The number of cells, from the metadata of `files`; an error if they exceed the limits."""
    groups = (file.row_group(index) for file in files for index in range(file.num_row_groups))
    check_size(sum(group.total_byte_size for group in groups), MAX_BYTES, name)
    if (cell_count := sum(file.num_rows * file.num_columns for file in files)) > MAX_CELLS:
        raise DataError(f"{name} has {cell_count:,} cells; the limit is {MAX_CELLS:,}. Split it.")
    return int(cell_count)


def _convert_batches(batches: Iterable[pa.Table], name: str) -> Iterator[Table]:
    row = 1
    for batch in batches:
        # pandas metadata distinguishes the index and period columns from ordinary columns.
        frame = batch.to_pandas(split_blocks=True) if batch.schema.pandas_metadata else None
        table = convert_arrow_table(batch, name) if frame is None else convert_dataframe(frame)
        yield replace(table, source=name, lines=table.lines + row)
        row += len(table)
