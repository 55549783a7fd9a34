"""What the report shows. Training collects it, because a saved run lacks the history."""

from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import pandas as pd

from gatework.data import SeriesSet
from gatework.tasks.forecasting.evaluation import BacktestEvaluation
from gatework.tasks.forecasting.models.registry import BASELINES
from gatework.tasks.forecasting.prediction import Prediction

MAX_PLOTTED_SERIES = 4
_MAX_CURVE_VALUES = 3_000_000


@dataclass(frozen=True)
class SeriesView:
    """One series to plot. Times are datetime64, or numbers if the data has no dates."""

    name: str
    times: np.ndarray
    values: np.ndarray
    future_times: np.ndarray
    bands: dict[str, np.ndarray]  # the (horizon,) forecast and, if known, its bounds
    origins: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # (W,) of the test windows
    backtest: dict[str, np.ndarray] = field(default_factory=dict)  # (W, horizon) by model


@dataclass(frozen=True)
class SeriesCurves:
    """The recent history and the forecast of the first rows of `ReportData.series`."""

    history: np.ndarray  # (rows, steps)
    bands: np.ndarray  # (rows, 3, horizon) lo80, forecast and hi80
    time_labels: list[tuple[str, str, str]]  # of the first step, the last known step and the last step


@dataclass(frozen=True)
class ReportData:
    target: str
    step: str
    views: list[SeriesView]  # the series with the largest test errors
    read_notes: list[str]
    series: pd.DataFrame  # series.csv, by descending test error
    curves: SeriesCurves
    total: SeriesView | None  # the sum of the series that end together, if most do
    bias_by_step: np.ndarray  # in percent; empty without a backtest
    group_names: list[str] = field(default_factory=list)  # the hierarchy columns of `series`, other than ids


def get_context_length(horizon: int, seasons: list[int]) -> int:
    """The number of steps of history to plot before a forecast."""
    return max(4 * horizon, 60, *(2 * period for period in seasons if period <= 52))


def collect_report_data(
    data: SeriesSet, evaluation: BacktestEvaluation, prediction: Prediction, series: pd.DataFrame
) -> ReportData:
    targets, points, bands, views = evaluation.targets, evaluation.points, prediction.bands, []
    # Series that have a forecast come first. The table's index stays the index into `data`.
    series = series.assign(is_skipped=series["total"].isna(), row=series["total"].notna().cumsum() - 1)
    series = series.sort_values(["is_skipped", "error_share"], ascending=[True, False], kind="stable")
    indices, rows = (
        column[~series["is_skipped"].to_numpy()].to_numpy() for column in (series.index, series["row"])
    )
    for index, row in zip(indices[:MAX_PLOTTED_SERIES].tolist(), rows, strict=False):
        origins, backtest = np.empty(0, int), {}
        if targets and index in targets.origins:
            origins, windows = targets.origins[index], targets.series_indices == index
            is_past_end = origins[:, None] + np.arange(targets.actual.shape[1]) >= data.lengths[index]
            names = [name for name in (evaluation.chosen, *BASELINES) if name in points]
            backtest = {name: np.where(is_past_end, np.nan, points[name][windows]) for name in names}
        forecast = prediction.times[row], {name: band[row] for name, band in bands.items()}
        views.append(
            SeriesView(data.ids[index], data.times(index), data[index].values, *forecast, origins, backtest)
        )
    bias = np.empty(0)
    if targets:
        demand = np.nansum(np.abs(targets.actual), 0)
        bias = (
            100
            * np.nansum(points[evaluation.chosen] - targets.actual, 0)
            / np.where(demand > 0, demand, np.nan)
        )
    notes, curves = (
        [data.summary.splitlines()[0], *data.notes],
        _collect_curves(data, indices, prediction, rows),
    )
    total = _sum_series(data, indices, prediction, rows) if len(indices) > 1 else None
    id_names = (data.options.id or "").split(",")
    group_names = [name for name in takewhile("status".__ne__, series.columns[1:]) if name not in id_names]
    return ReportData(data.target, data.calendar.step, views, notes, series, curves, total, bias, group_names)


def _get_last_values(data: SeriesSet, indices: np.ndarray, step_count: int) -> np.ndarray:
    """Return (series, step_count) values, with NaN before a series starts."""
    positions = data.offsets[indices + 1, None] - np.arange(step_count, 0, -1)
    return np.where(positions >= data.offsets[indices, None], data.values[np.maximum(positions, 0)], np.nan)


def _collect_curves(
    data: SeriesSet, indices: np.ndarray, prediction: Prediction, rows: np.ndarray
) -> SeriesCurves:
    horizon = prediction.times.shape[1]
    step_count = min(max(3 * horizon, 48), int(data.lengths.max()))
    count = _MAX_CURVE_VALUES // (step_count + 3 * horizon)
    indices, rows, calendar = indices[:count], rows[:count], data.calendar
    ends = (data.starts + data.lengths)[indices]
    times = [calendar.get_times(ends - back, data.shifts[indices]) for back in (step_count, 1)]
    labels = list(zip(*map(calendar.format, (*times, prediction.times[rows, -1])), strict=True))
    distribution = prediction.distribution.select_rows(rows)
    low, high, *_ = distribution.get_bounds()
    bands = np.stack([low, distribution.point, high], 1)
    return SeriesCurves(_get_last_values(data, indices, step_count), bands, labels)


def _sum_series(
    data: SeriesSet, indices: np.ndarray, prediction: Prediction, rows: np.ndarray
) -> SeriesView | None:
    """Only a hierarchy gives the total an interval: the errors of series are not independent."""
    ends = (data.starts + data.lengths)[indices]
    is_current = ends == ends.max()
    if 2 * is_current.sum() <= len(rows) and not prediction.aggregate_count:
        return None
    indices, rows = indices[is_current], rows[is_current]
    longest = int(indices[np.argmax(data.lengths[indices])])
    times = data.times(longest)[-get_context_length(prediction.times.shape[1], [52]) - 1 :]
    values = _get_last_values(data, indices, len(times))
    total = np.where(np.isnan(values).all(0), np.nan, np.nansum(values, 0))
    bands = {"forecast": prediction.distribution.mean[rows].sum(0)}
    if prediction.aggregate_count:
        bands = {name: band[-prediction.aggregate_count] for name, band in prediction.bands.items()}
    return SeriesView(f"Total of {len(rows):,} series", times, total, prediction.times[rows[0]], bands)
