"""Estimates the time of the stages that `max_time` cannot shorten, and reserves it."""

import logging

from gatework.tasks.forecasting.dataset import ForecastInput
from gatework.tasks.forecasting.splits import MAX_SHORT_SERIES
from gatework.training.time_budget import TimeBudget

logger = logging.getLogger("gatework")

_BASE_SECONDS, _SECONDS_PER_VALUE = 2.5, 1e-5
_SECONDS_PER_SERIES, _SECONDS_PER_REGRESSION, _SECONDS_PER_TESTED_SERIES = 2e-4, 1.5e-3, 2e-3
_MAX_SHORT_LENGTH = 16


def estimate_fixed_seconds(series_count: int, value_count: int, has_future_covariates: bool) -> float:
    """Preprocessing, the fast classical models, scoring, the final forecast and the report."""
    is_sampled = value_count <= _MAX_SHORT_LENGTH * series_count
    tested_count = min(series_count, MAX_SHORT_SERIES) if is_sampled else series_count
    return (
        _BASE_SECONDS
        + _SECONDS_PER_VALUE * value_count
        + (_SECONDS_PER_SERIES + _SECONDS_PER_REGRESSION * has_future_covariates) * series_count
        + _SECONDS_PER_TESTED_SERIES * tested_count
    )


def reserve_fixed_time(budget: TimeBudget, dataset: ForecastInput) -> None:
    """Subtract the fixed stages from `budget`, and warn if they alone may exceed it."""
    if (remaining := budget.get_remaining()) is None or budget.max_time is None:
        return
    seconds = estimate_fixed_seconds(len(dataset.history), len(dataset.history.values), bool(dataset.future))
    if seconds > remaining:
        logger.warning(
            "`max_time` cannot shorten reading, preprocessing, scoring and the report, which take roughly "
            "%.0f seconds here. The models get the minimum of training.",
            budget.clock() - budget.start_time + seconds,
        )
    budget.max_time -= min(seconds, remaining)
