"""`gatework inspect`: how a file is read."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from gatework.cli.output import render_flags
from gatework.cli.read_options import File, add_series_options
from gatework.data.options import ReadOptions

if TYPE_CHECKING:
    from gatework.data import SeriesSet, Table

_MAX_COLUMNS = 30
_MAX_GAPS = 3
_CSV_CHUNK_ROWS = 100_000


@add_series_options
def inspect(
    file: File,
    read_options: ReadOptions,
    csv: Annotated[bool, typer.Option("--csv", help="Print the series as series,time,value.")] = False,
) -> None:
    """Show how a time series file is read: its columns, step, range and gaps, and what was skipped."""
    from gatework.data import ReadHints, read_series, read_table

    table = read_table(file, read_options, hints=ReadHints(expand_arrays=True), compact=True)
    data = read_series(table, read_options)
    if csv:
        print(data.summary, file=sys.stderr)
        _print_csv(data)
        return
    previous_label = ""
    for label, text in _describe_data(table, data):
        print(f"{'' if label == previous_label else label:<9}{text}")
        previous_label = label


def _print_csv(data: "SeriesSet") -> None:
    import numpy as np

    from gatework.data import write_csv

    ids, times = np.repeat(np.array(data.ids, dtype=object), data.lengths), data.get_all_times()
    for start in range(0, len(ids), _CSV_CHUNK_ROWS):
        rows = slice(start, start + _CSV_CHUNK_ROWS)
        columns = {"series": ids[rows], "time": data.calendar.format(times[rows]), "value": data.values[rows]}
        write_csv(sys.stdout, columns, header=start == 0)


def _describe_data(table: "Table", data: "SeriesSet") -> Iterator[tuple[str, str]]:
    import numpy as np

    from gatework.data.tabular.table import format_count, format_list

    calendar, lengths, history = data.calendar, data.lengths, data.trim_trailing_missing()
    shape = f"{format_count(len(table), 'row')}, {format_count(len(table.names), 'column')}"
    yield "File", f"{table.source}: {shape}"
    yield from (("Columns", text) for text in _describe_columns(table, data))
    min_length = f"{lengths.min():,} to " if lengths.min() < lengths.max() else ""
    steps = min_length + format_count(lengths.max(), "step")
    yield "Series", f"{len(data):,} of {steps}: {format_list(data.ids, 5)}"
    yield "Step", calendar.step + (f", zone {calendar.zone}" if calendar.is_zone_aware else "")
    if calendar.seasons:
        yield "Seasons", format_list(calendar.seasons)
    yield "Range", " to ".join(data.span)
    future_steps = history.get_non_holiday_steps(3)[0]
    yield "Next", ", ".join(calendar.format(history.get_future_times(0, future_steps[-1] + 1)[future_steps]))
    low, mean, high = (f"{statistic(data.values):.7g}" for statistic in (np.nanmin, np.nanmean, np.nanmax))
    missing_count = int(np.isnan(history.values).sum())
    counts = f"{len(history.values) - missing_count:,} present, {missing_count:,} missing"
    if trailing_count := len(data.values) - len(history.values):
        counts += f", {trailing_count:,} empty after the last value"
    yield "Values", f"{counts}; min {low}, mean {mean}, max {high}"
    yield from (("Gaps", text) for text in _describe_gaps(history))
    yield from (("Notes", render_flags(note)) for note in data.notes)


def _describe_columns(table: "Table", data: "SeriesSet") -> Iterator[str]:
    from gatework.data.tabular.column_roles import assign_roles, get_column_type
    from gatework.data.timeseries.unpivot import unpivot_table

    table = unpivot_table(table, data.options)
    roles = assign_roles(table, data.options, [])
    names_by_role = {"target": roles.targets, "time": roles.time, "id": roles.id}
    role_by_name = {name: role for role, names in names_by_role.items() for name in names}
    column_count = table.names.index(roles.targets[0]) + 2 if roles.layout == "rows" else _MAX_COLUMNS
    names_shown = table.names[:column_count]
    for name in names_shown:
        yield f"{role_by_name.get(name, 'unused'):<7}{name!r} ({get_column_type(table, name).value})"
    if len(table.names) > len(names_shown):
        yield f"and {len(table.names) - len(names_shown):,} more, up to {table.names[-1]!r}"


def _describe_gaps(data: "SeriesSet") -> Iterator[str]:
    import numpy as np

    from gatework.data.tabular.table import format_count

    is_missing = np.isnan(data.values)
    is_continuation = is_missing[1:] & is_missing[:-1]
    is_continuation[data.offsets[1:-1] - 1] = False
    gap_starts = np.flatnonzero(is_missing & ~np.r_[False, is_continuation])
    gap_lengths = np.flatnonzero(is_missing & ~np.r_[is_continuation, False]) - gap_starts + 1
    if not gap_starts.size:
        yield "none"
        return
    yield f"{len(gap_starts):,}; the longest:"
    for gap in np.argsort(-gap_lengths, kind="stable")[:_MAX_GAPS]:
        series = int(np.searchsorted(data.offsets, gap_starts[gap], "right")) - 1
        start = gap_starts[gap] - data.offsets[series]
        ends = data.calendar.format(data.times(series)[[start, start + gap_lengths[gap] - 1]])
        series_label = f" in {data.ids[series]!r}" if len(data) > 1 else ""
        yield f"{format_count(gap_lengths[gap], 'step')}{series_label}, {' to '.join(dict.fromkeys(ends))}"
