"""Infers recurring holidays from the days without data, so that forecasts skip them."""

import numpy as np
from dateutil.easter import easter

# A rule is saved as it is: (kind, month, day, weekday), with Monday as 0:
#   "date"     that day of that month
#   "after"    the first such weekday from that day on
#   "easter"   `day` days from Easter Sunday
#   "moved"    that date, when it falls on `weekday` % 7, moved by `weekday` // 7 days
#   "weekday"  every such weekday
HolidayRule = tuple[str, int, int, int]

# These need one closed occurrence; any other rule needs three consecutive years.
_COMMON_HOLIDAYS: set[HolidayRule] = {
    *(("date", month, day, 0) for month, day in ((1, 1), (5, 1), (7, 4), (12, 25), (12, 26))),
    *(("easter", 0, days, 0) for days in (-2, 1)),
    *(("after", month, day, 0) for month, day in ((1, 15), (2, 15), (5, 25), (9, 1))),
    ("after", 11, 22, 3),
}
_SUNDAY_TO_MONDAY, _SATURDAY_TO_FRIDAY, _SATURDAY_TO_MONDAY, _SUNDAY_TO_TUESDAY = 6 + 7, 5 - 7, 5 + 14, 6 + 14
_OBSERVANCE_SHIFTS = (_SUNDAY_TO_MONDAY, _SATURDAY_TO_FRIDAY, _SATURDAY_TO_MONDAY, _SUNDAY_TO_TUESDAY)


def add_days(dates: np.ndarray | np.datetime64, day_counts: np.ndarray | int) -> np.ndarray:
    """Return datetime64[D]. A month or a year counts from its first day."""
    return dates.astype("datetime64[D]") + np.asarray(day_counts).astype("timedelta64[D]")


def get_weekdays(days: np.ndarray) -> np.ndarray:
    return (days.astype("datetime64[D]").astype(np.int64) + 3) % 7


def infer_holiday_rules(days: np.ndarray, is_open: np.ndarray) -> tuple[HolidayRule, ...]:
    """Return the rules whose latest occurrences among the sorted `days` were all closed."""
    closed_days = days[~is_open]
    if not 0 < len(closed_days) < 0.15 * len(days):
        return ()

    def is_supported(rule: HolidayRule, min_count: int) -> bool:
        occurrences = _get_occurrences(rule, days[max(len(days) - 3000, 0)], days[-1])
        latest = occurrences[np.isin(occurrences, days)][-4:]
        return len(latest) >= min_count and bool(np.isin(latest, closed_days).all())

    candidates = _COMMON_HOLIDAYS | {("easter", 0, offset, 0) for offset in (39, 50)}
    for date in closed_days[closed_days > add_days(days[-1], -3 * 366)].tolist():
        candidates.add(("date", date.month, date.day, 0))
        for start in (1, 8, 15, 22, 23, 25):
            if start <= date.day < start + 7:
                candidates.add(("after", date.month, start, date.weekday()))
    rules = [rule for rule in sorted(candidates) if is_supported(rule, 1 if rule in _COMMON_HOLIDAYS else 3)]
    # Several late-month rules can match the same dates; prefer the common one.
    late_rules = [rule for rule in rules if rule[0] == "after" and rule[2] >= 22]
    preferred = {(rule[1], rule[3]): rule for rule in sorted(late_rules, key=_COMMON_HOLIDAYS.__contains__)}
    rules = [rule for rule in rules if rule not in late_rules or rule in preferred.values()]
    return (*rules, *_infer_observance_rules(rules, days[-3000:], closed_days))


def _infer_observance_rules(
    rules: list[HolidayRule], days: np.ndarray, closed_days: np.ndarray
) -> list[HolidayRule]:
    """Return the rules that move a fixed-date holiday from a weekend to a weekday.

    A date falls on a given weekday only every 5 to 11 years, so a shift that one holiday shows and none
    contradicts also applies to those that have not yet fallen on that weekday.
    """
    dates = [rule[1:3] for rule in rules if rule[0] == "date"]
    if not dates:
        return []
    unexplained_days = closed_days[~match_holidays(closed_days, tuple(rules))]
    moved_rules = []
    for shift in _OBSERVANCE_SHIFTS:
        candidates = [("moved", month, day, shift) for month, day in dates]
        seen = {rule: np.intersect1d(_get_occurrences(rule, days[0], days[-1]), days) for rule in candidates}
        is_closed = {rule: np.isin(seen[rule][-4:], closed_days).all() for rule in candidates}
        # Exchanges do not move New Year's Day into the previous accounting year.
        peers = [rule for rule in candidates if rule[1:] != (1, 1, _SATURDAY_TO_FRIDAY)]
        has_evidence = any(np.isin(seen[rule], unexplained_days).any() for rule in peers)
        is_general = has_evidence and shift != _SUNDAY_TO_TUESDAY and all(map(is_closed.get, peers))
        moved_rules += [
            rule
            for rule in candidates
            if is_closed[rule] and (seen[rule].size or (is_general and rule in peers))
        ]
    return moved_rules


def match_holidays(days: np.ndarray, rules: tuple[HolidayRule, ...]) -> np.ndarray:
    return np.isin(days, np.concatenate([_get_occurrences(rule, days.min(), days.max()) for rule in rules]))


def _get_occurrences(rule: HolidayRule, first: np.datetime64, last: np.datetime64) -> np.ndarray:
    kind, month, day, weekday = rule
    if kind == "weekday":
        days = add_days(first, np.arange((last - first).astype(np.int64) + 1))
        return days[get_weekdays(days) == weekday]
    first_year, last_year = np.array([first, last], "datetime64[Y]").astype(np.int64)
    years = np.arange(first_year, last_year + 2)  # since 1970
    if kind == "easter":
        sundays = [easter(min(year, 9999)) for year in (years + 1970).tolist()]
        return add_days(np.array(sundays, "datetime64[D]"), day)
    days = add_days((12 * years + month - 1).astype("datetime64[M]"), day - 1)
    if kind == "after":
        return add_days(days, (weekday - get_weekdays(days)) % 7)
    if kind == "moved":
        return add_days(days[get_weekdays(days) == weekday % 7], weekday // 7)
    return days
