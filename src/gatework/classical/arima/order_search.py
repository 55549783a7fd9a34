"""Selects an ARIMA order: differencing by tests, then stepwise by AICc (Hyndman and Khandakar, 2008)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gatework.classical.arima import model
from gatework.classical.arima.model import Arima, Order, fit_arima, optimize_parameters, shorten_gaps
from gatework.classical.base import FitError, Floats, compute_acf, get_tail
from gatework.classical.seasonal_adjustment import find_significant_seasons, is_strong_season, remove_seasons

_MAX_SEASON = 60  # A longer season has too many lags to estimate, and is removed by seasonal adjustment.
_WINDOW = 1500
_KPSS_5_PERCENT = 0.463
_LOG_MARGIN = 6  # In deviance. Logarithms make growth compound, so they have to fit clearly better.
_TOLERANCE = 0.05  # In deviance. Orders that differ by less are as good as each other.
_MIN_REUSED_VALUES, _MIN_REUSED_FRACTION = 300, 0.6

Candidate = tuple[Order, bool]  # An order, and whether it has a constant.


def select_arima(series: Floats, seasons: Sequence[int], earlier: Arima | None = None) -> Arima:
    """`earlier` is a fit to a prefix of `series`. If that had most of the evidence, its order is kept."""
    value_count = np.count_nonzero(~np.isnan(series))
    if value_count < 4:
        raise FitError(f"The series has {value_count} values, but choosing an ARIMA takes 4.")
    season = seasons[0] if seasons and seasons[0] <= _MAX_SEASON and value_count >= 2 * seasons[0] + 4 else 1
    log_transformed = bool(np.nanmin(series) > 0) and _should_log_transform(get_tail(series, _WINDOW), season)
    if log_transformed:
        series = np.log(series)
    # Tested before the adjustment, which removes the daily pattern along with the weekly one.
    is_strongly_seasonal = season > 1 and is_strong_season(series, season)
    long_seasons = find_significant_seasons(series, [period for period in seasons if period > _MAX_SEASON])
    series = get_tail(remove_seasons(series, long_seasons)[0], _WINDOW)
    base = _select_differencing(series, season, is_strongly_seasonal)
    series = shorten_gaps(series, base)
    if earlier and _is_order_reusable(earlier, series, base, long_seasons, log_transformed):
        order, parameters = Order(*earlier.order), np.array(earlier.parameters)
    else:
        centre, scale = model.compute_standardization(series, base)
        order, parameters = _search_orders(base.difference((series - centre) / scale), base)
    fitted = fit_arima(series, order, parameters)
    return replace(fitted, adjusted_seasons=long_seasons, log_transformed=log_transformed)


def _is_order_reusable(
    earlier: Arima, series: Floats, base: Order, long_seasons: tuple[int, ...], log_transformed: bool
) -> bool:
    differencing = Order(*earlier.order)._replace(p=0, q=0, seasonal_p=0, seasonal_q=0)
    transforms = differencing, earlier.adjusted_seasons, earlier.log_transformed
    min_count = max(_MIN_REUSED_VALUES, _MIN_REUSED_FRACTION * np.count_nonzero(~np.isnan(series)))
    return transforms == (base, long_seasons, log_transformed) and earlier.window >= min_count


def _should_log_transform(series: Floats, season: int) -> bool:
    """Whether a default order fits the logarithms better than the values."""
    seasonal = int(season > 1 and len(series) > 3 * season)
    order = Order(1, 1, 1, 0, seasonal, seasonal, season)
    series = shorten_gaps(series, Order(0, 0, 0, season=season))
    logs = np.log(series)
    used_logs = logs[order.differencing_lag :][~np.isnan(order.difference(logs))]
    if len(used_logs) < 10:
        return False
    # In units of the geometric mean the logarithm's Jacobian is one, so the two likelihoods compare.
    size = sum(order.terms) + 1
    raw_deviance, log_deviance = (
        optimize_parameters(order.difference(values), order, np.zeros(size), _TOLERANCE).deviance
        for values in (series / np.exp(used_logs.mean()), logs)
    )
    return log_deviance < raw_deviance - _LOG_MARGIN


def _select_differencing(series: Floats, season: int, is_strongly_seasonal: bool) -> Order:
    order = Order(0, 0, 0, season=season)
    if is_strongly_seasonal and _has_enough_values(series[season:] - series[:-season]):
        order = order._replace(seasonal_d=1)
    magnitude = np.nanmax(np.abs(series))
    while order.d + order.seasonal_d < 2:
        current = order.difference(series)
        if not (_has_enough_values(np.diff(current)) and _is_nonstationary(current, magnitude)):
            break
        # A second difference extrapolates the latest slope indefinitely, so it needs more evidence.
        if order.differencing_lag and compute_acf(current, 1)[1] < 0.95:
            break
        order = order._replace(d=order.d + 1)
    return order


def _has_enough_values(values: Floats) -> bool:
    return bool(np.count_nonzero(~np.isnan(values)) >= 4)


def _is_nonstationary(values: Floats, magnitude: float) -> bool:
    """Whether KPSS rejects stationarity, and the variation exceeds rounding error at this `magnitude`."""
    values = values[~np.isnan(values)]
    if values.std() <= 1e-12 * magnitude:
        return False
    lags = int(3 * np.sqrt(len(values)) / 13)
    weights = 1 - np.arange(lags + 1) / (lags + 1)
    long_run_variance = values.var() * (2 * weights @ compute_acf(values, lags) - 1)
    numerator = np.mean(np.cumsum(values - values.mean()) ** 2)
    return bool(numerator > _KPSS_5_PERCENT * len(values) * long_run_variance)


def _search_orders(differences: Floats, base: Order) -> tuple[Order, Floats]:
    """Hill-climb over neighboring orders, warm-starting each fit from the best so far."""
    present = differences[~np.isnan(differences)]
    constant = base.d + base.seasonal_d < 2
    best: Candidate = (base, constant)
    parameters = np.full(int(constant), present.mean())
    if present.std() < 1e-9:
        return base, parameters
    max_terms = min(5, len(present) // 8)
    max_seasonal_terms = min(2, len(present) // (2 * base.season)) if base.season > 1 else 0
    scores: dict[Candidate, float] = {}

    def try_candidate(candidate: Candidate) -> bool:
        nonlocal best, parameters
        order = candidate[0]
        is_too_large = max(order.terms[:2]) > max_terms or max(order.terms[2:]) > max_seasonal_terms
        if candidate in scores or min(order.terms) < 0 or is_too_large:
            return False
        trial = model.resize_parameters(parameters, best[0], order, candidate[1])
        likelihood = optimize_parameters(differences, order, trial, _TOLERANCE)
        scores[candidate] = likelihood.compute_aicc(len(trial))
        # Estimates concentrate at an MA unit root, which cancels a difference and inflates the likelihood.
        if np.any(np.abs(trial[order.p : order.p + order.q]) > 1 - 0.5 / len(present)):
            scores[candidate] = np.inf
        if candidate != best and not scores[candidate] < scores[best]:
            return False
        best, parameters = candidate, trial
        return True

    seasonal = min(max_seasonal_terms, 1)
    initial_terms = [(0, 0, 0, 0), (0, 1, 0, seasonal), (1, 0, seasonal, 0), (2, 2, seasonal, seasonal)]
    for p, q, seasonal_p, seasonal_q in initial_terms:
        try_candidate((base._replace(p=p, q=q, seasonal_p=seasonal_p, seasonal_q=seasonal_q), constant))
    while any(map(try_candidate, _iter_neighbors(*best, optional_constant=base.d + base.seasonal_d == 1))):
        pass
    return best[0], parameters


def _iter_neighbors(order: Order, constant: bool, optional_constant: bool) -> Iterator[Candidate]:
    if optional_constant:
        yield order, not constant
    for ar, ma in (-1, 0), (0, -1), (1, 0), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 1):
        yield order._replace(seasonal_p=order.seasonal_p + ar, seasonal_q=order.seasonal_q + ma), constant
        yield order._replace(p=order.p + ar, q=order.q + ma), constant
