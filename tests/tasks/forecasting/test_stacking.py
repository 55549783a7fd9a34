from types import SimpleNamespace

import numpy as np
import pytest

from gatework.preprocessing.timeseries.combination import average_forecasts
from gatework.preprocessing.timeseries.constraints import INTERMITTENT, REGULAR
from gatework.preprocessing.timeseries.distribution import LEVELS
from gatework.preprocessing.timeseries.series import Forecasts, PreparedSeries
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.preprocessing.timeseries.windows import WindowSpec
from gatework.tasks.forecasting.calibration import calibrate_combiner
from gatework.tasks.forecasting.metrics import BacktestTargets
from gatework.tasks.forecasting.stacking import fit_ensemble_weights
from tests.tasks.forecasting.examples import make_noise

HORIZON = 5
LOCAL, NETWORK = (SimpleNamespace(is_global=flag, is_network=flag) for flag in (False, True))


def make_targets(values, window_count=1, bounds=(None, None)):
    """Return the last `window_count` windows of each row of `values`."""
    length = values.shape[1]
    neutral, no_features = np.zeros(length + HORIZON), np.zeros((length + HORIZON, 0))
    panel = [
        PreparedSeries(row, row, neutral, neutral + 1, no_features[:length], no_features) for row in values
    ]
    origins = dict.fromkeys(range(len(panel)), length - HORIZON * np.arange(window_count, 0, -1))
    windows = InferenceWindows(panel, origins, WindowSpec(HORIZON, 8, 1, (), 0, 0, 8, bounds))
    return BacktestTargets.from_windows(windows, HORIZON)


def make_forecasts(targets, error_stds):
    """Return forecasts with independent errors."""
    shape = targets.actual.shape
    return {
        name: Forecasts(targets.actual + std * make_noise(shape, seed), np.ones(shape))
        for seed, (name, std) in enumerate(error_stds.items(), 1)
    }


def test_weights_approach_inverse_variance_with_much_evidence():
    targets = make_targets(100 + make_noise((20, 100)), window_count=10)
    forecasts = make_forecasts(targets, {"a": 1, "b": 2, "c": 30})
    weights = fit_ensemble_weights(dict.fromkeys(forecasts, LOCAL), forecasts, targets, 1000)
    assert weights == pytest.approx({"a": 0.8, "b": 0.2}, abs=0.05)


@pytest.mark.parametrize("value_count, expected", [(50, 0.36), (1_000_000, 0.87)])
def test_prior_weight_of_networks_rises_with_the_training_size(value_count, expected):
    targets = make_targets(100 + make_noise((1, 50)))
    models = {"ets": LOCAL, "gru": NETWORK, "lstm": NETWORK}
    forecasts = dict.fromkeys(models, make_forecasts(targets, {"any": 1})["any"])
    weights = fit_ensemble_weights(models, forecasts, targets, value_count)
    assert weights["gru"] + weights["lstm"] == pytest.approx(expected, abs=0.01)


def test_ensemble_has_the_variance_of_the_mixture():
    targets, ones = make_targets(100 + make_noise((1, 50))), np.ones((1, HORIZON))
    members = {"a": Forecasts(96 * ones, 3 * ones), "b": Forecasts(104 * ones, 3 * ones)}
    arrays, _ = average_forecasts(members, dict.fromkeys(members, [0.5] * 3), targets.constraints)
    np.testing.assert_allclose(arrays, [100 * ones, 5 * ones, 5 * ones])


def get_upper_decile_factor(forecasts, targets):
    combiner = calibrate_combiner({"a": [1.0] * 3}, {REGULAR: ({"a": forecasts}, targets)}, HORIZON, None)
    return combiner.factors[REGULAR, LEVELS.searchsorted(0.9)].mean()


@pytest.mark.parametrize("window_count, low, high", [(1, 1.3, 1.8), (60, 3.2, 3.9)])
def test_learned_quantiles_are_rescaled_by_the_duration_of_the_evidence(window_count, low, high):
    # The errors are 3 times the predicted standard deviation, so full rescaling gives 3 * 1.28.
    targets = make_targets(100 + make_noise((30, 350)), window_count)
    point, std, _ = make_forecasts(targets, {"a": 3})["a"]
    assert low < get_upper_decile_factor(Forecasts(point, std, std), targets) < high


def test_history_outside_the_bounds_does_not_widen_other_series():
    levels = np.repeat([[50], [150]], 10, 0)
    targets = make_targets(levels + make_noise((20, 100)), window_count=10, bounds=(120, None))
    forecasts = Forecasts(np.repeat(levels, 10, 0) + np.zeros(HORIZON), np.ones((200, HORIZON)))
    assert get_upper_decile_factor(forecasts, targets) == pytest.approx(1.28, rel=0.15)


def test_low_counts_take_the_count_distribution():
    counts = np.random.default_rng(0).poisson([[1], [2], [20]], (3, 200)).astype(float)
    groups = make_targets(np.vstack([counts, counts[1] / 7])).constraints.group
    assert groups.ravel().tolist() == [INTERMITTENT, INTERMITTENT, REGULAR, REGULAR]
