"""Public holidays as categorical future covariates, with one column for each lead and lag."""

import re
from collections import Counter

import numpy as np

from gatework.data import SeriesSet
from gatework.data.timeseries.dataset import Covariate

_DAY_OFFSETS, _WEEK_OFFSETS = [0, -1, 1, -2], [0, -1, 1]  # in order of precedence
_MAX_DAYS_PER_YEAR = 20  # some countries list every Sunday
_COLUMN_PREFIX, _POOLED_NAME = "public holiday [", "holiday"
_NAME_SEARCH_YEARS = 15
_SUFFIX = re.compile(r" \((observed|estimated|observed, estimated)\)")


class HolidayRegion:
    """Validates COUNTRY or COUNTRY-SUBDIVISION."""

    def convert(self, value: object) -> str:
        country, separator, subdivision = str(value).strip().partition("-")
        for variant in (subdivision, subdivision.upper()):
            try:
                list_holidays(region := f"{country.upper()}{separator}{variant}", range(0))
            except NotImplementedError:
                continue
            return region
        raise ValueError(value)

    def __str__(self) -> str:
        return "an ISO 3166 code that the holidays package supports, such as DE, DE-BY or US-CA"


def list_holidays(region: str, years: range) -> dict[np.datetime64, str]:
    """Return the name of each holiday by date. A substitute day has the name of its holiday."""
    import holidays

    country, _, subdivision = region.partition("-")
    # A fixed language keeps the names, which a run saves, independent of the locale.
    calendar = holidays.country_holidays(country, subdivision or None, years, language="en_US")
    names = {np.datetime64(day): _SUFFIX.sub("", calendar.get_list(day)[0]) for day in sorted(calendar)}
    counts = Counter(names.values())
    return {day: name for day, name in names.items() if counts[name] <= _MAX_DAYS_PER_YEAR * len(years)}


def list_holiday_names(region: str, year: int, is_pooled: bool) -> set[str]:
    """Return the categories that `encode_holidays` can give in the years around `year`."""
    years = range(year - _NAME_SEARCH_YEARS, year + _NAME_SEARCH_YEARS)
    return {_POOLED_NAME} if is_pooled else set(list_holidays(region, years).values())


def is_holiday_column(name: str) -> bool:
    return name.startswith(_COLUMN_PREFIX)


def encode_holidays(
    region: str, history: SeriesSet, step_count: int, is_pooled: bool = False
) -> tuple[dict[str, Covariate], dict[str, np.ndarray]]:
    """Return the columns over `history`, and their (series, step_count) codes after it.

    A step belongs to one column at most. Steps longer than a day take the holiday that they contain.
    With `is_pooled`, all holidays are one category.
    """
    calendar = history.calendar
    times = np.r_[history.get_all_times(), history.get_all_future_times(step_count).ravel()]
    days = calendar.to_local_time(times).astype("datetime64[D]")
    first_year, last_year = (
        day.astype("datetime64[Y]").astype(int) + 1970 for day in (days.min(), days.max())
    )
    names = list_holidays(region, range(first_year - 1, last_year + 2))
    names = dict.fromkeys(names, _POOLED_NAME) if is_pooled else names
    categories = tuple(sorted(set(names.values())))
    dates, codes = (
        np.array(list(names), "datetime64[D]"),
        np.array(list(map(categories.index, names.values()))),
    )

    step_days = np.median(np.diff(calendar.get_times(np.arange(15)))) / np.timedelta64(1, "D")
    if step_days <= 1:
        keys, holiday_keys, offsets = days.astype(np.int64), dates.astype(np.int64), _DAY_OFFSETS
    else:
        keys = calendar.get_positions(times.astype(np.int64))
        holiday_keys = calendar.get_positions(dates.astype("datetime64[us]").astype(np.int64))
        # A week's label can be its first or its last day, so both neighbors are needed.
        offsets = _WEEK_OFFSETS if step_days < 28 else [0]

    start, past, future = keys.min(), {}, {}
    is_free = np.ones(keys.max() - start + 1, bool)
    for offset in offsets:
        column, indices = np.full(len(is_free), np.nan), holiday_keys + offset - start
        is_inside = (indices >= 0) & (indices < len(column))
        column[indices[is_inside]] = codes[is_inside]
        column[~is_free] = np.nan
        is_free &= np.isnan(column)
        name, values = f"{_COLUMN_PREFIX}{offset:+}]", column[keys - start]
        past[name] = Covariate(values[: len(history.values)], categories)
        future[name] = values[len(history.values) :].reshape(len(history), step_count)
    return past, future
