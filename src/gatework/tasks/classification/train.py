"""Fits and calibrates both models on each split, scores them, and refits them on all rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median_low
from typing import cast

import numpy as np

from gatework.errors import SettingError
from gatework.metrics.formatting import qualify_verdict
from gatework.tasks.base import FitResult
from gatework.tasks.classification import calibration
from gatework.tasks.classification.calibration import average_weights
from gatework.tasks.classification.config import MODELS, ClassifierConfig
from gatework.tasks.classification.dataset import ClassifierDataset, LabelledRows
from gatework.tasks.classification.encoders import EmbeddedTexts
from gatework.tasks.classification.evaluation import ClassifierMetrics, evaluate_test_rows
from gatework.tasks.classification.fitting import PipelineFitter
from gatework.tasks.classification.pipeline import ClassifierPipeline
from gatework.tasks.common.encoder import PretrainedTextEncoder
from gatework.tasks.common.metrics import summarize_history
from gatework.tasks.common.train import (
    NetworkTrainer,
    get_refit_hyperparameters,
    select_refit_hyperparameters,
)
from gatework.tasks.context import FitContext

_MAX_FEW_SHOT_ROWS_PER_CLASS = 20

# Uncalibrated logits by term, and the labels, of held-out rows.
_Predictions = tuple[dict[str, np.ndarray], np.ndarray]


def train_classifier(
    context: FitContext[ClassifierConfig], dataset: ClassifierDataset
) -> FitResult[ClassifierPipeline, ClassifierMetrics]:
    config, plan, fitter = context.config, dataset.plan, _build_fitter(context, dataset)
    dataset, initial, folds = fitter.dataset, dataset.initial, []
    # Folds with no validation rows are tuned on each other's test rows, in which no epoch or C is selected.
    is_pooled = plan.method == "cross_validation" and not any(len(s.validation) for s in plan.splits)
    for split in fitter.trainer.iterate_splits(plan):
        validation = dataset.get_rows(split.validation)
        label_count = validation.is_labelled.sum()
        pipeline, history, refit, linear_c = fitter.fit(
            split.training, validation if label_count and not initial else None, is_single_member=is_pooled
        )
        # With few validation rows, the best epoch is uncertain.
        refit = get_refit_hyperparameters(refit, history, 10 / max(label_count, 1))
        held_out = _predict_held_out(pipeline, dataset.get_rows(split.test) if is_pooled else validation)
        folds.append((pipeline, held_out, history, linear_c, refit))
    pipelines, predictions, histories, c_values, refit_candidates = zip(*folds, strict=True)
    if is_pooled:
        predictions = tuple(_pool_predictions(predictions, fold) for fold in range(len(folds)))
    row_limit = _MAX_FEW_SHOT_ROWS_PER_CLASS * len(dataset.target.labels)
    is_few_shot = bool(fitter.pretrained) and len(dataset.names) <= row_limit
    calibrated = (
        _calibrate_pipeline(*pair, config, initial, is_few_shot)
        for pair in zip(pipelines, predictions, strict=True)
    )
    pipelines, fold_fractions = zip(*calibrated, strict=True)

    # Average over the folds, so that no selection depends on a fold's test predictions.
    fractions = average_weights(fold_fractions)
    selected = average_weights([fold.logit_weights[fold.selected_model] for fold in pipelines])
    logit_weights = {_get_model_name(fractions): selected}
    logit_weights |= {
        name: average_weights([fold.logit_weights[name] for fold in pipelines]) for name in MODELS
    }
    pipeline = pipelines[0]
    # A fold's majority class tends to be a minority of its test rows, which would understate the baseline.
    is_cross_validated = plan.method == "cross_validation"
    baseline_target = dataset.fit_target(dataset.rows, config) if is_cross_validated else pipeline.target
    metrics = evaluate_test_rows(pipelines, _get_model_name(fractions), dataset, baseline_target)
    metrics |= dataset.metrics
    if plan.needs_refit:
        refit = select_refit_hyperparameters(refit_candidates)
        # Updating the scored network with the held-out rows is as accurate as training again.
        scored = (pipeline, plan.splits[0].training) if plan.method == "holdout" else None
        pipeline, *_ = fitter.fit(None, None, refit, median_low(c_values), scored=scored)
    if pipeline.target.multi_label:
        odds = np.exp(np.mean([np.log(fold.target.class_weights) for fold in pipelines], axis=0))
        pipeline = replace(pipeline, target=replace(pipeline.target, class_weights=odds.tolist()))
        metrics["thresholds"] = pipeline.target.get_thresholds()
    metrics |= {
        "shares": fractions,
        "verdict": qualify_verdict(metrics),
        "network": str(pipeline.network.hyperparameters),
        "learning": summarize_history(histories[0], "loss"),
    }
    if pretrained := fitter.pretrained:
        metrics["notes"] = [*metrics["notes"], f"encoder: {pretrained.name}, revision {pretrained.revision}"]
    return FitResult(replace(pipeline, logit_weights=logit_weights), cast(ClassifierMetrics, metrics))


def _build_fitter(context: FitContext[ClassifierConfig], dataset: ClassifierDataset) -> PipelineFitter:
    """Load the word vectors and the pretrained encoder, and encode every text once."""
    config, trainer, texts = context.config, NetworkTrainer(context), dataset.rows.inputs
    for name in ("vectors", "encoder"):
        if getattr(config, name) is not None and not dataset.input_spec.is_text:
            raise SettingError(f"`{name}` is for texts, but these inputs are numeric sequences.")
    vectors, pretrained = None, dataset.initial.pretrained if dataset.initial else None
    if config.vectors is not None:
        vectors = trainer.read_vectors(set(map(texts.get_word, range(len(texts.words)))))
    if config.encoder is not None and not pretrained:
        pretrained = PretrainedTextEncoder.from_pretrained(config.encoder, context.device)
        context.checkpoints.check_fingerprint("the model of `encoder`", pretrained.revision, "encoder")
    if pretrained:
        vectors_by_text = pretrained.encode_texts(dataset.names, context.progress_callback)
        rows = replace(dataset.rows, inputs=EmbeddedTexts.attach(texts, vectors_by_text))
        dataset = replace(dataset, rows=rows, refit_rows=rows)
    return PipelineFitter(trainer, config, dataset, vectors, pretrained, dataset.initial)


def _predict_held_out(pipeline: ClassifierPipeline, rows: LabelledRows) -> _Predictions:
    y_true = rows.get_y_true(pipeline.target)
    shape = len(y_true), pipeline.target.output_size
    logits = {name: np.broadcast_to(row, shape) for name, row in pipeline.target.constant_logits.items()}
    if not len(rows.inputs):
        return logits | dict.fromkeys(MODELS, np.empty(shape)), y_true
    raw = pipeline.predict_raw_logits(rows.inputs, MODELS)
    return logits | {name: raw[name][rows.is_labelled] for name in MODELS}, y_true


def _pool_predictions(folds: Sequence[_Predictions], excluded_fold: int) -> _Predictions:
    is_kept = np.repeat(np.arange(len(folds)), [len(y_true) for _, y_true in folds]) != excluded_fold
    logits = {name: np.concatenate([fold[name] for fold, _ in folds])[is_kept] for name in folds[0][0]}
    return logits, np.concatenate([y_true for _, y_true in folds])[is_kept]


def _calibrate_pipeline(
    pipeline: ClassifierPipeline,
    held_out: _Predictions,
    config: ClassifierConfig,
    initial: ClassifierPipeline | None,
    is_few_shot: bool,
) -> tuple[ClassifierPipeline, dict[str, float]]:
    """Return the calibrated pipeline, and each model's fraction of the blend."""
    target, (logits, y_true) = pipeline.target, held_out
    if initial:  # its weights were fitted on more rows than an update can hold out
        calibrations = {name: initial.logit_weights[name] for name in MODELS}
        weights = initial.logit_weights[
            initial.selected_model if len(config.models) > 1 else config.models[0]
        ]
        sizes = {
            name: weights[name] / (calibrations[name][name] or 1) or 1e-9
            for name in MODELS
            if name in weights
        }
        fractions = {name: size / sum(sizes.values()) for name, size in sizes.items()}
    else:
        calibrations = {name: calibration.calibrate_model(name, logits, y_true)[0] for name in MODELS}
        weights, fractions = calibration.blend_models(
            {name: calibrations[name] for name in config.models}, logits, y_true, is_few_shot
        )
    if target.multi_label:
        if initial:
            multiplier = float(np.average(initial.target.class_weights, weights=initial.target.class_priors))
        else:
            scores = calibration.combine_logits(weights, logits) + np.log(target.class_weights)
            multiplier = calibration.select_odds_multiplier(scores, y_true)
        target = replace(target, class_weights=np.multiply(target.class_weights, multiplier).tolist())
    logit_weights = {_get_model_name(fractions): weights} | calibrations
    return replace(pipeline, target=target, logit_weights=logit_weights), fractions


def _get_model_name(fractions: Mapping[str, float]) -> str:
    return "blend" if len(fractions) > 1 else next(iter(fractions))
