import numpy as np
import pytest

import gatework as gw
from gatework.preprocessing.timeseries.level_shifts import detect_level_shifts
from tests.tasks.forecasting.examples import make_frame, make_noise, make_noisy_weekly, make_weekly

STEPS = np.arange(207)
CHANGES = {
    "a rise": lambda values, is_after: values + 500 * is_after,
    "a change of unit": lambda values, is_after: (values + 50) * np.where(is_after, 0.001, 1),
    "a fall below zero": lambda values, is_after: values - 40 * is_after,
}


@pytest.fixture(scope="module")
def forecaster_before_shift():
    return gw.Forecaster(7, models="gru,ets,theta,arima").fit(make_frame(make_noisy_weekly(150)))


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("age", [4, 20, 45])
def test_season_continues_after_level_shift(change, age, forecaster_before_shift):
    data = make_frame(change(make_noisy_weekly(207), 200 - age <= STEPS)[:200])
    expected = change(make_weekly(207), 200 - age <= STEPS)[200:]
    forecaster = gw.Forecaster(7, models="ets,theta,arima").fit(data)
    assert any("level shift" in note for note in forecaster.metrics["notes"])
    for forecast in (forecaster.predict(), forecaster_before_shift.predict(data)):
        # The last value, or any other flat line, is off by half the range or more.
        np.testing.assert_allclose(forecast.forecast, expected, atol=0.45 * np.ptp(expected))
        assert (forecast.hi80 - forecast.lo80 < 2 * np.ptp(expected)).all()


def test_temporary_shift_is_masked(forecaster_before_shift):
    values = make_noisy_weekly(203)
    values[-6:-3] += 40
    np.testing.assert_allclose(
        forecaster_before_shift.predict(make_frame(values)).forecast, make_weekly(7), atol=0.4
    )


def test_level_shift_adjustment_is_causal():
    def run_backtest(values):
        (view,) = gw.Forecaster(7, models="arima").fit(make_frame(values)).pipeline.outputs.report.views
        return view.origins, view.backtest["arima"]

    origins, unshifted = run_backtest(make_noisy_weekly(207))
    _, shifted = run_backtest(make_noisy_weekly(207) + 500 * (STEPS >= 190))
    np.testing.assert_array_equal(shifted[origins <= 190], unshifted[origins <= 190])
    np.testing.assert_allclose(shifted[origins > 192], unshifted[origins > 192] + 500, atol=5)


@pytest.mark.parametrize(
    "values",
    [
        make_noise(104) + 100 * (np.arange(104) % 52 == 51),
        np.exp(0.2 * np.arange(60)),
        9.0 * (np.arange(90) == 40),
        np.where((STEPS > 50) & (STEPS < 150), np.nan, STEPS + make_noise(207)),
    ],
    ids=["a yearly peak", "growth", "a rare sale", "a trend across a gap"],
)
def test_other_patterns_are_not_detected_as_level_shifts(values):
    assert not detect_level_shifts(values)
