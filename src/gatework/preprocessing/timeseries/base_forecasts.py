"""Base forecasts (the ONNX input `anchors`): a smoothed level plus a seasonal profile, at every step.

Every array is causal: row t depends only on values up to t, so one pass serves every forecast origin.
"""

import math
from typing import NamedTuple

import numpy as np

from gatework.preprocessing.compilation import compile_if_available

# Smoothing rates: 1 gives the last value, and 0 the expanding mean.
_SLOPE_RATES = (0.0, 0.1)
SLOPE_COUNT = len(_SLOPE_RATES)
_MAX_UNSMOOTHED_PERIOD, _RELATIVE_SMOOTHING_RADIUS = 24, 1 / 26


class SeasonalProfile(NamedTuple):
    """One estimator of a seasonal pattern. It gives a base forecast for each of `level_rates`."""

    period: int
    rate: float | None  # the smoothing rate across cycles; None is the last cycle, including its level
    level_rates: tuple[float, ...]
    smoothing_radius: int = 0  # phases averaged on each side, which delays the profile by as many steps


class BaseForecasts(NamedTuple):
    """For n steps of S series, A base forecasts and P profiles."""

    levels: np.ndarray  # (n, S, A)
    profiles: np.ndarray  # (n, S, P) the expected offset `period - smoothing_radius` steps later
    slopes: np.ndarray  # (n, S, SLOPE_COUNT)
    errors: np.ndarray  # (n, S, 2, A) recent absolute errors, at leads 1 and horizon


def build_seasonal_profiles(seasons: tuple[int, ...]) -> list[SeasonalProfile]:
    """The first profile is non-seasonal."""
    profiles = [SeasonalProfile(1, 0.0, (1.0, 0.4, 0.1, 0.0))]
    for season in seasons:
        profiles += [
            SeasonalProfile(season, None, (0.0,)),
            SeasonalProfile(season, 1.0, (1.0, 0.1)),
            SeasonalProfile(season, 0.35, (1.0, 0.3, 0.05)),
            SeasonalProfile(season, 0.08, (1.0, 0.2, 0.02)),
        ]
        if season > _MAX_UNSMOOTHED_PERIOD:
            radius = round(season * _RELATIVE_SMOOTHING_RADIUS)
            profiles.append(SeasonalProfile(season, 0.1, (1.0, 0.2, 0.02), radius))
    return profiles


def get_profile_indices(seasons: tuple[int, ...]) -> list[int]:
    """Return the index of each base forecast's profile."""
    profiles = build_seasonal_profiles(seasons)
    return [index for index, profile in enumerate(profiles) for _ in profile.level_rates]


def compute_base_forecasts(
    values: np.ndarray, seasons: tuple[int, ...], horizon: int, error_span: int
) -> BaseForecasts:
    """The (n, S) `values` are standardized. Errors are averaged over about `error_span` steps."""
    non_seasonal, *seasonal = estimators = build_seasonal_profiles(seasons)
    levels = [compute_ewma(values, rate) for rate in non_seasonal.level_rates]
    profiles = [np.zeros(values.shape)]
    for season, rate, level_rates, radius in seasonal:
        if rate is None:
            last_cycle = compute_ewma(values, 1.0, season)
            levels.append(np.zeros(values.shape))
            profiles.append(np.where(np.isnan(last_cycle), levels[0], last_cycle))
            trend = _compute_rolling_mean(profiles[-1], season)
            # Offsets in the first cycle are relative to that cycle's mean.
            offsets = values - trend[np.maximum(np.arange(len(values)), min(season, len(values)) - 1)]
            continue
        profile = fill_nan(compute_ewma(offsets, rate, season))
        profiles.append(_compute_rolling_mean(profile, 2 * radius + 1) if radius else profile)
        adjusted = values - shift_forward(profiles[-1], season - radius)
        adjusted[:season] = trend[:season]
        levels += [compute_ewma(adjusted, level_rate) for level_rate in level_rates]

    period = seasons[0] if seasons else 1
    differences = (values - shift_forward(values, period)) / period
    slopes = fill_nan(np.stack([compute_ewma(differences, rate) for rate in _SLOPE_RATES], 2))

    level, errors = np.stack(levels, 2), []
    for lead in (1, horizon):
        shifted = [
            shift_forward(profile, math.ceil((lead + radius) / period) * period - radius)
            for profile, (period, _, _, radius) in zip(profiles, estimators, strict=True)
        ]
        predicted = shift_forward(level, lead) + np.stack(shifted, 2)[..., get_profile_indices(seasons)]
        errors.append(np.abs(values[..., None] - predicted))
    recent_errors = compute_ewma(np.stack(errors, 2), 2 / error_span)
    return BaseForecasts(fill_nan(level), fill_nan(np.stack(profiles, 2)), slopes, recent_errors)


def compute_ewma(values: np.ndarray, rate: float, period: int = 1) -> np.ndarray:
    """Return the exponentially weighted mean of steps t, t - period, ..., skipping NaN."""
    means, stride = np.array(values, np.float64, order="C"), period * math.prod(values.shape[1:])
    _compute_ewma_in_place(means.reshape(-1), 1.0 - rate, np.zeros(stride), np.zeros(stride))
    return means


@compile_if_available("the moving averages")
def _compute_ewma_in_place(values: np.ndarray, decay: float, totals: np.ndarray, weights: np.ndarray) -> None:
    stride = len(totals)
    for start in range(0, len(values), stride):
        for phase in range(min(stride, len(values) - start)):
            index = start + phase
            totals[phase] *= decay
            weights[phase] *= decay
            if not math.isnan(values[index]):
                totals[phase] += values[index]
                weights[phase] += 1
                values[index] = totals[phase] / weights[phase]
            elif start:
                values[index] = values[index - stride]


def fill_nan(values: np.ndarray) -> np.ndarray:
    """Replace NaN with 0. `np.nan_to_num` is several times slower, because it also tests for infinity."""
    return np.where(np.isnan(values), 0.0, values)


def shift_forward(values: np.ndarray, lag: int) -> np.ndarray:
    shifted = np.full_like(values, np.nan)
    shifted[lag:] = values[: max(len(values) - lag, 0)]
    return shifted


def _compute_rolling_mean(values: np.ndarray, window: int) -> np.ndarray:
    totals, counts = np.nancumsum(values, 0), np.minimum(np.arange(1, len(values) + 1), window)[:, None]
    return (totals - fill_nan(shift_forward(totals, window))) / counts
