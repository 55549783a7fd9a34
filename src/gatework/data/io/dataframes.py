"""Converts typed data to tables: DataFrames, arrays and Arrow tables."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gatework.data.tabular.table import Table, format_cells, is_text, make_unique_names
from gatework.data.tabular.type_inference import is_decimal_literal
from gatework.errors import DataError


def convert_dataframe(frame: Any) -> Table:
    import pandas as pd

    polars = sys.modules.get("polars")
    if polars and isinstance(frame, polars.DataFrame | polars.Series | polars.LazyFrame):
        frame = frame.to_frame() if isinstance(frame, polars.Series) else frame.lazy().collect()
        return convert_arrow_table(frame.to_arrow(), "the DataFrame")
    if isinstance(frame, pa.Table):
        return convert_arrow_table(frame, "the table")
    if not isinstance(frame, pd.DataFrame | pd.Series | np.ndarray | list | tuple | dict):
        raise DataError(f"Cannot read a {type(frame).__name__}. Pass a path, a DataFrame or an array.")
    try:
        if isinstance(frame, pd.Series):
            frame = frame.to_frame("value" if frame.name is None else frame.name)
        elif isinstance(frame, np.ndarray | list | tuple) and not any(isinstance(x, dict) for x in frame[:1]):
            frame = pd.DataFrame({"value": frame} if np.ndim(frame) == 1 else frame)
        frame = pd.DataFrame(frame)
    except ValueError as error:
        raise DataError(f"The data do not form a table: {error}") from None
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
    columns = [column for _, column in frame.items()]
    if frame.shape[1] == 1 and _is_year_index(frame.index):
        frame = frame.rename_axis("year")
    for level in reversed(range(frame.index.nlevels)):
        index = frame.index.get_level_values(level)
        # Unnamed integers are row labels remaining from filtering or sorting, not times.
        if (index.name is not None or index.dtype.kind not in "iu") and str(index.name) not in names:
            names.insert(0, "index" if index.name is None else str(index.name))
            columns.insert(0, index.to_series())
    table = convert_arrow_table(pa.table(list(map(_convert_to_arrow, columns)), names), "the DataFrame")
    for name, column in zip(make_unique_names(names), columns, strict=True):
        is_mixed = column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed")
        if is_mixed and name in table.columns and is_text(table.columns[name]):
            strings = (cell.strip() for cell in column if isinstance(cell, str))
            table.state.numeric_strings[name] = set(filter(is_decimal_literal, strings))
    return table


def _is_year_index(index: Any) -> bool:
    is_labelled = index.name is None and index.dtype.kind in "iu" and getattr(index, "step", None) != 1
    return bool(is_labelled and index.is_unique and index.min() >= 1800 and index.max() < 2100)


def _convert_to_arrow(column: Any) -> pa.Array:
    if str(column.dtype).startswith("period"):
        column = column.dt.to_timestamp()
    elif str(column.dtype).startswith("Sparse"):
        column = column.sparse.to_dense()
    # Arrow stores an interval as a struct, whose text differs from the "(0, 1]" that pandas writes to CSV.
    if str(getattr(column.dtype, "categories", column).dtype).startswith("interval"):
        column = column.map(str, na_action="ignore")
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):  # cells of several types
        return pa.array(column, from_pandas=True)
    cells = zip(column, column.isna(), strict=True)
    texts = pa.array([None if na else str(cell).encode(errors="replace") for cell, na in cells], pa.string())
    return texts.dictionary_encode() if column.dtype == "category" else texts


def convert_arrow_table(table: pa.Table, source: str) -> Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    names = make_unique_names(table.column_names)
    columns = dict(zip(names, map(_decode_column, table.columns), strict=True))
    types = zip(columns, table.schema.types, strict=True)
    categorical = frozenset(name for name, data_type in types if pa.types.is_dictionary(data_type))
    return Table(source, columns, np.arange(table.num_rows), unit="row", categorical=categorical)


def _decode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        chunks = [_decode_column(pa.chunked_array([c.dictionary])).take(c.indices) for c in column.chunks]
        arrays = [array for chunk in chunks for array in chunk.chunks]
        return pa.chunked_array(arrays or [pa.array([], pa.string())])
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    if pa.types.is_run_end_encoded(column.type):
        return _decode_column(pc.run_end_decode(column))
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
        is_nan = pc.is_nan(column)
        return pc.if_else(is_nan, None, column) if pc.any(is_nan).as_py() else column
    try:
        column.slice(0, 1).filter([True] * min(len(column), 1))
    except pa.ArrowNotImplementedError:  # Arrow cannot select rows of view types
        return format_cells(column)
    return column
