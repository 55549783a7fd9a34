"""Scores the candidates on the test windows, and states only the conclusion that those support."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NotRequired, TypedDict

import numpy as np

from gatework.metrics.significance import describe_interval
from gatework.preprocessing.timeseries.combination import Combiner, average_forecasts
from gatework.preprocessing.timeseries.constraints import GROUPS
from gatework.preprocessing.timeseries.distribution import ForecastDistribution
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.tasks.base import Metrics
from gatework.tasks.forecasting.backtest import CandidateResult, ValidationBacktest
from gatework.tasks.forecasting.calibration import Validation, calibrate_combiner
from gatework.tasks.forecasting.config import ENSEMBLE_NAME
from gatework.tasks.forecasting.metrics import BacktestTargets, ForecastScore, make_empty_score
from gatework.tasks.forecasting.models.registry import BASELINES, NAIVE

# A gain is claimed only if its whole interval exceeds this. One that a drift explains needs more.
_MIN_SKILL, _MIN_DRIFT_SKILL = 0.01, 0.15


class LearningCurve(TypedDict):
    steps: list[int]
    training: list[float]
    validation: list[float]


class CovariateEffect(TypedDict):
    covariate: str
    reference: str
    alternative: str
    change: float  # of the total forecast, in percent


class ForecasterMetrics(Metrics):
    """`scores` has a `ForecastScore` for each model, best first."""

    chosen: str  # the selected model's name, or "blend"
    protocol: str  # describes the split
    horizon: int
    series: int
    seasons: list[int]
    error_by_horizon: dict[str, list[float]]  # each model's scaled absolute error at each lead
    learning: dict[str, LearningCurve]
    reach: dict[str, dict[str, list[float]]]  # from `ForecastModel.compute_gradient_norms`
    arima: dict[str, dict[str, Any]]  # from `ForecastModel.summarize_fits`, by series id
    notes: list[str]
    point: NotRequired[str]  # "median", "mean" or "mixed"
    covariate_effects: NotRequired[list[CovariateEffect]]


@dataclass(frozen=True)
class BacktestEvaluation:
    """`points` has each model's forecasts of `targets`, which is None if the history is too short to test."""

    chosen: str
    verdict: str
    scores: list[ForecastScore]
    targets: BacktestTargets | None = None
    points: dict[str, np.ndarray] = field(default_factory=dict)
    learning: dict[str, LearningCurve] = field(default_factory=dict)
    gradient_norms: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    bounds: dict[str, np.ndarray] = field(default_factory=dict)  # (4, rows, horizon) for each model
    distribution: ForecastDistribution | None = None  # of the chosen model


def evaluate_on_test_set(
    results: Mapping[str, CandidateResult],
    combiner: Combiner,
    validations: Mapping[int, Validation],
    backtest: ValidationBacktest,
    windows: InferenceWindows,
) -> BacktestEvaluation:
    """Score every fitted candidate, and the ensemble of `combiner`. The scores affect no selection."""
    targets = BacktestTargets.from_windows(windows, windows.horizon)
    on_validation = {name: result.validation for name, result in results.items() if result.validation}
    on_test, seconds, learning, gradient_norms = {}, {}, {}, {}
    for name in on_validation:
        model, start_time = results[name].model, perf_counter()
        on_test[name] = model.predict(windows)
        seconds[name] = results[name].seconds + perf_counter() - start_time
        if history := model.training_history:
            epochs = [(epoch.step, epoch.loss, epoch.validation_loss) for epoch in history.epochs]
            steps, losses, validation_losses = map(list, zip(*epochs, strict=True))
            learning[name] = LearningCurve(steps=steps, training=losses, validation=validation_losses)
        if norms := model.compute_gradient_norms(backtest.windows):
            gradient_norms[name] = norms

    # A member's weight is its mean over the test windows.
    weights = {
        name: np.take(by_group, targets.constraints.group).mean()
        for name, by_group in combiner.weights.items()
    }
    members = [name for name in weights if weights[name] and name in on_test] or [NAIVE]
    chosen, scores, points, bounds = ENSEMBLE_NAME if len(members) > 1 else members[0], [], {}, {}
    for name in [*(name for name in on_test if name != chosen), chosen]:
        group, constraints, own = members, targets.constraints, combiner
        if name != chosen:
            group = [name]
            # A baseline is scored on its own values, which a calibrated mean would move.
            point_kind = None if name in BASELINES else combiner.point
            own = calibrate_combiner({name: [1.0] * len(GROUPS)}, validations, windows.horizon, point_kind)
            if name in BASELINES:
                constraints = replace(constraints, is_closed=np.zeros_like(constraints.is_closed))
        distribution = own.combine({member: on_test[member] for member in group}, constraints)
        points[name], bounds[name] = distribution.point, distribution.get_bounds()
        score = targets.compute_score(name, distribution.point, distribution)
        score["seconds"] = sum(seconds[member] for member in group)
        validated = {member: own.weights[member] for member in own.weights if member in on_validation}
        validation, _ = average_forecasts(on_validation, validated, backtest.targets.constraints)
        score["validation"] = backtest.targets.compute_loss(*validation)
        score["weight"] = 1.0 if name == chosen else float(weights.get(name, 0))
        score["note"] = (
            results[name].note if name in results else f"The weighted mean of {', '.join(members)}."
        )
        scores.append(score)
    ranked = [score["model"] for score in sorted(scores, key=lambda score: score["validation"])]
    networks = [name for name in ranked if name in results and results[name].model.is_network]
    verdict = format_verdict(
        members, points[chosen], {name: points[name] for name in on_test}, networks, targets
    )
    scores.sort(key=lambda score: (-np.nan_to_num(score["skill"]), score["mae"]))
    scores += [make_empty_score(name, result.note) for name, result in results.items() if name not in on_test]
    return BacktestEvaluation(
        chosen, verdict, scores, targets, points, learning, gradient_norms, bounds, distribution
    )


def format_verdict(
    members: Sequence[str],
    ensemble_point: np.ndarray,
    points: Mapping[str, np.ndarray],
    networks: Sequence[str],
    targets: BacktestTargets,
) -> str:
    """`points` has each model's test forecasts. `networks` is sorted by validation loss."""
    losses = {name: targets.compute_loss(point) for name, point in points.items()}
    baseline = min((name for name in BASELINES if name in points), key=losses.__getitem__)
    reference, subject = BASELINES[baseline], BASELINES.get(members[0], members[0])
    if len(members) > 1:
        names = (
            f"{len(members)} models" if len(members) > 4 else f"{', '.join(members[:-1])} and {members[-1]}"
        )
        subject = f"the blend of {names}"
    skill, low, high = targets.compute_skill(ensemble_point, points[baseline])
    change = (
        f"{abs(skill):.0%} {'less' if skill >= 0 else 'more'} {'squared ' * targets.use_squared_error}error"
    )
    interval = "(95% interval {:.0%} to {:.0%})".format(*((low, high) if skill >= 0 else (-high, -low)))
    has_winner = any(_is_significant_gain(point, points[baseline], targets) for point in points.values())

    if _is_significant_gain(ensemble_point, points[baseline], targets):
        sentence = f"{subject} beats {reference}, with {change} {interval}"
        if networks:
            best_other = min((name for name in points if name not in networks), key=losses.__getitem__)
            outcome = describe_interval(*targets.compute_skill(points[networks[0]], points[best_other])[1:])
            sentence += f"; the best network in validation, {networks[0]}, "
            sentence += f"{outcome} the best classical model, {best_other}"
    elif list(members) == [baseline] and has_winner:
        sentence = (
            f"{reference} was chosen on the validation windows, but did not stay ahead on the test windows"
        )
    elif list(members) == [baseline] or np.isnan(skill):
        sentence = f"nothing beats {reference} on the test windows"
    elif np.isnan(low):
        sentence = f"too close to call from so few test windows: {subject} has {change} than {reference}"
    elif high < 0:
        sentence = f"{reference} wins: {subject} has {change} {interval}"
    elif has_winner or (skill > _MIN_DRIFT_SKILL / 2 and low <= _MIN_SKILL):
        sentence = f"too close to call: {subject} has {change} than {reference} {interval}"
    else:
        sentence = f"nothing beats {reference} by more than noise or a drift could explain"
        if skill < -_MIN_DRIFT_SKILL:
            sentence += f", and {subject}, which is delivered, has {change} {interval}"
    return (
        f"{sentence}." if sentence.startswith(f"{members[0]} ") else f"{sentence[0].upper()}{sentence[1:]}."
    )


def _is_significant_gain(point: np.ndarray, baseline: np.ndarray, targets: BacktestTargets) -> bool:
    """On a rising series any upward bias gains a little, so a small gain must also beat a constant drift."""
    low = targets.compute_skill(point, baseline)[1]
    if not _MIN_SKILL < low <= _MIN_DRIFT_SKILL:
        return low > _MIN_SKILL
    drift = np.ma.median(np.ma.masked_invalid((targets.actual - baseline) / targets.scale), 0).filled(0)
    return targets.compute_skill(point, baseline + drift * targets.scale)[1] > 0
