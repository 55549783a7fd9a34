"""Detects level shifts, and moves the history before them to the new level.

An unadjusted shift biases the estimates of season, trend and variance long after it has happened.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from .series import PreparedSeries

_MIN_RATIO, _MIN_NONZERO_CHANGES = 5, 24
_MAX_SHIFTS = 2  # two cycles of a seasonal peak make three changes or more
_VOLATILITY_WINDOW = 32


def detect_level_shifts(values: np.ndarray) -> list[tuple[int, int]]:
    """Return the steps on each side of the one or two changes that are far larger than all others."""
    if len(values) <= _MIN_NONZERO_CHANGES:
        return []
    steps, changes = _compute_changes(values)
    if np.count_nonzero(changes) < _MIN_NONZERO_CHANGES:
        return []
    largest = np.argpartition(-changes, range(_MAX_SHIFTS + 1))[: _MAX_SHIFTS + 1]
    ranks = np.flatnonzero(changes[largest[:-1]] > _MIN_RATIO * changes[largest[1:]])
    return [(steps[index], steps[index + 1]) for index in np.sort(largest[: ranks.max(initial=-1) + 1])]


def adjust_level_shifts(series: PreparedSeries, origin: int | None = None) -> PreparedSeries:
    """Remove the shifts that are detectable before `origin`. A temporary shift becomes missing values."""
    if not (shifts := detect_level_shifts(history := series.adjusted[:origin])):
        return series
    adjusted = series.adjusted.copy()
    (start, first), end = shifts[0], shifts[-1][1]
    if len(shifts) > 1 and abs(history[end] - history[start]) < abs(history[first] - history[start]) / 2:
        adjusted[first:end] = np.nan
        return replace(series, adjusted=adjusted)
    for before, after in shifts:
        # A single value can be a spike.
        if np.count_nonzero(~np.isnan(series.values[before + 1 : origin])) > 1:
            past = adjusted[:after]
            past[:] = history[after] + _estimate_gain(past, history[after:]) * (past - past[before])
    return replace(series, adjusted=adjusted)


def group_origins_by_regime(
    series: PreparedSeries, origins: np.ndarray
) -> Iterator[tuple[PreparedSeries, np.ndarray]]:
    """Yield the series as adjusted at the first of each run of `origins` that detect the same shifts."""
    if len(origins) == 1:
        yield adjust_level_shifts(series, origins[0]), origins
        return
    first, last = (_compute_changes(series.adjusted[:origin])[1] for origin in origins[[0, -1]])
    if len(first) > _MAX_SHIFTS and last.max() <= _MIN_RATIO * np.sort(first)[-1 - _MAX_SHIFTS]:
        yield series, origins
        return

    def get_regime_key(origin: int) -> list[tuple[int, int]]:
        shifts = detect_level_shifts(series.adjusted[:origin])
        return [(after, int(min(origin - after, _VOLATILITY_WINDOW)).bit_length()) for _, after in shifts]

    for _, group in groupby(origins, get_regime_key):
        positions = np.array(list(group))
        yield adjust_level_shifts(series, positions[0]), positions


def _compute_changes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps that have a value, and their absolute differences divided by any gap's length."""
    steps = np.flatnonzero(~np.isnan(values))
    return steps, np.abs(np.diff(values[steps])) / np.maximum(np.diff(steps) - 1, 1)


def _estimate_gain(before: np.ndarray, after: np.ndarray) -> float:
    """Return the ratio of volatilities across a shift, between 1 and the ratio of the levels."""
    before, after = before[~np.isnan(before)], after[~np.isnan(after)][:_VOLATILITY_WINDOW]
    if len(before) < 2 or min(before.min(), after[0]) < 0 or not before[-1]:
        return 1.0
    low, high = sorted([1.0, after[0] / before[-1]])
    old, new = (np.abs(np.diff(part)) for part in (before[-_VOLATILITY_WINDOW:], after))
    if not old.any() or not len(new):
        return low
    return low + (np.clip(np.median(new) / old.mean(), low, high) - low) * len(new) / (len(new) + 1)
