"""Calibrates quantiles and the dependence between steps on validation windows, pooled across series."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

from gatework.preprocessing.timeseries.combination import Combiner, average_forecasts
from gatework.preprocessing.timeseries.constraints import GROUPS, INTERMITTENT, REGULAR
from gatework.preprocessing.timeseries.distribution import (
    LEVELS,
    MEDIAN_INDEX,
    SCORES,
    compute_component_correlations,
)
from gatework.preprocessing.timeseries.series import Forecasts
from gatework.tasks.forecasting.metrics import BacktestTargets

_UPPER_LEVELS, _UPPER_SCORES = LEVELS[MEDIAN_INDEX + 1 :], SCORES[MEDIAN_INDEX + 1 :]
_DECILE_INDEX = int(_UPPER_LEVELS.searchsorted(0.9))
# The ratio of the errors to the members' standard deviations that is expected before calibration.
_PRIOR_LEARNED_WIDTH, _PRIOR_BASELINE_WIDTH = 1.0, 1.1
# The sample size at which the validation windows weigh as much as the prior.
_WIDTH_PRIOR_SIZE, _TAIL_PRIOR_SIZE, _LEAD_PRIOR_SIZE, _SKEW_PRIOR_SIZE = 5, 10, 50, 5
_PRIOR_DEGREES_OF_FREEDOM = 4
_PRIOR_DEPENDENCE, _PRIOR_WINDOW_COUNT, _MAX_DEPENDENCE_LEADS = np.array([0.3, 0.1, 0.4, 0.2]), 3, 256

Validation = tuple[Mapping[str, Forecasts], BacktestTargets]
"""Each model's forecasts of one group's validation targets."""


def calibrate_combiner(
    weights: Mapping[str, Sequence[float]],
    validations: Mapping[int, Validation],
    horizon: int,
    point_kind: str | None,
) -> Combiner:
    """A group without an entry in `validations` gets the calibration of another, or normal quantiles."""
    calibrations = {}
    for group, (members, targets) in validations.items():
        available = {name: weights[name] for name in weights if name in members}
        if not available:
            continue
        (point, lower_std, upper_std), _ = average_forecasts(members, available, targets.constraints)
        floor, ceiling = targets.constraints.floor, targets.constraints.ceiling
        errors = np.clip(targets.actual, floor, ceiling) - point
        if group == INTERMITTENT:  # One scale for both sides keeps the residuals of a mean centered.
            lower_std = upper_std = (lower_std + upper_std) / 2
        with np.errstate(divide="ignore", invalid="ignore"):
            residuals = errors / np.where(errors < 0, lower_std, upper_std)
        is_censored = (targets.actual < floor) & (point == floor) | (targets.actual > ceiling) & (
            point == ceiling
        )
        residuals[is_censored | ~np.isfinite(residuals)] = np.nan
        is_learned = group == REGULAR and any(
            available[name][group] and members[name].upper_std is not None for name in available
        )
        factors = _calibrate_factors(residuals, targets, is_learned)
        calibrations[group] = factors, _fit_dependence(residuals, targets.effective_window_count, group)
    default = calibrations.get(REGULAR, (np.repeat(SCORES[:, None], horizon, 1), _PRIOR_DEPENDENCE))
    factors, dependence = map(np.array, zip(*(calibrations.get(g, default) for g in GROUPS), strict=True))
    return Combiner(weights, factors, dependence, point_kind)


def _calibrate_factors(residuals: np.ndarray, targets: BacktestTargets, is_learned: bool) -> np.ndarray:
    """Return the (levels, horizon) signed distance of each quantile from the point forecast.

    Args:
        is_learned: The standard deviations were learned from all earlier periods. Series share the shocks
            of the validation period, so only its duration is evidence against them, not the number of series.
    """
    leads, sizes, coverages = np.arange(residuals.shape[1]), np.abs(residuals), 2 * _UPPER_LEVELS - 1
    window_count, horizon_count = targets.effective_window_count, targets.horizon_count
    evidence = horizon_count if is_learned else window_count
    prior_width = _PRIOR_LEARNED_WIDTH if is_learned else _PRIOR_BASELINE_WIDTH
    decile = _UPPER_SCORES[_DECILE_INDEX]
    observed = (
        float(np.nanquantile(sizes, coverages[_DECILE_INDEX])) / decile
        if np.isfinite(sizes).any()
        else prior_width
    )
    weight = evidence / (evidence + _WIDTH_PRIOR_SIZE)
    width = observed**weight * prior_width ** (1 - weight)

    # The shape, at a width of 1. With few windows it is that of Student's t.
    sizes, residuals = sizes / (observed or 1), residuals / (observed or 1)
    tails = stdtrit(_PRIOR_DEGREES_OF_FREEDOM, _UPPER_LEVELS)
    tails *= decile / tails[_DECILE_INDEX]
    pooled = _shrink_quantiles(sizes, coverages, tails, window_count * np.sqrt(len(leads)), _TAIL_PRIOR_SIZE)
    groups = np.array_split(leads, min(len(leads), 4))
    by_group = [
        _shrink_quantiles(sizes[:, group], coverages, pooled, evidence, _LEAD_PRIOR_SIZE) for group in groups
    ]
    centers = [group.mean() for group in groups]
    shapes = np.array([np.interp(leads, centers, level) for level in np.transpose(by_group)])

    # Residuals are correlated across series, so only many horizons of time can show skewness.
    signs = np.array([-1.0, 1.0])
    sides = [
        _shrink_quantiles(
            residuals / shape, np.array([1 - level, level]), signs, horizon_count, _SKEW_PRIOR_SIZE
        )
        for shape, level in zip(shapes, _UPPER_LEVELS, strict=True)
    ]
    distances = (signs * sides).T[..., None] * shapes * width
    below, above = np.maximum.accumulate(np.maximum(distances, 0), 1)
    return np.vstack([-below[::-1], np.zeros(len(leads)), above])


def _shrink_quantiles(
    residuals: np.ndarray, levels: np.ndarray, prior: np.ndarray, sample_size: float, prior_size: float
) -> np.ndarray:
    finite, weight = residuals[np.isfinite(residuals)], sample_size / (sample_size + prior_size)
    return weight * np.quantile(finite, levels) + (1 - weight) * prior if len(finite) else prior


def _fit_dependence(residuals: np.ndarray, window_count: float, group: int) -> np.ndarray:
    """Fit the copula's component weights to the second moments of the residuals' normal scores."""
    from scipy.optimize import nnls

    leads = np.unique(np.geomspace(1, residuals.shape[1], _MAX_DEPENDENCE_LEADS).astype(int)) - 1
    residuals = residuals[:, leads]
    is_present, scores = ~np.isnan(residuals), np.zeros(residuals.shape)
    # The scores keep the residuals' signs, because a bias accumulates in a total.
    ranks = (np.abs(residuals[is_present]).argsort(kind="stable").argsort() + 1) / (is_present.sum() + 1)
    scores[is_present] = np.sign(residuals[is_present]) * ndtri((1 + ranks) / 2)
    if group == INTERMITTENT:  # Most residuals of a mean are negative, which is no bias.
        scores[is_present] = np.clip(residuals[is_present], -5, 5)
    root_counts = np.sqrt(is_present.T.astype(float) @ is_present)
    components = compute_component_correlations(leads[:, None], leads) * root_counts
    moments = scores.T @ scores / np.maximum(root_counts, 1)
    weights = nnls(components.reshape(4, -1).T, moments.ravel())[0]
    weights = window_count * weights / max(weights.sum(), 1e-9) + _PRIOR_WINDOW_COUNT * _PRIOR_DEPENDENCE
    return weights / weights.sum()
