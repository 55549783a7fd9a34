"""Reads known-future covariates for the steps after each series."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gatework.data.io.readers import Source, read_table
from gatework.data.tabular.column_roles import find_time_columns
from gatework.data.tabular.schema import ReadHints
from gatework.data.tabular.table import Table, dictionary_encode, format_list
from gatework.data.timeseries import row_fields
from gatework.data.timeseries.alignment import convert_to_ticks
from gatework.data.timeseries.calendar import Calendar
from gatework.data.timeseries.covariates import aggregate_covariate, bind_categories, read_covariate
from gatework.data.timeseries.coverage import measure_coverage
from gatework.data.timeseries.dataset import Covariate, SeriesSet
from gatework.data.timeseries.frequency import parse_step
from gatework.data.timeseries.id_variants import merge_id_variants
from gatework.data.timeseries.schema import CovariateSchema, SeriesSchema
from gatework.data.timeseries.timestamps import make_row_numbers
from gatework.errors import DataError


@dataclass(frozen=True)
class TrailingRows:
    """The covariates in the rows after each series' last target value.

    Attributes:
        counts: (series,) how many such steps each series has.
        covariates: Values shaped (series, horizon), NaN beyond `counts`.
    """

    counts: np.ndarray
    covariates: dict[str, Covariate]

    @classmethod
    def extract(cls, data: SeriesSet, history: SeriesSet, names: Sequence[str], horizon: int) -> Self:
        """`history` is `data` without its trailing missing values."""
        counts = data.lengths - history.lengths
        is_present = np.arange(horizon) < counts[:, None]
        rows = ((data.offsets[:-1] + history.lengths)[:, None] + np.arange(horizon)) * is_present
        values = {name: np.where(is_present, data.covariates[name].values[rows], np.nan) for name in names}
        return cls(counts, {name: replace(data.covariates[name], values=values[name]) for name in names})


@dataclass
class FutureCoverage:
    """Collects the series that only one of the history and the future table has."""

    is_skipped: np.ndarray  # (series,) its future covariates are unknown
    unknown_ids: Sequence[str] = ()

    def skip_closed_series(self, history: SeriesSet, is_absent: np.ndarray, has_rows: np.ndarray) -> None:
        """Skip the series with absent steps that have no future row, or that end before most others."""
        ends = history.starts + history.lengths
        is_skipped = is_absent & (~has_rows | (ends < np.median(ends)))
        self.is_skipped = is_skipped & ~is_skipped.all()


def read_future_covariates(
    source: Source,
    data: SeriesSet,
    names: Sequence[str],
    horizon: int,
    schema: SeriesSchema | None = None,
    trailing: TrailingRows | None = None,
    coverage: FutureCoverage | None = None,
) -> dict[str, np.ndarray]:
    """Covariates at the `horizon` grid steps after each series, as (series, horizon) arrays.

    The table needs the history's time columns but no target. Without its id columns, it serves every series.
    A categorical covariate comes as codes into its categories in `data`. `schema` is the run's, and
    `trailing` supplies the steps for which the table has no row. With `coverage`, a closed series gets NaN
    instead of raising an error.
    """
    # The history's file properties are only a prior: this is another file.
    options = replace(
        data.options, sheet=None, separator=None, header=None, encoding=None, decimal=None, date_order=None
    )
    prior = schema.table if schema else data.table_schema
    prior = replace(
        prior,
        sheet=None,
        header=None,
        encoding=data.table_schema.encoding if data.options.encoding else prior.encoding,
        decimal=data.table_schema.decimal or data.options.decimal or prior.decimal,
        date_order=data.options.date_order or prior.date_order,
    )
    table = source
    if not isinstance(table, Table):
        table = read_table(source, options, prior, hints=ReadHints(column_names=tuple(names)))
    columns = {name: table.find_column(name, "covariate") for name in names}
    id_names = [table.lookup_column(name) or "" for name in (options.id or "").split(",")]
    id_names = id_names if all(id_names) else []
    if options.time != "none" and not all(map(table.lookup_column, (options.time or "").split(","))):
        options = replace(options, time=None)
    time_names = find_time_columns(table, options, [*id_names, *columns.values()]) if len(table) else []
    if time_names:
        table, times = row_fields.parse_row_times(table, time_names, list(columns.values()), options, [])
    ids, codes = row_fields.encode_series_ids(table, id_names)
    if id_names:
        has_suffix = options.layout == "columns"
        known_ids = [name.rpartition("/")[0] for name in data.ids] if has_suffix else data.ids
        row_ticks = times.values if time_names and not options.aggregate else None
        ids, codes = merge_id_variants(ids, codes, row_ticks, known_ids, [])
    codes_by_id = {name: code for code, name in enumerate(ids)} if id_names else dict.fromkeys(data.ids, 0)
    # With several targets, an id ends in its column's name.
    id_codes = [codes_by_id.get(name, codes_by_id.get(name.rpartition("/")[0], -1)) for name in data.ids]
    future_times = data.get_all_future_times(horizon)
    calendar, is_complete = data.calendar, np.ones(len(table), dtype=bool)
    if time_names and times.has_dates == calendar.has_dates:
        ticks = convert_to_ticks(calendar, times, codes)
        if options.id and not id_names:
            _check_shared_table(table, data, ticks, [*time_names, *columns.values()])
        if options.step:
            step = parse_step(options.step, times.has_dates)
            is_complete = _find_complete_rows(ticks, codes, calendar, step)
            ticks = step.floor_ticks(ticks)
        elif calendar.kind == "months" and not data.shifts.any():
            ticks = calendar.floor_ticks(ticks)
        positions = (data.starts + data.lengths)[:, None] + np.arange(horizon)
        future_ticks = calendar.get_ticks(positions, data.shifts[:, None])
    elif calendar.has_dates:
        raise DataError(f"{table.source} needs a column of dates like the history's, {data.options.time!r}.")
    else:
        ticks = row_fields.number_rows_by_series(codes).values
        future_ticks = np.tile(make_row_numbers(horizon).values, (len(data), 1))

    unique_ticks, ranks = np.unique(np.r_[ticks, future_ticks.ravel()], return_inverse=True)
    keys = codes.astype(np.int64) * len(unique_ticks) + ranks[: len(ticks)]
    query_keys = np.array(id_codes)[:, None] * len(unique_ticks) + ranks[len(ticks) :].reshape(
        future_ticks.shape
    )
    order = np.argsort(keys, kind="stable")
    starts, ends = (np.searchsorted(keys[order], query_keys, side) for side in ("left", "right"))
    if (is_duplicate := ends - starts > 1).any() and not options.aggregate:
        rows = order[starts[is_duplicate][0] : ends[is_duplicate][0]]
        location = row_fields.make_row_formatter(table, time_names)(rows)
        raise DataError(f"{location} have the same time. Keep one row for each time and series.")
    is_absent = ~np.isin(query_keys, keys[is_complete]) & ~data.get_holiday_mask(future_times)
    if trailing:
        is_absent &= np.arange(horizon) >= trailing.counts[:, None]
    if coverage:
        coverage.skip_closed_series(data, is_absent.any(axis=1), np.array(id_codes) >= 0)
        coverage.unknown_ids = [ids[code] for code in np.setdiff1d(np.arange(len(ids)), id_codes) if id_names]
        is_absent[coverage.is_skipped] = False
    if is_absent.any():
        series, step_number = np.argwhere(is_absent)[0]
        problem = "only part of the period" if (ends > starts)[series, step_number] else "no row for"
        raise DataError(
            f"{table.source} has {problem} {calendar.format(future_times[series, step_number])[0]}"
            f"{f' of series {data.ids[series]!r}' if id_names else ''}. "
            f"It must cover all {horizon} steps after the history."
        )
    future = {}
    for key, name in columns.items():
        history = data.covariates.get(key)
        trained = CovariateSchema(history.categories is not None) if history else None
        covariate = read_covariate(table, name, options, [], trained)
        description = f"{table.source}, column {name!r},"
        if options.aggregate and history:
            is_sparse = history.is_zero_filled or history.categories is not None
            is_format_1 = schema and schema.covariates[key].is_usually_empty is None
            covariate = aggregate_covariate(covariate, keys, is_sparse, None if is_format_1 else description)
        values = np.r_[covariate.values[order], np.nan][ends - 1]
        covariate = replace(covariate, values=np.where(ends > starts, values, np.nan))
        if history and history.categories is not None:
            covariate = bind_categories(covariate, history.categories, description)
        future[key] = covariate.values
        if trailing:
            future[key] = np.where(ends > starts, covariate.values, trailing.covariates[key].values)
    return future


def _check_shared_table(table: Table, data: SeriesSet, ticks: np.ndarray, used_names: list[str]) -> None:
    """A table without the id columns applies to every series, so its rows must not be per series."""
    id_parts = {part for series_id in data.ids for part in series_id.split("/")}
    id_names = [
        name
        for name in table.names[:60]
        if name not in used_names
        and id_parts.issuperset(dictionary_encode(table.columns[name])[0].to_pylist())
    ]
    if (id_names and len(data) > 1) or len(np.unique(ticks)) < len(ticks):
        raise DataError(
            f"{table.source} has rows for individual series, but not the history's `id` column "
            f"{data.options.id!r}. Its columns are {format_list(table.names, 30)}. Rename the one that "
            "identifies the series, or keep one row per time and no such column."
        )


def _find_complete_rows(
    ticks: np.ndarray, codes: np.ndarray, time_base: Calendar, step: Calendar
) -> np.ndarray:
    """Mask of the rows whose period is fully covered. A table with one time per period covers them all."""
    is_complete = np.ones(len(ticks), dtype=bool)
    if len(np.unique(ticks)) > len(np.unique(step.get_positions(ticks))):
        order = np.lexsort((ticks, codes))
        ticks, codes = ticks[order], codes[order]
        coverage = measure_coverage(ticks, codes, is_complete, time_base, step, is_event_log=False)
        is_complete[order] = coverage.is_complete
    return is_complete
