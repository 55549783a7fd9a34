"""A fitted forecaster and its forecasts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from gatework.classical.naive import Naive
from gatework.data import ReadOptions, SeriesSet, read_series, read_table
from gatework.data.tabular.schema import ReadHints
from gatework.data.tabular.table import Table
from gatework.data.timeseries.schema import SeriesSchema
from gatework.errors import DataError
from gatework.preprocessing.timeseries.series import PreparedSeries
from gatework.runs import SavedRun
from gatework.tasks.base import FitResult
from gatework.tasks.forecasting import saved_history
from gatework.tasks.forecasting.backtest_tables import build_backtest_table, build_series_table
from gatework.tasks.forecasting.config import ForecasterConfig
from gatework.tasks.forecasting.covariate_effects import measure_covariate_effects
from gatework.tasks.forecasting.covariates import CovariateEncoder
from gatework.tasks.forecasting.dataset import ForecastInput
from gatework.tasks.forecasting.ensemble import ForecastEnsemble
from gatework.tasks.forecasting.evaluation import BacktestEvaluation, ForecasterMetrics
from gatework.tasks.forecasting.input_roles import InputRoles
from gatework.tasks.forecasting.metrics import BacktestTargets, ForecastScore
from gatework.tasks.forecasting.models.registry import NAIVE, SEASONAL_NAIVE
from gatework.tasks.forecasting.prediction import Prediction
from gatework.tasks.forecasting.report_data import ReportData, collect_report_data
from gatework.training.weights import add_key_prefix, strip_key_prefix

_MAX_EVALUATION_WINDOWS = 1000


@dataclass(frozen=True)
class TrainingOutputs:
    """The contents of backtest.parquet, series.csv and report.html."""

    backtest: pd.DataFrame
    series: pd.DataFrame
    report: ReportData


@dataclass(frozen=True)
class ForecasterPipeline:
    schema: SeriesSchema
    roles: InputRoles
    encoder: CovariateEncoder
    ensemble: ForecastEnsemble
    prediction: Prediction  # from the end of the training data
    training_ends: list[int]  # each series' first calendar position after its training data
    history: SeriesSet | None  # kept if there are future covariates
    outputs: TrainingOutputs | Path | None  # after loading, the directory that has their files

    def read_series(self, source: Any, options: ReadOptions) -> SeriesSet:
        """Read new data with the training schema, except where `options` override it."""
        return read_series(
            source, options, list(self.schema.covariates), self.schema, known_ids=self.ensemble.ids
        )

    def read_what_if(self, history: SeriesSet, source: Any, options: ReadOptions) -> tuple[SeriesSet, Table]:
        """Without a history file, `options` describe the file of future values."""
        options = self.schema.table.merge_markers(self.schema.merge_roles(options))
        prior = replace(self.schema.table, sheet=None, header=None)
        prior = replace(
            prior, decimal=options.decimal or prior.decimal, date_order=options.date_order or prior.date_order
        )
        table = read_table(source, options, prior, hints=ReadHints(column_names=tuple(self.roles.future)))
        return replace(history, options=options), table

    def compute_scores(self, data: SeriesSet, horizon: int, name: str) -> list[ForecastScore]:
        """Score the ensemble, as `name`, and the baselines on the values after the training data."""
        data, future = self.roles.apply(data, self.ensemble.spec.horizon)
        ensemble, origins, history_lengths = self.ensemble, {}, data.lengths.copy()
        end_by_id, last_end = (
            dict(zip(ensemble.ids, self.training_ends, strict=True)),
            max(self.training_ends),
        )
        for index, series in enumerate(data):
            present = np.flatnonzero(~np.isnan(series.values))
            positions = np.arange(end_by_id.get(series.id, last_end) - series.start, present[-1] + 1, horizon)
            if len(positions := positions[positions > present[0]][-_MAX_EVALUATION_WINDOWS:]):
                origins[index], history_lengths[index] = positions, positions[0]
        if not origins:
            raise DataError(
                f"There is nothing to score in {data.source}. It needs some history, followed by values "
                "that are newer than the training data."
            )
        panel = self.encoder.fit_new_series(data, history_lengths).transform(
            data, ensemble.spec.horizon, future
        )
        windows = ensemble.build_windows(panel, data.ids, origins)
        targets = BacktestTargets.from_windows(windows, horizon)
        distribution = ensemble.predict(windows).take_steps(np.arange(horizon)[None])
        score = targets.compute_score(name, distribution.point, distribution)
        baselines = {NAIVE: targets.constraints.last_value}
        if seasons := ensemble.spec.seasons[:1]:
            fit = Naive(*seasons)
            rows = [fit.backtest(panel[i].values, starts.tolist(), horizon) for i, starts in origins.items()]
            baselines[SEASONAL_NAIVE] = np.concatenate(rows)
        return [
            score,
            *(targets.compute_score(key, point) for key, point in baselines.items() if key != name),
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "schema": self.schema.state_dict(),
            "roles": self.roles.state_dict(),
            "features": self.encoder.state_dict(),
            "ends": self.training_ends,
            "model": self.ensemble.state_dict(),
            "prediction": self.prediction.state_dict(),
            "history": self.history and saved_history.get_history_state(self.history),
        }

    def get_weights(self) -> dict[str, np.ndarray]:
        history = saved_history.get_history_arrays(self.history) if self.history else {}
        arrays = add_key_prefix("prediction", self.prediction.get_arrays()) | add_key_prefix(
            "history", history
        )
        return self.ensemble.get_weights() | arrays

    @classmethod
    def from_run(cls, run: SavedRun, device: torch.device) -> Self:
        state, schema, history = run.state, SeriesSchema.from_state_dict(run.state["schema"]), None
        if state["history"]:
            history = saved_history.load_history(
                state["history"], strip_key_prefix("history", run.weights), schema
            )
        return cls(
            schema,
            InputRoles.from_state_dict(state["roles"]),
            CovariateEncoder.from_state_dict(state["features"]),
            ForecastEnsemble.from_state_dict(state["model"], run.weights, device),
            Prediction.from_state_dict(
                state["prediction"], strip_key_prefix("prediction", run.weights), schema
            ),
            state["ends"],
            history,
            run.directory and run.directory.absolute(),
        )


def build_fit_result(
    config: ForecasterConfig,
    dataset: ForecastInput,
    encoder: CovariateEncoder,
    ensemble: ForecastEnsemble,
    evaluation: BacktestEvaluation,
    metrics: ForecasterMetrics,
    panel: Sequence[PreparedSeries],
) -> FitResult[ForecasterPipeline, ForecasterMetrics]:
    """Forecast from the end of `dataset`, and collect the tables. `panel` is its encoded form."""
    history, prediction = (
        dataset.history,
        Prediction.compute(ensemble, encoder, dataset, config.reconciliation, panel),
    )
    series = build_series_table(dataset, evaluation, prediction)
    report = collect_report_data(history, evaluation, prediction, series)
    outputs = TrainingOutputs(build_backtest_table(history, evaluation), series, report)
    is_mean = prediction.distribution.is_mean
    metrics["point"] = "mean" if is_mean.all() else "mixed" if is_mean.any() else "median"
    metrics["notes"] += filter(None, [prediction.stockout_note])
    metrics["covariate_effects"] = measure_covariate_effects(ensemble, encoder, dataset)
    ends = (history.starts + history.lengths).tolist()
    kept = saved_history.truncate_history(dataset.observed) if dataset.roles.future else None
    pipeline = ForecasterPipeline(
        dataset.schema, dataset.roles, encoder, ensemble, prediction, ends, kept, outputs
    )
    return FitResult(pipeline, metrics)
