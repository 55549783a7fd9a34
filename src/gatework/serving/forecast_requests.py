"""Validates and parses the `columns` and `times` of a forecast request."""

from collections.abc import Mapping, Sequence, Sized
from datetime import datetime
from numbers import Real
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from gatework.errors import DataError
from gatework.preprocessing.categories import match_categories
from gatework.preprocessing.missing import is_null
from gatework.preprocessing.timeseries.features import check_future_cells


def parse_columns(
    specs: Sequence[Mapping[str, Any]], columns: Mapping[str, Sequence[Any]], target: np.ndarray, horizon: int
) -> dict[str, np.ndarray]:
    """Return each covariate's numbers or category indices. `specs` is `parameters["columns"]`."""
    names = [spec["name"] for spec in specs]
    if unknown_names := [name for name in columns if name not in names]:
        raise DataError(
            f"The model has no column {unknown_names[0]!r}; its columns are {names}. "
            "A stockout is a null in `values`."
        )
    return {
        spec["name"]: _parse_column(spec, columns.get(spec["name"], []), target, horizon) for spec in specs
    }


def _parse_column(
    spec: Mapping[str, Any], cells: Sequence[Any], target: np.ndarray, horizon: int
) -> np.ndarray:
    name, length = spec["name"], len(target)
    expected_count = length + horizon * spec["is_known_ahead"]
    if isinstance(cells, str | Mapping) or not isinstance(cells, Sized):
        raise DataError(f"The column {name!r} must be a list with a value per step, not {str(cells)[:60]!r}.")
    # Any other count leaves the alignment with `values` unknown.
    if len(cells) not in (expected_count, length + horizon):
        raise DataError(
            f"The column {name!r} needs {expected_count} values for {length} steps of history and "
            f"a horizon of {horizon}, but has {len(cells)}."
        )
    cells = [None if _is_missing(cell) else cell for cell in cells][:expected_count]
    if spec["categories"] is not None:
        cells = _match_labels(spec, cells)
    is_empty = np.array([cell is None for cell in cells])
    if not spec["is_usually_empty"]:
        history = np.where(is_empty[:length], np.nan, 0)
        check_future_cells(is_empty[length:], history, target, f"The future column {name!r}")
    if spec["categories"] is not None:
        cells = list(map({label: code for code, label in enumerate(spec["categories"])}.get, cells))
    values = np.array(cells, float)
    if values.ndim != 1 or np.isinf(values).any():
        raise DataError(f"The column {name!r} must be a list of finite numbers and nulls.")
    return values


def _is_missing(cell: Any) -> bool:
    return is_null(cell) or (isinstance(cell, str) and not cell)


def _match_labels(spec: Mapping[str, Any], cells: Sequence[Any]) -> list[str | None]:
    """Return each cell as training spelled it, or None where it is missing."""
    known_labels = spec["known_categories"]

    def format_cell(cell: Any) -> str:
        is_number = isinstance(cell, Real | np.bool_) and str(cell) not in (
            known_labels or spec["categories"]
        )
        return f"{float(cell):.15g}" if is_number else str(cell)

    labels = [None if cell is None else format_cell(cell) for cell in cells]
    if known_labels is None:
        return labels
    distinct = [label for label in dict.fromkeys(labels) if label is not None]
    codes = match_categories(distinct, known_labels, f"The column {spec['name']!r}")
    matches = {
        label: known_labels[code] for label, code in zip(distinct, codes, strict=True) if code is not None
    }
    return [None if label is None else matches.get(label) for label in labels]


def parse_local_seconds(times: Sequence[Any], zone: str | None) -> np.ndarray:
    """Return local times as seconds since 1970. A time with a UTC offset is converted to `zone`."""
    return (
        np.array([_parse_local_time(time, zone) for time in times], "datetime64[us]").astype(np.int64) / 1e6
    )


def _parse_local_time(time: Any, zone: str | None) -> datetime:
    if isinstance(time, Real):
        raise DataError(f"`times` must be ISO 8601 dates or times, but has the number {time}.")
    parsed = datetime.fromisoformat(str(time))
    if parsed.tzinfo is None:
        return parsed
    if zone is None:
        raise DataError(f"`times` has {str(time)!r}, but training had no time zone. Omit the UTC offset.")
    local_zone = datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)
    return parsed.astimezone(local_zone).replace(tzinfo=None)
