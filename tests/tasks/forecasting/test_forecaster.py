import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import gatework as gw
from gatework.preprocessing.timeseries import base_forecasts
from gatework.tasks.forecasting.models.neural import NeuralModel
from tests.tasks.forecasting.examples import (
    BANDS,
    assert_well_formed,
    make_frame,
    make_noise,
    make_noisy_weekly,
    make_panel,
    make_weekly,
)

SAVED_RUN = Path(__file__).with_name("saved_run")


@pytest.fixture(scope="module")
def fitted():
    return gw.Forecaster(7).fit(make_frame(make_noisy_weekly(300)))


def test_weekly_season_is_detected_and_extrapolated(fitted):
    forecast = fitted.predict()
    assert list(forecast) == ["series", "time", "forecast", "lo80", "hi80", "lo95", "hi95", "mean"]
    assert list(forecast.time) == list(make_frame(make_weekly(307)).date[300:])
    np.testing.assert_allclose(forecast.forecast, make_weekly(307)[300:], atol=0.3)
    assert_well_formed(forecast)
    assert fitted.metrics["seasons"] == [7]


def test_default_models_are_backtested_and_networks_beat_naive(fitted):
    scores = fitted.evaluate()
    assert {"naive", "seasonal-naive", "theta", "ets", "arima"} < set(scores.index)
    for network in ("rnn", "lstm", "gru", "mlp"):
        assert scores.mae[network] < 0.2 * scores.mae["naive"]
        assert max(fitted.metrics["reach"][network]["gradient"]) == 1
        assert len(fitted.metrics["learning"][network]["validation"]) > 1


def test_single_seed_refit_warm_starts_from_copy_of_backtest_network(monkeypatch):
    initial_networks, train_network = [], NeuralModel._train_network

    def record_initial(model, data, *arguments):
        if data.stage != "refit":
            return train_network(model, data, *arguments)
        initial_networks.append(initial := arguments[-1])
        before = deepcopy(initial.state_dict())
        result = train_network(model, data, *arguments)
        torch.testing.assert_close(initial.state_dict(), before, rtol=0, atol=0)
        return result

    monkeypatch.setattr(NeuralModel, "_train_network", record_initial)
    forecast = gw.Forecaster(7, models="gru", window=28).fit(make_frame(make_noisy_weekly(300))).predict()
    assert len(initial_networks) == 1
    np.testing.assert_allclose(forecast.forecast, make_weekly(307)[300:], atol=0.4)


@pytest.mark.parametrize("period", [1, 7])
def test_ewma_matches_pandas(period):
    values = np.where(make_noise((60, 2), seed=1) > 0.5, np.nan, make_noise((60, 2)))
    expected = (
        pd.DataFrame(values).groupby(np.arange(60) % period).transform(lambda x: x.ewm(alpha=0.3).mean())
    )
    np.testing.assert_allclose(base_forecasts.compute_ewma(values, 0.3, period), expected, rtol=1e-12)


def test_save_and_load_round_trip(fitted, tmp_path):
    newer = make_frame(make_noisy_weekly(330))
    loaded = gw.load(fitted.save(tmp_path / "first"))
    pd.testing.assert_frame_equal(loaded.predict(), fitted.predict())
    pd.testing.assert_frame_equal(loaded.predict(newer), fitted.predict(newer))
    pd.testing.assert_frame_equal(loaded.evaluate(), fitted.evaluate())
    for file in loaded.save(tmp_path / "second").iterdir():
        assert file.read_bytes() == (tmp_path / "first" / file.name).read_bytes()
    with pytest.raises(gw.SettingError, match="overwrite"):
        fitted.save(tmp_path / "first")


def test_format_1_run_loads_and_predicts_the_same():
    """Never regenerate this fixture: it represents users' saved runs."""
    expected = pd.read_csv(SAVED_RUN / "expected.csv")
    forecast = gw.load(SAVED_RUN).predict(SAVED_RUN / "newer.csv")
    assert json.loads((SAVED_RUN / "run.json").read_text())["format_version"] == 1
    assert list(forecast.time.astype(str)) == list(expected.time)
    np.testing.assert_allclose(forecast[BANDS], expected[BANDS], rtol=1e-4)


def test_the_training_data_as_new_history_gives_the_same_forecast(fitted):
    pd.testing.assert_frame_equal(fitted.predict(make_frame(make_noisy_weekly(300))), fitted.predict())


@pytest.mark.parametrize("row_count", [333, 30])
def test_newer_history_advances_the_origin(fitted, row_count):
    forecast = fitted.predict(make_frame(make_noisy_weekly(333)).tail(row_count))
    assert forecast.time[0] == make_frame(make_weekly(334)).date[333]
    np.testing.assert_allclose(forecast.forecast, make_weekly(340)[333:], atol=0.6)


def test_one_newer_value_is_enough_for_a_forecast(fitted):
    assert_well_formed(fitted.predict(make_frame(make_noisy_weekly(333)).tail(1)))


def test_evaluate_scores_only_what_is_newer_than_training(fitted):
    values = make_noisy_weekly(307)
    scores = fitted.evaluate(make_frame(values))
    assert scores.mae.iloc[0] == pytest.approx(np.abs(fitted.predict().forecast - values[300:]).mean())
    assert scores.mae["naive"] == pytest.approx(np.abs(values[299] - values[300:]).mean())
    with pytest.raises(gw.DataError, match="nothing to score"):
        fitted.evaluate(make_frame(values[:300]))


def test_global_network_handles_mixed_lengths_scales_and_new_series():
    sizes = {"small": (150, 1e-3), "large": (90, 1e6), "young": (24, 1.0)}
    data = make_panel(
        {name: make_noisy_weekly(length, length) * scale for name, (length, scale) in sizes.items()}
    )
    forecaster = gw.Forecaster(7, models="lstm,arima", layers=2, bidirectional=True).fit(data)
    forecast = forecaster.predict().set_index("series").forecast
    for name, (length, scale) in sizes.items():
        np.testing.assert_allclose(forecast[name] / scale, make_weekly(length + 7)[length:], atol=0.8)
    new = forecaster.predict(make_panel({"new": 50 * make_noisy_weekly(70)}))
    np.testing.assert_allclose(new.forecast / 50, make_weekly(77)[70:], atol=0.8)


def test_a_network_learns_two_seasons():
    hours = np.arange(168 * 7)
    expected = 20 + 4 * np.sin(2 * np.pi * hours / 24) - 8 * (hours % 168 >= 120)
    data = make_frame((expected + 0.3 * make_noise(len(hours)))[:-72], step="h")
    forecaster = gw.Forecaster(72, models="mlp").fit(data)
    assert forecaster.metrics["seasons"] == [24, 168]
    assert np.abs(forecaster.predict().forecast - expected[-72:]).mean() < 0.4


@pytest.mark.parametrize("expected", [100 + 2.0 * np.arange(210), 100 * 1.02 ** np.arange(210)])
def test_network_extrapolates_trend(expected):
    values = expected * (1 + 0.002 * make_noise(210))
    forecast = gw.Forecaster(10, models="gru").fit(make_frame(values[:200])).predict().forecast
    assert (forecast.iloc[-1] - expected[199]) / (expected[-1] - expected[199]) == pytest.approx(1, abs=0.25)


def test_large_panel_is_screened_despite_a_failed_fit(monkeypatch, caplog):
    monkeypatch.setattr("gatework.tasks.forecasting.model_selection._MAX_UNSCREENED_SERIES", 10)
    monkeypatch.setattr("gatework.tasks.forecasting.model_selection._SCREENING_SAMPLE_SIZE", 5)
    data = make_panel({f"s{i}": make_noisy_weekly(60, i) for i in range(12)} | {"stub": np.array([4.0, 5.0])})
    unscreened = gw.Forecaster(7, models="ets").fit(data).evaluate()
    with caplog.at_level("INFO", "gatework"):
        forecaster = gw.Forecaster(7).fit(data)
    assert forecaster.evaluate().validation["ets"] == unscreened.validation["ets"]
    assert "sample of 5 series. This will take roughly" in caplog.text
    scores = forecaster.evaluate().loc[["rnn", "lstm", "gru", "mlp"]]
    screened_out = scores[scores.note.str.startswith("Screened out")]
    assert len(screened_out) == 2
    assert not screened_out.weight.any()
    assert forecaster.predict().series.nunique() == 13
    assert_well_formed(forecaster.predict())


@pytest.mark.parametrize("model, label", [("ar", "(2,0,0)"), ("ma", "(0,0,1)"), ("arma", "(2,0,1)")])
def test_arima_special_cases_mask_the_order(model, label):
    metrics = gw.Forecaster(3, models=model, order="2,1,1").fit(make_frame(make_noise(80))).metrics
    assert metrics["chosen"] == model
    assert label in metrics["arima"]["sales"]["label"]


def test_max_time_stops_training_with_a_note():
    forecaster = gw.Forecaster(7, models="lstm", max_time=1e-3).fit(make_frame(make_noisy_weekly(3000)))
    assert "cut short" in forecaster.evaluate().note["lstm"]
    assert_well_formed(forecaster.predict())


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"horizon": 0}, "`horizon`"),
        ({"horizon": 2.5}, "`horizon`"),
        ({"horizon": 10**9}, "10,000"),
        ({"models": "lstn"}, "one of 'naive'"),
        ({"models": "ar"}, "`order`"),
        ({"order": "1,2"}, "p,d,q"),
        ({"order": "1,0,0", "models": "gru"}, "Add arima"),
        ({"season": "weekly"}, "`season`"),
        ({"season": "2,3,4,6"}, "up to 3"),
        ({"dropout": 1}, "`dropout`"),
        ({"max_time": float("nan")}, "`max_time`"),
    ],
)
def test_invalid_parameters_are_refused_by_constructor(settings, message):
    with pytest.raises(gw.SettingError, match=message):
        gw.Forecaster(**{"horizon": 3} | settings)


def test_evaluate_scores_both_baselines_on_newer_values():
    values = make_noisy_weekly(84)
    scores = gw.Forecaster(7, models="theta").fit(make_frame(values[:70])).evaluate(make_frame(values))
    assert scores.index.tolist() == ["theta", "naive", "seasonal-naive"]
    assert scores.mae["seasonal-naive"] == pytest.approx(np.abs(values[70:] - values[63:77]).mean())
