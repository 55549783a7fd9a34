"""The forecast of each series and of each aggregate, and the tables made from it."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import IO, Any, Self

import numpy as np
import pandas as pd

from gatework.data import Calendar, write_csv
from gatework.data.tabular.table import format_list
from gatework.data.timeseries.schema import SeriesSchema
from gatework.preprocessing.timeseries.constraints import describe_final_zeros
from gatework.preprocessing.timeseries.distribution import BOUND_LEVELS, ForecastDistribution
from gatework.preprocessing.timeseries.series import PreparedSeries
from gatework.tasks.forecasting.covariates import CovariateEncoder
from gatework.tasks.forecasting.dataset import ForecastInput
from gatework.tasks.forecasting.ensemble import ForecastEnsemble
from gatework.tasks.forecasting.hierarchy import Hierarchy
from gatework.tasks.forecasting.series_ids import restore_id_types, split_ids

logger = logging.getLogger("gatework")

_DEFAULT_TOTAL_LEVELS = (0.1, 0.5, 0.9)


def predict_distribution(
    ensemble: ForecastEnsemble, encoder: CovariateEncoder, dataset: ForecastInput
) -> ForecastDistribution:
    """Forecast each series of `dataset` from the end of its history."""
    panel = _prepare_panel(encoder, dataset, ensemble.spec.horizon)
    return _predict_panel(ensemble, panel, dataset.history.ids, dataset.steps)


def _prepare_panel(encoder: CovariateEncoder, dataset: ForecastInput, horizon: int) -> list[PreparedSeries]:
    history = dataset.history
    encoder.check_markers(history, dataset.future)
    return encoder.fit_new_series(history, history.lengths).transform(history, horizon, dataset.future)


def _predict_panel(
    ensemble: ForecastEnsemble, panel: Sequence[PreparedSeries], ids: Sequence[str], steps: np.ndarray
) -> ForecastDistribution:
    origins = {index: np.array([len(series)]) for index, series in enumerate(panel)}
    distribution = ensemble.predict(ensemble.build_windows(panel, ids, origins))
    horizon = ensemble.spec.horizon
    # A newer history can have more holidays ahead than training had. The extra steps repeat a season.
    period = min((season for season in ensemble.spec.seasons if season <= horizon), default=1)
    return distribution.take_steps(steps + period * np.minimum((horizon - 1 - steps) // period, 0))


@dataclass(frozen=True)
class Prediction:
    """A row for each series, then one for each of `aggregate_count` aggregates.

    Attributes:
        labels: The text of each row's id and hierarchy columns.
        times: (rows, horizon)
        stockout_note: Names the series whose last zeros may be a stock-out. A loaded run has it in its notes.
    """

    ids: list[str]
    labels: pd.DataFrame
    calendar: Calendar
    times: np.ndarray
    distribution: ForecastDistribution
    aggregate_count: int = 0
    stockout_note: str = ""

    @classmethod
    def compute(
        cls,
        ensemble: ForecastEnsemble,
        encoder: CovariateEncoder,
        dataset: ForecastInput,
        reconciliation: str,
        panel: Sequence[PreparedSeries] = (),
    ) -> Self:
        """`panel` is `dataset` as `encoder` transforms it, if the caller has that already."""
        if dataset.is_skipped.any():
            panel = list(compress(panel, ~dataset.is_skipped))
            dataset = dataset.select_series(np.flatnonzero(~dataset.is_skipped))
        encoder.warn_out_of_range(dataset.future)
        history, panel = dataset.history, panel or _prepare_panel(encoder, dataset, ensemble.spec.horizon)
        distribution = _predict_panel(ensemble, panel, history.ids, dataset.steps)
        times = np.take_along_axis(history.get_all_future_times(dataset.grid_horizon), dataset.steps, 1)
        # Runs of format 1, which have no `min_history`, forecast every series from its last value.
        if ensemble.spec.min_history and dataset.has_ended.any():
            is_zero = _find_ended_demand(dataset)
            times[is_zero], distribution = (
                times[np.argmax(dataset.is_current)],
                _set_to_zero(distribution, is_zero),
            )
        labels = dataset.roles.get_labels(dataset.observed)
        note = "" if dataset.roles.availability else describe_final_zeros(panel, history.ids, ensemble.spec)
        if note:
            note += " To forecast demand through a stock-out, train with an `availability` column."
            logger.warning("%s", note)
        prediction = cls(history.ids, labels, history.calendar, times, distribution, stockout_note=note)
        if not dataset.roles.hierarchy:
            return prediction
        # A series that ended a horizon or more before the others is no part of their totals.
        rows = np.flatnonzero(dataset.is_current)
        ids = [history.ids[row] for row in rows]
        hierarchy = Hierarchy.from_labels(labels.iloc[rows], dataset.roles.hierarchy, ids)
        unbounded = replace(ensemble, spec=ensemble.spec._replace(bounds=(None, None)))
        if dataset.roles.is_format_2:
            sums = hierarchy.aggregate_format_2(dataset.select_series(rows))
            totals = predict_distribution(unbounded, encoder, sums)
        else:
            is_active = np.count_nonzero(distribution.mean[rows], axis=1) > 0
            aggregates = hierarchy.aggregate([panel[row] for row in rows.tolist()], is_active)
            totals = _predict_panel(unbounded, aggregates, hierarchy.ids, dataset.steps[rows[:1]])
        return prediction._add_aggregates(hierarchy, rows, totals, reconciliation)

    def _add_aggregates(
        self, hierarchy: Hierarchy, rows: np.ndarray, totals: ForecastDistribution, reconciliation: str
    ) -> Self:
        """Each distribution keeps its spread, and moves with its reconciled point forecast."""
        matrix, parts = hierarchy.summing_matrix, self.distribution.select_rows(rows)
        total_variance, variance = (
            np.ptp(d.get_quantiles([0.025, 0.975]), axis=0) ** 2 for d in (totals, parts)
        )
        # A total without spread, such as one that most of its stores close, has no information on the rest.
        is_degenerate = total_variance == 0
        total_variance = np.maximum(total_variance, (matrix @ variance) * np.where(is_degenerate, 1e12, 1))

        def reconcile(values: np.ndarray, total_values: np.ndarray) -> np.ndarray:
            values = values.copy()
            if reconciliation == "mint":
                stacked = np.vstack([total_values, values[rows]]), np.vstack([total_variance, variance])
                values[rows] = np.clip(
                    hierarchy.reconcile(*stacked), parts.limits[:, :1], parts.limits[:, 1:]
                )
            return np.vstack([values, matrix @ values[rows]])

        point, mean = (
            reconcile(self.distribution.point, totals.point),
            reconcile(self.distribution.mean, totals.mean),
        )
        summed = np.array([matrix @ (knots - parts.point) for knots in parts.knots]) + totals.point
        totals = replace(
            totals, knots=np.where(is_degenerate, summed, totals.knots), limits=matrix @ parts.limits
        )
        totals = replace(totals, is_mean=matrix @ ~parts.is_mean == 0)
        first, second = self.distribution.get_arrays(), totals.get_arrays()
        joined = ForecastDistribution.from_arrays(
            {key: np.concatenate([first[key], second[key]], int(key == "knots")) for key in first}
        )
        return replace(
            self,
            ids=self.ids + hierarchy.ids,
            labels=pd.concat([self.labels, hierarchy.labels], ignore_index=True),
            times=np.vstack([self.times, np.repeat(self.times[rows[:1]], len(hierarchy.ids), 0)]),
            distribution=replace(joined.shift(point - joined.point), point=point, mean=mean),
            aggregate_count=len(hierarchy.ids),
        )

    @property
    def bands(self) -> dict[str, np.ndarray]:
        """The (rows, horizon) point forecast and interval bounds."""
        bounds = dict(zip(BOUND_LEVELS, self.distribution.get_bounds(), strict=True))
        return {"forecast": self.distribution.point} | bounds

    def to_frame(self, levels: Sequence[float], id_types: Mapping[str, str]) -> pd.DataFrame:
        table = pd.DataFrame(self._build_columns(self.calendar.to_pandas(self.times), levels))
        rows = np.repeat(np.arange(len(self.ids)), self.times.shape[1])
        return append_labels(table, restore_id_types(self.labels, id_types).iloc[rows])

    def write_csv(self, destination: str | os.PathLike[str] | IO[str], levels: Sequence[float]) -> None:
        write_csv(destination, self._build_columns(self.calendar.format(self.times), levels))

    def write_totals(self, path: os.PathLike[str], levels: Sequence[float], step_count: int) -> None:
        start, end = (self.calendar.format(self.times[:, step]) for step in (0, step_count - 1))
        write_csv(
            path, {"series": self.ids, "start": start, "end": end} | self._sum_steps(levels, step_count)
        )

    def get_totals(
        self, levels: Sequence[float], step_count: int, id_types: Mapping[str, str]
    ) -> pd.DataFrame:
        start, end = (self.calendar.to_pandas(self.times[:, step]) for step in (0, step_count - 1))
        columns = {"series": self.ids, "start": start, "end": end} | self._sum_steps(levels, step_count)
        return append_labels(pd.DataFrame(columns), restore_id_types(self.labels, id_types))

    def state_dict(self) -> dict[str, Any]:
        labels = self.labels.astype(object).where(self.labels.notna(), None)
        columns = [[name, column.tolist()] for name, column in labels.items() if self.aggregate_count]
        return {"ids": self.ids, "labels": columns, "aggregate_count": self.aggregate_count}

    def get_arrays(self) -> dict[str, np.ndarray]:
        times = self.times.astype(np.int64) if self.calendar.has_dates else self.times
        return {"time": times} | self.distribution.get_arrays()

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray], schema: SeriesSchema
    ) -> Self:
        calendar = schema.calendar
        times = arrays["time"].astype("datetime64[us]") if calendar.has_dates else arrays["time"]
        labels = split_ids(state["ids"], schema.roles)
        if state["labels"]:
            labels = pd.DataFrame(dict(state["labels"]), dtype="str")
        distribution = ForecastDistribution.from_arrays(arrays)
        return cls(state["ids"], labels, calendar, times, distribution, state["aggregate_count"])

    def _build_columns(self, times: Any, levels: Sequence[float]) -> dict[str, Any]:
        bands = (
            self.bands
            | {"mean": self.distribution.mean}
            | _name_quantiles(levels, self.distribution.get_quantiles(levels))
        )
        series = [series_id for series_id in self.ids for _ in range(self.times.shape[1])]
        return {"series": series, "time": times} | {name: band.ravel() for name, band in bands.items()}

    def _sum_steps(self, levels: Sequence[float], step_count: int) -> dict[str, Any]:
        levels = levels or _DEFAULT_TOTAL_LEVELS
        quantiles = self.distribution.get_total_quantiles(levels, step_count)
        return {"mean": self.distribution.mean[:, :step_count].sum(1)} | _name_quantiles(levels, quantiles)


def append_labels(table: pd.DataFrame, labels: pd.DataFrame) -> pd.DataFrame:
    """Add the columns of `labels`, row by row, except those whose name `table` already uses."""
    return table.join(labels.drop(columns=table.columns, errors="ignore").reset_index(drop=True))


def _find_ended_demand(dataset: ForecastInput) -> np.ndarray:
    """Return the (series,) mask of the ended series whose forecast is 0, and name all that have ended.

    A minimum of 0, or whole numbers above it, mark demand, which ends with its rows. Another quantity only
    went unrecorded.
    """
    history = dataset.history
    minima = np.fmin.reduceat(history.values, history.offsets[:-1])
    is_whole = ~np.logical_or.reduceat(history.values % 1 > 0, history.offsets[:-1])
    is_demand = (minima == 0) | (minima > 0) & is_whole & (not dataset.roles.is_format_2)
    advice = " If one is only out of stock, add its last rows, and mark them in an `availability` column."
    outcomes = (is_demand, "0", advice), (~is_demand, "for the steps after its own last value", "")
    for mask, outcome, suffix in outcomes:
        if ids := list(compress(history.ids, dataset.has_ended & mask)):
            message = "%d series ended before the others, so the forecast of each is %s: %s.%s"
            logger.warning(message, len(ids), outcome, format_list(ids), suffix)
    return dataset.has_ended & is_demand


def _set_to_zero(distribution: ForecastDistribution, is_zero: np.ndarray) -> ForecastDistribution:
    point, mean, knots, limits = (
        np.where(is_zero[:, None], 0.0, array)
        for array in (distribution.point, distribution.mean, distribution.knots, distribution.limits)
    )
    return replace(distribution, point=point, mean=mean, knots=knots, limits=limits)


def _name_quantiles(levels: Sequence[float], quantiles: np.ndarray) -> dict[str, np.ndarray]:
    return {f"q{level!r}": values for level, values in zip(levels, quantiles, strict=True)}
