"""The backtest's predictions and per-series scores: backtest.parquet and series.csv."""

import numpy as np
import pandas as pd

from gatework.data import SeriesSet
from gatework.preprocessing.timeseries.distribution import BOUND_LEVELS
from gatework.tasks.forecasting.dataset import ForecastInput
from gatework.tasks.forecasting.evaluation import BacktestEvaluation
from gatework.tasks.forecasting.prediction import Prediction, append_labels

_SCORE_NAMES = ("mae", "rmse", "mase", "wape", "bias", "quantile_loss", "coverage80", "error_share")


def build_backtest_table(history: SeriesSet, evaluation: BacktestEvaluation) -> pd.DataFrame:
    """Return a row for each model and scored step. `cutoff` is the last time that the forecast could use."""
    targets, models = evaluation.targets, list(evaluation.points)
    indices = origins = leads = rows = np.empty(0, int)
    actual = np.empty(0)
    if targets:
        rows, leads = np.nonzero(~np.isnan(targets.actual))
        indices, actual = targets.series_indices[rows], targets.actual[rows, leads]
        origins = history.starts[indices] + np.concatenate(list(targets.origins.values()))[rows]
    tiles, calendar = np.tile(np.arange(len(rows)), len(models)), history.calendar
    cutoffs, times = (
        calendar.to_pandas(calendar.get_times(positions, history.shifts[indices]))
        for positions in (origins - 1, origins + leads)
    )
    columns = {
        "series": pd.Index(history.ids, dtype="str")[indices[tiles]],
        "cutoff": cutoffs[tiles],
        "time": times[tiles],
        "model": pd.Index(models, dtype="str").repeat(len(rows)),
        "actual": actual[tiles],
        "forecast": np.ravel([evaluation.points[model][rows, leads] for model in models]),
    }
    for index, name in enumerate(BOUND_LEVELS):
        columns[name] = np.ravel([evaluation.bounds[model][index, rows, leads] for model in models])
    return pd.DataFrame(columns, copy=False)


def build_series_table(
    dataset: ForecastInput, evaluation: BacktestEvaluation, prediction: Prediction
) -> pd.DataFrame:
    """Return a row for each series, with the chosen model's test scores. Ratios to demand are in percent."""
    history, is_forecast = dataset.history, ~dataset.is_skipped
    rows, distribution = slice(is_forecast.sum()), prediction.distribution
    status, point = np.full(len(history), "discontinued", object), np.full(len(history), "", object)
    status[is_forecast] = distribution.status[rows]
    point[is_forecast] = np.where(distribution.is_mean[rows], "mean", "median")
    status[dataset.has_ended] = "discontinued"
    total = np.full(len(history), np.nan)
    total[is_forecast] = prediction.distribution.mean[rows].sum(1)
    columns = {"series": history.ids, "status": status, "point": point, "total": total}
    table = pd.DataFrame(columns | _compute_series_scores(len(history), evaluation))
    labelled = append_labels(table, dataset.roles.get_labels(dataset.observed))
    return labelled[["series", *labelled.columns[len(table.columns) :], *table.columns[1:]]]


def _compute_series_scores(series_count: int, evaluation: BacktestEvaluation) -> dict[str, np.ndarray]:
    if not (targets := evaluation.targets) or not evaluation.distribution:
        return dict.fromkeys(_SCORE_NAMES, np.full(series_count, np.nan))
    actual, (low, high, *_) = targets.actual, evaluation.bounds[evaluation.chosen]
    errors, is_scored = evaluation.points[evaluation.chosen] - actual, ~np.isnan(actual)

    def sum_by_series(values: np.ndarray) -> np.ndarray:
        sums = np.where(is_scored, values, 0).sum(1)
        return np.bincount(targets.series_indices, sums, series_count)

    count, demand = (np.where(x > 0, x, np.nan) for x in map(sum_by_series, (is_scored, np.abs(actual))))
    absolute = np.where(count > 0, sum_by_series(np.abs(errors)), np.nan)
    scores = (
        absolute / count,
        np.sqrt(sum_by_series(errors**2) / count),
        sum_by_series(np.abs(errors) / targets.scale) / count,
        100 * absolute / demand,
        100 * sum_by_series(errors) / demand,
        100 * sum_by_series(targets.compute_quantile_losses(evaluation.distribution)) / demand,
        sum_by_series((low <= actual) & (actual <= high)) / count,
        100 * absolute / (np.nansum(absolute) or np.nan),
    )
    return dict(zip(_SCORE_NAMES, scores, strict=True))
