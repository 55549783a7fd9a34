"""The stages of `Forecaster.fit`: preprocess, backtest, select, calibrate and refit."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from statistics import mode
from typing import Any

import numpy as np

from gatework.data import SeriesSet
from gatework.preprocessing.timeseries.constraints import GROUPS
from gatework.preprocessing.timeseries.level_shifts import adjust_level_shifts
from gatework.preprocessing.timeseries.series import PreparedSeries
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.tasks.base import FitResult
from gatework.tasks.context import FitContext
from gatework.tasks.forecasting import hyperparameters, model_selection
from gatework.tasks.forecasting.backtest import ValidationBacktest, fit_within_budget, has_timed_out
from gatework.tasks.forecasting.calibration import calibrate_combiner
from gatework.tasks.forecasting.config import ForecasterConfig
from gatework.tasks.forecasting.covariates import CovariateEncoder
from gatework.tasks.forecasting.dataset import ForecastInput
from gatework.tasks.forecasting.dataset_profile import infer_profile
from gatework.tasks.forecasting.ensemble import ForecastEnsemble
from gatework.tasks.forecasting.evaluation import BacktestEvaluation, ForecasterMetrics, evaluate_on_test_set
from gatework.tasks.forecasting.fixed_time import reserve_fixed_time
from gatework.tasks.forecasting.metrics import compute_nanmean, make_empty_score
from gatework.tasks.forecasting.models.base import DatasetProfile, ForecastModel, TrainingData
from gatework.tasks.forecasting.models.registry import BASELINES, NAIVE, create_model
from gatework.tasks.forecasting.pipeline import ForecasterPipeline, build_fit_result
from gatework.tasks.forecasting.splits import TEST, VALIDATION, RollingOriginSplit

logger = logging.getLogger("gatework")

_MAX_PANEL_STEPS, _MIN_KEPT_HORIZONS = 16_000_000, 10


def train_forecaster(
    context: FitContext[ForecasterConfig], dataset: ForecastInput
) -> FitResult[ForecasterPipeline, ForecasterMetrics]:
    dataset = _limit_history(dataset)
    reserve_fixed_time(context.time_budget, dataset)
    config, history, future_names = context.config, dataset.history, list(dataset.future)

    # Preprocess. The backtest's encoder is fitted on the training parts only.
    encoder = CovariateEncoder.fit(history, future_names, history.lengths)
    encoder.check_markers(history, dataset.future)
    split = RollingOriginSplit.from_series(history, config.horizon, config.backtest_windows)
    backtest_encoder = CovariateEncoder.fit(history, future_names, split.get_starts(VALIDATION))
    panel = backtest_encoder.transform(history, config.horizon, dataset.future)
    before_test, test_origins = split.truncate_before(panel, TEST), split.get_origins(panel, TEST)
    profile = infer_profile(history, before_test, config, backtest_encoder.calendar_feature_count)

    if test_origins and split.get_origins(before_test, VALIDATION):
        # Backtest.
        backtest = ValidationBacktest(context, profile, panel, split)
        sample = model_selection.sample_for_screening(backtest)
        screening = ValidationBacktest(context, profile, panel, split, sample) if sample else None
        results = model_selection.backtest_candidates(backtest, screening)
        # Select and calibrate on the validation windows, then score on the test windows.
        weights, validations = model_selection.select_models(results, backtest)
        members = [results[name].model for name in weights]
        combiner = calibrate_combiner(weights, validations, config.horizon, config.point)
        test_windows = InferenceWindows(panel, test_origins, backtest.data.spec)
        evaluation = evaluate_on_test_set(results, combiner, validations, backtest, test_windows)
        unselected = [r.model for name, r in results.items() if r.validation and name not in weights]
        summaries = {model.name: model.summarize_fits(backtest.data) for model in unselected}
        del backtest, screening, results, validations, test_windows  # frees memory for the refit
    else:
        members = [model for model in map(create_model, [*config.models, NAIVE]) if not model.is_network][:1]
        name, summaries = members[0].name, {}
        combiner = calibrate_combiner({name: [1.0] * len(GROUPS)}, {}, config.horizon, config.point)
        verdict = f"There is too little history to test any model, so this is {name}, untested."
        score = make_empty_score(name, "Not tested: the history is too short.", weight=1.0)
        evaluation = BacktestEvaluation(name, verdict, [score])

    # Refit on all the data. The grid horizon also counts the holidays ahead.
    del panel, before_test
    panel = encoder.transform(history, dataset.grid_horizon, dataset.future)
    if not profile.seasons:  # The test part can complete the evidence for a season.
        profile = infer_profile(history, panel, config, encoder.calendar_feature_count)
    profile = profile._replace(
        future_covariate_count=panel[0].future_features.shape[1] - encoder.calendar_feature_count
    )
    members.sort(key=lambda model: model.is_network)
    data = _refit_models(context, profile, members, panel, dataset.grid_horizon)
    factors = np.pad(combiner.factors, [(0, 0), (0, 0), (0, dataset.grid_horizon - config.horizon)], "edge")
    by_name = {model.name: model for model in members}
    ensemble = ForecastEnsemble(data.spec, by_name, replace(combiner, factors=factors), history.ids)
    summaries |= {model.name: model.summarize_fits(data) for model in members}

    targets, points = evaluation.targets, evaluation.points
    errors = {name: targets.compute_scaled_errors(points[name]) for name in points} if targets else {}
    metrics = ForecasterMetrics(
        verdict=evaluation.verdict,
        chosen=evaluation.chosen,
        scores=evaluation.scores,
        protocol=split.describe() if targets else "The history is too short for a holdout.",
        horizon=config.horizon,
        series=len(history),
        seasons=list(profile.seasons),
        error_by_horizon={name: compute_nanmean(errors[name], 0).tolist() for name in errors},
        learning=evaluation.learning,
        reach=evaluation.gradient_norms,
        arima=_label_summaries(summaries, history.ids),
        notes=[
            *_describe_ensemble(members, data, history),
            *_describe_data(history, split, evaluation, data, panel),
        ],
    )
    return build_fit_result(config, dataset, encoder, ensemble, evaluation, metrics, panel)


def _limit_history(dataset: ForecastInput) -> ForecastInput:
    """Keep the last steps of each series of a very large panel, which bounds the memory."""
    history, ends = dataset.history, dataset.history.offsets[1:]
    step_count = max(_MAX_PANEL_STEPS // len(history), _MIN_KEPT_HORIZONS * dataset.grid_horizon)
    if len(history.values) <= _MAX_PANEL_STEPS or history.lengths.max() <= step_count:
        return dataset
    logger.info("The panel is large, so models see the last %d steps of each series.", step_count)
    present = np.flatnonzero(~np.isnan(history.values))
    last_values = present[present.searchsorted(ends) - 1]
    begins = np.maximum(history.offsets[:-1], last_values + 1 - step_count)
    return replace(dataset, history=history.slice_series(begins, ends))


def _refit_models(
    context: FitContext[ForecasterConfig],
    profile: DatasetProfile,
    models: Sequence[ForecastModel],
    panel: Sequence[PreparedSeries],
    horizon: int,
) -> TrainingData:
    panel = list(map(adjust_level_shifts, panel))
    spec = hyperparameters.infer_window_spec(panel, horizon, profile, context.config.window)
    data = TrainingData(context, profile, spec, "refit", panel, dict(enumerate(panel)), seed_offsets=count(1))
    if not any(map(has_timed_out, models)):
        network_count = sum(model.is_network for model in models)
        data = replace(data, seed_count=hyperparameters.get_seed_count(network_count, data.value_count))
    context.time_budget.planned_cost = sum(model.estimate_seconds(data) for model in models)
    for model in models:
        fit_within_budget(model, data)
    return data


def _label_summaries(summaries: Mapping[str, Mapping[int, Any]], ids: Sequence[str]) -> dict[str, Any]:
    names = [name for name in summaries if summaries[name]]
    return {
        ids[i] + f" ({name})" * (len(names) > 1): summaries[name][i]
        for name in names
        for i in summaries[name]
    }


def _describe_ensemble(
    members: Sequence[ForecastModel], data: TrainingData, history: SeriesSet
) -> Iterator[str]:
    for model in members:
        if failures := model.list_failures():
            fallback = "the rest of the blend" if len(members) > 1 else "the last value"
            yield (
                f"On all the data, {model.name} failed on {len(failures)} of {len(history)} series, "
                f"where {fallback} is used. {mode(failures)}"
            )
    candidates, members = (
        data.context.config.candidates,
        [m for m in members if not m.is_specialist] or members,
    )
    if not any(model.name in candidates for model in members):
        yield f"None of the requested models ({', '.join(candidates)}) could run: {NAIVE} is used."
    if history.covariates and all(model.name in BASELINES for model in members):
        yield "The delivered forecast does not use the covariates."
    elif history.covariates and not any(model.is_global for model in members):
        yield "The delivered forecast uses only covariates that are known ahead."


def _describe_data(
    history: SeriesSet,
    split: RollingOriginSplit,
    evaluation: BacktestEvaluation,
    data: TrainingData,
    panel: Sequence[PreparedSeries],
) -> Iterator[str]:
    """`panel` is `data.panel` before its level shifts were adjusted."""
    if evaluation.targets and split.part_size < split.horizon:
        yield f"The history is short, so only {split.part_size} of the {split.horizon} steps were tested."
    if evaluation.targets and (untested_count := len(history) - len(evaluation.targets.origins)):
        yield f"{untested_count} of {len(history)} series are too short, or end too early, to be tested."
    outliers = (np.isnan(s.adjusted) & ~np.isnan(s.values) & (s.factor[: len(s)] > 0) for s in panel)
    if outlier_count := sum(map(np.count_nonzero, outliers)):
        yield f"Outliers, far outside all earlier values, are scored but not trained on: {outlier_count}."
    pairs = zip(panel, data.panel, strict=True)
    if shifted_count := sum(
        a is not b and not np.array_equal(a.adjusted, b.adjusted, equal_nan=True) for a, b in pairs
    ):
        yield (
            f"{shifted_count} of {len(history)} series have a level shift, far larger than any other change. "
            "Models see the history moved to the new level, or a gap where the shift was temporary."
        )
