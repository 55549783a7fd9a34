import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.preprocessing.timeseries.effects import CovariateEffects
from gatework.tasks.forecasting.effect_estimation import RegressionInput, fit_format_1_coefficients, fit_prior
from tests.tasks.forecasting.examples import make_frame, make_noise, make_noisy_weekly, make_weekly

OFFER = np.random.default_rng(1).choice(["none", "mail", "shop"], 217, p=[0.6, 0.2, 0.2])
PRICE = 5 + make_noise(217, 2)
EFFECT = 8 * (OFFER == "mail") + 3 * (OFFER == "shop") - 2 * PRICE + 20
DATA = make_frame(make_noisy_weekly(217) + EFFECT, offer=OFFER, price=PRICE)
FUTURE = DATA[203:210].drop(columns="sales")
EXPECTED = make_weekly(217) + EFFECT


def fit_forecaster(models, data=DATA[:203], future_data=FUTURE):
    return gw.Forecaster(7, models=models).fit(data, "sales", future="offer,price", future_data=future_data)


@pytest.mark.parametrize("model", ["lstm", "arima", "ets"])
def test_future_covariates_are_used_and_saved(model, tmp_path):
    forecaster = fit_forecaster(model)
    np.testing.assert_allclose(forecaster.predict().forecast, EXPECTED[203:210], atol=0.6)
    newer = gw.load(forecaster.save(tmp_path)).predict(DATA[150:210], future_data=DATA[210:])
    np.testing.assert_allclose(newer.forecast, EXPECTED[210:], atol=0.6)


def test_future_values_can_be_last_rows_with_no_target():
    data = DATA[:210].assign(sales=DATA.sales[:203])
    pd.testing.assert_frame_equal(
        fit_forecaster("ets", data, None).predict(), fit_forecaster("ets").predict()
    )


def test_baselines_ignore_covariates():
    plain = gw.Forecaster(7, models="naive").fit(DATA[:203], "sales")
    pd.testing.assert_series_equal(fit_forecaster("naive").evaluate().mae, plain.evaluate().mae)


def test_missing_future_values_are_refused():
    with pytest.raises(gw.DataError, match="`future_data`"):
        fit_forecaster("ets", future_data=None)


def test_a_network_learns_from_a_leading_past_covariate():
    signal = make_noise(403)
    data = make_frame(20 + 5 * signal[:-3] + 0.3 * make_noise(400, 1), signal=signal[3:])
    forecaster = gw.Forecaster(3, models="gru").fit(data, "sales", past="signal")
    np.testing.assert_allclose(forecaster.predict().forecast, 20 + 5 * signal[-3:], atol=1.5)


def fit_pooled_coefficients(values, regressors, _):
    effects = fit_prior(CovariateEffects({}), [RegressionInput(values, regressors)], 1)
    return np.abs(values).mean() * np.array(effects.prior_mean)


@pytest.mark.parametrize("fit_coefficients", [fit_pooled_coefficients, fit_format_1_coefficients])
def test_regression_on_random_walks_is_not_spurious(fit_coefficients):
    walks = np.column_stack([make_noise(2000, seed).cumsum() for seed in range(3)])
    coefficients = fit_coefficients(walks[:, 0] + 2 * walks[:, 1], walks[:, 1:], [])
    np.testing.assert_allclose(coefficients, [2, 0], atol=0.07)
    np.testing.assert_allclose(fit_coefficients(walks[:, 0], walks[:, 1:], []), 0, atol=0.05)


@pytest.mark.parametrize("marker", ["Fair day", 1])
def test_sparse_event_marker_has_an_effect(marker):
    is_event = np.isin(np.arange(217), [20, 51, 75, 98, 130, 162, 205, 212])
    data = make_frame(
        make_noisy_weekly(217) + 9 * is_event, event=[marker if day else None for day in is_event]
    )
    expected = make_weekly(217) + 9 * is_event
    forecaster = gw.Forecaster(7, models="ets").fit(
        data[:203], "sales", future="event", future_data=data[203:210]
    )
    np.testing.assert_allclose(forecaster.predict().forecast, expected[203:210], atol=0.6)
    without_any = forecaster.predict(data[170:203], future_data=data[203:210])
    np.testing.assert_allclose(without_any.forecast, expected[203:210], atol=0.6)
