"""What the history before each origin implies for its forecast: bounds, and the kind of demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from .series import Origins, PreparedSeries
from .windows import WindowSpec

# Each group of rows has its own ensemble weights and calibration.
GROUPS = REGULAR, SHORT, INTERMITTENT = 0, 1, 2
_MIN_RECENT_STEPS, _MIN_ZERO_FRACTION, _MIN_DROPOUT_RATE = 100, 0.4, 0.25
_MIN_COUNT_ZERO_FRACTION = 0.05
_MIN_DISCONTINUED_RUN, _MAX_RUN_PROBABILITY = 6, 1e-3
_MAX_LISTED_SERIES = 8


@dataclass(frozen=True)
class ForecastConstraints:
    """Each array is (rows, 1), except `is_closed`, which is (rows, horizon)."""

    floor: np.ndarray  # the lower bound; by default 0 if no value was negative
    ceiling: np.ndarray
    is_constant: np.ndarray  # or discontinued: the forecast is `last_value`
    last_value: np.ndarray
    value_count: np.ndarray
    group: np.ndarray  # one of `GROUPS`
    is_discontinued: np.ndarray
    demand_size: np.ndarray  # of an intermittent series: the mean of its recent nonzero values
    demand_variation: np.ndarray  # and their squared coefficient of variation
    is_closed: np.ndarray  # a covariate implies a value of 0

    @classmethod
    def from_series(cls, panel: Sequence[PreparedSeries], origins: Origins, spec: WindowSpec) -> Self:
        rows, demand, is_closed, leads = [], [], [], np.arange(spec.horizon)
        for index, positions in origins.items():
            values, factor = panel[index].values, panel[index].factor
            is_present = ~np.isnan(values)
            filled = values[np.maximum.accumulate(is_present * np.arange(len(values)))]
            running = [np.fmin.accumulate(values), np.fmax.accumulate(values), filled, is_present.cumsum()]
            rows.append(np.array(running)[:, positions - 1])
            is_closed.append(factor[positions[:, None] + leads] == 0)
            if spec.min_history and not values.all():
                demand += [describe_demand(panel[index], origin, spec) for origin in positions]
            else:
                demand += [(False, 0.0, 0.0)] * len(positions)
        minimum, maximum, last_value, value_count = np.concatenate(rows, 1)[..., None]
        is_discontinued, size, variation = np.array(demand, float).T[..., None]
        lower, upper = spec.bounds
        floor = np.where(minimum >= 0, 0, -np.inf) if lower is None else np.full_like(minimum, lower)
        ceiling = np.full_like(minimum, np.inf if upper is None else upper)
        group = np.select([size > 0, value_count < spec.min_history], [INTERMITTENT, SHORT], REGULAR)
        # A few equal values of a new series do not show that it is constant.
        is_constant = (minimum == maximum) & (group != SHORT) | (is_discontinued > 0)
        return cls(
            np.minimum(floor, ceiling),
            ceiling,
            is_constant,
            last_value,
            value_count,
            group,
            is_discontinued > 0,
            size,
            variation,
            np.concatenate(is_closed),
        )

    @property
    def is_intermittent(self) -> np.ndarray:
        return self.group == INTERMITTENT

    def apply(self, point: np.ndarray) -> np.ndarray:
        """Constrain `point`. A row with a non-finite value becomes NaN."""
        constrained = np.where(self.is_closed, 0, np.where(self.is_constant, self.last_value, point))
        constrained = np.clip(constrained, self.floor, self.ceiling)
        return np.where(np.isfinite(point).all(1, keepdims=True), constrained, np.nan)


def describe_demand(series: PreparedSeries, origin: int, spec: WindowSpec) -> tuple[bool, float, float]:
    """Return whether the series is discontinued, and `demand_size` and `demand_variation` or zeros."""
    history, seasons = _get_open_history(series, origin), spec.seasons
    present = history[~np.isnan(history)]
    if not len(sales := np.flatnonzero(present)) or present.min() < 0:
        return False, 0.0, 0.0
    min_length = max(_MIN_DISCONTINUED_RUN, 2 * np.diff(sales).max(initial=0), min(seasons, default=0))
    if _count_improbable_zeros(present, sales) >= min_length:
        return True, 0.0, 0.0
    lag = min(seasons, default=1)
    # Zeros before the first sale precede the launch.
    recent = history[np.argmax(history > 0) :][-max(_MIN_RECENT_STEPS, 4 * lag) :]
    counts = recent[~np.isnan(recent)]
    zero_fraction = np.count_nonzero(counts == 0) / max(len(counts), 1)
    # A continuous distribution around the median overstates the mean and the upper tail of small counts.
    is_low_count = counts.sum() < spec.max_count_mean * len(counts) and not (counts % 1).any()
    if zero_fraction <= (_MIN_COUNT_ZERO_FRACTION if is_low_count else _MIN_ZERO_FRACTION):
        return False, 0.0, 0.0
    # Zeros that repeat with the season, such as solar power at night, are predictable.
    successors = recent[lag:][recent[:-lag] > 0]
    min_dropout_rate = _MIN_DROPOUT_RATE * min(zero_fraction / _MIN_ZERO_FRACTION, 1)
    if np.count_nonzero(successors == 0) < min_dropout_rate * len(successors):
        return False, 0.0, 0.0
    sizes = present[sales[-max(int(np.count_nonzero(recent > 0)), 10) :]]
    return False, float(sizes.mean()), float(sizes.var() / sizes.mean() ** 2)


def describe_final_zeros(panel: Sequence[PreparedSeries], ids: Sequence[str], spec: WindowSpec) -> str:
    """Name the series that end in an unprecedented run of zeros, which may be a stock-out. Else return ""."""
    entries = []
    for series, series_id in zip(panel, ids, strict=True):
        if series.values[-1] > 0:
            continue
        history = _get_open_history(series, len(series))
        present = history[~np.isnan(history)]
        if not len(sales := np.flatnonzero(present)) or present.min() < 0:
            continue
        if (run_length := _count_improbable_zeros(present, sales)) >= np.diff(sales).max(initial=1):
            is_zero = spec.min_history and describe_demand(series, len(series), spec)[0]
            outcome = "discontinued, so forecast as 0" if is_zero else "read as a fall in demand"
            entries.append((-present[sales].mean(), f"{series_id!r} ({run_length} steps, {outcome})"))
    if not entries:
        return ""
    listed = ", ".join(text for _, text in sorted(entries)[:_MAX_LISTED_SERIES])
    listed += f" and {len(entries) - _MAX_LISTED_SERIES:,} more" * (len(entries) > _MAX_LISTED_SERIES)
    return (
        f"The last values of {len(entries):,} series are a longer run of zeros than any before: {listed}. "
        "Sales alone cannot distinguish a stock-out from the end of demand."
    )


def _get_open_history(series: PreparedSeries, origin: int) -> np.ndarray:
    """Return the values before `origin`, with NaN where a covariate implies 0."""
    return np.where(series.factor[:origin] == 0, np.nan, series.values[:origin])


def _count_improbable_zeros(present: np.ndarray, sales: np.ndarray) -> int:
    """Return the length of the final run of zeros, or 0 if it is probable at the earlier rate of `sales`."""
    run_length, rate = len(present) - 1 - sales[-1], len(sales) / (sales[-1] + 2)
    return int(run_length) if (1 - rate) ** run_length < _MAX_RUN_PROBABILITY else 0
