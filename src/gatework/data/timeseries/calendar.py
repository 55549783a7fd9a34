"""The regular time grid of a series: converts between integer positions and times."""

from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from gatework.data.tabular.table import format_count
from gatework.data.timeseries.date_parsing import DAY, HOUR, MINUTE, SECOND, WEEK
from gatework.data.timeseries.holidays import HolidayRule, add_days, get_weekdays
from gatework.data.timeseries.timestamps import STEP_SCALE
from gatework.data.timeseries.timezones import convert_to_local, format_utc_offset

if TYPE_CHECKING:
    import pandas as pd

MONDAY = 4 * DAY  # 1970-01-05
UNITS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND, "millisecond": 1000}
# The saved key of each `Calendar` field, in field order.
_SAVED_KEYS = "kind origin period slots time_of_day weekmask roll cycle zone elapsed aware holidays"
_FISCAL_STEPS = {
    "52": "1 year (52 or 53 weeks)",
    "26-26": "6 months (26 weeks)",
    "13-13-13-13": "1 quarter (13 weeks)",
    "4-4-4-4": "1 period (4 weeks)",
}
_DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass(frozen=True)
class Calendar:
    """A `period` that repeats from `origin`, with a time at each of its `slots`.

    Clock calendars count microseconds, and their slots are offsets into the period: the open hours of a week,
    say. Month calendars count months, and their slots are days of the month, 31 being its end.
    Week calendars have years of 52 or 53 weeks, which start on the weekday of `weekmask` on or before the
    date `origin` (100 * month + day); their slots are microseconds into the year.
    """

    kind: Literal["steps", "clock", "months", "weeks"] = "steps"
    origin: int = 0
    period: int = STEP_SCALE
    slots: tuple[int, ...] = (0,)
    time_of_day: int = 0  # months and weeks only, as are the next two
    weekmask: str = "1111111"
    roll: Literal["forward", "backward"] = "forward"
    cycle: int = 0  # steps only: the seasonal period implied by the labels
    zone: str | None = None
    is_utc_grid: bool = False  # keeps steps equal across daylight-saving transitions
    is_zone_aware: bool = False  # times are formatted with their UTC offset
    holidays: tuple[HolidayRule, ...] = ()

    @property
    def has_dates(self) -> bool:
        return self.kind != "steps"

    def get_ticks(self, positions: np.ndarray, shifts: np.ndarray | int = 0) -> np.ndarray:
        """Return the times as integers. `shifts` offset the origin for an out-of-phase series."""
        cycles, slots = np.divmod(positions, len(self.slots)) if len(self.slots) > 1 else (positions, 0)
        if self.kind == "weeks":
            return self._get_year_starts(cycles) + np.array(self.slots)[slots]
        starts, offsets = self.origin + shifts + cycles * self.period, np.array(self.slots)[slots]
        if self.kind != "months":
            return starts + offsets
        months, next_months = (np.asarray(starts + count).astype("datetime64[M]") for count in (0, 1))
        days = np.minimum(add_days(months, offsets - 1), add_days(next_months, -1))
        return np.busday_offset(days, 0, self.roll, self.weekmask).astype(np.int64) * DAY + self.time_of_day

    def _get_year_starts(self, years: np.ndarray) -> np.ndarray:
        month, day = divmod(self.origin, 100)
        anchors = add_days(np.asarray(12 * years + month - 1).astype("datetime64[M]"), day - 1)
        return (
            np.busday_offset(anchors, 0, "backward", self.weekmask).astype(np.int64) * DAY + self.time_of_day
        )

    def get_positions(self, ticks: np.ndarray, shifts: np.ndarray | int = 0) -> np.ndarray:
        """The position of each time; for one off the grid, that of its month or of the slot before it."""
        days_of_month = ticks
        if self.kind == "months":
            ticks, days_of_month = split_month_and_day(ticks)
        if self.kind == "weeks":
            cycles = (ticks + WEEK).astype("datetime64[us]").astype("datetime64[Y]").astype(np.int64)
            for _ in range(2):
                cycles = cycles - (ticks < self._get_year_starts(cycles))
            offsets = ticks - self._get_year_starts(cycles)
        else:
            cycles, offsets = np.divmod(ticks - (self.origin + shifts), self.period)
        if len(self.slots) == 1:
            return cycles
        slots = np.searchsorted(self.slots, days_of_month if self.kind == "months" else offsets, "right") - 1
        return cycles * len(self.slots) + slots

    def get_nearest_positions(self, ticks: np.ndarray) -> np.ndarray:
        previous = self.get_positions(ticks)
        if self.kind == "months":
            return previous
        return previous + (self.get_ticks(previous + 1) - ticks < ticks - self.get_ticks(previous))

    def floor_ticks(self, ticks: np.ndarray) -> np.ndarray:
        return self.get_ticks(self.get_positions(ticks))

    def get_times(self, positions: np.ndarray, shifts: np.ndarray | int = 0) -> np.ndarray:
        """Return naive datetime64[us], in UTC if `is_utc_grid`; or numbers, if there are no dates."""
        ticks = self.get_ticks(np.asarray(positions, dtype=np.int64), shifts)
        if self.has_dates:
            return ticks.astype("datetime64[us]")
        is_fractional = np.any(ticks % STEP_SCALE) or self.period % STEP_SCALE
        return ticks / STEP_SCALE if is_fractional else ticks // STEP_SCALE

    def to_local_time(self, times: np.ndarray) -> np.ndarray:
        if self.is_utc_grid and self.zone:
            return convert_to_local(times.astype(np.int64), self.zone).view("datetime64[us]")
        return times

    def to_pandas(self, times: np.ndarray) -> "pd.Index":
        import pandas as pd

        if not self.is_zone_aware:
            return pd.Index(self.to_local_time(times.ravel()))
        index = pd.DatetimeIndex(times.ravel())
        if self.is_utc_grid:
            return index.tz_localize("UTC").tz_convert(self.zone)
        return index.tz_localize(self.zone, np.ones(len(index), dtype=bool), nonexistent="shift_forward")

    def format(self, times: np.ndarray) -> list[str]:
        """Format as ISO 8601 at the calendar's resolution. `times` is flattened."""
        times = np.asarray(times).ravel()
        if not self.has_dates:
            return list(map(str, times.tolist()))
        local = self.to_local_time(times)
        ticks = local.astype(np.int64)
        parts = (self.origin, self.period, *self.slots) if self.kind == "clock" else (self.time_of_day,)
        resolution = np.gcd.reduce(np.concatenate([parts, ticks, [DAY]]))
        if resolution == DAY:
            return np.datetime_as_string(local, "D").tolist()
        unit: Any = "us" if resolution % 1000 else "ms" if resolution % SECOND else "s"
        texts = np.datetime_as_string(local, unit).tolist()
        if not (self.is_zone_aware and self.zone):
            return texts
        utc = self.to_pandas(times).to_numpy("datetime64[us]").astype(np.int64)
        offsets = (convert_to_local(utc, self.zone) - utc).tolist()
        names = {offset: format_utc_offset(offset) for offset in set(offsets)}
        return [text + names[offset] for text, offset in zip(texts, offsets, strict=True)]

    @property
    def seasons(self) -> tuple[int, ...]:
        """The seasonal periods that the step implies, in steps and in ascending order."""
        count = len(self.slots)
        if self.kind == "steps":
            lengths = [self.cycle * STEP_SCALE // self.period]
        elif self.kind == "months":
            lengths = [0 if 12 % self.period else 12 // self.period * count]
        elif self.kind == "weeks":
            lengths = [count]
        elif count > 1 and self.period == DAY:
            lengths = [count, 7 * count]
        elif count > 1:
            daily_counts = set(np.unique(np.array(self.slots) // DAY, return_counts=True)[1].tolist())
            lengths = [daily_counts.pop() if len(daily_counts) == 1 else 0, count]
        elif self.period == DAY:
            lengths = [7, 365]
        elif self.period > DAY:
            lengths = [0 if 364 * DAY % self.period or self.period % WEEK else 364 * DAY // self.period]
        else:
            short_spans = [MINUTE, HOUR] if self.period >= SECOND else [SECOND]
            spans = [DAY, WEEK] if self.period >= MINUTE else short_spans
            lengths = [span // self.period for span in spans if span % self.period == 0]
        return tuple(length for length in lengths if length > 1)

    @property
    def step(self) -> str:
        """A description of the step, such as "1 hour, Mon-Fri, 09:30-15:30"."""
        if self.kind == "steps":
            return f"{self.period / STEP_SCALE:.15g}"
        if self.kind == "months":
            return self._format_month_step()
        if self.kind == "weeks":
            lengths = (np.diff([*self.slots, self.period]) // WEEK).tolist()
            pattern = "-".join(map(str, lengths[: 3 if len(lengths) == 12 else 4]))
            return _FISCAL_STEPS.get(pattern, f"{pattern} weeks")
        if len(self.slots) == 1:
            return _format_duration(self.period)
        ticks = self.get_ticks(np.arange(len(self.slots) + 1))
        gaps, counts = np.unique(np.diff(ticks), return_counts=True)
        times_of_day = np.unique(ticks % DAY).astype("datetime64[us]")
        phrases = [_format_duration(int(gaps[np.argmax(counts)]) if len(times_of_day) > 1 else DAY)]
        days = np.unique(get_weekdays(ticks.astype("datetime64[us]")))
        if self.period == WEEK and len(days) < 7:
            names = [_DAY_NAMES[day] for day in days]
            is_range = np.ptp(days) + 1 == len(days) > 2
            phrases.append(f"{names[0]}-{names[-1]}" if is_range else " ".join(names))
        if len(times_of_day) > 1:
            phrases.append("-".join(str(time)[11:16] for time in times_of_day[[0, -1]]))
        return ", ".join(phrases)

    def _format_month_step(self) -> str:
        size = 12 if self.period % 12 == 0 else 3 if self.period % 3 == 0 else 1
        text = format_count(self.period // size, {12: "year", 3: "quarter", 1: "month"}[size])
        if self.slots != (1,):
            days = ["the last day" if day == 31 else f"day {day}" for day in self.slots]
            text += f", on {' and '.join(days)}"
        if self.weekmask != "1111111":
            day = "weekday" if self.weekmask.count("1") > 1 else _DAY_NAMES[self.weekmask.index("1")]
            text += f", or the {day} {'after' if self.roll == 'forward' else 'before'}"
        return text

    def state_dict(self) -> dict[str, Any]:
        return dict(zip(_SAVED_KEYS.split(), astuple(self), strict=True))

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        state = state | {"slots": tuple(state["slots"]), "holidays": tuple(map(tuple, state["holidays"]))}
        return cls(*(state[key] for key in _SAVED_KEYS.split()))


def split_month_and_day(ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Months since 1970, and days of the month with every month's last as 31."""
    days = (ticks // DAY).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    is_last_day = add_days(days, 1).astype("datetime64[M]") != months
    return months.astype(np.int64), np.where(is_last_day, 31, (days - months).astype(np.int64) + 1)


def _format_duration(microseconds: int) -> str:
    unit = next((unit for unit, size in UNITS.items() if microseconds % size == 0), "microsecond")
    return format_count(microseconds // UNITS.get(unit, 1), unit)
