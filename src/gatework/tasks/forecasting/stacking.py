"""Fits the ensemble's weights on the validation windows, regularized towards prior weights."""

from collections.abc import Mapping

import numpy as np

from gatework.preprocessing.timeseries.combination import average_forecasts
from gatework.preprocessing.timeseries.constraints import GROUPS
from gatework.preprocessing.timeseries.series import Forecasts
from gatework.tasks.forecasting.metrics import BacktestTargets
from gatework.tasks.forecasting.models.base import ForecastModel
from gatework.tasks.forecasting.models.registry import BASELINES

# A global model's prior weight, relative to a local model's, rises with the number of training values.
_MIN_GLOBAL_PRIOR, _MAX_GLOBAL_PRIOR, _HALF_PRIOR_VALUE_COUNT = 0.5, 7.0, 5000
_EVIDENCE_FACTOR, _ITERATIONS, _DIFFERENCE_STEP = 0.7, 20, 0.02
_MIN_WEIGHT, _EXACT_LOSS = 0.05, 1e-9


def fit_ensemble_weights(
    models: Mapping[str, ForecastModel],
    forecasts: Mapping[str, Forecasts],
    targets: BacktestTargets,
    value_count: int,
) -> dict[str, float]:
    """Return the weights of the members among `models`, largest first. They sum to 1.

    They minimize the relative validation loss, times the evidence, plus their Kullback-Leibler divergence
    from the prior. With little evidence they stay near the prior, which is more accurate than selecting.
    """
    stack = np.array([_get_loss_inputs(forecasts, {name: 1.0}, targets) for name in models])
    losses = [targets.compute_loss(*member) for member in stack]
    if min(losses) < _EXACT_LOSS:
        return {list(models)[int(np.argmin(losses))]: 1.0}
    # Series share their shocks, so their number counts for less than the time that the windows span.
    series_count = len(np.unique(targets.series_indices[~np.isnan(targets.actual).all(1)]))
    evidence = _EVIDENCE_FACTOR * targets.horizon_count**1.5 * np.sqrt(series_count)
    weights = prior = _compute_prior(models, value_count)
    for iteration in range(_ITERATIONS):  # generalized conditional gradient
        blend = np.tensordot(weights, stack, 1)
        nearby = [targets.compute_loss(*(blend + _DIFFERENCE_STEP * (member - blend))) for member in stack]
        gradient = (np.array(nearby) - min(nearby)) / (_DIFFERENCE_STEP * min(losses))
        minimizer = prior * np.exp(-evidence * gradient)
        weights = weights + (minimizer / minimizer.sum() - weights) * 2 / (iteration + 3)
    return _prune_weights(dict(zip(models, weights.tolist(), strict=True)), models)


def compute_ensemble_loss(
    forecasts: Mapping[str, Forecasts], weights: Mapping[str, float], targets: BacktestTargets
) -> float:
    return targets.compute_loss(*_get_loss_inputs(forecasts, weights, targets))


def _get_loss_inputs(
    forecasts: Mapping[str, Forecasts], weights: Mapping[str, float], targets: BacktestTargets
) -> tuple[np.ndarray, ...]:
    """Return the point forecast, and its standard deviations if the metric reads them."""
    by_group = {name: [weight] * len(GROUPS) for name, weight in weights.items()}
    arrays, _ = average_forecasts(forecasts, by_group, targets.constraints)
    return arrays if targets.metric == "pinball" else arrays[:1]


def _compute_prior(models: Mapping[str, ForecastModel], value_count: int) -> np.ndarray:
    """The networks' errors are nearly the same, so they share one model's weight. So do the baselines."""
    fraction = value_count / (value_count + _HALF_PRIOR_VALUE_COUNT)
    global_weight = _MIN_GLOBAL_PRIOR + fraction * (_MAX_GLOBAL_PRIOR - _MIN_GLOBAL_PRIOR)
    prior = np.array([global_weight if model.is_global else 1.0 for model in models.values()])
    for family in ([model.is_network for model in models.values()], [name in BASELINES for name in models]):
        prior[family] /= sum(family)
    return prior / prior.sum()


def _prune_weights(weights: dict[str, float], models: Mapping[str, ForecastModel]) -> dict[str, float]:
    """Drop members below `_MIN_WEIGHT`, which saves their refit. Other networks get a network's weight."""
    while weights[smallest := min(weights, key=weights.__getitem__)] < _MIN_WEIGHT:
        weight = weights.pop(smallest)
        networks = [name for name in weights if models[name].is_network and models[smallest].is_network]
        recipients = networks or list(weights)
        factor = 1 + weight / sum(weights[name] for name in recipients)
        weights |= {name: factor * weights[name] for name in recipients}
    return dict(sorted(weights.items(), key=lambda item: -item[1]))
