"""Builds examples from a table, or from Python lists and arrays."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gatework.data import ReadOptions, Table
from gatework.data.io.readers import is_table
from gatework.data.tabular.number_parsing import check_sentinels, parse_numeric_columns
from gatework.data.tabular.table import canonicalize_id, format_list
from gatework.data.timeseries.date_parsing import NO_TIME
from gatework.data.timeseries.timestamps import parse_timestamps
from gatework.errors import DataError
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.sequences import concatenate_sequences
from gatework.tasks.classification import label_sets, labels
from gatework.tasks.classification.columns import ColumnRoles
from gatework.tasks.classification.labels import canonicalize_group, is_missing, unwrap_scalar
from gatework.tasks.classification.row_sequences import read_row_sequences


@dataclass(frozen=True, eq=False)
class Examples:
    """Texts, or sequences of (steps, channels) values, with labels that are not encoded yet."""

    inputs: list[str] | Ragged
    names: list[str]  # for reports: the text itself, or the sequence's id
    label_table: Table | None = None  # one column, with a row per input or per step
    per_step: bool = False
    source_rows: np.ndarray | None = None  # the table row of each step
    notes: list[str] = field(default_factory=list)
    groups: np.ndarray | None = None
    label_values: list[Any] | None = None  # the Python object of each row of `label_table`
    # If each row has a collection of labels, the distinct ones replace `label_values`.
    has_label_sets: bool = False
    is_indicator: bool = False  # the labels were a matrix, whose columns are `label_values`


def build_array_examples(data: Any, y: Any = None, multi_label: bool | None = None) -> Examples:
    """`data` is a list of texts, or of arrays of shape (steps,) or (steps, channels)."""
    items = _to_list(data, "inputs")
    inputs: list[str] | Ragged
    # A spreadsheet converts a text such as 10 to a number.
    text_types = (str, Real) if any(isinstance(item, str) for item in items) else str
    if all(isinstance(item, text_types) or is_missing(item) for item in items):
        inputs = names = ["" if is_missing(item) else str(item) for item in items]
    else:
        inputs, names = concatenate_sequences(items), [f"sequence {index}" for index in range(len(items))]
    if y is None:
        return Examples(inputs, names)
    y = y.detach().cpu().numpy() if hasattr(y, "detach") else y
    columns = label_sets.get_indicator_columns(y)
    # A matrix about as wide as the sequences are long has a label per step.
    is_narrow = isinstance(inputs, list) or 2 * len(columns or ()) <= inputs.lengths.min()
    is_indicator = bool(columns and (multi_label or (multi_label is None and is_narrow)))
    y = label_sets.convert_indicator_rows(y, columns) if columns and is_indicator else y
    y = _to_list(y, "labels", len(items))
    multi_label = _are_label_sets(y, inputs) if multi_label is None else multi_label
    if multi_label and any(map(label_sets.is_label_collection, y)):
        table, values = label_sets.make_label_set_table(y)
        examples = Examples(inputs, names, table, has_label_sets=True, is_indicator=is_indicator)
        return replace(examples, label_values=columns if is_indicator else values)
    # Other libraries require a trailing axis of length one.
    while y and all(np.shape(label)[-1:] == (1,) for label in y):
        y = [np.asarray(label)[..., 0].tolist() for label in y]
    if per_step := any(map(np.ndim, y)):
        if not isinstance(inputs, Ragged):
            raise DataError("With `multi_label=False`, a text takes one label, not a list.")
        for index, (shape, length) in enumerate(zip(map(np.shape, y), inputs.lengths, strict=True)):
            if shape != (length,):
                raise DataError(
                    f"Sequence {index} has {length} steps, but its labels have the shape {shape}. "
                    "Pass one label per sequence, or one per step."
                )
        y = [label for step_labels in y for label in _to_list(step_labels, "labels")]
    y = list(map(unwrap_scalar, y))
    return Examples(inputs, names, labels.make_label_table(y), per_step, label_values=y)


def _are_label_sets(y: list[Any], inputs: list[str] | Ragged) -> bool:
    """Whether `y` has a collection of labels per input, and not one label, or one label per step."""
    collections = list(filter(label_sets.is_label_collection, y))
    if any(isinstance(row, Set) for row in collections):
        return True
    if all(len(row) == 1 for row in collections) and len(collections) in (0, len(y)):
        return False
    if isinstance(inputs, list):
        return True
    is_short = all(2 * len(row) <= inputs.lengths.min() for row in collections)
    return is_short and all(isinstance(label, str) for row in collections for label in row)


def make_group_names(groups: Any, input_count: int) -> np.ndarray:
    """Return one string per input, with "" for a missing group."""
    texts = ["" if is_missing(g) else str(unwrap_scalar(g)) for g in _to_list(groups, "groups", input_count)]
    return np.array(list(map(cache(canonicalize_group), texts)), object)


def _to_list(data: Any, noun: str, input_count: int | None = None) -> list[Any]:
    if hasattr(data, "detach"):
        data = data.detach().cpu().numpy()
    if isinstance(data, pd.DataFrame) and data.shape[1] == 1:
        data = data.iloc[:, 0]
    if is_table(data) or not hasattr(data, "__iter__"):
        raise DataError(f"The {noun} are a {type(data).__name__}. Pass a list, an array or a Series.")
    is_vector = isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.kind != "M"
    items = data.tolist() if is_vector else list(data)
    if input_count not in (None, len(items)):
        raise DataError(f"There are {input_count:,} inputs but {len(items):,} {noun}. Pass one per input.")
    return items


def build_table_examples(
    table: Table, roles: ColumnRoles, options: ReadOptions, per_step: bool | None, groups: Any = None
) -> Examples:
    """Read a row per text or sequence, or with `roles.id` a row per step.

    Args:
        per_step: If None, it is inferred from whether the label changes within sequences.
        groups: Each row's group name, unless `roles` has a group column.
    """
    groups = _join_cells(table, roles.group, canonicalize_group) if roles.group else groups
    label_table = None
    if roles.indicators:
        label_table = label_sets.merge_indicator_columns(table, roles.indicators)
    elif roles.label:
        label_table = replace(table, columns={roles.label: table.columns[roles.label]})
    notes = list(table.notes)
    if roles.text:
        texts = list(map("\n".join, zip(*map(table.get_texts, roles.text), strict=True)))
        label_table = label_table and label_sets.convert_indicator_cells(label_table, np.inf)
        return Examples(texts, texts, label_table, notes=notes, groups=groups)
    if not len(table):
        raise DataError(f"{table.source} has no rows.")
    if not roles.id:
        sequences = read_row_sequences(table, roles.features, options, notes)
        locations = [f"{table.unit} {line}" for line in table.lines]
        # A vector about as long as the sequences has a label per step.
        label_table = label_table and label_sets.convert_indicator_cells(
            label_table, sequences.lengths.min() / 2
        )
        return Examples(sequences, locations, label_table, notes=notes, groups=groups)
    ids = _join_cells(table, roles.id, str.strip)
    if (is_empty := ids == "").any():
        location = table.format_location(int(is_empty.argmax()), roles.id[0])
        raise DataError(f"{location} is empty. Every row needs an id.")
    codes, names = _factorize_ids(ids, notes)
    groups = None if groups is None else _get_sequence_groups(table, roles, groups, codes, names)
    order = _sort_steps(table, roles.time, codes, options, notes)
    values = parse_numeric_columns(table, roles.features, options, notes)
    for name, channel in zip(roles.features, values, strict=True):
        check_sentinels(channel[None], table, [name], options)
    inputs = Ragged.from_lengths(values.T[order], np.bincount(codes))
    if label_table is None:
        return Examples(inputs, list(names), source_rows=order, notes=notes)

    row_labels = pd.Series(labels.get_label_texts(label_table))
    labels_by_sequence = row_labels[row_labels != ""].groupby(codes[row_labels != ""])
    is_varying = labels_by_sequence.nunique() > 1
    varying = list(names[is_varying.index[is_varying]])
    if per_step is False and varying:
        raise DataError(
            f"Sequence {varying[0]!r} of {table.source} has several labels, but one per sequence is required."
        )
    if per_step is None and 0 < len(varying) < 0.2 * len(is_varying):
        raise DataError(
            f"The label changes within only {len(varying)} of the {len(is_varying):,} sequences of "
            f"{table.source}: {format_list(varying)}. Correct them, or pass `per_step=True`."
        )
    rows, is_per_step = order, bool(per_step or varying)
    if not is_per_step:
        rows, first_labelled = order[inputs.offsets[:-1]], labels_by_sequence.head(1).index
        rows[codes[first_labelled]] = first_labelled
    label_column = label_table.columns[label_table.names[0]].take(rows)
    label_table = replace(table, columns={roles.label: label_column}, lines=table.lines[rows])
    return Examples(inputs, list(names), label_table, is_per_step, order, notes, groups)


def _join_cells(table: Table, names: Sequence[str], normalize: Callable[[str], str]) -> np.ndarray:
    rows, normalize = zip(*map(table.get_texts, names), strict=True), cache(normalize)
    return np.array([", ".join(map(normalize, cells)) for cells in rows], object)


def _factorize_ids(ids: np.ndarray, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's sequence code, and the sequences' names.

    `1.0` is the id `1`. Ids that differ in case or zero padding are distinct, unless one of them has
    only a few rows, among those of the other.
    """
    codes, names = pd.factorize(ids)
    lengths, by_key, parents = np.bincount(codes), dict[str, int](), np.arange(len(names))
    min_length, rows = np.median(lengths[codes]) / 2, pd.Series(np.arange(len(codes))).groupby(codes)
    starts, ends = rows.min().to_numpy(), rows.max().to_numpy() + 1
    for code in np.argsort(-lengths, kind="stable"):
        parent = by_key.setdefault(canonicalize_id(names[code]), code)
        is_adjacent = starts[code] <= ends[parent] and starts[parent] <= ends[code]
        is_fragment = is_adjacent and lengths[code] < min_length
        if is_fragment or names[code].removesuffix(".0") == names[parent].removesuffix(".0"):
            parents[code] = parent
    if not len(merged := np.flatnonzero(parents != np.arange(len(names)))):
        return codes, names
    notes.append(f"ids read as other spellings of {format_list(list(dict.fromkeys(names[parents[merged]])))}")
    return pd.factorize(names[parents[codes]])


def _get_sequence_groups(
    table: Table, roles: ColumnRoles, row_groups: np.ndarray, codes: np.ndarray, names: np.ndarray
) -> np.ndarray:
    """Return each sequence's group, which may be blank on some of its rows."""
    groups, has_group = np.full(len(names), "", object), row_groups != ""
    groups[codes[has_group]] = row_groups[has_group]
    if (is_conflict := has_group & (groups[codes] != row_groups)).any():
        row = int(is_conflict.argmax())
        composite_id = ",".join([*(roles.group or ["GROUP"]), *roles.id])
        raise DataError(
            f"Sequence {names[codes[row]]!r} of {table.source} is in the groups {row_groups[row]!r} and "
            f'{groups[codes[row]]!r}. If ids restart in each group, pass `id="{composite_id}"`.'
        )
    return groups


def _sort_steps(
    table: Table, time_columns: Sequence[str], codes: np.ndarray, options: ReadOptions, notes: list[str]
) -> np.ndarray:
    """Return the row indices, sorted by sequence code and then by time."""
    if not time_columns:
        return np.argsort(codes, kind="stable")
    times = parse_timestamps(table, list(time_columns), options.date_order, notes)
    if (is_invalid := times.values == NO_TIME).any():
        row, name = int(is_invalid.argmax()), time_columns[0]
        raise DataError(
            f"{table.format_location(row, name)}: {table.get_cell(row, name)!r} is not a time. "
            'Correct it, or keep the row order with `time="none"`.'
        )
    return np.lexsort((times.values - (0 if times.offsets is None else times.offsets), codes))
