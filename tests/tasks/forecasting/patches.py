"""Patches that the contract suite applies to the forecaster."""

from contextlib import contextmanager
from unittest.mock import patch

from gatework.tasks.forecasting import hyperparameters, stacking
from gatework.tasks.forecasting.hyperparameters import infer_training_config
from gatework.tasks.forecasting.stacking import fit_ensemble_weights


@contextmanager
def shorten_forecast_training():
    """Train one seed for 20 steps, and select every candidate, so that a network is always refitted."""

    def infer_short_config(*arguments):
        return infer_training_config(*arguments)._replace(step_count=20)

    with (
        patch.object(hyperparameters, "infer_training_config", infer_short_config),
        patch.object(hyperparameters, "_MAX_SEED_COUNT", 1),
        patch.object(
            stacking, "fit_ensemble_weights", lambda models, *_: dict.fromkeys(models, 1 / len(models))
        ),
    ):
        yield


def use_real_model_selection():
    """Undo the part of `shorten_forecast_training` that selects every candidate."""
    return patch.object(stacking, "fit_ensemble_weights", fit_ensemble_weights)
