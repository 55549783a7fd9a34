"""The inputs beyond past and future covariates: static attributes, availability, holidays and hierarchy."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd

from gatework.data import ReadOptions, SeriesSet, read_series, read_table
from gatework.data.tabular.column_roles import find_id_columns
from gatework.data.tabular.table import format_list, normalize_column_name
from gatework.data.timeseries.dataset import Covariate
from gatework.errors import DataError, SettingError
from gatework.tasks.forecasting.public_holidays import encode_holidays
from gatework.tasks.forecasting.series_ids import infer_id_types, split_ids

logger = logging.getLogger("gatework")

_MAX_VALUES_FOR_NAMED_HOLIDAYS = 3_000_000  # one-hot columns by name take hundreds of bytes a value
_MIN_RELATIVE_AVAILABILITY = 0.9
_AVAILABILITY_BY_LABEL = dict.fromkeys(("yes", "y", "true", "t"), 1.0)
_AVAILABILITY_BY_LABEL |= dict.fromkeys(("no", "n", "false", "f"), 0.0)


@dataclass(frozen=True)
class InputRoles:
    """`static` and `hierarchy` name id columns, or other columns that are constant within a series."""

    future: Sequence[str] = ()
    static: Sequence[str] = ()
    hierarchy: Sequence[str] = ()
    availability: str | None = None
    holidays: str | None = None
    id_types: Mapping[str, str] = field(default_factory=dict)
    are_holidays_pooled: bool = False
    is_format_2: bool = False  # or older: it keeps that format's rules for totals and for ended series

    @classmethod
    def from_columns(cls, columns: Mapping[str, Sequence[str]], holidays: str | None) -> Self:
        """`columns` has the names that each parameter of `Forecaster.fit` lists."""
        for first, second in combinations(("past", "future", "static", "availability"), 2):
            if duplicates := [name for name in columns[first] if name in columns[second]]:
                raise SettingError(
                    f"{duplicates[0]!r} is in both `{first}` and `{second}`. Remove it from one."
                )
        if len(availability := columns["availability"]) > 1:
            raise SettingError(f"`availability` names {format_list(availability)}; it takes one column.")
        name = availability[0] if availability else None
        return cls(columns["future"], columns["static"], columns["hierarchy"], name, holidays)

    def state_dict(self) -> dict[str, Any]:
        return {
            "future": self.future,
            "static": self.static,
            "hierarchy": self.hierarchy,
            "availability": self.availability,
            "holidays": self.holidays,
            "are_holidays_pooled": self.are_holidays_pooled,
            "is_format_2": self.is_format_2,
            "id_types": [[name, dtype] for name, dtype in self.id_types.items()],
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        keys = ("future", "static", "hierarchy", "availability", "holidays")
        return replace(
            cls(*(state[key] for key in keys)),
            id_types=dict(state["id_types"]),
            are_holidays_pooled=state["are_holidays_pooled"],
            is_format_2=state["is_format_2"],
        )

    def resolve(self, source: Any, data: SeriesSet) -> Self:
        """Add what depends on the training `data`, which was read from `source`."""
        if self.hierarchy and data.options.layout == "columns":
            raise SettingError("`hierarchy` would add up several `target` columns. Forecast one at a time.")
        is_large = len(data.values) > _MAX_VALUES_FOR_NAMED_HOLIDAYS
        return replace(self, id_types=infer_id_types(source, data), are_holidays_pooled=is_large)

    def apply(self, history: SeriesSet, step_count: int) -> tuple[SeriesSet, dict[str, np.ndarray]]:
        """Return the history that models see, and the (series, step_count) future of the added covariates."""
        consumed = {self.availability, *self.hierarchy}.difference(self.future)
        covariates = {name: column for name, column in history.covariates.items() if name not in consumed}
        future = {}
        for name in self.static:
            attribute = _get_attribute(history, name, "static")
            covariates[name] = replace(attribute, values=np.repeat(attribute.values, history.lengths))
            future[name] = np.repeat(attribute.values[:, None], step_count, 1)
        if self.holidays:
            if not history.calendar.has_dates:
                raise SettingError(f"`holidays` requires dates, but {history.source} has step numbers.")
            columns, codes = encode_holidays(self.holidays, history, step_count, self.are_holidays_pooled)
            covariates, future = covariates | columns, future | codes
        values = _mask_stockouts(history, self.availability) if self.availability else history.values
        return replace(history, values=values, covariates=covariates), future

    def get_labels(self, history: SeriesSet) -> pd.DataFrame:
        """Return a row for each series, with the text of its id and hierarchy columns."""
        labels = split_ids(history.ids, history.options)
        for name in self.hierarchy:
            attribute = _get_attribute(history, name, "hierarchy")
            if (is_empty := np.isnan(attribute.values)).any():
                raise DataError(
                    f"The `hierarchy` column {name!r} is empty for series "
                    f"{history.ids[int(np.argmax(is_empty))]!r}. Name its group."
                )
            texts = np.array(attribute.categories, object)[attribute.values.astype(int)]
            labels[find_column(labels, name) or name] = pd.Series(texts, dtype="str")
        return labels


def read_training_series(
    source: Any, options: ReadOptions, columns: Mapping[str, Sequence[str]], roles: InputRoles
) -> SeriesSet:
    """Read the covariates, and the columns of `roles` that are not id columns."""
    if roles.hierarchy and not options.id:
        source = read_table(source, options)
        options = replace(options, id=",".join(find_id_columns(source, options) or roles.hierarchy))
    id_names = set(map(normalize_column_name, (options.id or "").split(",")))
    attributes = [
        name for name in (*roles.static, *roles.hierarchy) if normalize_column_name(name) not in id_names
    ]
    names = list(dict.fromkeys([*columns["past"], *roles.future, *attributes, *columns["availability"]]))
    categorical = [name for name in columns["categorical"] if name in names or name not in roles.static]
    categorical += [name for name in attributes if name in roles.hierarchy]
    return read_series(source, options, names, categorical=categorical)


def find_column(table: pd.DataFrame, name: str) -> str | None:
    return {normalize_column_name(key): key for key in table.columns}.get(normalize_column_name(name))


def _get_attribute(history: SeriesSet, name: str, parameter: str) -> Covariate:
    """Return the (series,) values of an id column, or of a column that is constant within each series."""
    ids = split_ids(history.ids, history.options)
    if key := find_column(ids, name):
        codes, categories = pd.factorize(ids[key], sort=True)
        return Covariate(codes.astype(float), tuple(categories))
    if name not in history.covariates:
        raise DataError(f"`id` lacks the column {name!r}, which `{parameter}` named in training.")
    column = history.covariates[name]
    low, high = (extreme.reduceat(column.values, history.offsets[:-1]) for extreme in (np.fmin, np.fmax))
    if (is_varying := low < high).any():
        index, labels = int(np.argmax(is_varying)), column.categories
        values = [labels[int(value)] if labels else f"{value:g}" for value in (low[index], high[index])]
        raise DataError(
            f"The `{parameter}` column {name!r} changes within series {history.ids[index]!r}: "
            f"{format_list(values)}. Give each series one value, or list the column in `id`."
        )
    return replace(column, values=low)


def _mask_stockouts(history: SeriesSet, name: str) -> np.ndarray:
    """Return the values with NaN where column `name` is below 1: sales there understate demand."""
    column = history.covariates[name]
    availability = column.values
    if column.categories is not None:
        labels = [label.lower() for label in column.categories]
        if not _AVAILABILITY_BY_LABEL.keys() >= set(labels):
            raise DataError(
                f"The `availability` column {name!r} holds {format_list(column.categories)}. It takes 1, "
                "true or yes where the item was available, and 0, false or no where it was not."
            )
        by_code = np.array([*map(_AVAILABILITY_BY_LABEL.get, labels), np.nan])
        availability = by_code[np.nan_to_num(availability, nan=-1).astype(int)]
    is_present = ~np.isnan(history.values)
    # A series that was never fully available keeps the sales at its best availability.
    levels = np.where(is_present, np.nan_to_num(availability, nan=1), -np.inf)
    best = np.maximum.reduceat(levels, history.offsets[:-1])
    thresholds = np.where(best < 1, np.minimum(best, _MIN_RELATIVE_AVAILABILITY * best), 1)
    is_masked = is_present & (levels < np.repeat(thresholds, history.lengths))
    if ids := [history.ids[index] for index in np.flatnonzero(best < 1)]:
        message = "%r is never 1 for %s, so the sales near its highest value are used unmasked."
        logger.warning(message, name, format_list(ids))
    available_sales = history.values[is_present & ~is_masked]
    if is_masked.any() and not available_sales.any() and history.values[is_masked].any():
        raise DataError(
            f"All sales fall where the `availability` column {name!r} is 0. It must be 1 where the item was "
            "available: invert a stock-out flag."
        )
    return np.where(is_masked, np.nan, history.values)
