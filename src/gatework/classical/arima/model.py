"""Seasonal ARIMA with a given order, fitted by exact maximum likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from gatework._numba import compile_in_background
from gatework.classical.arima.likelihood import maximize_likelihood
from gatework.classical.base import ClassicalModel, FitError, Floats, get_tail, is_mostly_missing, to_series
from gatework.classical.naive import Naive
from gatework.classical.seasonal_adjustment import remove_seasons
from gatework.errors import SettingError

_MAX_LAG, _MAX_TERMS = 800, 60
# The filter costs O(longest_lag²) per value, so this bounds the number of values in a fit.
_FILTER_BUDGET = 5e8
_MIN_GAP_STEPS = 100
_MAX_LOG_GROWTH = 50  # In logarithms: keeps compound growth finite, however long the horizon.


class Order(NamedTuple):
    p: int
    d: int
    q: int
    seasonal_p: int = 0
    seasonal_d: int = 0
    seasonal_q: int = 0
    season: int = 1

    @classmethod
    def from_sequence(cls, numbers: Sequence[int], seasons: Sequence[int]) -> Self:
        """Check a user's (p, d, q) or (p, d, q, P, D, Q), whose season is the first of `seasons`."""
        text = ",".join(map(str, numbers))
        if len(numbers) not in (3, 6) or any(number < 0 or number != int(number) for number in numbers):
            raise SettingError(f"The order {text} should be p,d,q or p,d,q,P,D,Q: non-negative integers.")
        order = cls(*map(int, numbers))
        if any(numbers[3:]):
            if not seasons:
                raise SettingError(f"The order {text} is seasonal, but no season was found. Set `season`.")
            order = order._replace(season=seasons[0])
        if order.d > 2 or order.seasonal_d > 2:
            raise SettingError(f"The order {text} is invalid: d and D can be at most 2.")
        if sum(order.terms) > _MAX_TERMS:
            raise SettingError(f"The order {text} has {sum(order.terms)} terms; the maximum is {_MAX_TERMS}.")
        if order.longest_lag > _MAX_LAG:
            raise SettingError(
                f"The order {text} with season {order.season} has a lag of {order.longest_lag} steps; the "
                f"maximum is {_MAX_LAG}. Omit `order` to remove a long season by seasonal adjustment."
            )
        return order

    @property
    def terms(self) -> tuple[int, int, int, int]:
        return self.p, self.q, self.seasonal_p, self.seasonal_q

    @property
    def differencing_lag(self) -> int:
        """The number of initial values that differencing consumes."""
        return self.d + self.seasonal_d * self.season

    @property
    def longest_lag(self) -> int:
        ar_lag = self.p + self.seasonal_p * self.season + self.differencing_lag
        return max(ar_lag, self.q + self.seasonal_q * self.season)

    def difference(self, series: Floats) -> Floats:
        for _ in range(self.seasonal_d):
            series = series[self.season :] - series[: -self.season]
        return np.diff(series, self.d)


class Likelihood(NamedTuple):
    deviance: float
    variance: float
    observations: int

    def compute_aicc(self, parameters: int) -> float:
        """Akaike's criterion corrected for small samples; the variance counts as one more parameter."""
        dof = self.observations - parameters - 2
        return self.deviance + 2 * (parameters + 1) * self.observations / dof if dof > 0 else np.inf


@dataclass(frozen=True)
class Arima(ClassicalModel):
    """A fitted model of (values - centre) / scale.

    Attributes:
        order: The fields of an `Order`.
        parameters: As `likelihood` defines them; in standardized units, as is `variance`.
        window: The number of latest values in the fit.
        adjusted_seasons: Periods removed before fitting, and added back to the forecast.
        log_transformed: The model applies to the logarithms, so the forecast is a median.
    """

    order: tuple[int, ...]
    parameters: tuple[float, ...]
    variance: float
    centre: float
    scale: float
    window: int
    adjusted_seasons: tuple[int, ...] = ()
    log_transformed: bool = False

    @property
    def label(self) -> str:
        order = Order(*self.order)
        label = "ARIMA({},{},{})".format(*order)
        if any(order[3:6]):
            label += "({},{},{})[{}]".format(*order[3:])
        if len(self.parameters) > sum(order.terms):
            label += " with drift" if order.differencing_lag else " with mean"
        if self.log_transformed:
            label += ", on logarithms"
        if self.adjusted_seasons:
            label += f", adjusted for season {' and '.join(map(str, self.adjusted_seasons))}"
        return label

    def interval(self, history: ArrayLike, horizon: int, level: float) -> tuple[Floats, Floats]:
        """Return the Gaussian prediction interval with coverage `level`, such as 0.8."""
        mean, std = self._predict_distribution(to_series(history), horizon)
        width = NormalDist().inv_cdf((1 + level) / 2) * std
        return self._inverse_transform(mean - width), self._inverse_transform(mean + width)

    def standardize(self, series: Floats, window: int, horizon: int = 0) -> tuple[Floats, Floats]:
        """Return the filter's input, and the (horizon,) seasonal offset of its forecast."""
        series, _, offset = remove_seasons(self._transform(series), self.adjusted_seasons, horizon)
        return (get_tail(series, window) - self.centre) / self.scale, offset

    def _forecast(self, history: Floats, horizon: int) -> Floats:
        return self._inverse_transform(self._predict_distribution(history, horizon)[0])

    def _transform(self, series: Floats) -> Floats:
        if not self.log_transformed:
            return series
        # A later history may reach zero. Such a value counts as half the smallest that has a logarithm.
        smallest = np.min(series, where=series > 0, initial=np.exp(self.centre))
        return np.log(np.maximum(series, smallest / 2))

    def _inverse_transform(self, values: Floats) -> Floats:
        return np.exp(np.minimum(values, self.centre + _MAX_LOG_GROWTH)) if self.log_transformed else values

    def _predict_distribution(self, history: Floats, horizon: int) -> tuple[Floats, Floats]:
        order = Order(*self.order)
        if len(history) < order.differencing_lag:
            # The history is too short to difference, and the model has no prior for the initial level.
            return Naive(order.season).predict(self._transform(history), horizon), np.full(horizon, np.inf)
        series, offset = self.standardize(history, max(2000, 10 * order.season), horizon)
        moments = np.full((2, len(series) + horizon), np.nan)
        padded = np.append(series, np.full(horizon, np.nan))
        evaluate_likelihood(padded, order, np.array(self.parameters), moments)
        mean, variance = moments[:, len(series) :]
        return mean * self.scale + self.centre + offset, np.sqrt(variance * self.variance) * self.scale


def fit_arima(series: Floats, order: Order, start: Floats | None = None) -> Arima:
    """Fit from the parameters `start`. With none, the model has a mean only if it does not difference."""
    window = max(int(_FILTER_BUDGET / (order.longest_lag + 1) ** 2), 4 * order.season)
    series = shorten_gaps(get_tail(series, window), order)
    size = sum(order.terms) + (order.differencing_lag == 0) if start is None else len(start)
    value_count = int(np.count_nonzero(~np.isnan(series)))
    if value_count < (min_count := order.differencing_lag + size + 1):
        raise FitError(f"The series has {value_count} values, but this order needs {min_count}.")
    centre, scale = compute_standardization(series, order)
    series = (series - centre) / scale
    if start is None:
        # ARMA likelihoods have local maxima: start from white noise, and from the fitted AR part alone.
        starts = [np.zeros(size), _fit_ar_start(series, order, size)]
        differences = order.difference(series)
        parameters = min(starts, key=lambda trial: optimize_parameters(differences, order, trial, 1e-4))
    else:
        parameters = start.copy()
    is_complete = value_count == len(series)
    tolerance = 1e-7 if start is None else 1e-3
    inputs = order.difference(series) if is_complete else series
    likelihood = optimize_parameters(inputs, order, parameters, tolerance, is_complete)
    if not np.isfinite(likelihood.deviance):
        raise FitError("The likelihood of this order cannot be computed. Try one with fewer AR terms.")
    return Arima(tuple(order), tuple(parameters.tolist()), likelihood.variance, centre, scale, value_count)


def start_arima_compilation() -> None:
    """Compile the likelihood on another core, if it is not cached: that takes several seconds."""
    compile_in_background("ARIMA", _run_likelihood)


def _run_likelihood() -> None:
    optimize_parameters(np.zeros(2), Order(0, 0, 0), np.zeros(0), 0.0)


def shorten_gaps(series: Floats, order: Order) -> Floats:
    """Cap the gaps of a series that is mostly missing, because the filter pays for every step of them.

    Whole seasons are removed, from gaps far longer than the lags of `order`. If it differences, the change of
    level across a gap shrinks in proportion. Other series are returned unchanged.
    """
    if not is_mostly_missing(series):
        return series
    steps = np.flatnonzero(~np.isnan(series))
    gaps, values = np.diff(steps), series[steps]
    excess = np.maximum(gaps - max(_MIN_GAP_STEPS, 4 * order.season, 2 * order.longest_lag), 0)
    removed = excess - excess % order.season
    if order.differencing_lag:
        values = values - np.r_[0, np.cumsum(np.diff(values) * removed / gaps)]
    positions = np.r_[0, np.cumsum(gaps - removed)]
    shortened = np.full(positions[-1] + 1, np.nan)
    shortened[positions] = values
    return shortened


def compute_standardization(series: Floats, order: Order) -> tuple[float, float]:
    """Return a centre and a scale that give the differences a mean magnitude of 1."""
    centre = float(series[0] + np.nanmean(series - series[0]))
    differences = order.difference(series - centre)
    differences = differences[~np.isnan(differences)]
    scale = np.abs(differences).mean() if differences.any() else np.nanmax(np.abs(series))
    return centre, float(scale) or 1.0


def optimize_parameters(
    series: Floats, order: Order, parameters: Floats, tolerance: float, differenced: bool = True
) -> Likelihood:
    """Maximize the likelihood, updating `parameters` in place."""
    moments = np.empty((2, len(series)))
    result = maximize_likelihood(series, differenced, np.array(order), parameters, 200, tolerance, moments)
    return Likelihood(*result)


def evaluate_likelihood(series: Floats, order: Order, parameters: Floats, moments: Floats) -> Likelihood:
    """The likelihood of an undifferenced series; (2, n) `moments` gets predictions and their variances."""
    return Likelihood(*maximize_likelihood(series, False, np.array(order), parameters, 0, 0.0, moments))


def resize_parameters(parameters: Floats, old: Order, new: Order, constant: bool) -> Floats:
    """Convert parameters to another order. Added terms are zero, so they do not change the model."""
    values = parameters.tolist()
    resized: list[float] = []
    for old_count, new_count in zip(old.terms, new.terms, strict=True):
        resized += (values[:old_count] + [0.0] * new_count)[:new_count]
        del values[:old_count]
    return np.array(resized + (values or [0.0]) * constant, dtype=np.float64)


def _fit_ar_start(series: Floats, order: Order, size: int) -> Floats:
    constant, ar_order = size > sum(order.terms), order._replace(q=0, seasonal_q=0)
    parameters = np.zeros(sum(ar_order.terms) + constant)
    optimize_parameters(order.difference(series), ar_order, parameters, 1e-2)
    return resize_parameters(parameters, ar_order, order, constant)
