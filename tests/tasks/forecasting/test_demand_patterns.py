"""Defaults on the patterns of ordinary assortments. The expected values come from the generating process."""

import numpy as np
import pandas as pd
import pytest

import gatework as gw
from gatework.tasks.forecasting.effect_estimation import RegressionInput, find_closures
from gatework.tasks.forecasting.models.intermittent import IntermittentModel
from tests.tasks.forecasting.examples import BANDS, make_frame, make_noise, make_panel, make_weekly


def make_stores(levels, length=147, **columns):
    """Each column is a function from the store's index to its values. A promotion multiplies sales by 1.5."""
    frames = []
    for index, level in enumerate(levels):
        values = {name: build(index) for name, build in columns.items()}
        expected = level * make_weekly(length) * 1.5 ** values.get("promo", 0) * values.get("open", 1)
        sales = expected * np.exp(0.03 * make_noise(length, index))
        frames.append(make_frame(sales, series=f"s{index}", expected=expected, **values))
    return pd.concat(frames, ignore_index=True)


def fit_with_holdout(data, future, models="theta"):
    is_future = data.date > data.date.max() - pd.Timedelta(days=7)
    history = data.drop(columns="expected").assign(sales=data.sales.mask(is_future))
    return gw.Forecaster(7, models=models).fit(history, "sales", future=future), data[is_future]


def test_first_promotion_gets_the_lift_of_other_stores_and_closed_days_get_zero():
    steps = np.arange(147)
    data = make_stores(
        [1, 10, 100, 1000],
        promo=lambda index: np.where(
            steps < 140, (make_noise(147, 9 + index) > 0.5) & (index > 0), steps % 2
        ),
        open=lambda index: (steps % 11 != 0).astype(int),
    )
    forecaster, truth = fit_with_holdout(data, "promo,open")
    forecast = forecaster.predict()
    np.testing.assert_allclose(forecast.forecast, truth.expected, rtol=0.08)
    assert (forecast[BANDS][truth.open.to_numpy() == 0] == 0).all(axis=None)


def test_static_attribute_of_a_slow_item_is_no_closure():
    slow = RegressionInput(1.0 * (np.arange(900) % 300 == 0), np.ones((900, 1)))
    assert not find_closures([slow, RegressionInput(np.ones(900), np.zeros((900, 1)))])


def test_covariate_effect_is_bounded_outside_the_training_range(caplog):
    temperature = np.append(20 + 3 * make_noise(140), np.full(7, 60))
    load = 100 + 5 * temperature + make_noise(147, 1)
    forecaster, _ = fit_with_holdout(make_frame(load, temperature=temperature, expected=0), "temperature")
    np.testing.assert_allclose(forecaster.predict().forecast, load[:140].max(), rtol=0.03)
    assert "'temperature' has the value 60, outside its training range" in caplog.text


def test_price_elasticity_is_pooled_across_price_levels():
    frames = []
    for index, price_level in enumerate([1, 30, 900]):
        ratio = np.append(np.exp(0.1 * make_noise(140, index) * (index != 1)), np.full(7, 0.9))
        sales = 50 * ratio**-2 * np.exp(0.02 * make_noise(147, 5 + index))
        frames.append(make_frame(sales, series=f"s{index}", price=price_level * ratio, expected=0))
    forecaster, _ = fit_with_holdout(pd.concat(frames, ignore_index=True), "price")
    np.testing.assert_allclose(forecaster.predict().forecast, 50 / 0.81, rtol=0.05)


def test_yearly_events_recur_on_their_dates():
    data = make_frame(300 + 10 * make_noise(1084))
    days = data.date.dt.strftime("%m-%d")
    data["sales"] *= np.select([days == "12-25", days == "12-23"], [0, 2], 1)
    forecaster = gw.Forecaster(7, models="theta").fit(data)
    expected = [300, 300, 300, 600, 300, 0, 300]
    np.testing.assert_allclose(forecaster.predict().forecast, expected, rtol=0.07)
    np.testing.assert_allclose(forecaster.predict(data[-60:]).forecast, expected, rtol=0.07)


def test_percentages_stay_below_100():
    values = np.minimum(np.linspace(60, 99, 60) + make_noise(60), 99.9)
    forecast = gw.Forecaster(14, models="theta").fit(make_frame([f"{x:.1f}%" for x in values])).predict()
    assert forecast[BANDS].max(axis=None) == 100


def test_rate_that_saturates_at_1_stays_there():
    values = np.minimum(np.linspace(0.7, 1.02, 60) + make_noise(60) / 100, 1)
    forecaster = gw.Forecaster(14, models="theta", point="mean").fit(make_frame(values))
    assert forecaster.predict()[BANDS].max(axis=None) == 1
    assert forecaster.evaluate().skill["naive"] == 0


def test_intermittency_and_discontinuation_are_decided_for_each_series():
    rng = np.random.default_rng(0)
    series = {"rare": 4.0 * (rng.random(400) < 0.2), "stopped": rng.poisson(2, 400) * (np.arange(400) < 340)}
    for peer_rate in (0.05, 30):
        peers = {f"peer{index}": rng.poisson(peer_rate, 400) for index in range(3)}
        forecast = gw.Forecaster(28, models="tsb,naive").fit(make_panel(series | peers)).predict()
        assert forecast.query("series == 'rare'").forecast.mean() == pytest.approx(0.8, abs=0.3)
        assert (forecast.query("series == 'stopped'")[BANDS] == 0).all(axis=None)


def test_final_zeros_that_may_be_a_stockout_are_named(caplog):
    rng, steps = np.random.default_rng(0), np.arange(141)
    series = {
        "long": rng.poisson(40, 141) * (steps < 131),
        "brief": rng.poisson(30, 141) * (steps < 138),
        "weekends": rng.poisson(40, 141) * ((steps + 1) % 7 > 1),
        "rare": 2 * (steps % 20 == 10),
    }
    frame = make_panel(series)
    forecaster = gw.Forecaster(7, models="theta").fit(frame)
    expected = (
        ": 'long' (10 steps, discontinued, so forecast as 0), 'brief' (3 steps, read as a fall in demand)."
    )
    assert expected in forecaster.metrics["notes"][-1] and "`availability`" in caplog.text
    caplog.clear()
    forecaster.predict(frame)
    assert expected in caplog.text

    caplog.clear()
    frame["in_stock"] = (frame.sales > 0) | frame.series.isin(["weekends", "rare"])
    forecast = gw.Forecaster(7, models="theta").fit(frame, "sales", availability="in_stock").predict()
    assert forecast.query("series == 'long'").forecast.mean() == pytest.approx(40, rel=0.15)
    assert "stock-out" not in caplog.text


def test_yearly_season_is_used_before_its_second_cycle_ends():
    pattern = np.exp(0.2 * make_noise(52))[np.arange(104) % 52]
    data = pd.concat(
        make_frame(pattern[:91] * (100 + 2 * make_noise(91, seed)), step="7D", series=f"s{seed}")
        for seed in range(1, 5)
    )
    forecaster = gw.Forecaster(13, models="seasonal-naive,theta").fit(data)
    assert forecaster.metrics["seasons"] == [52]
    np.testing.assert_allclose(forecaster.predict().forecast, np.tile(100 * pattern[91:], 4), rtol=0.1)


def test_new_store_borrows_the_weekly_pattern_from_its_peers(tmp_path):
    data = make_stores([1, 20, 100, 7]).drop(columns="expected")
    gw.Forecaster(7, models="peer-profile,theta").fit(data[data.series != "s3"]).save(tmp_path)
    np.testing.assert_allclose(gw.load(tmp_path).predict(data[-4:]).forecast, 7 * make_weekly(7), rtol=0.06)


def test_boosting_learns_an_interaction_and_is_saved(tmp_path):
    data = make_stores([1, 2, 5, 10, 20, 50], promo=lambda index: 1 * (make_noise(147, 9 + index) > 0))
    data[["sales", "expected"]] *= (1 + data.promo * (data.date.dt.day_of_week == 5)).to_numpy()[:, None]
    forecaster, truth = fit_with_holdout(data, "promo", "boosting")
    assert np.abs(forecaster.predict().forecast / truth.expected.to_numpy() - 1).mean() < 0.05
    history = data.drop(truth.index)
    forecast = gw.load(forecaster.save(tmp_path)).predict(history, future_data=truth)
    pd.testing.assert_frame_equal(forecast, forecaster.predict())


@pytest.mark.parametrize("smooths_intervals, expected", [(True, 2.0), (False, 6 * 2 / 7)])
def test_croston_and_tsb_match_their_definitions(smooths_intervals, expected):
    values = np.array([0, 4, 0, 0, np.nan, 0, 0, 8, 0])
    assert IntermittentModel("", smooths_intervals)._smooth(values, 0, 0)[-1] == pytest.approx(expected)


def test_given_season_is_joined_by_a_detected_multiple():
    hours = np.arange(168 * 6)
    values = 20 + 4 * np.sin(2 * np.pi * hours / 24) - 8 * (hours % 168 >= 120) + make_noise(len(hours))
    forecaster = gw.Forecaster(24, models="naive", season=24).fit(make_frame(values, step="h"))
    assert forecaster.metrics["seasons"] == [24, 168]


def test_backtest_windows_sets_the_window_count():
    forecaster = gw.Forecaster(7, models="naive", backtest_windows=3).fit(make_frame(make_noise(200)))
    assert "each has 3 windows of 7 steps" in forecaster.metrics["protocol"]


def test_metric_sets_the_validation_loss():
    data = make_frame(np.arange(200.0))
    scores = gw.Forecaster(2, models="naive", metric="rmse").fit(data).evaluate()
    assert scores.validation["naive"] == pytest.approx(np.sqrt((1 + 4) / 2))
    for metric in ("mase", "wape", "pinball"):
        forecaster = gw.Forecaster(2, models="naive,theta", metric=metric).fit(data)
        losses = forecaster.evaluate().validation
        assert 0 < losses["theta"] < losses["naive"]
