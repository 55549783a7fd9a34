"""Decomposes a series into trend, cycle, seasonal and irregular components, and tests its autocorrelation."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gatework.classical.base import Floats, compute_acf, interpolate_gaps, to_series
from gatework.classical.seasonal_adjustment import estimate_seasonal_pattern

_MIN_ADF_LENGTH, _MAX_ADF_LENGTH = 12, 50_000
_MAX_SEASON_LAG = 60  # A longer season needs too many lags to plot or to test.


@dataclass(frozen=True)
class Decomposition:
    """`values` = trend + cycle + all seasons + irregular.

    Components are NaN before the first and after the last value; in a gap, only `irregular` is.
    `seasons` is keyed by period. `trend_span` and `cycle_span` are the LOWESS windows, in steps.
    """

    values: Floats
    trend: Floats
    cycle: Floats
    seasons: dict[int, Floats]
    irregular: Floats
    trend_span: int
    cycle_span: int

    @property
    def season(self) -> Floats:
        return sum(self.seasons.values(), self.trend - self.trend)


@dataclass(frozen=True)
class AutocorrelationSummary:
    """Statistics that are undefined for a short or constant series are NaN.

    Attributes:
        acf, pacf: From lag 1.
        confidence_bound: The 95% bound on the autocorrelations of white noise.
        adf, adf_p: The augmented Dickey-Fuller test. A small p-value rejects a unit root.
        changes_adf_p: The p-value for the first differences.
    """

    acf: Floats
    pacf: Floats
    confidence_bound: float
    adf: float
    adf_p: float
    changes_adf_p: float

    @property
    def is_stationary(self) -> bool:
        return self.adf_p < 0.05

    @property
    def stationarity(self) -> str:
        if np.isnan(self.adf_p):
            return "too short or too regular to judge"
        if self.is_stationary:
            return "stationary"
        return "stationary after differencing" if self.changes_adf_p < 0.05 else "not shown to be stationary"


def decompose(values: ArrayLike, seasons: Sequence[int] = (), *, use_stl: bool = True) -> Decomposition:
    """Remove each season with two full cycles, then smooth the residual at two spans.

    STL lets a seasonal pattern change over time. Without `use_stl` it is fixed.
    """
    series, valid_range = _trim_missing(values)
    periods = sorted(period for period in set(seasons) if 2 < 2 * period <= len(series))
    # Centring preserves precision when the variance is small relative to the level.
    centre = series[0]
    residual, components = _remove_fixed_seasons(series - centre, periods)
    if use_stl and periods:
        residual = _refine_seasons_by_stl(residual, components)

    max_period = max(periods, default=1)
    cycle_span = min(max(round(1.5 * max_period), 7, len(series) // 100 * (not periods)), len(series))
    trend_span = min(max(10 * max_period, len(series) // 5, 3 * cycle_span), len(series))
    trend, trend_and_cycle = _smooth_lowess(residual, trend_span), _smooth_lowess(residual, cycle_span)

    def pad_component(component: Floats) -> Floats:
        result = np.full(np.shape(values), np.nan)
        result[valid_range] = component
        return result

    irregular = np.where(np.isnan(series), np.nan, residual - trend_and_cycle)
    trend, cycle, irregular = map(pad_component, (trend + centre, trend_and_cycle - trend, irregular))
    seasonal = {period: pad_component(component) for period, component in components.items()}
    return Decomposition(pad_component(series), trend, cycle, seasonal, irregular, trend_span, cycle_span)


def compute_autocorrelation_summary(values: ArrayLike, seasons: Sequence[int] = ()) -> AutocorrelationSummary:
    from statsmodels.tsa.stattools import levinson_durbin

    series = _trim_missing(values)[0]
    present = series[~np.isnan(series)]
    season = max((period for period in seasons if period <= _MAX_SEASON_LAG), default=0)
    lags = min(max(40, 2 * season), len(series) // 2)
    acf = pacf = np.full(lags + 1, np.nan)
    if lags and np.ptp(present):
        acf = compute_acf(series, lags)
        pacf = levinson_durbin(acf, lags, isacov=True)[2]
    statistic, p_value = _run_adf_test(present, season)
    diff_p_value = _run_adf_test(np.diff(present), season)[1]
    bound = 1.96 / len(present) ** 0.5
    return AutocorrelationSummary(acf[1:], pacf[1:], bound, statistic, p_value, diff_p_value)


def _trim_missing(values: ArrayLike) -> tuple[Floats, slice]:
    """Return the series from its first to its last value, and that range."""
    series = to_series(values)
    start = np.size(values) - len(series)
    series = to_series(series[::-1])[::-1]
    return series, slice(start, start + len(series))


def _remove_fixed_seasons(series: Floats, periods: list[int]) -> tuple[Floats, dict[int, Floats]]:
    # STL rejects NaN. Interpolating the adjusted series preserves the seasons within gaps.
    components, residual = {}, series
    for period in periods:
        components[period] = estimate_seasonal_pattern(residual, period)[np.arange(-len(series), 0) % period]
        residual = residual - components[period]
    return _fill_gaps(residual, max(periods, default=1)), components


def _refine_seasons_by_stl(residual: Floats, components: dict[int, Floats]) -> Floats:
    """Update `components` in place, and return the new residual."""
    from statsmodels.tsa.seasonal import STL

    for _ in range(min(len(components), 2)):
        for rank, period in enumerate(components):
            residual = residual + components[period]
            span, jump = 7 + 4 * rank, max(period // 10, 1)
            # A changing seasonal amplitude can be distinguished from noise only with enough cycles.
            degree = int(len(residual) >= span * period)
            stl = STL(
                residual, period, seasonal=span, seasonal_deg=degree, trend_jump=jump, low_pass_jump=jump
            )
            components[period] = stl.fit(inner_iter=2).seasonal
            residual = residual - components[period]
    return residual


def _fill_gaps(series: Floats, span: int) -> Floats:
    """Fill gaps with the interpolated local mean, plus the offsets at the same phase of `span`."""
    is_present = ~np.isnan(series)
    sums, counts = (np.cumsum(np.r_[0, array]) for array in (np.nan_to_num(series), is_present))
    steps = np.flatnonzero(is_present)
    first, last = np.maximum(steps - span + 1, 0), np.minimum(steps + span, len(series))
    means = np.full(len(series), np.nan)
    means[steps] = (sums[last] - sums[first]) / (counts[last] - counts[first])
    level = interpolate_gaps(means)
    offsets = series - level
    for phase in np.unique(np.flatnonzero(~is_present) % span):
        offsets[phase::span] = interpolate_gaps(offsets[phase::span]) if is_present[phase::span].any() else 0
    return np.where(is_present, series, level + offsets)


def _smooth_lowess(series: Floats, span: int) -> Floats:
    from statsmodels.nonparametric.smoothers_lowess import lowess

    if len(series) < 4:
        return series
    steps = np.arange(len(series), dtype=np.float64)
    fraction = span / len(series)
    return lowess(series, steps, fraction, it=0, delta=span / 30, is_sorted=True, return_sorted=False)


def _run_adf_test(values: Floats, season: int) -> tuple[float, float]:
    """Use at least cbrt(n) lags, and a full season, whose variance would otherwise mask a unit root."""
    from statsmodels.tsa.stattools import adfuller

    values = values[-_MAX_ADF_LENGTH:]
    if len(values) < _MIN_ADF_LENGTH or np.diff(values).std() <= 1e-12 * np.abs(values).max():
        return np.nan, np.nan
    scaled = (values - values.mean()) / values.std()
    lags = max(int(np.cbrt(len(values) - 1)), min(season, len(values) // 4))
    with warnings.catch_warnings(action="ignore"):
        test = adfuller(scaled, lags, autolag=None, store=True, result_object=True)
    # For an exactly predictable series, the statistic reflects only rounding error.
    regression = test.resstore.resols
    is_exact = regression.df_model <= lags or regression.ssr < 1e-18
    return (np.nan, np.nan) if is_exact else (test.statistic, test.pvalue)
