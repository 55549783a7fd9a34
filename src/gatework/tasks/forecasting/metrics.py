"""Scores forecasts against actual values. Every model gets the same rows and the same scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypedDict

import numpy as np

from gatework.metrics.significance import compute_margin_of_error
from gatework.preprocessing.timeseries.constraints import ForecastConstraints
from gatework.preprocessing.timeseries.distribution import ForecastDistribution
from gatework.preprocessing.timeseries.level_shifts import detect_level_shifts
from gatework.preprocessing.timeseries.series import Origins, PreparedSeries
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows

_MAX_TIME_BLOCKS, _MIN_SERIES_CLUSTERS = 12, 8
_SCORED_LEVELS = (0.1, 0.5, 0.9)


class ForecastScore(TypedDict, total=False):
    """One model on the test windows. An undefined value is NaN, or None after loading."""

    model: str
    mae: float
    rmse: float
    smape: float  # in percent
    mase: float
    wape: float  # this and the next two are in percent of the sum of the absolute actual values
    bias: float
    quantile_loss: float  # twice the mean pinball loss at 0.1, 0.5 and 0.9
    skill: float  # 1 - scaled error / the naive forecast's, with its 95% confidence interval
    skill_low: float
    skill_high: float
    coverage80: float
    coverage95: float
    seconds: float
    validation: float  # the validation loss
    weight: float  # in the ensemble
    note: str


def make_empty_score(model: str, note: str, weight: float = 0.0) -> ForecastScore:
    score: Any = dict.fromkeys(ForecastScore.__annotations__, np.nan)
    return score | {"model": model, "weight": weight, "note": note}


@dataclass(frozen=True)
class BacktestTargets:
    """The actual values after each origin."""

    origins: Origins
    actual: np.ndarray  # (rows, horizon) NaN where missing, or past the end of the part
    scale: np.ndarray  # (rows, 1) the MASE denominator; NaN if the history is all 0
    series_indices: np.ndarray  # (rows,)
    offsets: np.ndarray  # (rows,) steps since the series' first origin
    constraints: ForecastConstraints
    metric: str | None  # of `compute_loss`; None is MASE, or its squared form for intermittent series

    @classmethod
    def from_windows(cls, windows: InferenceWindows, horizon: int, metric: str | None = None) -> Self:
        origins, actual, scales = windows.origins, [], []
        for index, positions in origins.items():
            values = windows.panel[index].values
            actual.append(
                np.append(values, np.full(horizon, np.nan))[positions[:, None] + np.arange(horizon)]
            )
            scales.append([_compute_mase_scale(values[: positions[0]], min(windows.spec.seasons, default=1))])
        counts = list(map(len, origins.values()))
        scale, indices = np.repeat(scales, counts, 0), np.repeat(list(origins), counts)
        offsets = np.concatenate([positions - positions[0] for positions in origins.values()])
        return cls(origins, np.concatenate(actual), scale, indices, offsets, windows.constraints, metric)

    def mask_level_shifts(self, panel: Sequence[PreparedSeries]) -> Self:
        """End each window at a level shift, whose errors say nothing about a model."""
        actual, start = self.actual.copy(), 0
        for index, positions in self.origins.items():
            rows, origins = actual[start : (start := start + len(positions))], positions[:, None]
            for _, after in detect_level_shifts(panel[index].values):
                rows[(origins <= after + 1) & (origins + np.arange(rows.shape[1]) >= after)] = np.nan
        return self if np.isnan(actual).all() else replace(self, actual=actual)

    def select_group(self, group: int) -> Self | None:
        """Mask the rows of other groups, and constant ones. Return None if that leaves no value."""
        is_selected = self.constraints.group == group
        is_varying = is_selected & ~self.constraints.is_constant
        actual = np.where(is_varying if is_varying.any() else is_selected, self.actual, np.nan)
        return None if np.isnan(actual).all() else replace(self, actual=actual)

    @property
    def use_squared_error(self) -> bool:
        """Whether the skill of most rows is in squared error, because their forecasts are means."""
        return bool(self.constraints.is_intermittent.mean() > 0.5)

    @cached_property
    def effective_window_count(self) -> float:
        """The number of non-overlapping windows that cover the same values."""
        rows, leads = np.nonzero(~np.isnan(self.actual))
        keys = self.series_indices[rows] * (self.offsets.max() + self.actual.shape[1]) + self.offsets[rows]
        return len(np.unique(keys + leads)) / (leads.max() + 1)

    @property
    def horizon_count(self) -> float:
        """The time that the windows span, in horizons."""
        return 1 + float(self.offsets.max()) / self.actual.shape[1]

    def compute_scaled_errors(self, point: np.ndarray) -> np.ndarray:
        return np.abs(self.actual - point) / self.scale

    def compute_loss(
        self, point: np.ndarray, lower_std: np.ndarray | None = None, upper_std: np.ndarray | None = None
    ) -> float:
        """Return the selection criterion, `metric`. Scaled errors have lower weights in extreme windows."""
        errors = self.actual - point
        if self.metric == "rmse":
            return float(np.nan_to_num(np.sqrt(compute_nanmean(errors**2))))
        if self.metric == "wape":
            return float(np.nan_to_num(self._compute_percentage(np.abs(errors))))
        if self.metric == "pinball" and lower_std is not None and upper_std is not None:
            ratios = np.abs(errors) / np.maximum(np.where(errors < 0, lower_std, upper_std), 1e-300)
            factor = np.nanquantile(ratios, 0.8)
            quantiles = [point - factor * lower_std, point, point + factor * upper_std]
            costs = self._compute_pinball_costs(list(map(self.constraints.apply, quantiles))) / self.scale
        else:
            costs = np.abs(errors) / self.scale if self.metric else self._compute_costs(point)
        return float(np.nan_to_num(compute_nanmean(costs * self._weights)))

    def _compute_costs(self, point: np.ndarray) -> np.ndarray:
        errors = self.compute_scaled_errors(point)
        return np.where(self.constraints.is_intermittent, errors**2, errors)

    def _compute_pinball_costs(self, quantiles: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        errors, levels = self.actual - np.asarray(quantiles), np.reshape(_SCORED_LEVELS, (-1, 1, 1))
        return 2 * np.maximum(levels * errors, (levels - 1) * errors).mean(0)

    def compute_quantile_losses(self, distribution: ForecastDistribution) -> np.ndarray:
        return self._compute_pinball_costs(distribution.get_quantiles(_SCORED_LEVELS))

    def _compute_percentage(self, errors: np.ndarray) -> float:
        return float(100 * np.nansum(errors) / (np.nansum(np.abs(self.actual)) or np.nan))

    @cached_property
    def _weights(self) -> np.ndarray:
        naive = compute_nanmean(self._compute_costs(self.constraints.last_value), axis=1)[:, None]
        median = 1 if np.isnan(naive).all() else max(float(np.nanmedian(naive)), 1)
        return 1 / np.fmax(naive / (median * np.where(self.constraints.is_intermittent, 100, 10)), 1)

    def compute_score(
        self, model: str, point: np.ndarray, distribution: ForecastDistribution | None = None
    ) -> ForecastScore:
        errors, sizes = np.abs(self.actual - point), np.abs(self.actual) + np.abs(point)
        score = ForecastScore(model=model, mae=float(compute_nanmean(errors)))
        score["rmse"] = float(np.sqrt(compute_nanmean(errors**2)))
        score["smape"] = float(200 * compute_nanmean(errors / np.where(sizes > 0, sizes, 1)))
        score["mase"] = float(compute_nanmean(errors / self.scale))
        score["wape"] = self._compute_percentage(errors)
        score["bias"] = self._compute_percentage(point - self.actual)
        skill = self.compute_skill(point, self.constraints.last_value)
        score["skill"], score["skill_low"], score["skill_high"] = skill
        if distribution is not None:
            costs = self.compute_quantile_losses(distribution)
            score["quantile_loss"], bounds = self._compute_percentage(costs), distribution.get_bounds()
            is_covered = (bounds[::2] <= self.actual) & (self.actual <= bounds[1::2])
            score["coverage80"], score["coverage95"] = is_covered[:, ~np.isnan(self.actual)].mean(1).tolist()
        return score

    def compute_skill(self, point: np.ndarray, reference: np.ndarray) -> tuple[float, float, float]:
        """Return the fraction of the error of `reference` that `point` avoids, and its 95% interval.

        Errors are correlated within a series and within a time block. The interval is the widest of those
        that are clustered by series, clustered by time block, and not clustered.
        """
        costs = self._compute_costs(point)
        rows, leads = np.nonzero(~np.isnan(costs))
        costs, reference_costs = costs[rows, leads], self._compute_costs(reference)[rows, leads]
        if not reference_costs.any():
            return (np.nan,) * 3 if costs.any() else (0.0,) * 3
        ratio, series = costs.sum() / reference_costs.sum(), self.series_indices[rows]

        clusterings = [series] if len(np.unique(series)) >= _MIN_SERIES_CLUSTERS else []
        times, horizon = self.offsets[rows] + leads, leads.max() + 1
        if (span := times.max() + 1) >= (4 if clusterings else 1.5) * horizon:
            clusterings.append(times * np.clip(span // (2 * horizon), 3, _MAX_TIME_BLOCKS) // span)
        if clusterings:  # A few clusters can agree by chance, and single steps never overstate the noise.
            clusterings.append(series * span + times)
        margin = np.nan
        for clusters in clusterings:
            totals = np.bincount(np.unique(clusters, return_inverse=True)[1], costs - ratio * reference_costs)
            margin = np.fmax(margin, len(totals) * compute_margin_of_error(totals) / reference_costs.sum())
        return float(1 - ratio), float(1 - ratio - margin), float(np.minimum(1 - ratio + margin, 1))


def compute_nanmean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Like `np.nanmean`, without its warning when all values are NaN."""
    count = np.sum(~np.isnan(values), axis)
    return np.nansum(values, axis) / np.where(count, count, np.nan)


def _compute_mase_scale(history: np.ndarray, season: int) -> float:
    """Return the first nonzero of: the seasonal naive MAE, the naive MAE, and the mean absolute value."""
    present = history[~np.isnan(history)]
    for differences in (history[season:] - history[:-season], np.diff(present), present):
        if (scale := compute_nanmean(np.abs(differences))) > 1e-12 * np.abs(present).max():
            return float(scale)
    return np.nan
