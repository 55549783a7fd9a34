"""Aggregates series along a hierarchy, and reconciles forecasts so that totals add up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from gatework.data import SeriesSet
from gatework.errors import DataError
from gatework.preprocessing.timeseries.series import PreparedSeries
from gatework.tasks.forecasting.dataset import ForecastInput
from gatework.tasks.forecasting.input_roles import find_column

TOTAL_ID = "Total"
_LEVEL_WINDOW, _MIN_OBSERVED_SHARE = 84, 0.5


@dataclass(frozen=True)
class Hierarchy:
    """A tree whose leaves are the series. Its aggregates are ordered by level, from the total down.

    Attributes:
        labels: A row for each aggregate, with the columns down to its level.
        levels: For each level, the (series,) index of each series' aggregate.
    """

    ids: list[str]
    labels: pd.DataFrame
    levels: list[np.ndarray]

    @classmethod
    def from_labels(cls, labels: pd.DataFrame, names: Sequence[str], series_ids: Sequence[str]) -> Self:
        """`labels` has a row for each series, and `names` are its columns from the top level down."""
        columns = [find_column(labels, name) or name for name in names]
        ids, tables, levels = [TOTAL_ID], [pd.DataFrame(index=[0])], [np.zeros(len(labels), int)]
        for depth in range(1, len(columns) + 1):
            codes = labels.groupby(columns[:depth], sort=False).ngroup().to_numpy()
            if codes.max() + 1 == len(labels):  # this level is the series themselves
                break
            levels.append(len(ids) + codes)
            tables.append(labels[columns[:depth]].drop_duplicates())
            for row in tables[-1].to_numpy().tolist():
                ids.append("/".join([TOTAL_ID, *(part.replace("/", "//") for part in row)]))
        is_total = labels.isin([TOTAL_ID, TOTAL_ID.lower(), TOTAL_ID.upper()]).any(axis=1)
        if conflicts := [series_ids[index] for index in np.flatnonzero(is_total).tolist()]:
            raise DataError(
                f"The series {conflicts[0]!r} is a total, which `hierarchy` would count twice. Remove it."
            )
        return cls(ids, pd.concat(tables, ignore_index=True), levels)

    @property
    def summing_matrix(self) -> sparse.csr_array:
        """(aggregates, series), with 1 where the series is part of the aggregate."""
        rows, columns = np.concatenate(self.levels), np.tile(np.arange(len(self.levels[0])), len(self.levels))
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)))

    def reconcile(self, forecasts: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Return the (series, horizon) MinT forecasts, for a diagonal covariance at each step.

        Both arguments are (aggregates + series, horizon). On a tree the generalized least squares solution
        (Wickramasuriya et al., 2019) takes one pass up and one pass down.
        """
        levels = [*self.levels, len(self.ids) + np.arange(len(self.levels[0]))]
        forecasts, variances, edges = forecasts.copy(), variances.copy(), []
        for parents, children in zip(levels[-2::-1], levels[:0:-1], strict=True):
            children, first = np.unique(children, return_index=True)
            nodes, groups = np.unique(parents[first], return_inverse=True)
            matrix = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
            total, variance = matrix @ forecasts[children], matrix @ variances[children]
            gain = _divide(variance, variance + variances[nodes])
            forecasts[nodes] = total + gain * (forecasts[nodes] - total)
            variances[nodes] = (1 - gain) * variance
            edges.append((nodes, children, groups, total, _divide(variances[children], variance[groups])))
        for nodes, children, groups, total, shares in reversed(edges):
            forecasts[children] += shares * (forecasts[nodes] - total)[groups]
        return forecasts[len(self.ids) :]

    def aggregate(self, panel: Sequence[PreparedSeries], is_active: np.ndarray) -> list[PreparedSeries]:
        """Sum the `is_active` series of `panel`, which end together, without their covariate effects.

        A sum is like for like: where a series has no value, as before its launch, it counts with its own
        level and the others' relative change. Future effects are weighted by the series' levels.
        """
        matrix, length = self.summing_matrix, max(map(len, panel))
        grid = np.full((len(panel), length), np.nan)
        for row, series in zip(grid, panel, strict=True):
            row[-len(series) :] = series.adjusted
        grid[~is_active] = 0
        means = pd.DataFrame(grid.T).rolling(_LEVEL_WINDOW, min_periods=1, center=True).mean()
        levels = means.ffill().bfill().fillna(0).to_numpy().T
        sizes = matrix @ np.abs(levels)
        shares = 1 - _divide(matrix @ (np.abs(levels) * np.isnan(grid)), sizes)
        sums = matrix @ levels + _divide(matrix @ np.nan_to_num(grid - levels), shares)
        sums[shares < _MIN_OBSERVED_SHARE * shares.max(1, keepdims=True)] = np.nan

        weights = sparse.diags_array(_divide(np.ones(len(sizes)), sizes[:, -1])) @ matrix
        weights = weights @ sparse.diags_array(np.abs(levels[:, -1]))
        factors = np.array([series.factor[len(series) :] for series in panel])
        effects = np.array([series.effect[len(series) :] for series in panel]) * is_active[:, None]
        # Where most series are closed, the sum's history says little about the others.
        factors = (weights @ factors) * (weights @ (factors > 0) >= _MIN_OBSERVED_SHARE)
        factors = np.pad(factors, [(0, 0), (length, 0)], constant_values=1)
        effects = np.pad(matrix @ effects, [(0, 0), (length, 0)])
        past = _average_features(weights, [series.past_features for series in panel])
        future = _average_features(weights, [series.future_features for series in panel])
        totals = map(PreparedSeries, sums, sums, effects, factors, past, future)
        return [total.trim_start(length, length) for total in totals]

    def aggregate_format_2(self, dataset: ForecastInput) -> ForecastInput:
        """Sum the raw histories, as runs of format 2 do. Covariates take their mean or their mode."""
        history, matrix = dataset.history, self.summing_matrix
        covariates, future = {}, {}
        for name, column in history.covariates.items():
            is_categorical = column.categories is not None
            past = _combine_covariate(matrix, _to_grid(history, column.values), is_categorical)
            covariates[name] = replace(column, values=past.ravel())
            if name in dataset.future:
                future[name] = _combine_covariate(matrix, dataset.future[name], is_categorical)
        # A gap in one part must not lower the total.
        grid = pd.DataFrame(_to_grid(history, history.values).T).interpolate()
        values, count, length = matrix @ grid.fillna(0).to_numpy().T, len(self.ids), len(grid)
        offsets, starts = np.arange(count + 1) * length, np.full(count, history.starts.min())
        totals = replace(history, ids=self.ids, values=values.ravel(), offsets=offsets, covariates=covariates)
        totals = replace(totals, starts=starts, shifts=np.zeros(count, int))
        first_steps = np.argmax(matrix @ grid.notna().to_numpy().T > 0, axis=1)
        totals = totals.slice_series(offsets[:-1] + first_steps, offsets[1:])
        steps, is_skipped = np.repeat(dataset.steps[:1], count, 0), np.zeros(count, bool)
        return replace(dataset, history=totals, steps=steps, future=future, is_skipped=is_skipped)


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


def _average_features(weights: sparse.csr_array, features: Sequence[np.ndarray]) -> np.ndarray:
    """Return (aggregates, steps, width) weighted means of (steps, width) arrays that end together."""
    shape, columns = (weights.shape[0], max(map(len, features))), weights.tocsc()
    sums, totals = np.zeros((*shape, features[0].shape[1])), np.zeros((*shape, 1))
    for values, start, end in zip(features, columns.indptr, columns.indptr[1:], strict=False):
        rows, shares = columns.indices[start:end], columns.data[start:end, None, None]
        sums[rows, -len(values) :] += shares * values
        totals[rows, -len(values) :] += shares
    return _divide(sums, totals).astype(np.float32)


def _to_grid(history: SeriesSet, values: np.ndarray) -> np.ndarray:
    """Return (series, steps) values of series that end together, with NaN before each starts."""
    length = history.lengths.max()
    grid = np.full((len(history), length), np.nan)
    grid[np.arange(length) >= length - history.lengths[:, None]] = values
    return grid


def _combine_covariate(matrix: sparse.csr_array, grid: np.ndarray, is_categorical: bool) -> np.ndarray:
    is_present = ~np.isnan(grid)
    counts = matrix @ is_present
    if not is_categorical:
        return matrix @ np.nan_to_num(grid) / np.where(counts > 0, counts, np.nan)
    modes, best_counts = np.full(counts.shape, np.nan), np.zeros(counts.shape)
    for code in np.unique(grid[is_present]):
        code_counts = matrix @ (grid == code)
        modes[code_counts > best_counts] = code
        best_counts = np.maximum(best_counts, code_counts)
    return modes
