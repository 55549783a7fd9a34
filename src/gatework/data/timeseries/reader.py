"""Reads a file or DataFrame as series."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gatework.data.io.readers import Source, read_table
from gatework.data.options import DEFAULTS, ReadOptions
from gatework.data.tabular.column_roles import ColumnRoles, assign_roles, get_heading_numbers, is_date_heading
from gatework.data.tabular.number_parsing import check_sentinels, parse_numeric_columns
from gatework.data.tabular.schema import ReadHints
from gatework.data.tabular.table import Table, format_count, format_list
from gatework.data.tabular.type_inference import CellType, infer_cell_type, strip_annotation
from gatework.data.timeseries import row_fields
from gatework.data.timeseries.alignment import GridAlignment, TimedRows, align_rows
from gatework.data.timeseries.covariates import aggregate_covariate, infer_covariate_schema, read_covariate
from gatework.data.timeseries.dataset import SeriesSet
from gatework.data.timeseries.date_parsing import DAY, NO_TIME, WEEK
from gatework.data.timeseries.frequency import sort_unique
from gatework.data.timeseries.holidays import get_weekdays, infer_holiday_rules
from gatework.data.timeseries.id_variants import merge_id_variants
from gatework.data.timeseries.mixed_periods import find_finest_periods
from gatework.data.timeseries.panels import detect_balanced_panel, detect_dense_panel
from gatework.data.timeseries.schema import SeriesSchema
from gatework.data.timeseries.timestamps import STEP_SCALE, Timestamps, make_row_numbers, parse_timestamps
from gatework.data.timeseries.unpivot import unpivot_table
from gatework.errors import DataError, SettingError


def read_series(
    source: Source,
    options: ReadOptions = DEFAULTS,
    covariates: Sequence[str] = (),
    schema: SeriesSchema | None = None,
    categorical: Sequence[str] = (),
    known_ids: Sequence[str] = (),
) -> SeriesSet:
    """Read series from a path, "-" (standard input), a DataFrame or a `Table`.

    `covariates` are further columns to align with the target; those in `categorical` are parsed as labels
    even if they hold numbers. With a saved run's `schema`, the data must have its step and categories.
    An id that differs from one of `known_ids` only in spelling is replaced by it.
    """
    if schema:
        options = schema.merge_roles(options)
    table = source
    if not isinstance(table, Table):
        hints = ReadHints(column_names=tuple(covariates), expand_arrays=True)
        table = read_table(source, options, schema.table if schema else None, hints=hints, compact=True)
    if not len(table):
        header = f", only a header ({format_list(table.names)})" if table.names else ""
        raise DataError(f"{table.source} has no rows{header}.")
    pa.default_memory_pool().release_unused()
    table = unpivot_table(table, options)
    notes = list(table.notes)
    columns = {name: table.find_column(name, "covariate") for name in covariates}
    roles = assign_roles(table, options, list(columns.values()))
    if conflicts := set(columns.values()) & set(roles.targets):
        raise SettingError(f"{format_list(sorted(conflicts))} is the target, so it cannot be a covariate.")
    table = row_fields.drop_footer(table, roles, notes)
    table = row_fields.fill_merged_ids(table, roles.id, notes)
    declared = [table.find_column(name, "`categorical`") for name in categorical]
    if unused := [name for name in declared if name not in columns.values()]:
        raise SettingError(f"`categorical` names {format_list(unused)}, which is not in `past` or `future`.")
    table = replace(table, categorical=table.categorical.union(declared))
    read_layout = _read_rows_layout if roles.layout == "rows" else _read_long_layout
    data = read_layout(table, roles, columns, options, schema, known_ids, notes)
    options = replace(data.options, id=",".join(roles.id) or None, layout=roles.layout)
    data = replace(data, options=options, notes=notes, source=table.source, table_schema=table.get_schema())
    del table
    pa.default_memory_pool().release_unused()  # Arrow's allocator would keep the table's memory from NumPy.
    return _add_holidays(_drop_empty_series(data, trim_start=roles.layout != "long"))


def _read_long_layout(
    table: Table,
    roles: ColumnRoles,
    columns: dict[str, str],
    options: ReadOptions,
    schema: SeriesSchema | None,
    known_ids: Sequence[str],
    notes: list[str],
) -> SeriesSet:
    """Read one row per time and id, with one or more target columns."""
    if roles.time:
        table, times = row_fields.parse_row_times(table, roles.time, roles.targets, options, notes)
        if options.aggregate:
            table, times = row_fields.drop_total_rows(table, times, roles, options, notes)
    id_values, codes = row_fields.encode_series_ids(table, roles.id)
    if roles.id:
        ticks = times.values if roles.time and not options.aggregate else None
        # With several targets, an id ends in its column's name.
        known_ids = [name.rpartition("/")[0] for name in known_ids] if roles.targets[1:] else known_ids
        id_values, codes = merge_id_variants(id_values, codes, ticks, known_ids, notes)
        del ticks
    if not roles.time:
        times = row_fields.number_rows_by_series(codes)
        notes.append("no time column: rows are steps 1, 2, 3...")
    format_rows = row_fields.make_row_formatter(table, roles.time)
    values = _read_targets(table, roles.targets, options, notes) if options.aggregate == "sum" else None
    has_value = None if values is None else ~np.isnan(values).all(axis=0)
    rows = TimedRows(times, codes, format_rows, _suggest_id_columns(table, roles), has_value)
    balanced_panel = detect_balanced_panel(times, codes, len(id_values))
    is_resampled = options.step or options.aggregate
    dense_panel = None if balanced_panel or is_resampled else detect_dense_panel(times, codes, len(id_values))
    if panel := balanced_panel or dense_panel:  # aligning the shared times aligns all series
        rows = replace(
            rows,
            times=times.take(panel.first_rows),
            series=np.zeros_like(codes[panel.first_rows]),
            has_value=None if rows.has_value is None else panel.reshape_by_series(rows.has_value).max(axis=0),
            format_rows=lambda indices: format_rows(panel.get_row_indices(indices)),
        )
    alignment, date_order = align_rows(rows, options, schema, notes), options.date_order or times.order
    del times, codes, rows, has_value  # frees memory for the values
    if values is None:
        values = _read_targets(table, roles.targets, options, notes)

    def reindex_block(block: np.ndarray, aggregate: str | None) -> np.ndarray:
        return alignment.reindex(panel.reshape_by_series(block) if panel else block, aggregate).ravel()

    covariates = {}
    for key, name in columns.items():
        covariate_schema = schema.covariates.get(key) if schema else None
        covariate = read_covariate(table, name, options, notes, covariate_schema)
        if alignment.group_starts is not None:
            step_ids = alignment.get_group_ids(balanced_panel.length if balanced_panel else len(table))
            step_ids = balanced_panel.tile_ids(step_ids) if balanced_panel else step_ids
            is_sparse = (covariate_schema or infer_covariate_schema(covariate)).is_usually_empty
            # None comes from a format 1 run, which was trained on the last category of each step.
            description = None if is_sparse is None else f"{table.source}, column {name!r},"
            covariate = aggregate_covariate(covariate, step_ids, bool(is_sparse), description)
        grid = reindex_block(covariate.values[None], "last")
        covariates[key] = replace(covariate, values=np.tile(grid, len(roles.targets)))
    ids = [f"{group}/{target}" if roles.id else target for target in roles.targets for group in id_values]
    ids = id_values if roles.id and len(roles.targets) == 1 else ids
    is_all_targets = len(roles.targets) > 1 and any("," in name for name in roles.targets)
    target = "all" if is_all_targets else ",".join(roles.targets)
    options = replace(options, target=target, time=",".join(roles.time) or "none", date_order=date_order)
    grid = np.require(reindex_block(values, options.aggregate), requirements="W")
    data = _build_series_set(ids, grid, np.resize(alignment.lengths, len(ids)), alignment, options)
    data = replace(data, target="value" if roles.targets[1:] else roles.targets[0], covariates=covariates)
    if dense_panel:  # each series runs from its own first row to its own last
        extents = np.tile(dense_panel.get_extents(), len(roles.targets))
        begins, lasts = data.offsets[:-1] + (extents if alignment.slots is None else alignment.slots[extents])
        return data.slice_series(begins, lasts + 1)
    return data


def _read_targets(
    table: Table, names: list[str], options: ReadOptions, notes: list[str], row_names: list[str] | None = None
) -> np.ndarray:
    values = parse_numeric_columns(table, names, options, notes, row_names=row_names)
    check_sentinels(values, table, names, options)
    return values


def _build_series_set(
    ids: list[str], values: np.ndarray, lengths: np.ndarray, alignment: GridAlignment, options: ReadOptions
) -> SeriesSet:
    """`alignment` describes the first series, or the first few, and repeats for the others."""
    starts, shifts = np.resize(alignment.starts, len(ids)), np.resize(alignment.shifts, len(ids))
    data = SeriesSet("value", ids, values, np.r_[0, np.cumsum(lengths)], starts, shifts, alignment.calendar)
    return replace(data, options=options, is_event_log=alignment.is_event_log)


def _suggest_id_columns(table: Table, roles: ColumnRoles) -> str:
    """List the unused label columns that may distinguish rows with the same time."""
    unused_names = [name for name in table.names[:30] if name not in {*roles.time, *roles.id, *roles.targets}]
    samples = {name: table.sample_cells(name, 60) for name in unused_names}
    repeating = {name: cells[0] for name, cells in samples.items() if 1 < len(set(cells)) < len(cells)}
    labels = [
        name for name, cell in repeating.items() if cell.isdecimal() or infer_cell_type(cell) is CellType.TEXT
    ]
    return f" (perhaps {format_list(labels, 4)})" if labels else ""


def _read_rows_layout(
    table: Table,
    roles: ColumnRoles,
    columns: dict[str, str],
    options: ReadOptions,
    schema: SeriesSchema | None,
    known_ids: Sequence[str],
    notes: list[str],
) -> SeriesSet:
    """Read one row per series, with one column per step."""
    if columns:
        raise SettingError(f"{table.source} has one series per row, so it cannot hold covariates.")
    ids, codes = row_fields.encode_series_ids(table, roles.id)
    if not roles.id:
        ids = [str(number) for number in range(1, len(table) + 1)]
    elif len(ids) < len(table):
        duplicate_code = int(np.argmax(np.bincount(codes) > 1))
        raise DataError(
            f"{table.source}, {table.format_rows(np.flatnonzero(codes == duplicate_code))} are all named "
            f"{ids[duplicate_code]!r}. With one series per row, `id` must identify each row."
        )
    else:
        ids, _ = merge_id_variants(ids, codes, np.zeros(len(codes)), known_ids, notes)
    values = _read_targets(table, roles.targets, options, notes, row_names=ids)
    notes.append("one series per row")
    if trailing_names := table.names[table.names.index(roles.targets[-1]) + 1 :]:
        notes.append(f"skipped {format_list(trailing_names)} after the last step")
    numbers = np.arange(len(roles.targets)) + table.names.index(roles.targets[0]) + 1
    headings = {"header": pa.chunked_array([roles.targets])}
    header = Table(table.source, headings, numbers, unit="column", prior=table.prior, state=table.state)
    if options.time != "none" and (is_finest := find_finest_periods(header, ["header"], notes)) is not None:
        header, values = header.filter_rows(is_finest), values[is_finest]
    times = _read_heading_times(header, options, notes)
    rows = TimedRows(times, np.zeros(len(header), np.int8), row_fields.make_row_formatter(header, ["header"]))
    alignment = align_rows(replace(rows, has_value=~np.isnan(values).all(axis=1)), options, schema, notes)
    grid = alignment.reindex(values.T, options.aggregate)
    lengths = np.full(len(ids), grid.shape[1])
    if not times.has_dates:  # empty cells at the end pad a shorter series
        lengths -= np.argmax(~np.isnan(grid[:, ::-1]), axis=1)
    options = replace(options, date_order=options.date_order or times.order)
    values = grid[np.arange(grid.shape[1]) < lengths[:, None]]
    return _build_series_set(ids, values, lengths, alignment, options)


def _read_heading_times(header: Table, options: ReadOptions, notes: list[str]) -> Timestamps:
    """The times of the rows layout, from the column names in `header`."""
    headings = header.get_texts("header")
    if options.time == "none":
        return make_row_numbers(len(headings))
    first = strip_annotation(headings[0])
    if infer_cell_type(first) is CellType.TEXT and not is_date_heading(first):
        if numbers := get_heading_numbers(headings):
            return Timestamps((np.argsort(np.argsort(numbers)) + 1) * STEP_SCALE, has_dates=False)
        if len(headings) == 1:
            return make_row_numbers(1)
    times = parse_timestamps(header, ["header"], options.date_order, notes)
    if (is_invalid := times.values == NO_TIME).any():
        raise DataError(
            f"{header.source}: the heading {headings[np.argmax(is_invalid)]!r} is not a date. Correct it, "
            'or pass `layout="rows"` and `time="none"` to use column order.'
        )
    return times


def _drop_empty_series(data: SeriesSet, trim_start: bool) -> SeriesSet:
    """Drop series that have no value and, in wide tables, the padding before a series begins."""
    if not np.isnan(data.values[data.offsets[:-1]]).any():
        return data
    is_missing = np.isnan(data.values)
    present = np.r_[np.flatnonzero(~is_missing), len(is_missing)]
    begins, ends = present[np.searchsorted(present, data.offsets[:-1])], data.offsets[1:]
    has_values = begins < ends
    if not has_values.any():
        reason = "every cell is empty or missing"
        if data.is_event_log is not None:
            reason = "summing found no period without missing values. Choose a shorter `step`"
        raise DataError(f"{data.source} has no values in {data.target!r}: {reason}.")
    if not has_values.all():
        empty = [name for name, is_kept in zip(data.ids, has_values, strict=True) if not is_kept]
        data.notes.append(f"skipped {len(empty):,} series with no values ({format_list(empty)})")
    begins = np.minimum(begins, ends) if trim_start else np.where(has_values, data.offsets[:-1], ends)
    return data.slice_series(begins, ends)


def _list_days(data: SeriesSet, is_missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted local dates that have a step in any series, and those that have a value."""
    # Series that cover the same steps are merged first, so that no array has a time for every row.
    is_missing_by_span: dict[tuple[int, int, int], np.ndarray] = {}
    spans = zip(data.starts.tolist(), data.lengths.tolist(), data.shifts.tolist(), strict=True)
    for span, mask in zip(spans, np.split(is_missing, data.offsets[1:-1]), strict=True):
        is_missing_by_span[span] = mask & is_missing_by_span.get(span, True)
    calendar = data.calendar
    times = [calendar.get_times(start + np.arange(size), shift) for start, size, shift in is_missing_by_span]
    days = calendar.to_local_time(np.concatenate(times)).astype("datetime64[D]")
    return sort_unique(days), sort_unique(days[~np.concatenate(list(is_missing_by_span.values()))])


def _add_holidays(data: SeriesSet) -> SeriesSet:
    """Infer holidays and rarely open weekdays for a daily or weekday calendar."""
    calendar = data.calendar
    is_weekly = calendar.period == WEEK and len(calendar.slots) > 1
    if calendar.kind != "clock" or calendar.holidays or not (is_weekly or calendar.period == DAY):
        return data
    is_missing = np.isnan(data.values)
    if not is_missing.any():
        return data
    days, open_days = _list_days(data, is_missing)
    days = days[days <= open_days.max()]  # later rows hold future covariates
    is_open = np.isin(days, open_days)
    # A single Saturday session puts Saturdays on the grid, but the forecast must skip them.
    day_counts = np.bincount(get_weekdays(days), minlength=7)
    open_rates = np.bincount(get_weekdays(days), is_open, minlength=7) / np.maximum(day_counts, 1)
    closed_weekdays = np.flatnonzero((day_counts >= 8) & (open_rates < 0.1 * open_rates.max()))
    if not is_weekly and not closed_weekdays.size:
        return data
    is_workday = ~np.isin(get_weekdays(days), closed_weekdays)
    yearly_rules = infer_holiday_rules(days[is_workday], is_open[is_workday])
    if holiday_count := sum(rule[0] != "moved" for rule in yearly_rules):
        data.notes.append(f"forecasts skip {format_count(holiday_count, 'yearly holiday')} found in the gaps")
    if closed_weekdays.size:
        data.notes.append(f"forecasts skip {format_count(len(closed_weekdays), 'weekday')} with few values")
    holidays = (*yearly_rules, *(("weekday", 0, 0, int(day)) for day in closed_weekdays))
    return replace(data, calendar=replace(calendar, holidays=holidays))
