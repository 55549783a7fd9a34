"""Screens and backtests the candidates, and selects the ensemble. Only validation windows are used."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gatework.preprocessing.timeseries.constraints import GROUPS, INTERMITTENT, REGULAR, SHORT
from gatework.tasks.forecasting import hyperparameters, stacking
from gatework.tasks.forecasting.backtest import CandidateResult, ValidationBacktest
from gatework.tasks.forecasting.calibration import Validation
from gatework.tasks.forecasting.fixed_time import estimate_fixed_seconds
from gatework.tasks.forecasting.metrics import BacktestTargets
from gatework.tasks.forecasting.models.base import ForecastModel
from gatework.tasks.forecasting.models.registry import BASELINES, NAIVE, ORDER_MASKS, TSB, create_model
from gatework.training import check_available_memory

logger = logging.getLogger("gatework")

_MAX_UNSCREENED_SERIES, _SCREENING_SAMPLE_SIZE, _SCREENED_NETWORK_COUNT = 200, 128, 2
_MIN_SLOW_MODEL_GAIN = 0.01


def sample_for_screening(backtest: ValidationBacktest) -> list[int]:
    """Return the indices of the series to screen the candidates on. Empty means no screening."""
    config, indices = backtest.data.context.config, list(backtest.windows.origins)
    if config.models or len(indices) <= _MAX_UNSCREENED_SERIES:
        return []
    return sorted(np.random.default_rng(config.seed).choice(indices, _SCREENING_SAMPLE_SIZE, False).tolist())


def backtest_candidates(
    backtest: ValidationBacktest, screening: ValidationBacktest | None
) -> dict[str, CandidateResult]:
    data = backtest.data
    entries = {name: name for name in BASELINES} | data.context.config.candidates
    models = {name: create_model(entry) for name, entry in entries.items()}
    # The validation and the test windows, and the largest model.
    window_bytes = 8 * len(backtest.targets.actual) * data.spec.patch_count * data.spec.patch_width
    model_bytes = max(model.estimate_bytes(data) for model in models.values())
    check_available_memory(window_bytes + model_bytes, data.context.device, "`window`, `hidden` or `layers`")
    _plan_time_budget(list(models.values()), backtest, screening)
    rejected = {}
    if screening:
        screened = {name: screening.evaluate_candidate(create_model(model)) for name, model in models.items()}
        rejected = _screen_candidates(models, screened, backtest, screening)
        # A fit to one series stays valid, where a global model starts again on all of them.
        models |= {name: result.model for name, result in screened.items() if result.model.is_local}
    # ARIMA comes last, because another process may still be compiling it.
    names = sorted(models, key=ORDER_MASKS.__contains__)
    results = {name: rejected.get(name) or backtest.evaluate_candidate(models[name]) for name in names}
    return {name: results[name] for name in models}


def select_models(
    results: Mapping[str, CandidateResult], backtest: ValidationBacktest
) -> tuple[dict[str, list[float]], dict[int, Validation]]:
    """Return each member's weight in each of `GROUPS`, and the groups' validation data."""
    candidates = backtest.data.context.config.candidates
    forecasts = {name: result.validation for name, result in results.items() if result.validation}
    eligible = [name for name in forecasts if results[name].passed_screening and name in candidates]
    validations: dict[int, Validation] = {
        group: (forecasts, targets) for group in GROUPS if (targets := backtest.targets.select_group(group))
    }

    def select_members(group: int) -> dict[str, float]:
        members, targets = validations[group]
        is_restricted = group == REGULAR and not backtest.data.context.config.models
        models = {
            name: results[name].model
            for name in eligible
            if name in members and not (is_restricted and results[name].model.is_specialist)
        }
        if not models:
            return {NAIVE: 1.0}
        return stacking.fit_ensemble_weights(models, members, targets, backtest.data.value_count)

    selected = {group: select_members(group) for group in validations if group != SHORT}
    if windows := backtest.build_short_history_windows():
        # No slow model is refitted for new series alone.
        names = {NAIVE, *(name for members in selected.values() for name in members)}
        names |= {name for name in eligible if not results[name].model.estimate_seconds(backtest.data)}
        if targets := BacktestTargets.from_windows(
            windows, windows.horizon, backtest.targets.metric
        ).select_group(SHORT):
            validations[SHORT] = (
                {n: results[n].model.predict(windows) for n in results if n in names},
                targets,
            )
    if SHORT in validations:
        selected[SHORT] = select_members(SHORT)
    default = next(iter(selected.values()))
    selected.setdefault(INTERMITTENT, {TSB: 1.0} if TSB in candidates else default)
    by_group = [selected.get(group, default) for group in GROUPS]
    names_in_order = dict.fromkeys(name for weights in by_group for name in weights)
    return {name: [weights.get(name, 0.0) for weights in by_group] for name in names_in_order}, validations


def _plan_time_budget(
    models: Sequence[ForecastModel], backtest: ValidationBacktest, screening: ValidationBacktest | None
) -> None:
    """Set the budget's planned cost, including the likely refits, and log it."""
    data, budget = backtest.data, backtest.data.context.time_budget
    network_costs = [model.estimate_seconds(data) for model in models if model.is_network]
    finalist_costs = network_costs[:_SCREENED_NETWORK_COUNT]
    budget.planned_cost = (
        (sum(model.estimate_seconds(screening.data) for model in models) if screening else 0)
        + sum(finalist_costs if screening else network_costs)
        + 2 * sum(model.estimate_seconds(data) for model in models if not model.is_network)
        + hyperparameters.get_seed_count(len(finalist_costs), data.value_count) * sum(finalist_costs)
    )
    has_future_covariates = data.profile.future_covariate_count > 0
    seconds = estimate_fixed_seconds(len(data.panel), sum(map(len, data.panel)), has_future_covariates)
    seconds += min(budget.planned_cost, budget.get_remaining(minimum=0.1) or np.inf)
    duration = f"{5 * int(seconds // 5 + 1)} seconds" if seconds < 90 else f"{round(seconds / 60)} minutes"
    sample = f", first on a sample of {_SCREENING_SAMPLE_SIZE} series" if screening else ""
    logger.info("Comparing %d models%s. This will take roughly %s.", len(models), sample, duration)


def _screen_candidates(
    models: Mapping[str, ForecastModel],
    results: Mapping[str, CandidateResult],
    backtest: ValidationBacktest,
    screening: ValidationBacktest,
) -> dict[str, CandidateResult]:
    """Return the rejected candidates: all but the best networks, and slow models that add little."""
    forecasts = {name: result.validation for name, result in results.items() if result.validation}
    targets, rejected = screening.targets, {}

    def compute_blend_loss(names: Iterable[str]) -> float:
        members = {name: models[name] for name in names}
        weights = stacking.fit_ensemble_weights(members, forecasts, targets, screening.data.value_count)
        return stacking.compute_ensemble_loss(forecasts, weights, targets)

    losses = {name: stacking.compute_ensemble_loss(forecasts, {name: 1.0}, targets) for name in forecasts}
    loss_with = compute_blend_loss(forecasts)
    networks = sorted((name for name in forecasts if models[name].is_network), key=losses.__getitem__)
    for name in networks[_SCREENED_NETWORK_COUNT:]:
        note = f"Screened out: trained only briefly, on {_SCREENING_SAMPLE_SIZE} series."
        validation = results[name].model.predict(backtest.windows)
        rejected[name] = replace(results[name], validation=validation, note=note, passed_screening=False)
    for name in forecasts:
        if name not in networks and (cost := models[name].estimate_seconds(backtest.data)):
            loss_without = compute_blend_loss(other for other in forecasts if other != name)
            if loss_with >= (1 - _MIN_SLOW_MODEL_GAIN) * loss_without:
                note = (
                    f"Screened out: on {_SCREENING_SAMPLE_SIZE} series its validation loss was "
                    f"{losses[name]:.3f}, against {loss_without:.3f} for the best blend without it."
                )
                rejected[name] = CandidateResult(models[name], note=note, passed_screening=False)
                backtest.data.context.time_budget.planned_cost -= 2 * cost
    return rejected
