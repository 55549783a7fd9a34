"""Infers what all models share: the seasons and the bounds."""

from collections.abc import Sequence

import numpy as np

from gatework import classical
from gatework.data import SeriesSet
from gatework.preprocessing.timeseries.level_shifts import adjust_level_shifts
from gatework.preprocessing.timeseries.series import PreparedSeries
from gatework.tasks.forecasting.config import ForecasterConfig
from gatework.tasks.forecasting.hyperparameters import MAX_SEASONS
from gatework.tasks.forecasting.models.base import DatasetProfile

_MAX_SERIES, _MIN_SATURATED_FRACTION = 1000, 0.02


def infer_profile(
    history: SeriesSet, panel: Sequence[PreparedSeries], config: ForecasterConfig, calendar_feature_count: int
) -> DatasetProfile:
    """The seasons come from `panel`, which for a backtest is `history` without its test part."""
    calendar_seasons = history.calendar.seasons
    sample = [adjust_level_shifts(series).adjusted for series in panel[:: len(panel) // _MAX_SERIES + 1]]
    seasons = classical.find_seasons(sample, calendar_seasons or None)
    if config.season:
        # A weekly pattern of hourly data includes the daily one, so `season=24` does not exclude it.
        requested = [length for length in config.season if length > 1]
        multiples = [
            length
            for length in seasons
            if requested and length > requested[-1] and length % requested[-1] == 0
        ]
        seasons = (*requested, *multiples)[:MAX_SEASONS]
        period = seasons[:1]
    else:
        seasons = seasons or classical.find_weak_season(sample, calendar_seasons)
        period = seasons[:1] or tuple(calendar_seasons[:1])
    covariate_count = panel[0].future_features.shape[1] - calendar_feature_count
    return DatasetProfile(seasons, period, _infer_bounds(history, config), covariate_count)


def _infer_bounds(history: SeriesSet, config: ForecasterConfig) -> tuple[float | None, float | None]:
    """A percentage from 0 to 100 stays there. Without the unit, it must saturate at 100, or a rate at 1."""
    lower, upper, values = config.lower_bound, config.upper_bound, history.values
    if upper is not None or np.nanmin(values) < 0:
        return lower, upper
    units, maximum = history.table_schema.units, float(np.nanmax(values))
    is_percentage = units.get(history.target) == "%" or all(units.get(key) == "%" for key in history.ids)
    # Counts of 0 and 1 are no rate.
    is_limit = maximum == 100 or (maximum == 1 and bool((values % 1 > 0).any()))
    if is_percentage and maximum <= 100:
        upper = 100.0
    elif is_limit and np.sum(values == maximum) > max(_MIN_SATURATED_FRACTION * len(values), 2):
        upper = maximum
    return lower, upper if upper and (lower or 0) < upper else None
