"""The base class of fitted classical models, and operations on series with missing values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gatework.errors import DataError

Floats = NDArray[np.float64]


class FitError(DataError):
    """A model cannot be fitted to this series."""


@dataclass(frozen=True)
class ClassicalModel(ABC):
    """Fitted parameters. They hold no state and no position in time, so they apply to any history."""

    def predict(self, history: ArrayLike, horizon: int) -> Floats:
        """Forecast the `horizon` steps that follow `history`. NaN in the history is a missing value."""
        return self._forecast(to_series(history), horizon)

    def backtest(self, values: ArrayLike, origins: Sequence[int], horizon: int) -> Floats:
        """Return (origins, horizon) forecasts; row i is made from `values[:origins[i]]` alone."""
        values = np.asarray(values, dtype=np.float64)
        forecasts = [self.predict(values[:origin], horizon) for origin in origins]
        return np.array(forecasts).reshape(len(origins), horizon)

    @abstractmethod
    def _forecast(self, history: Floats, horizon: int) -> Floats:
        """Forecast from a history whose first value is present."""


def to_series(values: ArrayLike) -> Floats:
    """Copy to float64 from the first value that is present. Infinities count as missing."""
    series = np.array(values, dtype=np.float64)
    if series.ndim != 1:
        raise DataError(f"A series has one dimension, but this one has shape {series.shape}.")
    is_present = np.isfinite(series)
    if not (value_count := np.count_nonzero(is_present)):
        raise FitError("The series has no values.")
    if value_count == len(series):
        return series
    series[~is_present] = np.nan
    return series[is_present.argmax() :]


def get_tail(series: Floats, count: int) -> Floats:
    """Return the shortest suffix of `series` with `count` non-missing values, or all of it."""
    indices = (~np.isnan(series)).nonzero()[0]
    return series[indices[-count:][0] :]


def is_mostly_missing(series: Floats) -> bool:
    """Whether gaps, not values, determine the cost of one pass over `series`."""
    return len(series) > 3 * int(np.count_nonzero(~np.isnan(series))) + 1000


def interpolate_gaps(series: Floats) -> Floats:
    """Interpolate gaps linearly, and repeat the nearest value at either end."""
    is_missing = np.isnan(series)
    if not is_missing.any():
        return series
    steps = np.arange(len(series))
    return np.interp(steps, steps[~is_missing], series[~is_missing])


def compute_slope(series: Floats) -> float:
    """Least-squares change per step."""
    steps = np.flatnonzero(~np.isnan(series))
    if len(steps) < 2:
        return 0.0
    centred = steps - steps.mean()
    return float(centred @ (series[steps] - series[0]) / (centred @ centred))


def compute_acf(series: Floats, lags: int) -> Floats:
    """Sample autocorrelations at lags 0 to `lags`; zero for a constant series and past its length."""
    is_present = ~np.isnan(series)
    values = np.where(is_present, series, 0)
    centred = (values - values.sum() / max(np.count_nonzero(is_present), 1)) * is_present
    size = 1 << (len(series) + lags).bit_length()
    covariance = np.fft.irfft(np.abs(np.fft.rfft(centred, size)) ** 2)[: lags + 1]
    return covariance / covariance[0] if covariance[0] > 0 else covariance
