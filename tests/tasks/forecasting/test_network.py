"""Training on a subset of the leads, and warm starts."""

import numpy as np
import pytest
import torch

import gatework as gw
from gatework.preprocessing.timeseries.series import PreparedSeries
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.preprocessing.timeseries.windows import Batch, WindowSpec
from gatework.tasks.forecasting import hyperparameters
from gatework.tasks.forecasting.network import Architecture, ForecasterNetwork
from tests.tasks.forecasting.examples import assert_well_formed, make_frame, make_noise, make_noisy_weekly

SPEC, ARCHITECTURE = WindowSpec(7, 14, 7, (7,), 0, 2), Architecture("mlp", 4, 1, False, 0.0)


@pytest.fixture
def batch():
    values, future = make_noisy_weekly(40), make_noise(94).reshape(47, 2)
    series = PreparedSeries(values, values, np.zeros(47), np.ones(47), np.empty((40, 0)), future)
    windows = InferenceWindows([series], {0: np.array([30, 40])}, SPEC)
    return Batch(*map(torch.from_numpy, windows.batches[0]))


@pytest.fixture
def network():
    network, generator = ForecasterNetwork(SPEC, ARCHITECTURE), torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3, generator=generator)
    return network


def test_selected_steps_equal_those_of_the_whole_horizon(network, batch):
    steps, (point, log_mae) = slice(1, None, 3), network(batch)
    expected = point[:, steps], log_mae.unflatten(1, (2, -1))[..., steps].flatten(1)
    torch.testing.assert_close(network(batch, steps), expected)


def test_warm_start_with_more_future_features_keeps_the_forecast(network, batch):
    wider = ForecasterNetwork(spec := SPEC._replace(future_feature_count=3), ARCHITECTURE)
    assert network.can_initialize(spec, ARCHITECTURE) and not wider.can_initialize(SPEC, ARCHITECTURE)
    assert not network.can_initialize(SPEC._replace(window=21), ARCHITECTURE)
    wider.copy_weights(network)
    known = torch.nn.functional.pad(batch.known, (0, 1), value=5.0)
    torch.testing.assert_close(wider(batch._replace(known=known)), network(batch))


def test_batch_without_a_value_at_the_sampled_leads_is_trained(monkeypatch):
    config = hyperparameters.NetworkTrainingConfig(ARCHITECTURE, 10, 1, 0.01, lead_stride=3)
    monkeypatch.setattr(hyperparameters, "infer_training_config", lambda *_: config)
    values = np.where(make_noise(300) > 0.8, make_noisy_weekly(300), np.nan)
    forecaster = gw.Forecaster(6, models="mlp").fit(make_frame(values))
    assert forecaster.metrics["chosen"] == "mlp"
    assert_well_formed(forecaster.predict())
