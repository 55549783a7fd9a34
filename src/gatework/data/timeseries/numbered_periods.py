"""Converts week numbers and accounting period numbers within a year to times."""

import re

import numpy as np

from gatework.data.tabular.table import Table, dictionary_encode
from gatework.data.timeseries.date_parsing import DAY, NO_TIME
from gatework.data.timeseries.holidays import add_days
from gatework.data.timeseries.period_labels import normalize_period_label

# A week rule is a weekday and a day of January: week 1 starts on that weekday, on or before that day.
_ISO_RULE, _MMWR_RULE, _WEEKNUM_RULE = "Mon 4", "Sun 4", "Sun 1"
_FISCAL_RULES = [f"Sun {day}" for day in (7, 6, 3, 2, 1)]
_EPIDEMIOLOGICAL_NAME = re.compile(r"mmwr|epi[\W_]?(week|wk)", re.IGNORECASE)


def split_numbered_labels(table: Table, name: str, letter: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The years and numbers of labels such as 2024-W05, for `letter` "w"; NO_TIME for other cells.

    Returns None unless the column holds such labels, and other cells with digits are rare.
    """

    def parse_label(text: str) -> tuple[int, int]:
        match = re.fullmatch(rf"(\d{{4}})-{letter}(\d\d?)", normalize_period_label(text.lower()))
        return (int(match[1]), int(match[2])) if match else (NO_TIME, NO_TIME)

    sample = [text for text in table.sample_cells(name, 60) if re.search(r"\d", text)]
    if sum(parse_label(text)[0] != NO_TIME for text in sample) <= 0.7 * len(sample):
        return None
    texts, codes = dictionary_encode(table.columns[name])
    years, numbers = np.array(list(map(parse_label, texts.to_pylist())))[codes].T
    return years, numbers


def convert_weeks(
    table: Table, name: str, years: np.ndarray, weeks: np.ndarray, notes: list[str]
) -> np.ndarray:
    """The start of each week in microseconds. The years that have a week 53 determine the week rule."""
    is_valid = (years != NO_TIME) & (weeks >= 0) & (weeks <= 53)
    long_years = np.unique(years[is_valid & (weeks == 53)])
    default_rule = table.prior.week_rule or (_MMWR_RULE if _EPIDEMIOLOGICAL_NAME.search(name) else _ISO_RULE)
    # Only a numbering that splits the week of 1 January between two years has no consistent rule.
    rule = _WEEKNUM_RULE
    if rules := [
        candidate
        for candidate in (default_rule, _ISO_RULE, _MMWR_RULE, *_FISCAL_RULES)
        if (_count_weeks(long_years, candidate) == 53).all()
    ]:
        short_years = np.setdiff1d(years[is_valid & (years < years.max())], long_years)
        gap_counts = [(_count_weeks(short_years, candidate) == 53).sum() for candidate in rules]
        rule = rules[0 if rules[0] == default_rule else int(np.argmin(gap_counts))]
    table.state.record(week_rule=rule)
    if rule != _ISO_RULE:
        notes.append(f"weeks are not ISO weeks: week 1 starts on the Sunday on or before January {rule[4:]}")
    days = _get_year_starts(np.where(is_valid, years, 1970), rule) + 7 * (np.where(is_valid, weeks, 1) - 1)
    return np.where(is_valid, days * DAY, NO_TIME)


def _get_year_starts(years: np.ndarray, rule: str) -> np.ndarray:
    weekday, day = rule.split()
    anchors = add_days((years - 1970).astype("datetime64[Y]"), int(day) - 1)
    return np.busday_offset(anchors, 0, "backward", weekday).astype(np.int64)


def _count_weeks(years: np.ndarray, rule: str) -> np.ndarray:
    return (_get_year_starts(years + 1, rule) - _get_year_starts(years, rule)) // 7
