"""Forecasts mean demand as a smoothed demand size times a smoothed rate of occurrence."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from gatework.preprocessing.timeseries.base_forecasts import compute_ewma, fill_nan
from gatework.preprocessing.timeseries.series import Forecasts
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.tasks.forecasting.models.base import ForecastModel, TrainingData

_SIZE_RATES, _OCCURRENCE_RATES = (0.05, 0.2), (0.01, 0.03, 0.07, 0.15, 0.3)
_MAX_SERIES, _MAX_DENSE_SERIES, _MAX_STEPS = 200, 20, 2000


@dataclass
class IntermittentModel(ForecastModel):
    """Croston (1972) smooths the intervals between demands.

    TSB (Teunter, Syntetos and Babai, 2011) smooths the probability of a demand, so it decays without one.
    """

    name: str
    smooths_intervals: bool
    rates: tuple[float, ...] = (0.1, 0.1)  # of the size and of the occurrence, shared by all series
    is_specialist = True

    def fit(self, data: TrainingData, max_time: float | None) -> None:
        """Choose the rates with the least in-sample squared error for the mean over the horizon."""
        panel = [
            s.adjusted[~np.isnan(s.adjusted)][-_MAX_STEPS:]
            for s in data.panel[:: len(data.panel) // _MAX_SERIES + 1]
        ]
        panel = [values for values in panel if not values.all()] or panel[
            :: len(panel) // _MAX_DENSE_SERIES + 1
        ]
        losses = dict.fromkeys(product(_SIZE_RATES, _OCCURRENCE_RATES), 0.0)
        for values in filter(np.any, panel):
            values, steps = values / np.abs(values).max(), np.arange(np.argmax(values != 0), len(values) - 1)
            totals, ends = np.cumsum(values), np.minimum(steps + data.spec.horizon, len(values) - 1)
            actual = (totals[ends] - totals[steps]) / (ends - steps)
            for rates in losses:
                errors = self._smooth(values, *rates)[steps] - actual
                losses[rates] += errors**2 @ (ends - steps) / np.mean(values**2)
        self.rates = min(losses, key=losses.__getitem__)

    def predict(self, windows: InferenceWindows) -> Forecasts:
        means = [
            self._smooth(s.adjusted[: origins[-1]], *self.rates)[origins - 1]
            for _, s, origins in windows.regimes
        ]
        return windows.make_forecasts(np.repeat(np.concatenate(means)[:, None], windows.horizon, 1))

    def state_dict(self) -> dict[str, Any]:
        return {"rates": self.rates}

    def load_state_dict(self, state: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self.rates = tuple(state["rates"])

    def _smooth(self, values: np.ndarray, size_rate: float, occurrence_rate: float) -> np.ndarray:
        """Return the forecast after each step. It skips missing steps and those before the first demand."""
        is_demand, is_present = fill_nan(values) != 0, ~np.isnan(values)
        demand_counts = np.cumsum(is_demand)
        if not demand_counts[-1]:
            return np.zeros(len(values))
        is_present &= demand_counts > 0
        sizes = np.append(0, compute_ewma(values[is_demand], size_rate))[demand_counts]
        if self.smooths_intervals:
            intervals = np.diff(np.cumsum(is_present)[is_demand], prepend=0)
            return sizes / np.append(1, compute_ewma(intervals, occurrence_rate))[demand_counts]
        return sizes * fill_nan(compute_ewma(np.where(is_present, is_demand, np.nan), occurrence_rate))
