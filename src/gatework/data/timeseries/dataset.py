"""One or many series on a shared calendar."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from gatework.data.options import DEFAULTS, ReadOptions
from gatework.data.tabular.schema import TableSchema
from gatework.data.tabular.table import format_count, format_list
from gatework.data.timeseries.calendar import Calendar
from gatework.data.timeseries.holidays import match_holidays

_MAX_SUMMARY_NOTES_LENGTH = 200


@dataclass(frozen=True, eq=False)
class Covariate:
    """Numbers, or codes into `categories`; NaN where missing."""

    values: np.ndarray
    categories: tuple[str, ...] | None = None
    is_zero_filled: bool = False  # empty cells counted as 0 in the mean of each step's rows

    def recode(self, categories: Sequence[str] | None) -> np.ndarray:
        """Return the values as codes into `categories`, with NaN for an unknown label."""
        if categories is None:
            return self.values
        values, labels = self.values, self.categories
        if labels is None:  # the labels were parsed as numbers
            numbers, codes = np.unique(values, return_inverse=True)
            values, labels = np.where(np.isnan(values), np.nan, codes), tuple(f"{n:.15g}" for n in numbers)
        codes_by_label = {name: code for code, name in enumerate(categories)}
        recoding = np.array([*(codes_by_label.get(name, np.nan) for name in labels), np.nan])
        return recoding[np.nan_to_num(values, nan=-1).astype(np.int64)]


@dataclass(frozen=True, eq=False)
class Series:
    id: str
    values: np.ndarray
    start: int
    covariates: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class SeriesSet:
    """Series `i` is `values[offsets[i]:offsets[i + 1]]`, from position `starts[i]` of the calendar on.

    `values` are float64 with NaN where missing. `shifts` are zero, except for a series that is out of phase
    with the calendar, such as weeks that end on another day.
    """

    target: str
    ids: list[str]
    values: np.ndarray
    offsets: np.ndarray
    starts: np.ndarray
    shifts: np.ndarray
    calendar: Calendar
    covariates: dict[str, Covariate] = field(default_factory=dict)
    options: ReadOptions = DEFAULTS
    notes: list[str] = field(default_factory=list)
    source: str = "the data"
    is_event_log: bool | None = None  # set only with `aggregate="sum"`
    table_schema: TableSchema = field(default_factory=TableSchema)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Series:
        index = range(len(self))[index]
        rows = slice(self.offsets[index], self.offsets[index + 1])
        covariates = {name: covariate.values[rows] for name, covariate in self.covariates.items()}
        return Series(self.ids[index], self.values[rows], int(self.starts[index]), covariates)

    def __iter__(self) -> Iterator[Series]:
        return map(self.__getitem__, range(len(self)))

    @cached_property
    def lengths(self) -> np.ndarray:
        lengths = np.diff(self.offsets)
        lengths.flags.writeable = False
        return lengths

    def trim_trailing_missing(self) -> Self:
        """Each series up to its last value that is not missing."""
        if not np.isnan(self.values[self.offsets[1:] - 1]).any():
            return self
        is_present = np.r_[~np.isnan(self.values), False]
        is_present_run_end = is_present[:-1] & ~is_present[1:]
        is_present_run_end[self.offsets[1:] - 1] = is_present[self.offsets[1:] - 1]
        run_ends = np.flatnonzero(is_present_run_end)
        ends = run_ends[np.searchsorted(run_ends, self.offsets[1:]) - 1] + 1
        return self.slice_series(self.offsets[:-1], ends)

    def slice_series(self, begins: np.ndarray, ends: np.ndarray) -> Self:
        """Cut series `i` to `values[begins[i]:ends[i]]`, and drop those that become empty."""
        is_nonempty, limits = begins < ends, (self.offsets[:-1], self.offsets[1:])
        bounds = np.column_stack(
            [limits[0], begins.clip(*limits), np.maximum(begins, ends).clip(*limits), limits[1]]
        )
        mask = np.repeat(np.tile([False, True, False], len(self)), np.diff(bounds).ravel())
        return replace(
            self,
            ids=list(compress(self.ids, is_nonempty)),
            values=self.values[mask],
            offsets=np.r_[0, np.cumsum((ends - begins)[is_nonempty])],
            starts=(self.starts + begins - self.offsets[:-1])[is_nonempty],
            shifts=self.shifts[is_nonempty],
            covariates={
                name: replace(column, values=column.values[mask]) for name, column in self.covariates.items()
            },
        )

    def select_series(self, indices: np.ndarray, lengths: np.ndarray | None = None) -> Self:
        """Keep the series at `indices`, cut or padded with NaN to `lengths` steps."""
        lengths = self.lengths[indices] if lengths is None else lengths
        offsets = np.r_[0, np.cumsum(lengths)]
        steps = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
        is_present = steps < np.repeat(self.lengths[indices], lengths)
        rows = (steps + np.repeat(self.offsets[indices], lengths)) * is_present
        return replace(
            self,
            ids=[self.ids[index] for index in indices],
            values=np.where(is_present, self.values[rows], np.nan),
            offsets=offsets,
            starts=self.starts[indices],
            shifts=self.shifts[indices],
            covariates={
                name: replace(column, values=np.where(is_present, column.values[rows], np.nan))
                for name, column in self.covariates.items()
            },
        )

    def times(self, index: int) -> np.ndarray:
        positions = self.starts[index] + np.arange(self.lengths[index])
        return self.calendar.get_times(positions, self.shifts[index])

    def get_future_times(self, index: int, count: int) -> np.ndarray:
        end = self.starts[index] + self.lengths[index]
        return self.calendar.get_times(end + np.arange(count), self.shifts[index])

    def get_all_times(self) -> np.ndarray:
        """The time of each of `values`."""
        positions = np.arange(len(self.values)) + np.repeat(self.starts - self.offsets[:-1], self.lengths)
        return self.calendar.get_times(positions, np.repeat(self.shifts, self.lengths))

    def get_all_future_times(self, count: int) -> np.ndarray:
        """(series, count): the next steps of the grid, holidays included."""
        positions = (self.starts + self.lengths)[:, None] + np.arange(count)
        return self.calendar.get_times(positions, self.shifts[:, None])

    def get_non_holiday_steps(self, count: int) -> np.ndarray:
        """(series, count): which of the future steps, counted from 0, are not holidays."""
        search_length = count
        while True:
            is_open = ~self.get_holiday_mask(self.get_all_future_times(search_length))
            if is_open.sum(axis=1).min() >= count:
                return np.argsort(~is_open, axis=1, kind="stable")[:, :count]
            search_length *= 2

    def get_holiday_mask(self, times: np.ndarray) -> np.ndarray:
        if not self.calendar.holidays or not times.size:
            return np.zeros(times.shape, dtype=bool)
        days = self.calendar.to_local_time(times).astype("datetime64[D]")
        return match_holidays(days, self.calendar.holidays)

    @property
    def span(self) -> list[str]:
        """The earliest and the latest time."""
        first = self.calendar.get_times(self.starts, self.shifts).min()
        last = self.calendar.get_times(self.starts + self.lengths - 1, self.shifts).max()
        return self.calendar.format(np.array([first, last]))

    @property
    def summary(self) -> str:
        """A description of the data, with notes on skipped or converted cells on a second line."""
        subject = format_list([self.target]) if len(self) == 1 else f"{len(self):,} series"
        first, last = (history := self.trim_trailing_missing()).span
        missing_count = int(np.isnan(history.values).sum())
        value_count = format_count(len(history.values) - missing_count, "value")
        text = (
            f"Read {subject} from {self.source}: {value_count}, {missing_count:,} missing, "
            f"{first} to {last}, step {self.calendar.step}."
        )
        if trailing_count := len(self.values) - len(history.values):
            text += f" After the last value: {format_count(trailing_count, 'step')} with an empty target."
        if not self.notes:
            return text
        note_count = max(
            1, int(np.searchsorted(np.cumsum([len(note) for note in self.notes]), _MAX_SUMMARY_NOTES_LENGTH))
        )
        omitted_count = len(self.notes[note_count:])
        suffix = f"; and {omitted_count} more (see gatework inspect)" if omitted_count else ""
        return f"{text}\nNotes: {'; '.join(self.notes[:note_count])}{suffix}."
