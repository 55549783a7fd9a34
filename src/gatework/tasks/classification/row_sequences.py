"""Reads tables with a row per sequence: a column per step, or a column of lists per channel."""

import re
from collections.abc import Sequence

import numpy as np

from gatework.data import ReadOptions, Table
from gatework.data.tabular.column_roles import get_column_type
from gatework.data.tabular.number_parsing import check_sentinels, parse_numeric_columns
from gatework.data.tabular.type_inference import CellType
from gatework.errors import DataError
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.sequences import drop_trailing_steps

MIN_STEP_COLUMNS = 8
_NUMBER_LIST = re.compile(r"\[([-+.,'\s\de]|nan|none|null|inf)*\]", re.IGNORECASE)
_STEP_NUMBER = re.compile(r"\d+(\.\d+)?(?=\D*$)")


def find_sequence_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Return those of `names` that hold lists of numbers, or else the numeric ones with numbered names."""
    if lists := [name for name in names if _has_number_lists(table, name)]:
        return lists
    columns = [
        name for channel in _group_by_channel(names) if len(channel) >= MIN_STEP_COLUMNS for name in channel
    ]
    # Without a header, the label is numbered like the steps.
    ends = {name for name in columns[:1] + columns[-1:] if get_column_type(table, name) is CellType.TEXT}
    columns = [name for name in columns if name not in ends]
    is_text = (get_column_type(table, name) is CellType.TEXT for name in columns[:MIN_STEP_COLUMNS])
    return [] if any(is_text) else columns


def find_extra_columns(table: Table, names: Sequence[str], checks_lists: bool) -> list[str]:
    """Return the other columns of `table` that continue the steps or channels `names`."""
    if not checks_lists and _has_number_lists(table, names[0]):
        return []
    stems = set(map(_get_stem, names))
    others = set(table.names) - set(names) if table.has_header else ()
    return [name for name in table.names if name in others and _get_stem(name) in stems]


def read_row_sequences(table: Table, names: Sequence[str], options: ReadOptions, notes: list[str]) -> Ragged:
    """Trailing steps with no value are padding, and are dropped."""
    if _has_number_lists(table, names[0]):
        sequences = [_parse_channels(table, row, names) for row in range(len(table))]
    else:
        channels = _group_by_channel(names)
        if len({len(channel) for channel in channels}) > 1 or len(channels[0]) == 1:
            channels = [list(names)]
        names = [name for channel in channels for name in channel]
        values = parse_numeric_columns(table, names, options, notes)
        check_sentinels(values, table, names, options)
        sequences = list(values.reshape(len(channels), -1, len(table)).T)
    return drop_trailing_steps(sequences)


def _has_number_lists(table: Table, name: str) -> bool:
    cells = table.sample_cells(name, 3)
    return bool(cells) and (
        (table.state.schema.format == "ts" and cells[0][0] == "[") or all(map(_NUMBER_LIST.fullmatch, cells))
    )


def _get_stem(name: str) -> str:
    return _STEP_NUMBER.sub("#", name)


def _group_by_channel(names: Sequence[str]) -> list[list[str]]:
    """Group names that differ only in their last number, such as x1 and x2, in the order of that number."""
    channels: dict[str, list[tuple[float, str]]] = {}
    for name in names:
        match = _STEP_NUMBER.search(name)
        channels.setdefault(_get_stem(name), []).append((float(match[0]) if match else 0, name))
    return [[name for _, name in sorted(channel)] for channel in channels.values()]


def _parse_channels(table: Table, row: int, names: Sequence[str]) -> np.ndarray:
    """Return the (steps, channels) values of a row. Shorter channels are padded with NaN."""
    channels = []
    for name in names:
        cell = re.sub("None|null", "nan", table.get_cell(row, name).strip().strip("[]").replace("'", ""))
        try:
            channels.append(np.array(cell.split("," if "," in cell else None), float))
        except ValueError as error:
            raise DataError(f"{table.format_location(row, name)} is not a list of numbers: {error}") from None
        if np.isinf(channels[-1]).any():
            raise DataError(f"{table.format_location(row, name)} has an infinite value.")
    values = np.full((max(1, *map(len, channels)), len(names)), np.nan)
    for index, channel in enumerate(channels):
        values[: len(channel), index] = channel
    return values
