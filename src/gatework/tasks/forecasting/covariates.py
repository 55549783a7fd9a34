"""Fits the encoding and the effects of covariates."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gatework.data import SeriesSet
from gatework.errors import DataError
from gatework.preprocessing.timeseries import features
from gatework.preprocessing.timeseries.base_forecasts import compute_ewma
from gatework.preprocessing.timeseries.effects import DAY_SECONDS, CovariateEffects
from gatework.preprocessing.timeseries.features import ColumnEncoding
from gatework.preprocessing.timeseries.series import PreparedSeries
from gatework.tasks.forecasting import effect_estimation
from gatework.tasks.forecasting.effect_estimation import RegressionInput
from gatework.tasks.forecasting.yearly_events import find_event_days

logger = logging.getLogger("gatework")

_MAX_CATEGORIES = 24
_RANGE_WARNING_MARGIN = 0.05  # as a fraction of the range
_MAX_POOLED_SERIES = 300
_MAX_PRICE_VARIATION, _MIN_PRICE_RATIO = 0.3, 1.5
# Each cycle's period in seconds, its number of harmonics, and the longest step for which it is used.
_CYCLES = {
    "day": (DAY_SECONDS, 4, DAY_SECONDS / 2),
    "week": (7 * DAY_SECONDS, 3, DAY_SECONDS),
    "year": (365.2425 * DAY_SECONDS, 2, 7 * DAY_SECONDS),
}


@dataclass(frozen=True)
class CovariateEncoder:
    columns: Sequence[ColumnEncoding]
    cycle_names: Sequence[str]
    effects: CovariateEffects

    @classmethod
    def fit(cls, data: SeriesSet, future_names: Sequence[str], lengths: np.ndarray) -> Self:
        """Fit on the first `lengths` steps of each series."""
        steps = np.arange(len(data.values)) - np.repeat(data.offsets[:-1], data.lengths)
        is_training = steps < np.repeat(lengths, data.lengths)
        target = data.values[is_training]
        columns = [
            _fit_column(
                name, name in future_names, covariate.values[is_training], covariate.categories, target
            )
            for name, covariate in data.covariates.items()
        ]
        columns = [
            _refine_numeric_column(column, data, lengths)
            if column.is_future and column.categories is None
            else column
            for column in columns
        ]
        cycle_names = []
        if data.calendar.has_dates:
            durations = np.diff(_to_local_seconds(data, data.get_future_times(0, 200)))
            span = durations.mean() * np.median(np.minimum(lengths, data.lengths))
            for name, (period, _, max_step) in _CYCLES.items():
                if np.median(durations) <= max_step and span >= 2 * period:
                    cycle_names.append(name)
        return (
            cls(columns, cycle_names, CovariateEffects({}))
            ._fit_prior(data, lengths)
            .fit_new_series(data, lengths)
        )

    def _fit_prior(self, data: SeriesSet, lengths: np.ndarray) -> Self:
        """Find closures and yearly events, and estimate the effects that the series share, on a sample."""
        is_daily, indices = data.calendar.step == "1 day", np.flatnonzero(lengths)
        indices = indices[:: len(indices) // _MAX_POOLED_SERIES + 1]
        encoder = self
        if self.future_names:
            encoder = self._add_closures(data, lengths, indices)
        if is_daily:
            values = [series.values for series in encoder._iter_regression_inputs(data, lengths, indices)]
            seconds = [
                _to_local_seconds(data, data.times(index)[: lengths[index]]) for index in indices.tolist()
            ]
            if event_days := find_event_days(values, seconds):
                encoder = replace(self, effects=replace(encoder.effects, event_days=event_days))
                encoder = encoder._add_closures(data, lengths, indices)
        if not self.future_names and not encoder.effects.event_days:
            return self
        panel = list(encoder._iter_regression_inputs(data, lengths, indices))
        season = min(data.calendar.seasons, default=1)
        return replace(self, effects=effect_estimation.fit_prior(encoder.effects, panel, season))

    def _add_closures(self, data: SeriesSet, lengths: np.ndarray, indices: np.ndarray) -> Self:
        closures = effect_estimation.find_closures(list(self._iter_regression_inputs(data, lengths, indices)))
        return replace(self, effects=replace(self.effects, closures=[*self.effects.closures, *closures]))

    def state_dict(self) -> dict[str, Any]:
        columns = [column.state_dict() for column in self.columns]
        return {"columns": columns, "cycles": self.cycle_names, "effects": self.effects.state_dict()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(
            list(map(ColumnEncoding.from_state_dict, state["columns"])),
            state["cycles"],
            CovariateEffects.from_state_dict(state["effects"]),
        )

    @property
    def future_names(self) -> list[str]:
        return [column.name for column in self.columns if column.is_future]

    @property
    def calendar_feature_count(self) -> int:
        return sum(2 * _CYCLES[name][1] for name in self.cycle_names)

    @property
    def cycles(self) -> list[dict[str, float]]:
        return [{"seconds": _CYCLES[name][0], "harmonics": _CYCLES[name][1]} for name in self.cycle_names]

    def check_markers(self, data: SeriesSet, future: Mapping[str, np.ndarray]) -> None:
        """Refuse a new number in a future column whose training cells were one marker number or empty."""
        for column in self.columns:
            if (
                column.categories
                and column.name in future
                and data.covariates[column.name].categories is None
            ):
                labels = [f"{value:.15g}" for value in np.unique(np.nan_to_num(future[column.name])) if value]
                if unknown := [label for label in labels if label not in column.categories]:
                    raise DataError(
                        f"The future column {column.name!r} has the value {unknown[0]}, but in training it "
                        f"held only {column.categories[-1]} or was empty, so the effect is unknown. Use one "
                        "of those, or train with 0 in the empty cells."
                    )

    def warn_out_of_range(self, future: Mapping[str, np.ndarray]) -> None:
        """Log each future column with a value well outside its training range, to which it is clipped."""
        for column in self.columns:
            if column.limits and column.name in future:
                (low, high), values = column.limits, future[column.name]
                margin = _RANGE_WARNING_MARGIN * (high - low)
                if column.is_logarithmic:  # A price of 0 marks a step without sales, and is always clipped.
                    values = values[values != 0]
                if len(outside := values[(values < low - margin) | (values > high + margin)]):
                    logger.warning(
                        "The future column %r has the value %g, outside its training range of %g to %g. "
                        "It gets the effect of the nearest value in that range.",
                        *(column.name, outside[0], low, high),
                    )

    def fit_new_series(self, data: SeriesSet, lengths: np.ndarray) -> Self:
        """Return an encoder with coefficients for unseen series too, from their first `lengths` steps."""
        effects, seasons = self.effects, data.calendar.seasons
        if not self.future_names and not effects.event_days:
            return self
        coefficients = dict(effects.coefficients)
        indices = np.flatnonzero([series_id not in coefficients for series_id in data.ids])
        for index, series in zip(indices, self._iter_regression_inputs(data, lengths, indices), strict=True):
            coefficients[data.ids[index]] = (
                effect_estimation.fit_format_1_coefficients(*series, seasons).tolist()
                if effects.prior_mean is None
                else effect_estimation.fit_series_coefficients(effects, series, min(seasons, default=1))
            )
        return replace(self, effects=replace(effects, coefficients=coefficients))

    def _iter_regression_inputs(
        self, data: SeriesSet, lengths: np.ndarray, indices: np.ndarray
    ) -> Iterator[RegressionInput]:
        for index, (_, future) in zip(indices, self._encode(data, 0, {}, indices), strict=True):
            seconds = _to_local_seconds(data, data.times(index)) if self.effects.event_days else np.empty(0)
            regressors = self.effects.build_regressors(future, seconds)[: lengths[index]]
            values = features.mask_outliers(data[index].values[: lengths[index]])
            yield RegressionInput(
                np.where(self.effects.get_closed_mask(regressors), np.nan, values), regressors
            )

    def transform(
        self, data: SeriesSet, horizon: int, future: Mapping[str, np.ndarray]
    ) -> list[PreparedSeries]:
        """`future` has the (series, steps) values of each future covariate after the history."""
        panel, calendar_by_span = [], {}
        for index, encoded in enumerate(self._encode(data, horizon, future, range(len(data)))):
            # Consecutive series often cover the same times.
            if (span := (data.starts[index], data.shifts[index], len(encoded[0]))) not in calendar_by_span:
                calendar_by_span = {span: self._encode_calendar(data, index, horizon)}
            seconds, calendar = calendar_by_span[span]
            effects = self.effects.compute(
                data.ids[index], self.effects.build_regressors(encoded[1], seconds)
            )
            panel.append(features.prepare_series(data[index].values, encoded, effects, calendar))
        return panel

    def _encode_calendar(
        self, data: SeriesSet, index: int, horizon: int
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        if not self.cycle_names and not self.effects.event_days:
            return np.empty(0), []
        seconds = _to_local_seconds(data, np.append(data.times(index), data.get_future_times(index, horizon)))
        return seconds, features.encode_cycles(seconds, self.cycles)

    def _encode(
        self, data: SeriesSet, horizon: int, future: Mapping[str, np.ndarray], indices: Iterable[int]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        past, padded = {}, {}
        for column in self.columns:
            name, covariate = column.name, data.covariates[column.name]
            past[name], padded[name] = (
                covariate.recode(column.categories),
                np.full((len(data), horizon), np.nan),
            )
            if name in future:
                codes = replace(covariate, values=future[name][:, :horizon]).recode(column.categories)
                padded[name][:, : codes.shape[1]] = codes
        for index in indices:
            rows = slice(*data.offsets[index : index + 2])
            values = {name: np.append(past[name][rows], padded[name][index]) for name in past}
            yield features.encode_columns(self.columns, values, rows.stop - rows.start, horizon)


def _fit_column(
    name: str, is_future: bool, values: np.ndarray, categories: Sequence[str] | None, target: np.ndarray
) -> ColumnEncoding:
    present = values[~np.isnan(values)]
    # Events are often entered on their own days only, so an empty cell is the reference category.
    reference = [""] * (len(present) < len(values))
    if categories is not None:
        counts = np.bincount(present.astype(int), minlength=len(categories))
        codes = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
        return ColumnEncoding(
            name, is_future, reference + [categories[code] for code in codes if counts[code]]
        )
    if not len(present):
        return ColumnEncoding(name, is_future)
    if reference and not np.ptp(present):
        return ColumnEncoding(name, is_future, ["", f"{present[0]:.15g}"])
    if 2 * len(present) <= len(values) and _is_empty_zero(values, target):
        filled = np.nan_to_num(values)
        return ColumnEncoding(name, is_future, None, float(filled.mean()), float(filled.std()), True)
    std = present.std() if np.ptp(present) else abs(present[0]) or 1.0
    return ColumnEncoding(name, is_future, None, float(present.mean()), float(std))


def _refine_numeric_column(column: ColumnEncoding, data: SeriesSet, lengths: np.ndarray) -> ColumnEncoding:
    """Limit the column to its training range, and take logarithms if it is like a price.

    A price varies little within a series and much between them, so only its relative changes are comparable.
    """
    values = data.covariates[column.name].values
    parts = [
        values[start : start + length]
        for start, length in zip(data.offsets, np.minimum(lengths, data.lengths), strict=False)
    ]
    if np.isnan(training := np.concatenate(parts)).all():
        return column
    low, high = float(np.nanmin(training)), float(np.nanmax(training))
    if column.is_zero_filled:
        return replace(column, limits=(min(low, 0), max(high, 0)))
    positive = [part[part > 0] for part in parts[:: len(parts) // _MAX_POOLED_SERIES + 1] if (part > 0).any()]
    if low >= 0 and np.mean(training == 0) < 0.25 and len(positive) > 1:
        means, stds = np.array([(part.mean(), part.std()) for part in positive]).T
        if np.median(stds / means) < _MAX_PRICE_VARIATION and means.max() > _MIN_PRICE_RATIO * means.min():
            # The lower limit keeps 0 apart from the lowest price.
            logs, low = np.log(np.concatenate(positive)), low or float(training[training > 0].min()) / 2
            mean, std = float(logs.mean()), float(logs.std())
            return replace(column, mean=mean, std=std, limits=(low, high), is_logarithmic=True)
    return replace(column, limits=(low, high))


def _is_empty_zero(values: np.ndarray, target: np.ndarray) -> bool:
    """Return whether zero-filling a sparse column explains the target's changes better than forward-filling.

    A discount is entered on its own days only, but a price can be entered only when it changes.
    """
    # Signs make series of different scales comparable.
    directions = np.nan_to_num(np.sign(np.diff(target)))
    changes = np.nan_to_num(np.diff([np.nan_to_num(values), compute_ewma(values, 1.0)]))
    zero_score, forward_score = np.abs(changes @ directions) / np.linalg.norm(changes, axis=1)
    return bool(zero_score > forward_score)


def _to_local_seconds(data: SeriesSet, times: np.ndarray) -> np.ndarray:
    return data.calendar.to_local_time(times).astype("datetime64[us]").astype(np.int64) / 1e6
