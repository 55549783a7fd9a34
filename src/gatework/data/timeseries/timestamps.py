"""Parses a table's time columns as timestamps or step numbers."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gatework.data.tabular import type_inference
from gatework.data.tabular.table import (
    Table,
    cast_to_numpy,
    cast_to_text,
    dictionary_encode,
    normalize_column_name,
)
from gatework.data.tabular.type_inference import ANNOTATION_PATTERN, CellType
from gatework.data.timeseries import date_parsing
from gatework.data.timeseries.date_order import infer_date_order, parse_numbered_months
from gatework.data.timeseries.date_parsing import DAY, HOUR, MINUTE, NO_TIME, SECOND, parse_month_name
from gatework.data.timeseries.date_patterns import infer_rewrite_rule
from gatework.data.timeseries.holidays import add_days
from gatework.data.timeseries.numbered_periods import convert_weeks, split_numbered_labels
from gatework.data.timeseries.period_labels import infer_first_month, normalize_period_label, parse_year_label
from gatework.data.timeseries.timezones import convert_to_local
from gatework.preprocessing.missing import MISSING_MARKERS

_COMPONENT_ALIASES = {
    "year": "year yr yy yyyy 년 연 연도 년도 年 年份 jahr année annee año ano anno jaar год fy fiscalyear "
    "financialyear epiyear mmwryear isoyear",
    "quarter": "quarter qtr 분기 季度 quartal trimestre квартал",
    "month": "month mon mo mnth mm 월 月 月份 monat mois mes mês mese maand месяц",
    "week": "week wk 주 주차 woche kw semaine semana epiweek mmwrweek isoweek fiscalweek weeknumber",
    "day": "day dy dd doy dayofyear 일 日 tag jour día dia giorno dag день",
    "hour": "hour hr hh hourending 시 시간 time 時 时 stunde uhrzeit heure hora ora uur 시각",
    "minute": "minute 분 分",
    "second": "second sec 초 秒",
}
_COMPONENT_BY_NAME = {name: part for part, names in _COMPONENT_ALIASES.items() for name in names.split()}
YEAR_TO_SECOND = ("year", "month", "day", "hour", "minute", "second")
STEP_SCALE = 1_000_000  # step numbers such as 0.25 are held as integers too

_DATE_TIME_PATTERN = (
    r"(?i)^(?P<date>.*?\S)(?:,? +|T|_|,? at )"
    r"(?P<clock>(?:오[전후] ?)?\d{1,2}(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\.\d\d\.\d\d(?:\.\d+)?|"
    r"[시时時].*?| ?[ap]m|\d{3}|\d{5})"
    r"(?: ?[ap]\.?m\.?)?) ?(?P<zone>(?:[a-z]{1,4})?(?: ?[-+]\d\d?:?(?:\d\d)?)?)(?P<year>(?: \d{4})?)$"
)
_REWRITE_RULES = {
    r"[\s\x{a0}\x{202f}]+": " ",
    r"^(.*\d{4}.*?)(?: [-–] | to | ?~ ?).*\d{4}.*$": r"\1",  # a range is dated by its start
    r"^(\d{4}-\d\d-\d\d)[-_ T](\d\d)$": r"\1 \2:00",
    r"^(\d{4}-\d\d-\d\d)[-_ T](\d\d)[-.](\d\d)$": r"\1 \2:\3",
    r"^(\d{4}-\d\d-\d\d)[-_ T](\d\d)-(\d\d)-(\d\d)$": r"\1 \2:\3:\4",
    r"^(\d{4}-\d\d-\d\d)/\d{4}-.*": r"\1",
    r"([/A-Za-z]\d{4}):(\d\d:)": r"\1 \2",
}
_PLAIN_NUMBER = r"-?[0-9]+(\.[0-9]+)?(e\+?[0-9][0-9]?)?"
_STEP_NAME = re.compile(r"t|n|no\.?|id|index|idx|row|(time_?)?steps?|epoch|iter\w*|obs\w*|sample|tick")
_DATE_NAME = re.compile(r"date|time|^ds$|^ts$|^dt$|unix|epoch|날짜|일자|일시")
_COMPONENT_BY_LETTER = {"d": "day", "m": "month", "y": "year"}
_SPREADSHEET_EPOCH = -25_569  # 1899-12-30
_MAX_TICKS = 2.5e17  # microseconds; about the year 9900


@dataclass(frozen=True)
class Timestamps:
    """Local microseconds since 1970, or step numbers times STEP_SCALE. NO_TIME marks an unparsed cell."""

    values: np.ndarray
    has_dates: bool = True
    offsets: np.ndarray | None = None  # from UTC, where the source gives them
    zone: str | None = None
    cycle: int = 0  # steps per year, for months that are numbered but not dated
    order: str | None = None  # the inferred date order, if the format is ambiguous

    def take(self, rows: np.ndarray | slice) -> Self:
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, values=self.values[rows], offsets=offsets)


def make_row_numbers(count: int) -> Timestamps:
    return Timestamps(np.arange(1, count + 1) * STEP_SCALE, has_dates=False)


def get_component_by_name(name: str) -> str | None:
    return _COMPONENT_BY_NAME.get(re.sub("[<>_]", "", normalize_column_name(name)))


def infer_month_or_quarter(table: Table, name: str) -> str | None:
    """Return "month" for cells such as Jan or M01, "quarter" for Q1, "period" for P01, and otherwise None."""
    sample = table.sample_cells(name, 60)
    if 2 * sum(bool(parse_month_name(text) or re.fullmatch(r"M\d\d", text)) for text in sample) > len(sample):
        return "month"
    prefix = "p?" if re.fullmatch(r"(fiscal|accounting)?_?period", normalize_column_name(name)) else "p"
    has_periods = all(re.fullmatch(rf"(?i){prefix}(0?[1-9]|1[0-3])", text) for text in sample)
    if has_periods and len(set(sample)) > 4 and "period" in normalize_column_name(name):
        return "period"
    labels = (normalize_period_label(text.lower()) for text in sample)
    quarter_count = sum(bool(re.fullmatch("q0?[1-5]", label)) for label in labels)
    return "quarter" if 2 * quarter_count > len(sample) else None


def parse_timestamps(table: Table, names: Sequence[str], order: str | None, notes: list[str]) -> Timestamps:
    """Parse one column, a date and a time of day, or a year and its finer components."""
    if len(names) == 1:
        return _parse_column(table, names[0], order, notes)
    starts_with_year = get_component_by_name(names[0]) == "year" or infer_month_or_quarter(
        table, names[1]
    ) in ("month", "quarter")
    if not starts_with_year and [get_component_by_name(name) for name in names[2:]] in ([], ["minute"]):
        days = _parse_column(table, names[0], order, notes)
        if days.has_dates and get_component_by_name(names[1]) not in ("year", "month"):
            midnights = days.values - days.values % DAY * (days.values != NO_TIME)
            if (midnights == NO_TIME).any():
                midnights = _forward_fill(midnights, table.columns[names[0]])
            columns = [table.columns[name] for name in names[1:]]
            minutes = [
                _map_distinct(column, lambda text: date_parsing.parse_clock(f"0:{text}"))
                for column in columns[1:]
            ]
            return replace(days, values=_add_ticks(midnights, _parse_clock_column(columns[0]), *minutes))
    return _parse_components(table, names, notes)


def _add_ticks(*terms: np.ndarray) -> np.ndarray:
    return np.where(np.any([term == NO_TIME for term in terms], axis=0), NO_TIME, sum(terms))


def _forward_fill(values: np.ndarray, column: pa.ChunkedArray) -> np.ndarray:
    """Fill empty cells from above: merged cells hold a year or date only in their first row."""
    is_present = pc.not_equal(pc.utf8_trim_whitespace(cast_to_text(column)), "").to_numpy()
    return values[np.maximum.accumulate(np.arange(len(values)) * is_present)]


def _map_distinct(column: pa.ChunkedArray, parse: Callable[[str], int]) -> np.ndarray:
    texts, codes = dictionary_encode(column)
    return np.array([parse(text) for text in texts.to_pylist()], dtype=np.int64)[codes]


def _parse_clock_column(column: pa.ChunkedArray) -> np.ndarray:
    # Times typed as numbers lose their leading zeros: 30 is 00:30 where 2330 occurs.
    texts = dictionary_encode(column)[0].to_pylist()
    width = max((len(text) + len(text) % 2 for text in texts if text.isdecimal()), default=0)
    return _map_distinct(
        column,
        lambda text: date_parsing.parse_clock(
            text.zfill(width) if text.isdecimal() else re.split("[-–~]", text)[0]
        ),
    )


def _parse_components(table: Table, names: Sequence[str], notes: list[str]) -> Timestamps:
    components = [infer_month_or_quarter(table, name) or get_component_by_name(name) for name in names]
    if None in components or "year" not in components:
        components = [name or default for name, default in zip(components, YEAR_TO_SECOND, strict=False)]
    if len(set(components)) < len(names):
        components = [*YEAR_TO_SECOND[: len(names)]]

    def parse_component(text: str) -> int:
        label = normalize_period_label(text.lower())
        digits = re.fullmatch(r"(?:[qmwp]|week ?)?(\d{1,4})(?:\.0+)? ?(?:분기|[년월주일분초年月日])?", label)
        return int(digits[1]) if digits else parse_month_name(text) or parse_year_label(text) or NO_TIME

    columns = {key: table.columns[name] for key, name in zip(components, names, strict=False)}
    clock = _parse_clock_column(columns.pop("hour")) if "hour" in columns else np.zeros(len(table), np.int64)
    fields = {key: _map_distinct(column, parse_component) for key, column in columns.items()}
    if len(fields) > 1:
        fields["year"] = _forward_fill(fields["year"], columns["year"])
    if list(fields) == ["year", "period"]:
        return _count_periods(fields["year"], fields["period"], notes)
    is_invalid = np.any([clock == NO_TIME, *(values == NO_TIME for values in fields.values())], axis=0)
    fields = {key: np.where(is_invalid, 1, values) for key, values in fields.items()}
    year, day = fields["year"], fields.get("day", 1)
    month = fields.get("month", 3 * fields.get("quarter", np.ones_like(year)) - 2)
    is_invalid |= (month < 1) | (month > 12) | (day < 1) | (year > 9999)
    default = table.prior.first_month or 1
    first_month = (
        infer_first_month(year[~is_invalid], month[~is_invalid], default) if "month" in fields else 1
    )
    if first_month > 1:
        table.state.record(first_month=first_month)
        notes.append(f"each year starts in month {first_month}, and is dated by its start")
        year = year + (month < first_month)
    if year.max() < 100 and len(fields) == 2 and {"month", "quarter"} & set(fields):
        cycle = 12 if "month" in fields else 4
        steps = (year - year[~is_invalid].min(initial=100)) * cycle + fields.get(
            "month", fields.get("quarter", 0)
        )
        return Timestamps(np.where(is_invalid, NO_TIME, steps * STEP_SCALE), has_dates=False, cycle=cycle)
    if year.max() < 100:
        distinct_years = np.unique(year[~is_invalid])
        centuries = date_parsing.infer_centuries(set(distinct_years.tolist()))
        year = year + np.array([centuries.get(key, 0) for key in range(100)])[year]
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = add_days(months, day - 1)
    if "week" in fields:
        name = names[components.index("week")]
        ticks = convert_weeks(table, name, np.where(is_invalid, NO_TIME, year), fields["week"], notes)
        days, is_invalid = ticks // DAY + (day - 1), ticks == NO_TIME
    elif "month" in fields or "day" not in fields:  # else it is the day of the year
        is_invalid |= days.astype("datetime64[M]") != months
    clock = clock + fields.get("minute", 0) * MINUTE + fields.get("second", 0) * SECOND
    return Timestamps(np.where(is_invalid, NO_TIME, days.astype(np.int64) * DAY + clock))


def _parse_column(table: Table, name: str, order: str | None, notes: list[str]) -> Timestamps:
    column = table.columns[name]
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _convert_timestamps(column)
    if pa.types.is_duration(column.type):
        return Timestamps(cast_to_numpy(column, pa.duration("us"), NO_TIME), has_dates=False)
    if annotated := [text for text in table.sample_cells(name) if re.search(ANNOTATION_PATTERN, text)]:
        notes.append(f"{name!r}: ignored annotations, as in {annotated[-1]!r}")
        column = pc.replace_substring_regex(pc.utf8_trim_whitespace(column), ANNOTATION_PATTERN, r"\1")
        table = replace(table, columns={name: column})
    if rule := infer_rewrite_rule(name, table.sample_cells(name)):
        pattern, replacement, description = rule
        notes.append(f"{name!r} holds {description}")
        column = pc.replace_substring_regex(cast_to_text(column), rf"^\s*{pattern}\s*$", replacement)
        table = replace(table, columns={name: column})
    sample = table.sample_cells(name)
    if sum(bool(re.fullmatch(_PLAIN_NUMBER, text)) for text in sample) * 2 > len(sample):
        return _parse_numbers(table, name, notes)
    if type_inference.infer_column_type(sample) is CellType.CLOCK:
        notes.append("times of day without dates: counted in seconds from the first midnight")
        clock = _parse_clock_column(column)
        days = np.cumsum(np.diff(np.maximum(clock, 0), prepend=0) < -DAY // 2)
        return Timestamps(_add_ticks(clock, days * DAY), has_dates=False)
    with suppress(pa.ArrowInvalid):
        return _parse_iso(cast_to_text(column))
    if weeks := split_numbered_labels(table, name, "w"):
        return Timestamps(convert_weeks(table, name, *weeks, notes))
    if periods := split_numbered_labels(table, name, "p"):
        return _count_periods(*periods, notes)
    return _parse_text(table, name, order, notes)


def _count_periods(years: np.ndarray, numbers: np.ndarray, notes: list[str]) -> Timestamps:
    notes.append("accounting periods are read as numbered steps, not dates")
    is_valid = (years != NO_TIME) & (numbers >= 1) & (numbers <= 13)
    cycle = int(numbers[is_valid].max(initial=1))
    steps = (years - years[is_valid].min(initial=9999)) * cycle + numbers
    return Timestamps(np.where(is_valid, steps * STEP_SCALE, NO_TIME), has_dates=False, cycle=cycle)


def _parse_iso(column: pa.ChunkedArray) -> Timestamps:
    """Arrow's parser, which raises ArrowInvalid unless every cell is ISO 8601."""
    has_zone = bool(re.search(r":\d\d(\.\d+)?[-+Z]", column[0].as_py()))
    arrow_type = pa.timestamp("us", "UTC" if has_zone else None)
    column[:100].cast(arrow_type)  # a failure is slow in proportion to the cells that fail
    values = cast_to_numpy(column, arrow_type, NO_TIME)
    if not has_zone:
        return Timestamps(values)
    if pc.all(pc.ends_with(column, "Z")).as_py():
        return _mark_as_utc(Timestamps(values))
    suffixes = pc.utf8_slice_codeunits(column, -6)
    offsets = _map_distinct(
        suffixes, lambda text: 0 if text[-1:] in ("Z", "") else date_parsing.parse_utc_offset(text)
    )
    return Timestamps(_add_ticks(values, offsets), offsets=offsets)


def _mark_as_utc(times: Timestamps) -> Timestamps:
    return replace(times, offsets=np.broadcast_to(np.int64(0), times.values.shape))


def _convert_timestamps(column: pa.ChunkedArray) -> Timestamps:
    zone = getattr(column.type, "tz", None)
    utc = cast_to_numpy(column, pa.timestamp("us", zone), NO_TIME)
    if zone is None:
        return Timestamps(utc)
    local = convert_to_local(utc, zone)
    return Timestamps(local, offsets=local - utc, zone=zone)


def _parse_numbers(table: Table, name: str, notes: list[str]) -> Timestamps:
    """Parse numbers as dates only if their magnitude or the column name is unambiguous."""
    column = table.columns[name]
    if pa.types.is_int64(column.type) and not column.null_count:
        # Counts that start below 1000 and stay below any Unix time need no conversion through floats.
        steps = np.require(column.to_numpy(), requirements="W")
        if 0 <= steps.min() < 1000 and steps.max() < 1e8 and (steps[:1000] < 1000).mean() > 0.5:
            return Timestamps(np.multiply(steps, STEP_SCALE, out=steps), has_dates=False)
    try:
        numbers = cast_to_numpy(column, pa.float64(), np.nan)
    except pa.ArrowInvalid:
        column = pc.utf8_trim_whitespace(column)
        numeric = pc.match_substring_regex(column, f"^{_PLAIN_NUMBER}$")
        numbers = pc.if_else(numeric, column, None).cast(pa.float64()).to_numpy()
    is_invalid = ~np.isfinite(numbers)
    sample = numbers[~is_invalid][:: len(numbers) // 100_000 + 1]
    low, high = np.quantile(sample, [0.1, 0.9], method="nearest")
    numbers = np.where(is_invalid, low, numbers) if is_invalid.any() else numbers
    is_integer = bool((numbers == np.floor(numbers)).all())
    normalized_name = normalize_column_name(name)
    has_date_name, has_step_name = _DATE_NAME.search(normalized_name), _STEP_NAME.fullmatch(normalized_name)

    def make_timestamps(values: np.ndarray, description: str = "", has_dates: bool = True) -> Timestamps:
        notes.extend([f"{name!r} holds {description}"] if description else [])
        is_unparsed = is_invalid | (values > _MAX_TICKS) | (values < -_MAX_TICKS)
        if values.dtype.kind == "f":
            values[is_unparsed] = 0
            values = np.rint(values, out=values).astype(np.int64)
        values[is_unparsed] = NO_TIME
        return Timestamps(values, has_dates)

    min_year = 1000 if get_component_by_name(name) == "year" else 1600
    if min_year <= low <= high < 2400 and not has_step_name:
        months = _parse_decimal_years(numbers, is_integer, column).astype("datetime64[M]")
        return make_timestamps(months.astype("datetime64[us]").view(np.int64))
    digits = len(str(int(high)))
    has_year_prefix = digits in (6, 8, 10, 12, 14) and 1600 <= low // 10 ** (digits - 4) < 2400
    if is_integer and has_year_prefix and not has_step_name:
        compact_ticks = _parse_compact_dates(numbers.astype(np.int64), digits)
        if (compact_ticks != NO_TIME).mean() > 0.9:
            return make_timestamps(compact_ticks)
    is_counter = has_step_name and not has_date_name and normalized_name != "t"
    reference, min_seconds = (high, 1e8) if has_date_name else (low, 6e8)
    for per_second in (1, 10**3, 10**6, 10**9):
        if high / per_second < 4.2e9 and reference / per_second >= min_seconds and not is_counter:
            seconds, fraction = np.divmod(numbers, per_second)
            ticks = seconds.clip(-3e11, 3e11).astype(np.int64) * SECOND
            ticks += np.round(fraction * SECOND / per_second).astype(np.int64)
            return _mark_as_utc(make_timestamps(ticks, "Unix times, shown in UTC"))
    # A "time" column may count seconds, which increase faster than fractions of a day.
    has_fractions = not is_integer and low > 30_000 and high < 60_000 and high - low < len(numbers) / 2
    is_serial_date = re.search("date|날짜|일자|일시", normalized_name) or (has_date_name and has_fractions)
    if 10_000 <= low <= high < 80_000 and is_serial_date:
        seconds = np.round((numbers + _SPREADSHEET_EPOCH) * 86_400).clip(-3e11, 3e11)
        return make_timestamps(seconds.astype(np.int64) * SECOND, "spreadsheet day numbers")
    return make_timestamps(numbers * STEP_SCALE, has_dates=False)


def _parse_decimal_years(years: np.ndarray, is_integer: bool, column: pa.ChunkedArray) -> np.ndarray:
    """Months since 1970, from 2020, from 2020.01 (year and month) or from 2020.083 (a fraction)."""
    year, fraction = np.divmod(years.clip(1, 9999), 1)
    hundredths = np.round(fraction * 100, 6)
    month = np.floor(fraction * 12 + 0.1)
    if not is_integer and np.isin(hundredths, np.arange(1, 13)).all():
        month = hundredths - 1
    elif not is_integer and np.isin(hundredths, (10, 20, 30, 40)).all():
        month = (hundredths / 10 - 1) * 3
    elif not is_integer and np.isin(hundredths, (11, 12, *range(10, 100, 10))).all():
        month = _map_distinct(
            column, lambda text: int(text.partition(".")[2] or 1) if text[:4].isdecimal() else 1
        )
        month -= 1
    return ((year - 1970) * 12 + month).astype(np.int64)


def _parse_compact_dates(numbers: np.ndarray, digits: int) -> np.ndarray:
    """202001, 20200131, 2020013123 and so on."""
    padded = numbers * 10 ** (14 - digits) + (digits == 6) * 10**6
    month, day, hour, minute, second = (padded // 10**power % 100 for power in (8, 6, 4, 2, 0))
    months = ((padded // 10**10 - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = add_days(months, day - 1)
    is_valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    is_valid &= (hour <= 24) & (minute < 60) & (second < 60)
    ticks = days.astype(np.int64) * DAY + hour * HOUR + minute * MINUTE + second * SECOND
    return np.where(is_valid, ticks, NO_TIME)


def _parse_text(table: Table, name: str, order: str | None, notes: list[str]) -> Timestamps:
    texts, codes = dictionary_encode(table.columns[name])
    texts = texts.cast(pa.string())
    for pattern, replacement in _REWRITE_RULES.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    fields = pc.extract_regex(texts, _DATE_TIME_PATTERN)
    # In "5 Jan 2020" the year is not 20:20.
    is_bare_number = pc.match_substring_regex(fields.field("clock"), r"^\d+$")
    is_full_date = pc.match_substring_regex(fields.field("date"), r"^(\d{8}|\d{4}-\d\d-\d\d)$")
    has_clock = pc.and_not(fields.is_valid(), pc.and_not(is_bare_number, is_full_date))

    def select_field(values: pa.Array, default_value: pa.Array | str) -> pa.ChunkedArray:
        return pa.chunked_array([pc.if_else(has_clock, values, default_value)])

    day_part = pc.binary_join_element_wise(fields.field("date"), fields.field("year"), "")
    day_texts, day_codes = dictionary_encode(select_field(day_part, texts))
    date_parts = [
        None if text.lower() in MISSING_MARKERS else date_parsing.parse_date_parts(text)
        for text in day_texts.to_pylist()
    ]
    if (months := parse_numbered_months(date_parts)) is not None:
        first = table.get_cell(0, name).strip()
        notes.append(f"{name!r} has no full year ({first!r}): read as numbered months, not dates")
        steps = np.where(months == NO_TIME, NO_TIME, months * STEP_SCALE)
        return Timestamps(steps[day_codes[codes]], has_dates=False, cycle=12)
    location = f"{table.source}, column {name!r}"
    days, used_order = infer_date_order(
        date_parts, order, day_texts.to_pylist(), location, table.prior.date_order
    )
    table.record_date_order(used_order)
    if used_order and not order:
        notes.append(f"dates are {'/'.join(_COMPONENT_BY_LETTER[letter] for letter in used_order)}")
    clock = _map_distinct(select_field(fields.field("clock"), "0"), date_parsing.parse_clock)
    values = _add_ticks(np.where(days == NO_TIME, NO_TIME, days * DAY)[day_codes], clock)
    zones = select_field(fields.field("zone"), "")
    if not pc.any(pc.not_equal(zones, "")).as_py():
        return Timestamps(values[codes], order=used_order)
    offsets = _map_distinct(zones, date_parsing.parse_utc_offset)
    values = np.where(offsets == NO_TIME, NO_TIME, values)
    return Timestamps(values[codes], offsets=offsets[codes], order=used_order)
