"""Splits each series into a training part, validation windows and test windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gatework.data import SeriesSet
from gatework.preprocessing.timeseries.series import Origins, PreparedSeries

VALIDATION, TEST = 0, 1
_HOLDOUT_FRACTION, _MIN_VALUES = 0.15, 8
_TARGET_WINDOW_COUNT, _MAX_WINDOWS_PER_SERIES = 800, 150
MAX_SHORT_SERIES, _MAX_SHORT_PART = 3000, 4


def get_median_length(lengths: Sequence[int]) -> int:
    """Very short series are ignored, so that a majority of them does not disable the backtest."""
    return int(np.median([length for length in lengths if length >= _MIN_VALUES] or lengths))


@dataclass(frozen=True)
class RollingOriginSplit:
    horizon: int
    part_size: int  # the number of non-missing values in the validation part, and in the test part
    origins: np.ndarray  # (series, 2, windows) in each series' own steps

    @classmethod
    def from_series(cls, data: SeriesSet, horizon: int, window_count: int | None = None) -> Self:
        """The split depends on which steps have values, and not on the values.

        Each part has `window_count` consecutive windows, or as many overlapping ones as the length allows.
        """
        present = [np.flatnonzero(~np.isnan(series.values)) for series in data]
        if (length := get_median_length(list(map(len, present)))) < _MIN_VALUES:
            return cls(horizon, 0, np.tile(data.lengths[:, None, None], (1, 2, 1)))
        target_count = min(math.ceil(_TARGET_WINDOW_COUNT / len(data)), _MAX_WINDOWS_PER_SERIES)
        size = min(target_count * max(horizon, 4), max(int(_HOLDOUT_FRACTION * length), horizon), length // 4)
        if window_count:
            size = min(window_count * horizon, length // 4)
        span = max(size - horizon, 0)
        window_count = min(span + 1, window_count or max(target_count, math.ceil(span / horizon) + 1))
        offsets = np.linspace(0, span, window_count).round().astype(int) - np.array([[2 * size], [size]])

        def select_origins(steps: np.ndarray) -> np.ndarray:
            return steps[np.maximum(len(steps) + offsets, 0)]

        ends = data.starts + [steps[-1] for steps in present]
        if data.calendar.has_dates and np.median(ends.max() - ends) <= size:
            # Concurrent series are split on the same dates, or one would leak another's future.
            dates = np.unique(np.concatenate([a + b for a, b in zip(data.starts, present, strict=True)]))
            return cls(horizon, size, np.maximum(select_origins(dates) - data.starts[:, None, None], 0))
        return cls(horizon, size, np.array(list(map(select_origins, present))))

    def get_starts(self, part: int) -> np.ndarray:
        """Return each series' first step in the `VALIDATION` or `TEST` part."""
        return self.origins[:, part, 0]

    def truncate_before(self, panel: Sequence[PreparedSeries], part: int) -> list[PreparedSeries]:
        return [series.slice(0, start) for series, start in zip(panel, self.get_starts(part), strict=True)]

    def get_origins(self, panel: Sequence[PreparedSeries], part: int) -> Origins:
        """Return the windows of `part` that contain a value, for series with enough training values."""
        min_training_values, origins = max(3, min(self.part_size, self.horizon) // 2), {}
        # A short series has too few errors for a score of its own, so a sample of many is enough.
        stride = math.ceil(len(panel) / MAX_SHORT_SERIES) if self.part_size <= _MAX_SHORT_PART else 1
        for index in range(0, len(panel), stride):
            series = panel[index]
            starts, present = self.origins[index, part], np.flatnonzero(~np.isnan(series.values))
            starts = starts[present.searchsorted(starts) < present.searchsorted(starts + self.horizon)]
            if (
                len(starts)
                and present.searchsorted(self.origins[index, VALIDATION, 0]) >= min_training_values
            ):
                origins[index] = starts
        return origins

    def describe(self) -> str:
        steps, (series_count, _, count) = min(self.horizon, self.part_size), self.origins.shape
        windows = f"{count} window{'s' * (count > 1)} of {steps} step{'s' * (steps > 1)}"
        return (
            f"The last {self.part_size} values are the test part, and the {self.part_size} before them the "
            f"validation part; each has {windows}{' per series' * (series_count > 1)}. Models were fitted on "
            "the earlier values, and selected on the validation part."
        )
