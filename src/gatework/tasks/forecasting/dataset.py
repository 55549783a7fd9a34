"""The history, the steps to forecast, and the future covariates at those steps."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from gatework.data import SeriesSet, read_future_covariates
from gatework.data.tabular.table import format_list
from gatework.data.timeseries.covariates import bind_categories, infer_covariate_schema
from gatework.data.timeseries.future_covariates import FutureCoverage, TrailingRows
from gatework.data.timeseries.schema import CovariateSchema, SeriesSchema
from gatework.errors import DataError, SettingError
from gatework.preprocessing.timeseries.features import check_future_cells
from gatework.runs import compute_fingerprint, to_json
from gatework.tasks.forecasting.input_roles import InputRoles

logger = logging.getLogger("gatework")

_MAX_FORECASTS = 20_000_000
_MIN_CURRENT_FRACTION, _MIN_ENDED_STEPS = 2 / 3, 6


@dataclass(frozen=True)
class ForecastInput:
    history: SeriesSet  # as models see it: with `roles` applied
    steps: np.ndarray  # (series, horizon) the zero-based steps after each history that are not holidays
    future: dict[str, np.ndarray]  # (series, grid_horizon) for each future covariate
    schema: SeriesSchema
    roles: InputRoles
    observed: SeriesSet  # the history as it was read
    is_skipped: np.ndarray  # (series,) it has no future covariates, so it gets no forecast

    @property
    def grid_horizon(self) -> int:
        """The horizon including holidays."""
        return int(self.steps.max()) + 1

    @property
    def is_current(self) -> np.ndarray:
        """(series,) its history ends with the latest."""
        ends = self.history.starts + self.history.lengths
        return ends == ends.max()

    @property
    def has_ended(self) -> np.ndarray:
        """(series,) its history ends a horizon or more before a date on which most others end."""
        history, ends = self.history, self.history.starts + self.history.lengths
        is_concurrent = history.calendar.has_dates and self.is_current.mean() >= _MIN_CURRENT_FRACTION
        return (ends <= ends.max() - max(self.grid_horizon, _MIN_ENDED_STEPS)) & is_concurrent

    @classmethod
    def from_series(
        cls,
        data: SeriesSet,
        horizon: int,
        roles: InputRoles,
        future_data: Any,
        schema: SeriesSchema | None = None,
    ) -> Self:
        """Take future covariates from `future_data`, or from trailing rows of `data` that have no target.

        `schema` is the run's when predicting. When training, it is inferred from the history.
        """
        if len(data) * horizon > _MAX_FORECASTS:
            raise SettingError(
                f"{len(data):,} series times a horizon of {horizon:,} exceeds the limit of "
                f"{_MAX_FORECASTS:,} forecasts. Reduce `horizon`, or split the file."
            )
        if future_data is not None and not roles.future:
            raise SettingError("`future_data` was given, but `future` names no column.")
        history = data.trim_trailing_missing()
        if roles.hierarchy:
            data, history = _align_ends(data, history, horizon)
        schema = schema or _infer_schema(history, roles)
        steps, coverage = history.get_non_holiday_steps(horizon), FutureCoverage(np.zeros(len(data), bool))
        future: dict[str, np.ndarray] = {}
        if roles.future:
            history, future = _read_future(data, history, steps, roles.future, future_data, schema, coverage)
            _report_coverage(history, coverage, roles)
        prepared, added = roles.apply(history, int(steps.max()) + 1)
        return cls(prepared, steps, future | added, schema, roles, history, coverage.is_skipped)

    def select_series(self, indices: np.ndarray) -> Self:
        return replace(
            self,
            history=self.history.select_series(indices),
            steps=self.steps[indices],
            future={name: values[indices] for name, values in self.future.items()},
            observed=self.observed.select_series(indices),
            is_skipped=self.is_skipped[indices],
        )

    def warn_outside_bounds(self, lower: float | None, upper: float | None) -> None:
        values = self.history.values
        for name, bound, is_outside in (("lower_bound", lower, np.less), ("upper_bound", upper, np.greater)):
            if bound is not None and (count := np.count_nonzero(is_outside(values, bound))):
                message = "%s values of the history are outside `%s`, %g. The forecast is clipped to it."
                logger.warning(message, f"{count:,}", name, bound)

    def compute_fingerprint(self) -> str:
        data = self.observed
        covariates = [covariate.values for covariate in data.covariates.values()]
        arrays = [data.values, data.offsets, data.starts, *covariates, *self.future.values()]
        return compute_fingerprint([*data.ids, to_json(data.calendar.state_dict()), *arrays])


def _align_ends(data: SeriesSet, history: SeriesSet, horizon: int) -> tuple[SeriesSet, SeriesSet]:
    """Pad the histories that end less than a horizon early, so that a total has all its parts."""
    if history.shifts.any():
        raise DataError(f"`hierarchy` requires series that share their times, unlike those of {data.source}.")
    ends, indices = history.starts + history.lengths, np.arange(len(data))
    if not (gaps := (ends.max() - ends) * (ends.max() - ends < horizon)).any():
        return data, history
    lengths = history.lengths + gaps
    return data.select_series(indices, np.maximum(data.lengths, lengths)), data.select_series(
        indices, lengths
    )


def _infer_schema(data: SeriesSet, roles: InputRoles) -> SeriesSchema:
    covariates = {name: infer_covariate_schema(covariate) for name, covariate in data.covariates.items()}
    # A new series can bring a new attribute or group, so those categories are not binding.
    for name in covariates.keys() & {*roles.static, *roles.hierarchy, roles.availability} - {*roles.future}:
        covariates[name] = replace(covariates[name], categories=None)
    return SeriesSchema(data.table_schema, data.options, data.calendar, data.is_event_log, covariates)


def _read_future(
    data: SeriesSet,
    history: SeriesSet,
    steps: np.ndarray,
    names: Sequence[str],
    future_data: Any,
    schema: SeriesSchema,
    coverage: FutureCoverage,
) -> tuple[SeriesSet, dict[str, np.ndarray]]:
    """Return `history` with the categories of `schema`, and the future covariates."""
    step_count = int(steps.max()) + 1
    trailing = TrailingRows.extract(data, history, names, step_count)
    history = replace(history, covariates=(past := dict(history.covariates)))
    for name in names:
        if (categories := schema.covariates[name].categories) is not None:
            description = f"{data.source}, column {name!r},"
            for covariates in (past, trailing.covariates):
                covariates[name] = bind_categories(covariates[name], categories, description)
    if future_data is not None:
        future = read_future_covariates(future_data, history, names, step_count, schema, trailing, coverage)
    else:
        is_absent = trailing.counts <= steps[:, -1]
        coverage.skip_closed_series(history, is_absent, trailing.counts > 0)
        if (is_absent & ~coverage.is_skipped).any():
            raise DataError(
                f"The next {steps.shape[1]} values of {', '.join(map(repr, names))} are required. Pass them "
                f"with `future_data`, or as last rows of {data.source} in which {data.target!r} is empty."
            )
        future = {name: covariate.values for name, covariate in trailing.covariates.items()}
    for name, values in future.items():
        is_empty = np.isnan(np.take_along_axis(values, steps, 1)) & ~coverage.is_skipped[:, None]
        _check_future_values(name, is_empty, history, schema.covariates[name])
    return history, future


def _report_coverage(history: SeriesSet, coverage: FutureCoverage, roles: InputRoles) -> None:
    # The reader drops a series that has only trailing rows, with a note that the summary can omit.
    for note in history.notes:
        if "series with no values" in note:
            logger.warning("No forecast without history: %s. Add at least one value.", note)
    if coverage.unknown_ids:
        message = "No forecast for %d series with future rows but no history: %s. Add at least one value."
        logger.warning(message, len(coverage.unknown_ids), format_list(coverage.unknown_ids))
    if ids := list(compress(history.ids, coverage.is_skipped)):
        message = "No forecast for %d series whose future rows are absent, as for a closed store: %s.%s"
        logger.warning(message, len(ids), format_list(ids), " Totals exclude them." * bool(roles.hierarchy))


def _check_future_values(
    name: str, is_empty: np.ndarray, history: SeriesSet, schema: CovariateSchema
) -> None:
    """Refuse the (series, horizon) empty cells where the training data gives them no meaning."""
    is_usually_empty = schema.is_usually_empty
    if is_usually_empty is None:
        is_usually_empty = infer_covariate_schema(history.covariates[name]).is_usually_empty
    if is_usually_empty:
        return
    for index in np.flatnonzero(is_empty.any(axis=1)).tolist():
        series = history[index]
        covariate = replace(history.covariates[name], values=series.covariates[name])
        # Among series that fill the column, one that never does can leave its future empty too.
        if (
            is_empty[index].all()
            and not is_empty.all()
            and infer_covariate_schema(covariate).is_usually_empty
        ):
            continue
        description = f"For series {series.id!r}, the future column {name!r}"
        check_future_cells(is_empty[index], covariate.values, series.values, description)
