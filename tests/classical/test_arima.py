"""ARIMA against statsmodels, whose state-space form and optimiser share nothing with ours."""

import numpy as np
import pytest
from statsmodels.stats.diagnostic import acorr_ljungbox
from statsmodels.tsa.arima_process import arma_generate_sample
from statsmodels.tsa.statespace.sarimax import SARIMAX

from gatework import classical
from gatework.classical.arima.model import Order, fit_arima, shorten_gaps
from gatework.errors import SettingError

pytestmark = pytest.mark.filterwarnings("ignore:::statsmodels")

SEASON = 4
# An order, and the AR, MA, seasonal AR and seasonal MA coefficients that its series is drawn with.
CASES = {
    "white noise": ((0, 0, 0, 0, 0, 0), [], [], [], []),
    "ar": ((2, 0, 0, 0, 0, 0), [0.6, -0.3], [], [], []),
    "ma": ((0, 0, 2, 0, 0, 0), [], [0.5, 0.3], [], []),
    "arma": ((1, 0, 1, 0, 0, 0), [0.7], [0.4], [], []),
    "arima": ((2, 1, 1, 0, 0, 0), [0.5, -0.4], [0.4], [], []),
    "twice differenced": ((0, 2, 1, 0, 0, 0), [], [-0.5], [], []),
    "seasonal arma": ((1, 0, 0, 1, 0, 1), [0.5], [], [0.6], [0.3]),
    "airline": ((0, 1, 1, 0, 1, 1), [], [-0.4], [], [-0.6]),
    "seasonal": ((1, 0, 1, 2, 1, 0), [0.6], [0.3], [-0.5, -0.2], []),
}
GAPS = {"complete": [], "gaps": [17, 40, *range(70, 81), 158]}


def simulate_series(name, length=160, seed=0):
    order, ar, ma, seasonal_ar, seasonal_ma = CASES[name]

    def build_polynomial(regular, seasonal):
        return np.convolve(
            [1, *regular], np.r_[1, np.kron(seasonal, np.eye(SEASON)[-1]) if len(seasonal) else []]
        )

    left = build_polynomial(np.negative(ar), np.negative(seasonal_ar))
    for difference in [build_polynomial([-1], [])] * order[1] + [build_polynomial([], [-1])] * order[4]:
        left = np.convolve(left, difference)
    noise = np.random.default_rng(seed).standard_normal
    return 5 + arma_generate_sample(left, build_polynomial(ma, seasonal_ma), length, 2, noise, burnin=40)


def build_sarimax(values, order, regressor=None):
    """With an exact diffuse start, whose first values are then left out of the likelihood as ours are."""
    burn_in = order[1] + SEASON * order[4]
    model = SARIMAX(values, regressor, order[:3], (*order[3:6], SEASON), use_exact_diffuse=True)
    model.loglikelihood_burn = burn_in
    return model


def get_parameters(summary):
    """In statsmodels' order: the mean or drift, the terms, the variance."""
    terms = sorted(summary.coefficients, key=lambda term: term[0] not in ("mean", "drift"))
    return np.array([value for _, value, _ in terms] + [summary.variance]), [error for _, _, error in terms]


@pytest.fixture(scope="module", params=[(name, gaps) for name in CASES for gaps in GAPS], ids=" with ".join)
def fitted_case(request):
    name, gaps = request.param
    order, values = CASES[name][0], simulate_series(name)
    values[GAPS[gaps]] = np.nan
    model = classical.fit("arima", values, [SEASON], order)
    summary = classical.summarize(model, values)
    has_mean = not order[1] and not order[4]
    return values, model, summary, build_sarimax(values, order, np.ones(len(values)) if has_mean else None)


def test_log_likelihood_and_aicc(fitted_case):
    values, _, summary, reference = fitted_case
    parameters = get_parameters(summary)[0]
    expected, size = reference.loglike(parameters), len(parameters)
    count = np.isfinite(values).sum() - reference.loglikelihood_burn

    assert summary.log_likelihood == pytest.approx(expected, abs=1e-6)
    assert summary.aicc == pytest.approx(
        -2 * expected + 2 * size + 2 * size * (size + 1) / (count - size - 1)
    )


def test_coefficients_and_standard_errors(fitted_case):
    _, _, summary, reference = fitted_case
    expected = reference.fit(disp=False, cov_type="approx", pgtol=1e-8, factr=10, maxiter=300)
    parameters, errors = get_parameters(summary)

    assert summary.log_likelihood >= expected.llf - 1e-5
    np.testing.assert_allclose(parameters, expected.params, atol=1e-3)
    np.testing.assert_allclose(errors, expected.bse[:-1], rtol=2e-3)


def test_forecasts_and_intervals(fitted_case):
    values, model, summary, reference = fitted_case
    future_exog = np.ones(11) if reference.k_exog else None
    expected = reference.filter(get_parameters(summary)[0], cov_type="none").get_forecast(
        11, exog=future_exog
    )

    np.testing.assert_allclose(model.predict(values, 11), expected.predicted_mean, atol=1e-6)
    for level in (0.8, 0.95):
        np.testing.assert_allclose(
            model.interval(values, 11, level), expected.conf_int(alpha=1 - level).T, atol=1e-6
        )


@pytest.mark.parametrize("name", ["arma", "airline"])
def test_ljung_box(name):
    values, order = simulate_series(name), CASES[name][0]
    summary = classical.summarize(classical.fit("arima", values, [SEASON], order), values)
    reference = build_sarimax(values, order, np.ones(len(values)) if name == "arma" else None)
    filtered = reference.filter(get_parameters(summary)[0], cov_type="none")
    residuals = filtered.standardized_forecasts_error[0, reference.loglikelihood_burn :]

    expected = acorr_ljungbox(residuals, [summary.ljung_box_lags], model_df=2)
    assert summary.ljung_box_p == pytest.approx(expected["lb_pvalue"].item(), rel=1e-5)


def test_ljung_box_detects_missing_term():
    values = simulate_series("ar")
    assert classical.summarize(classical.fit("arima", values, order=(0, 0, 0)), values).ljung_box_p < 1e-6


def test_missing_initial_values():
    values, order = simulate_series("airline"), CASES["airline"][0]
    values[[1, 3]] = np.nan
    model = classical.fit("arima", values, [SEASON], order)
    reference = build_sarimax(values, order)
    reference.loglikelihood_burn = 0
    expected = reference.fit(disp=False, cov_type="none")

    np.testing.assert_allclose(
        get_parameters(classical.summarize(model, values))[0], expected.params, rtol=2e-3
    )
    np.testing.assert_allclose(model.predict(values, 8), expected.forecast(8), atol=1e-2)


@pytest.mark.parametrize("name", ["arima", "seasonal"])
def test_selected_order_with_drift(name):
    values = simulate_series(name) - 1.5 * np.arange(160)
    model = classical.fit("arima", values, [SEASON] if name == "seasonal" else [])
    summary = classical.summarize(model, values)
    steps = np.arange(166.0)
    expected = build_sarimax(values, model.order, steps[:160]).filter(
        get_parameters(summary)[0], cov_type="none"
    )

    assert summary.coefficients[-1][0] == "drift"
    assert summary.log_likelihood == pytest.approx(expected.llf, abs=1e-6)
    np.testing.assert_allclose(model.predict(values, 6), expected.forecast(6, exog=steps[160:]), atol=1e-6)


@pytest.mark.parametrize("name", ["white noise", "ar", "ma", "arima", "seasonal"])
def test_selected_order_matches_true_aicc(name):
    values, order = simulate_series(name, 600) - 1e4, CASES[name][0]
    chosen, true = (classical.fit("arima", values, [SEASON], fixed_order) for fixed_order in (None, order))

    assert (chosen.order[1], chosen.order[4]) == (order[1], order[4])
    assert classical.summarize(chosen, values).aicc < classical.summarize(true, values).aicc + 2


def make_exponential_series(length):
    steps = np.arange(length)
    noise = np.random.default_rng(1).normal(0, 0.02, length)
    return np.exp(0.02 * steps + 0.3 * np.sin(2 * np.pi * steps / 12) + noise)


def test_multiplicative_series_is_log_transformed():
    values, future = np.split(make_exponential_series(168), [144])
    model = classical.fit("arima", values, [12])
    low, high = model.interval(values, 24, 0.95)

    assert "on logarithms" in model.label
    np.testing.assert_allclose(model.predict(values, 24), future, rtol=0.08)
    np.testing.assert_allclose(np.sqrt(low * high), model.predict(values, 24))
    assert not classical.fit("arima", np.log(values) + 1, [12]).log_transformed


@pytest.mark.parametrize("later", [[0.0], [-3.0, 0.0, 2.0]])
def test_log_model_accepts_nonpositive_history(later):
    values = make_exponential_series(144)
    model = classical.fit("arima", values, [12])
    for history in (np.r_[values, later], np.array(later), np.zeros(50)):
        assert (model.predict(history, 100_000 if len(history) > 50 else 5) < np.inf).all()


def test_long_season_is_adjusted_and_restored():
    steps = np.arange(168 * 6)
    pattern = 3 * np.sin(2 * np.pi * steps / 24) - 6 * (steps % 168 >= 120)
    values = pattern[:-168] + np.random.default_rng(0).normal(0, 0.2, len(steps) - 168)
    model = classical.fit("arima", values, [24, 168])

    assert model.adjusted_seasons == (168,)
    assert np.abs(model.predict(values, 168) - pattern[-168:]).mean() < 0.2


@pytest.mark.parametrize(
    "order, seasons, message",
    [
        ((1, 1), [], "should be p,d,q"),
        ((1, -1, 0), [], "non-negative integers"),
        ((0, 3, 0), [], "at most 2"),
        ((70, 0, 0), [], "70 terms"),
        ((0, 1, 1, 0, 1, 1), [], "no season was found"),
        ((0, 0, 0, 2, 1, 0), [365], "a lag of 1095 steps"),
    ],
)
def test_invalid_order_raises(order, seasons, message):
    with pytest.raises(SettingError, match=message):
        classical.fit("arima", simulate_series("ar"), seasons, order)


def test_too_few_values_for_the_order():
    with pytest.raises(classical.FitError, match="has 5 values, but this order needs 6"):
        classical.fit("arima", [1, 3, 2, 5, 4], order=(2, 1, 2))


@pytest.mark.parametrize("order", [(1, 0, 0), (0, 1, 0)])
def test_long_gap_is_shortened_without_changing_the_likelihood_maximum(order):
    rng = np.random.default_rng(0)
    steps = rng.normal(size=20_400)
    series = steps.cumsum() if order[1] else np.convolve(steps, 0.6 ** np.arange(30))[: len(steps)]
    series[200:-200] = np.nan
    assert len(shorten_gaps(series, Order(*order))) < 600
    model = fit_arima(series, Order(*order))
    expected = SARIMAX(np.delete(series, slice(200, -500)), order=order, trend="n" if order[1] else "c")
    variance = np.nanmean(np.diff(series) ** 2) if order[1] else expected.fit(disp=False).params[-1]
    assert model.variance * model.scale**2 == pytest.approx(variance, rel=0.01)


def test_refit_keeps_an_order_only_if_it_had_most_of_the_values():
    values = arma_generate_sample([1, -0.6], [1], 700, distrvs=np.random.default_rng(0).standard_normal)
    order = Order(3, 0, 0)
    refitted = classical.fit("arima", values, earlier=fit_arima(values[:500], order))
    expected = SARIMAX(values, order=(3, 0, 0), trend="c").fit(disp=False).forecast(5)
    assert refitted.order == order
    np.testing.assert_allclose(refitted.predict(values, 5), expected, atol=0.01)

    searched = classical.fit("arima", values)
    assert searched.order != order
    for earlier in (fit_arima(values[:350], order), fit_arima(values[:500], order._replace(d=1))):
        assert classical.fit("arima", values, earlier=earlier) == searched
