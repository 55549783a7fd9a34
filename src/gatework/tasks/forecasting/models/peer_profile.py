"""Forecasts a series as its own level times the calendar profile of all series."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gatework.classical import FitError
from gatework.preprocessing.timeseries.base_forecasts import compute_ewma
from gatework.preprocessing.timeseries.series import Forecasts
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.tasks.forecasting.models.base import ForecastModel, TrainingData

_MAX_SERIES, _MAX_STEPS, _RIDGE_PENALTY = 300, 5000, 10.0
_LEVEL_RATE, _MIN_PROFILE = 0.03, 0.01


class PeerProfileModel(ForecastModel):
    """A new series gets the weekly or daily pattern of its peers before its own history can show one."""

    name = "peer-profile"
    is_specialist = True

    def fit(self, data: TrainingData, max_time: float | None) -> None:
        """Regress each value, relative to its series' mean, on the calendar features."""
        tables, first_column = [], data.profile.future_covariate_count
        for series in data.panel[:: len(data.panel) // _MAX_SERIES + 1]:
            steps = np.flatnonzero(~np.isnan(series.adjusted))[-_MAX_STEPS:]
            if (values := series.adjusted[steps]).any() and values.min() >= 0:
                calendar = series.future_features[steps, first_column:]
                tables.append(np.column_stack([values / values.mean(), np.ones(len(steps)), calendar]))
        if not tables:
            raise FitError("No series has only positive values and zeros.")
        gram = np.sum([table.T @ table for table in tables], 0)
        penalties = np.append(0, np.full(len(gram) - 2, _RIDGE_PENALTY))
        self.coefficients = np.linalg.solve(gram[1:, 1:] + np.diag(penalties), gram[0, 1:])

    def predict(self, windows: InferenceWindows) -> Forecasts:
        points, leads = [], np.arange(windows.horizon)
        first_column = windows.spec.future_feature_count - len(self.coefficients) + 1
        for _, series, origins in windows.regimes:
            calendar = series.future_features[: origins[-1] + windows.horizon, first_column:]
            profile = np.maximum(self.coefficients[0] + calendar @ self.coefficients[1:], _MIN_PROFILE)
            values = series.adjusted[: origins[-1]]
            exposure = np.where(np.isnan(values), np.nan, profile[: len(values)])
            levels = compute_ewma(values, _LEVEL_RATE) / compute_ewma(exposure, _LEVEL_RATE)
            points.append(levels[origins - 1, None] * profile[origins[:, None] + leads])
        return windows.make_forecasts(np.concatenate(points))

    def get_weights(self) -> dict[str, np.ndarray]:
        return {"coefficients": self.coefficients}

    def load_state_dict(
        self, state: Mapping[str, Any], weights: Mapping[str, np.ndarray], *_: Any, **__: Any
    ) -> None:
        self.coefficients = weights["coefficients"]
