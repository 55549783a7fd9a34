"""Fits candidate models on the training parts, and forecasts the validation windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mode

import numpy as np

from gatework.classical import FitError
from gatework.preprocessing.timeseries.constraints import REGULAR
from gatework.preprocessing.timeseries.level_shifts import adjust_level_shifts
from gatework.preprocessing.timeseries.series import Forecasts, PreparedSeries
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.tasks.context import FitContext
from gatework.tasks.forecasting.config import ForecasterConfig
from gatework.tasks.forecasting.hyperparameters import infer_window_spec
from gatework.tasks.forecasting.metrics import BacktestTargets
from gatework.tasks.forecasting.models.base import (
    MIN_STAGE_SECONDS,
    DatasetProfile,
    ForecastModel,
    TrainingData,
)
from gatework.tasks.forecasting.splits import TEST, VALIDATION, RollingOriginSplit
from gatework.training import TrainingError

_MIN_PEER_COUNT, _SHORT_WINDOW_COUNT = 3, 150


@dataclass(frozen=True)
class CandidateResult:
    """If `validation` is None, `note` says why."""

    model: ForecastModel
    validation: Forecasts | None = None
    seconds: float = 0.0
    note: str = ""
    passed_screening: bool = True


class ValidationBacktest:
    """Backtests on the series in `sample`, or on all. It keeps no value of the test part."""

    def __init__(
        self,
        context: FitContext[ForecasterConfig],
        profile: DatasetProfile,
        panel: Sequence[PreparedSeries],
        split: RollingOriginSplit,
        sample: Sequence[int] = (),
    ) -> None:
        panel = split.truncate_before(panel, TEST)
        training = list(map(adjust_level_shifts, split.truncate_before(panel, VALIDATION)))
        spec = infer_window_spec(training, split.horizon, profile, context.config.window)
        origins = split.get_origins(panel, VALIDATION)
        by_index = {index: training[index] for index in sample or origins}
        stage, training = ("screening", list(by_index.values())) if sample else ("backtest", training)
        self.data = TrainingData(context, profile, spec, stage, training, by_index, self._compute_loss)
        self.windows = InferenceWindows(panel, {index: origins[index] for index in by_index}, spec)
        self.targets = BacktestTargets.from_windows(
            self.windows, spec.horizon, context.config.metric
        ).mask_level_shifts(panel)

    def evaluate_candidate(self, model: ForecastModel) -> CandidateResult:
        clock = self.data.context.checkpoints.get_virtual_time
        start_time, note, series_count = clock(), "", len(self.data.series_by_index)
        try:
            fit_within_budget(model, self.data)
        except FitError as error:
            return CandidateResult(model, note=f"Not run: {error}")
        except TrainingError as error:
            return CandidateResult(model, note=f"Failed: {error}")
        if failures := model.list_failures():
            note = f"Failed on {len(failures)} of {series_count} series"
            if 2 * len(failures) > series_count:
                outcome = "Not run:" if len(failures) == series_count else f"{note}."
                return CandidateResult(model, note=f"{outcome} {mode(failures)}")
            note += f", where the last value is used. {mode(failures)}"
        elif has_timed_out(model):
            note = "Training was cut short by `max_time`."
        return CandidateResult(model, model.predict(self.windows), clock() - start_time, note)

    def build_short_history_windows(self) -> InferenceWindows | None:
        """Return validation windows whose histories are truncated, as if the series were new."""
        windows, rng = self.windows, np.random.default_rng(self.data.context.config.seed)
        is_regular = (windows.constraints.group == REGULAR) & ~windows.constraints.is_constant
        rows = np.flatnonzero(is_regular[:, 0])
        if len(windows.origins) < _MIN_PEER_COUNT or windows.spec.min_history < 8 or not len(rows):
            return None
        origins, panel = np.concatenate(list(windows.origins.values())), []
        for row in rng.permutation(rows)[:_SHORT_WINDOW_COUNT]:
            series = windows.panel[self.targets.series_indices[row]]
            steps = np.flatnonzero(~np.isnan(series.values[: origins[row]]))
            start = steps[-rng.integers(3, windows.spec.min_history)]
            panel.append((series.slice(start, origins[row] + windows.horizon), origins[row] - start))
        short_origins = {index: np.array([origin]) for index, (_, origin) in enumerate(panel)}
        return InferenceWindows([series for series, _ in panel], short_origins, windows.spec, {})

    def _compute_loss(self, model: ForecastModel) -> float:
        return self.targets.compute_loss(self.targets.constraints.apply(model.predict(self.windows).point))


def fit_within_budget(model: ForecastModel, data: TrainingData) -> None:
    cost = model.estimate_seconds(data)
    model.fit(data, data.context.time_budget.allocate(cost, MIN_STAGE_SECONDS) if cost else None)


def has_timed_out(model: ForecastModel) -> bool:
    return model.training_history is not None and model.training_history.stop_reason == "out of time"
