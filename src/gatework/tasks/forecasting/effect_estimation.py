"""Estimates the effects of future covariates with a hierarchical regression, pooled across series."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gatework.preprocessing.timeseries.base_forecasts import shift_forward
from gatework.preprocessing.timeseries.effects import CovariateEffects

_MAX_STEPS, _AR_ORDER, _AR_ITERATIONS, _MIN_DEGREES_OF_FREEDOM = 10_000, 3, 3, 4
_MAX_ZERO_FRACTION = 0.1  # above it, the logarithm is replaced by a linearization
_POOLING_ITERATIONS, _MIN_VARIANCE = 15, 1e-12
_MIN_SQUARED_T_STATISTIC = 2  # a mean coefficient below it is shrunk to 0
# Errors are heavy-tailed and effects drift, so a series' estimate varies more than least squares implies.
_VARIANCE_INFLATION = 4
_MAX_CLOSED_SALES_RATIO, _MAX_CLOSURE_PROBABILITY = 0.02, 1e-4


class RegressionInput(NamedTuple):
    values: np.ndarray  # (n,) NaN where missing or closed
    regressors: np.ndarray  # (n, K)


class _Moments(NamedTuple):
    """The normal equations of one series, divided by its residual variance."""

    precision: np.ndarray
    projection: np.ndarray
    log_likelihood: float = 0.0


def find_closures(panel: Sequence[RegressionInput]) -> list[tuple[int, float]]:
    """Return each regressor's extreme value at which the target is 0 too often for chance."""
    values, regressors = map(np.concatenate, zip(*panel, strict=True))
    is_zero, is_remaining = values == 0, ~np.isnan(values)
    if not is_zero.any():
        return []
    # Only a series that has sales and varies the regressor is evidence.
    is_varied = np.repeat(
        [(s.regressors != s.regressors[:1]).any(0) & np.nan_to_num(s.values).any() for s in panel],
        [len(s.values) for s in panel],
        0,
    )
    candidates = [
        (index, float(value), column == value)
        for index, column in enumerate(regressors.T)
        for value in {column.min(), column.max()}
    ]
    closures = []
    for index, value, mask in sorted(candidates, key=lambda entry: -np.sum(entry[2] & is_zero)):
        inside, outside = (is_zero[rows & is_remaining & is_varied[:, index]] for rows in (mask, ~mask))
        zero_rate = (outside.sum() + 1) / (len(outside) + 2)
        if (
            len(inside) > 1
            and zero_rate ** len(inside) < _MAX_CLOSURE_PROBABILITY
            and 1 - inside.mean() <= _MAX_CLOSED_SALES_RATIO * (1 - zero_rate)
        ):
            closures.append((index, value))
            is_remaining &= ~mask
    return closures


def fit_prior(effects: CovariateEffects, panel: Sequence[RegressionInput], season: int) -> CovariateEffects:
    """Choose between additive and multiplicative effects, and estimate their distribution across series."""
    zeros = [0.0] * panel[0].regressors.shape[1]
    additive = replace(effects, is_multiplicative=False, prior_mean=zeros)
    options = [additive]
    if not any((series.values < 0).any() for series in panel):
        options.insert(0, replace(additive, is_multiplicative=True))
    moments = [[_compute_moments(option, series, season) for series in panel] for option in options]
    is_comparable = [not (series.values == 0).any() for series in panel]
    totals = [
        sum(m.log_likelihood for m, flag in zip(ms, is_comparable, strict=True) if flag) for ms in moments
    ]
    # The two likelihoods cannot be compared on zeros, and demand with zeros scales with its level.
    best = int(np.argmax(totals)) if 4 * sum(is_comparable) > len(panel) else 0
    effects = _pool_moments(options[best], moments[best])
    if effects.is_multiplicative and any(_is_sparse(series.values) for series in panel):
        for _ in range(2):
            effects = _pool_moments(effects, [_compute_moments(effects, series, season) for series in panel])
    return effects


def fit_series_coefficients(effects: CovariateEffects, series: RegressionInput, season: int) -> list[float]:
    """Return the posterior mean. It is the prior mean for a regressor that this series never varied."""
    precision, projection, _ = _compute_moments(effects, series, season)
    mean, variance = np.array(effects.prior_mean), np.array(effects.prior_variance)
    deviation = np.linalg.solve(precision + np.diag(1 / variance), projection - precision @ mean)
    return ((mean + deviation) * (1 if effects.is_multiplicative else _get_scale(series.values))).tolist()


def _is_sparse(values: np.ndarray) -> bool:
    return bool(np.sum(values == 0) > _MAX_ZERO_FRACTION * np.sum(~np.isnan(values)))


def _get_scale(values: np.ndarray) -> float:
    present = values[~np.isnan(values)]
    return float(np.abs(present).mean()) if present.any() else 1.0


def _compute_moments(effects: CovariateEffects, series: RegressionInput, season: int) -> _Moments:
    """The errors are autoregressive (Cochrane and Orcutt, 1949), which avoids spurious regression."""
    (values, regressors), scale = series, _get_scale(series.values)
    if not effects.is_multiplicative:
        response, log_jacobian = values / scale, np.log(scale)
    elif _is_sparse(values):  # the working response of a log-link model
        predictor = (regressors - regressors.mean(0)) @ np.array(effects.prior_mean)
        adjusted = values / np.exp(np.clip(predictor, -5, 5))
        response, log_jacobian = predictor + adjusted / _get_scale(adjusted), 0.0
    else:
        response = np.log(np.where(values > 0, values, np.nan))
        log_jacobian = np.nansum(response) / max(np.sum(values > 0), 1)
    steps, width = np.flatnonzero(~np.isnan(response))[-_MAX_STEPS:], regressors.shape[1]
    precision, projection = np.zeros((width, width)), np.zeros(width)
    columns = np.flatnonzero(np.ptp(regressors[steps], axis=0)) if len(steps) else steps
    period = season if len(steps) >= 4 * season else 1
    degrees_of_freedom = len(steps) - 2 * _AR_ORDER - period - len(columns)
    if not len(columns) or degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
        return _Moments(precision, projection)

    table, phases = np.column_stack([response[steps], regressors[steps][:, columns]]), steps % period
    phase_totals = np.array([np.bincount(phases, column) for column in table.T]).T
    table -= phase_totals[phases] / np.bincount(phases)[phases, None]
    lagged = np.stack([table[_AR_ORDER - lag : len(table) - lag] for lag in range(_AR_ORDER + 1)])
    coefficients = np.zeros(len(columns))
    for _ in range(_AR_ITERATIONS):
        errors = lagged @ np.append(1, -coefficients)
        whitened = np.tensordot(np.append(1, -_solve_least_squares(errors[1:].T, errors[0])), lagged, 1)
        coefficients = _solve_least_squares(whitened[:, 1:], whitened[:, 0])
    squared_error = np.sum((whitened @ np.append(1, -coefficients)) ** 2)
    if not np.ptp(response[steps]):
        return _Moments(precision, projection)
    variance = max(squared_error / degrees_of_freedom, 1e-10)
    gram = whitened.T @ whitened / variance
    precision[np.ix_(columns, columns)], projection[columns] = gram[1:, 1:], gram[0, 1:]
    return _Moments(precision, projection, -len(steps) * (np.log(variance) / 2 + log_jacobian))


def _solve_least_squares(regressors: np.ndarray, target: np.ndarray) -> np.ndarray:
    gram = regressors.T @ regressors
    return np.linalg.solve(gram + np.diag(1e-9 * gram.diagonal() + 1e-20), regressors.T @ target)


def _pool_moments(effects: CovariateEffects, moments: Sequence[_Moments]) -> CovariateEffects:
    """Estimate the variances by the fixed-point updates of MacKay (1992)."""
    precisions = np.array([m.precision for m in moments]) / _VARIANCE_INFLATION
    projections = np.array([m.projection for m in moments]) / _VARIANCE_INFLATION
    width = projections.shape[1]
    # A regressor that varies in one series only has no variance across series.
    is_shared = np.sum(precisions.diagonal(0, 1, 2) > 0, 0) > 1
    variance, mean_variance = np.where(is_shared, 0.01, _MIN_VARIANCE), np.ones(width)
    for _ in range(_POOLING_ITERATIONS):
        covariances = np.linalg.inv(precisions + np.diag(1 / variance))
        gains = covariances / variance[:, None]
        mean_covariance = np.linalg.inv((gains @ precisions).sum(0) + np.diag(1 / mean_variance))
        mean = mean_covariance @ (gains @ projections[..., None]).sum(0)[:, 0]
        deviations = (covariances @ (projections - precisions @ mean)[..., None])[..., 0]
        counts = np.maximum(np.sum(1 - gains.diagonal(0, 1, 2), 0), 1e-6)
        variance = np.maximum(is_shared * np.sum(deviations**2, 0) / counts, _MIN_VARIANCE)
        mean_counts = np.maximum(1 - mean_covariance.diagonal() / mean_variance, 1e-6)
        threshold = _MIN_SQUARED_T_STATISTIC / _VARIANCE_INFLATION
        mean_variance = np.maximum(mean**2 / (threshold * mean_counts), _MIN_VARIANCE)
    # `fit_series_coefficients` has uninflated moments, for which this gives the same posterior mean.
    variance /= _VARIANCE_INFLATION
    return replace(effects, prior_mean=mean.tolist(), prior_variance=variance.tolist())


def fit_format_1_coefficients(
    values: np.ndarray, regressors: np.ndarray, seasons: Sequence[int]
) -> np.ndarray:
    """Return the unpooled additive coefficients that a format-1 run gives a series it has not seen."""
    table = np.column_stack([values, regressors])[-_MAX_STEPS:]
    lags = sorted({1, 2, 3, *(season + k for season in seasons if 8 * season < len(table) for k in (0, 1))})
    lagged = np.stack([shift_forward(table, lag) for lag in (0, *lags)], 2)
    lagged = lagged[~np.isnan(lagged).any((1, 2))]
    coefficients = np.zeros(regressors.shape[1])
    if (degrees_of_freedom := len(lagged) - len(lags) - len(coefficients) - 1) < 4:
        return coefficients
    lagged -= lagged.mean(0)
    for _ in range(_AR_ITERATIONS):
        errors = lagged[:, 0] - coefficients @ lagged[:, 1:]
        ar_coefficients = np.linalg.lstsq(errors[:, 1:], errors[:, 0], rcond=1e-6)[0]
        whitened = lagged @ np.append(1, -ar_coefficients)
        coefficients = np.linalg.lstsq(whitened[:, 1:], whitened[:, 0], rcond=1e-6)[0]
    fitted = whitened[:, 1:] @ coefficients
    explained = fitted @ fitted
    null_explained = len(coefficients) * np.sum((whitened[:, 0] - fitted) ** 2) / degrees_of_freedom
    if explained <= max(2 * null_explained, 1e-12 * np.sum(lagged[:, 0, 0] ** 2)):
        return np.zeros_like(coefficients)
    return coefficients * (1 - 2 * null_explained / explained)
