"""Parses the label cells of multi-label data: bracketed lists, delimited lists and indicator matrices."""

import json
import re
from ast import literal_eval
from collections import Counter
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from gatework.data import Table
from gatework.errors import DataError
from gatework.tasks.classification.labels import (
    canonicalize_label,
    get_label_texts,
    is_missing,
    make_label_table,
    normalize_label,
    unwrap_scalar,
)

# These delimit labels wherever `multi_label=True` finds one. The weak ones also occur inside labels.
_STRONG_SEPARATORS = ("|", ";", "\n", "\t", "；", ",", "，", "、", "#")
_WEAK_SEPARATORS = ("+", "/", "&", " and ", "·", " ")
_NUMBER = re.compile(r"\d+([,/]\d+|([, ]\d{3})+)")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_ITEM = re.compile(rf"{_QUOTED.pattern}|[^,\s][^,]*")
_MAPPING_ITEM = re.compile(rf"({_QUOTED.pattern})\s*:\s*([^,}}]*)")
_ANGLE_LIST = re.compile(r"(<[^<>]+>)+")  # as in Stack Exchange's exports
_INDICATORS = dict.fromkeys(("0", "false", "no", "n"), False)
_INDICATORS |= dict.fromkeys(("1", "true", "yes", "y", "x"), True)
_MAX_REPEATING_FRACTION = 0.2


def format_label_list(labels: Iterable[str], separator: str | None = None) -> str:
    """Return a cell that `parse_label_list` reads back: delimited, or without `separator` a JSON list."""
    return separator.join(labels) if separator else json.dumps(list(labels), ensure_ascii=False)


def parse_label_list(cell: str, separator: str | None) -> list[str]:
    """Return the distinct labels of a cell, which is bracketed, delimited or a single label."""
    return list(dict.fromkeys(_split_cell(cell, separator)))


def _split_cell(cell: str, separator: str | None) -> list[str]:
    if cell == "set()":
        return []
    if cell[:1] == "{" and _MAPPING_ITEM.match(cell, 1):
        items = _parse_indicator_mapping(cell)
    elif _is_bracketed(cell):
        items = list(map(_unquote, _ITEM.findall(cell[1:-1])))
    elif separator:
        items = cell.split(separator)
    else:
        items = cell[1:-1].split("><") if _ANGLE_LIST.fullmatch(cell) else [cell]
    return list(filter(None, map(normalize_label, items)))


def _parse_indicator_mapping(cell: str) -> list[str]:
    """Return the keys whose value is 1 or true, as in spaCy's `cats`."""
    is_set = {key: _INDICATORS.get(canonicalize_label(value)) for key, value in _MAPPING_ITEM.findall(cell)}
    if None in is_set.values():
        raise DataError(f"The labels {cell[:80]!r} are a mapping, whose values must be 1 or 0.")
    return [_unquote(key) for key, value in is_set.items() if value]


def _is_bracketed(cell: str) -> bool:
    is_tuple = cell[:2] in ("()", "('") and cell[-1] == ")"
    return is_tuple or cell[:1] + cell[-1:] in ("[]", "{}")


def _unquote(item: str) -> str:
    if not _QUOTED.fullmatch(item):
        return "" if item.strip() in ("None", "null") else item
    try:
        return json.loads(item) if item[0] == '"' else literal_eval(item)
    except (ValueError, SyntaxError):  # a backslash that starts no escape sequence
        return item[1:-1]


def has_list_cells(cells: Collection[str]) -> bool:
    """Whether the cells are lists as JSON, Python or SQL writes them. A few "[deleted]" are a class."""
    bracketed = [cell[1:-1].strip() for cell in cells if _is_bracketed(cell)]
    if any(map(_QUOTED.match, bracketed)) or any("><" in c and _ANGLE_LIST.fullmatch(c) for c in cells):
        return True
    is_numeric = all(re.fullmatch(r"[-\d,\s]*", items) for items in bracketed)
    return 0 < len(bracketed) == len(cells) and (is_numeric or any("," in items for items in bracketed))


def check_label_lists(counts: Counter[str], column: str) -> None:
    """Raise if the bracketed lists are sequences or scores, whose order and values a set would lose."""
    lists = {cell: _split_cell(cell, None) for cell in counts}
    invalid = [
        cell
        for cell, items in lists.items()
        if len(set(items)) < len(items) or (items and all(re.fullmatch(r"-?0\.\d+", x) for x in items))
    ]
    if sum(map(counts.__getitem__, invalid)) > _MAX_REPEATING_FRACTION * counts.total():
        raise DataError(
            f"{column} has lists with repeated or fractional items, such as {invalid[0][:60]!r}, which are "
            "not sets of labels. Indicators must be 1 or 0, and a label per token is for the tagger. To use "
            "the distinct items as labels, pass `multi_label=True`."
        )


def detect_separator(counts: Counter[str]) -> str | None:
    """Return the separator if the cells are plainly delimited lists.

    They are if, in most cells with the separator, each part also occurs alone or at another position.
    That excludes "very good" beside "good", paths such as "sport/golf", and decimal commas.
    """
    for separator in (*_STRONG_SEPARATORS, *_WEAK_SEPARATORS):
        lists = {cell: parse_label_list(cell, separator) for cell in counts}
        compound = {cell: parts for cell, parts in lists.items() if len(parts) > 1}
        if all(map(_NUMBER.fullmatch, compound)) and not _are_id_pairs(counts, compound.values()):
            continue
        first, later = ({p for parts in compound.values() for p in parts[s]} for s in np.s_[:1, 1:])
        independent = first & later | counts.keys()
        list_count = sum(counts[cell] for cell, parts in compound.items() if independent.issuperset(parts))
        if 2 * list_count > sum(map(counts.__getitem__, compound)):
            return separator
    return None


def _are_id_pairs(cells: Collection[str], pairs: Collection[list[str]]) -> bool:
    """Whether cells such as "2,7" pair ids that also occur alone. Decimals include "2,2", or only ",5"."""
    has_repeats = any(re.fullmatch(r"(\d+)\D\1", cell) for cell in cells)
    are_known = all(part in cells for pair in pairs for part in pair)
    return are_known and not has_repeats and len({pair[-1] for pair in pairs}) > 1


def infer_separator(counts: Counter[str], column: str) -> str | None:
    """Return the separator of cells that are known to be lists, or None if none has several labels."""
    if has_list_cells(counts):
        return None
    plain = Counter({cell: count for cell, count in counts.items() if not _is_bracketed(cell)})
    present = (s for s in _STRONG_SEPARATORS if any(s in cell.strip(s) for cell in plain))
    separator = detect_separator(plain) or next(present, None)
    labels = Counter(label for cell in plain for label in parse_label_list(cell, separator))
    if (second := detect_separator(labels)) in _STRONG_SEPARATORS:
        raise DataError(f"{column} separates labels with both {separator!r} and {second!r}. Use one of them.")
    return separator


def convert_indicator_cells(table: Table, max_width: float) -> Table:
    """Replace cells such as "[0, 1, 1]" with the indices of their ones, if every cell is of that form."""
    cells = get_label_texts(table)
    if not all(_is_bracketed(cell) for cell in set(cells) if cell):
        return table
    rows = {cell: re.split(r"[,\s]+", cell[1:-1].strip()) for cell in set(cells) if cell}
    vectors = {cell: [_INDICATORS.get(canonicalize_label(x)) for x in row] for cell, row in rows.items()}
    widths, distinct = set(map(len, vectors.values())), set(map(tuple, vectors.values()))
    # A lone [0, 1] is a pair of label ids.
    if len(widths) != 1 or not 2 <= max(widths) <= max_width or distinct == {(False, True)}:
        return table
    if any(None in vector for vector in distinct):
        return table
    lists = {cell: format_label_list(map(str, np.flatnonzero(np.array(v)))) for cell, v in vectors.items()}
    column = pa.chunked_array([[lists.get(cell, "") for cell in cells]], pa.string())
    return replace(table, columns={table.names[0]: column})


def match_separator(cells: Collection[str], labels: Collection[str], default: str | None) -> str | None:
    """Return the separator that splits the most `cells` into known `labels`, preferring `default`."""
    known = set(map(canonicalize_label, labels))

    def count_matches(separator: str | None) -> int:
        return sum(known.issuperset(map(canonicalize_label, parse_label_list(c, separator))) for c in cells)

    return max((default, *_STRONG_SEPARATORS, *_WEAK_SEPARATORS), key=count_matches)


def merge_indicator_columns(table: Table, names: Sequence[str]) -> Table:
    """Return a label table that lists, for each row, those of the columns `names` that hold 1 or true."""
    columns = []
    for name in names:
        cells = [canonicalize_label(cell) for cell in table.get_texts(name)]
        if invalid := [row for row, cell in enumerate(cells) if cell and cell not in _INDICATORS]:
            raise DataError(
                f"{table.format_location(invalid[0], name)} is {table.get_cell(invalid[0], name)!r}. With "
                "several `label` columns, each is one label, and holds 1 or 0."
            )
        columns.append([_INDICATORS.get(cell) for cell in cells])
    # Where no cell is 0, a blank means 0. Elsewhere a blank row has not been labelled.
    has_zeros = any(False in column for column in columns)
    lists = [
        format_label_list(name for name, is_set in zip(names, row, strict=True) if is_set)
        if not has_zeros or any(value is not None for value in row)
        else ""
        for row in zip(*columns, strict=True)
    ]
    return replace(table, columns={",".join(names): pa.chunked_array([lists], pa.string())})


def get_indicator_columns(y: Any) -> list[Any] | None:
    """Return the column labels of `y` if it is a matrix of 0 and 1 with several columns."""
    try:
        matrix = y if sparse.issparse(y) else np.asarray(y)
    except ValueError:  # rows of unequal length
        return None
    if matrix.ndim != 2 or matrix.shape[1] < 2 or matrix.dtype.kind not in "biufO":
        return None
    if not set(pd.unique(y.tocsr().data if sparse.issparse(y) else matrix.ravel())) <= {0, 1}:
        return None
    return list(y.columns) if isinstance(y, pd.DataFrame) else list(range(matrix.shape[1]))


def convert_indicator_rows(y: Any, columns: Sequence[Any]) -> list[set[Any]]:
    matrix = y.toarray() if sparse.issparse(y) else np.asarray(y)
    return [{columns[index] for index in np.flatnonzero(row).tolist()} for row in matrix]


def is_label_collection(value: Any) -> bool:
    return isinstance(value, Set | list | tuple) or getattr(value, "ndim", 0) > 0


def make_label_set_table(rows: Sequence[Any]) -> tuple[Table, list[Any]]:
    """Return the label table of a collection of Python labels per row, and the distinct labels."""
    rows = [row if is_label_collection(row) or is_missing(row) else [row] for row in rows]
    items = [None if is_missing(row) else list(map(unwrap_scalar, row)) for row in rows]
    if any(is_label_collection(item) for row in items for item in row or ()):
        raise DataError("The labels are nested too deeply. Pass one label, or one list of labels, per input.")
    values = list(dict.fromkeys(item for row in items for item in row or ()))
    texts = dict(zip(values, get_label_texts(make_label_table(values)), strict=True))
    cells = [None if row is None else format_label_list(sorted(map(texts.__getitem__, row))) for row in items]
    return make_label_table(cells), values
