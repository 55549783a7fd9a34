"""Builds a `PreparedSeries`: encodes covariates and the calendar, and masks outliers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gatework.errors import DataError

from .base_forecasts import compute_ewma, shift_forward
from .series import PreparedSeries

_OUTLIER_RANGE_MULTIPLE, _OUTLIER_WARMUP_VALUES = 20, 30


@dataclass(frozen=True)
class ColumnEncoding:
    """Standardizes one covariate, or one-hot encodes `categories` without the first."""

    name: str
    is_future: bool
    categories: Sequence[str] | None = None
    mean: float = 0.0
    std: float = 1.0
    is_zero_filled: bool = False  # otherwise a missing number is forward-filled
    limits: Sequence[float] | None = None  # numbers are clipped to this range, which training has seen
    is_logarithmic: bool = False  # `mean` and `std` are those of the logarithm

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return (n, width) features for one series' numbers, or indices into `categories`."""
        if self.categories is not None:
            return values[:, None] == np.arange(1, len(self.categories))
        filled = np.nan_to_num(values) if self.is_zero_filled else compute_ewma(values, 1.0)
        if self.limits:
            filled = np.clip(filled, self.limits[0], self.limits[1])
        if self.is_logarithmic:
            filled = np.log(filled)
        return np.nan_to_num((filled - self.mean) / self.std)[:, None]

    def state_dict(self) -> dict[str, Any]:
        state = {"name": self.name, "is_known_ahead": self.is_future, "categories": self.categories}
        state |= {"limits": self.limits, "is_logarithmic": self.is_logarithmic}
        return state | {"mean": self.mean, "deviation": self.std, "is_zero_filled": self.is_zero_filled}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        keys = ("name", "is_known_ahead", "categories", "mean", "deviation", "is_zero_filled", "limits")
        return cls(*(state[key] for key in (*keys, "is_logarithmic")))


def encode_columns(
    columns: Sequence[ColumnEncoding], values: Mapping[str, np.ndarray], length: int, horizon: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return all columns as (length, I), and the future ones as (length + horizon, K)."""
    past, future = [np.empty((length, 0))], [np.empty((length + horizon, 0))]
    if not columns:
        return past[0], future[0]
    for column in columns:
        encoded = column.encode(values[column.name])
        past.append(encoded[:length])
        if column.is_future:
            future.append(encoded)
    return np.concatenate(past, 1), np.concatenate(future, 1)


def check_future_cells(
    is_empty: np.ndarray, history: np.ndarray, target: np.ndarray, description: str
) -> None:
    """Refuse empty cells over one series' horizon, in a column that was usually filled in training.

    Some may be empty, but not all, if the column's `history` has gaps where `target` has values.
    """
    if is_empty.all() or (is_empty.any() and not np.isnan(history[~np.isnan(target)]).any()):
        raise DataError(
            f"{description} is empty at {is_empty.sum()} of {len(is_empty)} steps ahead, but was usually "
            "filled in the history. Supply its future values, or train with it in `past`."
        )


def encode_cycles(seconds: np.ndarray, cycles: Sequence[Mapping[str, Any]]) -> list[np.ndarray]:
    """Return the Fourier terms of each cycle, at local times in `seconds` since 1970."""
    angles = [
        2 * np.pi * (seconds[:, None] / cycle["seconds"] % 1) * np.arange(1, cycle["harmonics"] + 1)
        for cycle in cycles
    ]
    return [function(angle) for angle in angles for function in (np.sin, np.cos)]


def prepare_series(
    values: np.ndarray,
    encoded: tuple[np.ndarray, np.ndarray],
    effects: tuple[np.ndarray, np.ndarray],
    calendar_features: Sequence[np.ndarray],
) -> PreparedSeries:
    """`encoded` is the result of `encode_columns`, and `effects` that of `CovariateEffects.compute`."""
    effect, factor = effects
    divisor = np.where(factor[: len(values)] > 0, factor[: len(values)], np.nan)
    adjusted = (mask_outliers(values) - effect[: len(values)]) / divisor
    past, future = map(_compress_features, encoded)
    if calendar_features:
        future = np.concatenate([future, *calendar_features], 1, dtype=np.float32)
    return PreparedSeries(values, adjusted, effect, factor, past, future)


def _compress_features(features: np.ndarray) -> np.ndarray:
    """Values far outside the training range would saturate a network."""
    features = features.astype(np.float32)
    return 2 * np.arcsinh(features / 2) if features.size else features


def mask_outliers(values: np.ndarray) -> np.ndarray:
    """Replace with NaN each value that is far outside the range of all earlier values.

    An outlier widens that range, so only the first value of a level shift is masked.
    """
    if len(values) <= _OUTLIER_WARMUP_VALUES:
        return values
    low, high = (shift_forward(extreme.accumulate(values), 1) for extreme in (np.fmin, np.fmax))
    margin = _OUTLIER_RANGE_MULTIPLE * (high - low)
    is_tested = (margin > 0) & (np.cumsum(~np.isnan(values)) > _OUTLIER_WARMUP_VALUES)
    return np.where(is_tested & ((values > high + margin) | (values < low - margin)), np.nan, values)
