"""A model of `gatework.classical`, fitted to each series separately."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gatework import classical
from gatework.preprocessing.timeseries.series import Forecasts, PreparedSeries
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.tasks.forecasting.models.base import ForecastModel, TrainingData
from gatework.training import CheckpointManager, Progress

_TIMEOUT = classical.Failure("`max_time` was reached before this fit.")
_CHUNK_SIZE, _MAX_SUMMARIES = 64, 3
_MAX_FREE_SERIES = 10_000

Fit = classical.ClassicalModel | classical.Failure


@dataclass
class LocalModel(ForecastModel):
    """Attributes:
    is_baseline: It is fitted to the raw values, without covariate effects.
    is_slow: It gets a time budget, and reports its progress.
    """

    is_local = True

    name: str
    kind: str
    order_mask: tuple[int, ...] = ()
    is_baseline: bool = False
    is_slow: bool = False
    seasons: tuple[int, ...] = ()
    order: tuple[int, ...] | None = None
    fits: dict[int, Fit] = field(default_factory=dict)

    def estimate_seconds(self, data: TrainingData) -> float:
        if self.is_slow:
            return sum(2e-3 + 4e-5 * min(len(series), 2000) for series in data.series_by_index.values())
        # On very many series, even a fast model is kept only if it improves the ensemble.
        return 2e-4 * len(data.panel) if len(data.panel) > _MAX_FREE_SERIES and not self.is_baseline else 0.0

    def fit(self, data: TrainingData, max_time: float | None) -> None:
        """After `max_time`, a series keeps its earlier fit if it has one, and otherwise fails."""
        # Screening has fitted its sample to the same values as the backtest would.
        fitted = {i for i, fit in self.fits.items() if data.stage == "backtest" and fit != _TIMEOUT}
        context, indices = data.context, [index for index in data.series_by_index if index not in fitted]
        self.order = tuple(a * b for a, b in zip(context.config.order, self.order_mask, strict=False)) or None
        self.seasons = data.profile.period if self.order or self.is_baseline else data.profile.seasons
        # A baseline is fitted faster than its checkpoint is read.
        checkpoints = CheckpointManager() if self.is_baseline else context.checkpoints
        deadline = checkpoints.get_virtual_time() + (max_time or np.inf)

        def fit_chunk(chunk: list[int]) -> list[Fit]:
            if chunk[0] != indices[0] and checkpoints.get_virtual_time() > deadline:
                return [self.fits.get(index, _TIMEOUT) for index in chunk]
            return self._fit_many([data.series_by_index[i] for i in chunk], list(map(self.fits.get, chunk)))

        for start in (*range(0, len(indices), _CHUNK_SIZE), len(indices)):
            if self.is_slow and context.progress_callback:
                context.progress_callback(Progress(data.format_label(self.name), start, len(indices)))
            if chunk := indices[start : start + _CHUNK_SIZE]:
                stage_id, compute = f"{data.stage}_{self.name}", partial(fit_chunk, chunk)
                fits = checkpoints.run_cached_stage(stage_id, compute, _serialize_fits, _deserialize_fits)
                self.fits.update(zip(chunk, fits, strict=True))

    def predict(self, windows: InferenceWindows) -> Forecasts:
        panel, regimes = windows.panel, windows.regimes
        fit_by_index = {i: self.fits[j] for i, j in windows.training_indices.items()}
        unseen = {
            i: panel[i].slice(0, rows[0]) for i, rows in windows.origins.items() if i not in fit_by_index
        }
        fit_by_index.update(zip(unseen, self._fit_many(list(unseen.values())), strict=True))
        fits = {row: fit_by_index[index] for row, (index, _, _) in enumerate(regimes)}
        # A fit stores the series' level and scale, which a level shift has changed.
        shifted = {
            row: series.slice(0, origins[0])
            for row, (index, series, origins) in enumerate(regimes)
            if series is not panel[index] and not isinstance(fits[row], classical.Failure)
        }
        fits.update(zip(shifted, self._fit_many(list(shifted.values())), strict=True))
        values = [self._get_values(series) for _, series, _ in regimes]
        origins = [positions.tolist() for _, _, positions in regimes]
        point = np.concatenate(classical.backtest_many(list(fits.values()), values, origins, windows.horizon))
        return Forecasts(point, windows.baseline_std) if self.is_baseline else windows.make_forecasts(point)

    def list_failures(self) -> list[str]:
        return [fit.reason for fit in self.fits.values() if isinstance(fit, classical.Failure)]

    def summarize_fits(self, data: TrainingData) -> dict[int, dict[str, Any]]:
        fits = [(index, fit) for index, fit in sorted(self.fits.items()) if isinstance(fit, classical.Arima)]
        return {
            index: classical.summarize(fit, data.panel[index].adjusted).state_dict()
            for index, fit in fits[:_MAX_SUMMARIES]
        }

    def state_dict(self) -> dict[str, Any]:
        fits = _serialize_fits([self.fits[index] for index in range(len(self.fits))])
        return {"kind": self.kind, "seasons": self.seasons, "order": self.order, "fits": fits}

    def load_state_dict(self, state: Mapping[str, Any], *_: Any, **__: Any) -> None:
        self.seasons, self.order = tuple(state["seasons"]), state["order"] and tuple(state["order"])
        self.fits = dict(enumerate(_deserialize_fits(state["fits"])))

    def _get_values(self, series: PreparedSeries) -> np.ndarray:
        return series.values if self.is_baseline else series.adjusted

    def _fit_many(self, panel: Sequence[PreparedSeries], earlier: Sequence[Fit | None] = ()) -> list[Fit]:
        values = list(map(self._get_values, panel))
        return classical.fit_many(self.kind, values, self.seasons, self.order, earlier=earlier)


def _serialize_fits(fits: list[Fit]) -> list[dict[str, Any]]:
    return list(map(classical.to_state_dict, fits))


def _deserialize_fits(states: list[dict[str, Any]]) -> list[Fit]:
    return list(map(classical.from_state_dict, states))
