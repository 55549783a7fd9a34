"""Scores, the verdict and error analysis, on held-out or new examples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import pandas as pd
from scipy.special import log_softmax, softmax

from gatework.data import ReadOptions
from gatework.data.splits import SplitMetrics
from gatework.data.tabular.table import format_count, format_list
from gatework.errors import DataError
from gatework.metrics import classification
from gatework.metrics.formatting import METRIC_FORMATS
from gatework.metrics.significance import RatioMetric, compare_paired
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.tokenization import TokenizedTexts, hash_sequences, to_code_points
from gatework.tasks.base import Metrics
from gatework.tasks.classification.config import MODELS
from gatework.tasks.classification.dataset import ClassifierDataset
from gatework.tasks.classification.examples import Examples
from gatework.tasks.classification.pipeline import ClassifierPipeline, Inputs
from gatework.tasks.classification.target import TargetEncoder, find_labelled
from gatework.tasks.common.metrics import NetworkMetrics
from gatework.tasks.common.warm_start import NOT_EVALUATED_AFTER_UPDATE

# Each model's (rows, outputs) logits and (rows,) predictions: the selected model first, the baseline last.
Outputs = dict[str, tuple[np.ndarray, np.ndarray]]

_MAX_ERRORS, _MAX_SUCCESSES, _MAX_CHARACTERS, _MAX_WORDS = 15, 5, 400, 4
_CALIBRATION_BINS = 10
_ENCODER_COST = 100  # of a token, relative to a model without a pretrained encoder
_PRIMARY_METRICS = {"mae": "mean absolute error", "accuracy": "accuracy", "micro_f1": "micro F1"}
_DISPLAY_NAMES = {"linear": "linear model", "majority": "majority class"}


class ScoreValues(TypedDict, total=False):
    """The last three are for regression. Multi-label data has no `accuracy` or `calibration_error`."""

    micro_f1: float
    exact_match: float
    accuracy: float
    macro_f1: float
    log_loss: float
    calibration_error: float
    mae: float
    rmse: float
    r2: float


class ClassifierEvaluation(Metrics, ScoreValues):
    """The scores of the selected `model`. Those of every model are in `scores`."""

    model: str
    counts: dict[str, int]
    notes: list[str]
    classes: NotRequired[list[classification.ClassMetrics]]
    confusion: NotRequired[classification.ConfusionMatrix]
    thresholds: NotRequired[dict[str, float]]  # the probability above which each label is predicted


class ClassifierMetrics(ClassifierEvaluation, NetworkMetrics, SplitMetrics):
    shares: dict[str, float]  # each model's fraction of the blend
    mistakes: NotRequired[list[dict[str, Any]]]
    successes: NotRequired[list[dict[str, Any]]]


def _predict_outputs(
    pipeline: ClassifierPipeline, inputs: Any, name: str, reference: TargetEncoder
) -> Outputs:
    """`name` is the key of the selected model. `reference` defines the baseline and the regression scale."""
    logits = pipeline.predict_logits_by_model(inputs, pipeline.logit_weights)
    logits = {name: logits[pipeline.selected_model]} | {model: logits[model] for model in MODELS}
    outputs = {model: (values, pipeline.target.decode(values)) for model, values in logits.items()}
    prior, row_count = reference.prior_logits, len(logits[name])
    if reference.labels:
        priors = np.tile(prior, (row_count, 1))
        unweighted = replace(reference, class_weights=[1.0] * len(prior), requires_label=True)
        return outputs | {"majority": (priors, unweighted.decode(priors))}
    outputs["mean"] = prior, np.full(row_count, reference.mean)
    return {model: (reference.standardize(y_pred)[:, None], y_pred) for model, (_, y_pred) in outputs.items()}


def _concatenate_outputs(chunks: Sequence[Outputs], mask: np.ndarray) -> Outputs:
    def concatenate(model: str, index: int) -> np.ndarray:
        return np.concatenate([chunk[model][index] for chunk in chunks])[mask]

    return {model: (concatenate(model, 0), concatenate(model, 1)) for model in chunks[0]}


def _compute_scores(target: TargetEncoder, logits: np.ndarray, y_pred: Any, y_true: Any) -> ScoreValues:
    if not target.labels:
        errors = logits[:, 0] - y_true
        mse = np.square(errors).mean()
        return {
            "mae": float(np.abs(errors).mean() * target.std),
            "rmse": float(np.sqrt(mse) * target.std),
            "r2": float(1 - mse / y_true.var()) if y_true.var() else np.nan,
        }
    y_true, log_probabilities = y_true.astype(int), log_softmax(logits, axis=1)
    is_seen, is_correct = y_true < len(target.labels), y_pred == y_true
    confidence = np.exp(log_probabilities[np.arange(len(y_true)), y_pred])
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    class_count = max(len(target.labels), y_true.max() + 1)
    classes = classification.compute_class_metrics([""] * class_count, y_true, y_pred)
    return {
        "accuracy": float(is_correct.mean()),
        "macro_f1": float(np.mean([record["f1"] for record in classes])),
        "log_loss": float(-log_probabilities[is_seen, y_true[is_seen]].mean()) if is_seen.any() else np.nan,
        "calibration_error": float(np.abs(np.bincount(bins, is_correct - confidence)).sum() / len(y_true)),
    }


def _compare_models(
    target: TargetEncoder, outputs: Outputs, y_true: np.ndarray, groups: np.ndarray, unseen_labels: list[str]
) -> dict[str, Any]:
    """Rows with equal `groups` are one independent unit in the significance tests."""
    groups, scores, primary_metrics = pd.factorize(groups)[0], list[dict[str, Any]](), {}
    if target.multi_label:
        return _compare_label_sets(target, outputs, y_true > 0, groups, unseen_labels)
    for model, (logits, y_pred) in outputs.items():
        scores.append({"model": model, **_compute_scores(target, logits, y_pred, y_true)})
        row_scores = y_pred == y_true if target.labels else -np.abs(logits[:, 0] - y_true)
        primary_metrics[model] = RatioMetric(np.bincount(groups, row_scores), np.bincount(groups))
    result = scores[0] | {"verdict": _format_verdict(scores, primary_metrics), "scores": scores}
    if target.labels:
        arguments = [*target.labels, *unseen_labels], y_true.astype(int), outputs[scores[0]["model"]][1]
        result["classes"] = classification.compute_class_metrics(*arguments)
        result["confusion"] = classification.compute_confusion_matrix(*arguments)
    return result


def _compare_label_sets(
    target: TargetEncoder, outputs: Outputs, y_true: np.ndarray, groups: np.ndarray, unseen_labels: list[str]
) -> dict[str, Any]:
    labels, scores, micro_f1, records = [*target.labels, *unseen_labels], [], {}, []
    for model, (logits, known) in outputs.items():
        y_pred = np.pad(known, [(0, 0), (0, len(unseen_labels))])
        matrices = y_true & y_pred, y_true, y_pred
        correct, true, predicted = (np.bincount(groups, matrix.sum(axis=1)) for matrix in matrices)
        micro_f1[model] = RatioMetric(2 * correct, true + predicted)
        records.append(classification.compute_f_scores(labels, *(m.sum(axis=0) for m in matrices)))
        losses = np.logaddexp(0, logits) - logits * y_true[:, : len(target.labels)]
        values = {
            "micro_f1": micro_f1[model].value,
            "macro_f1": sum(record["f1"] for record in records[-1]) / max(len(records[-1]), 1),
            "exact_match": float((y_true == y_pred).all(axis=1).mean()),
            "log_loss": float(losses.mean()),
        }
        scores.append({"model": model, **values})
    result = {"verdict": _format_verdict(scores, micro_f1), "scores": scores, "classes": records[0]}
    return scores[0] | result | {"thresholds": target.get_thresholds()}


def _format_verdict(scores: list[dict[str, Any]], metrics: Mapping[str, RatioMetric]) -> str:
    key, (selected, *_, baseline) = next(key for key in _PRIMARY_METRICS if key in scores[0]), metrics
    values = {score["model"]: format(score[key], METRIC_FORMATS[key][1]) for score in scores}
    reference = "network" if selected == "linear" else "linear"
    if compare_paired(metrics[selected], metrics[baseline]) != "beats":
        reference = baseline
    selected_name, reference_name = (_DISPLAY_NAMES.get(model, model) for model in (selected, reference))
    verdict = (
        f"The {selected_name} {compare_paired(metrics[selected], metrics[reference])} the {reference_name}: "
        f"{_PRIMARY_METRICS[key]} {values[selected]} against {values[reference]}."
    )
    if selected == "blend" and reference == "linear":
        comparison = compare_paired(metrics["network"], metrics["linear"])
        verdict += f" The network alone, at {values['network']}, {comparison} the linear model."
    return verdict


def evaluate_examples(
    pipeline: ClassifierPipeline, chunks: Iterable[Examples], options: ReadOptions
) -> ClassifierEvaluation:
    target, per_step, unseen_labels = pipeline.target, pipeline.input_spec.per_step, list[str]()
    targets, chunk_outputs, groups = [], [], []
    for examples in chunks:
        targets.append(target.encode(examples, options, per_step, unseen_labels))
        chunk_outputs.append(_predict_outputs(pipeline, examples.inputs, pipeline.selected_model, target))
        lengths = examples.inputs.lengths if per_step and isinstance(examples.inputs, Ragged) else 1
        units = examples.names if examples.groups is None else examples.groups.tolist()
        groups.append(np.repeat(hash_sequences(to_code_points(units)), lengths))
    y_true = target.concatenate(targets)
    if not (is_labelled := find_labelled(y_true)).any():
        raise DataError("No row has a label, so there is nothing to score.")
    y_true, unlabelled_count = y_true[is_labelled], int((~is_labelled).sum())
    label_count = len(target.labels)
    is_unseen = y_true[:, label_count:].any(axis=1) if target.multi_label else y_true >= label_count
    unseen_count = int(is_unseen.sum()) if unseen_labels else 0
    notes = [f"{format_count(unlabelled_count, 'row')} with no label, left out"] if unlabelled_count else []
    if unseen_labels:
        rows = format_count(unseen_count, "row")
        notes.append(f"{rows} with a label new to the model, counted as wrong: {format_list(unseen_labels)}")
    outputs = _concatenate_outputs(chunk_outputs, is_labelled)
    result = _compare_models(target, outputs, y_true, np.concatenate(groups)[is_labelled], unseen_labels)
    counts = {"scored": len(y_true), "unlabelled": unlabelled_count, "unseen_label": unseen_count}
    return cast(ClassifierEvaluation, result | {"counts": counts, "notes": notes})


def evaluate_test_rows(
    pipelines: Sequence[ClassifierPipeline], selected: str, dataset: ClassifierDataset, target: TargetEncoder
) -> dict[str, Any]:
    """Return the scores and examples of metrics.json. `pipelines` has one per split of `dataset.plan`."""
    plan = dataset.plan
    if not len(test_rows := plan.test_rows):
        verdict = NOT_EVALUATED_AFTER_UPDATE if dataset.initial else classification.NOT_EVALUATED_MESSAGE
        return {"model": selected, "verdict": verdict, "scores": []}
    test, labels = dataset.rows.take(test_rows), [*target.labels, *dataset.unseen_labels]
    is_labelled, y_true = test.is_labelled, test.get_y_true(target)
    input_ids, steps = test.targets.get_row_ids()[is_labelled], test.targets.get_step_indices()[is_labelled]
    folds = np.repeat(np.arange(len(pipelines)), [len(split.test) for split in plan.splits])
    fold_outputs = [
        _predict_outputs(pipeline, dataset.rows.inputs.take(split.test), selected, target)
        for pipeline, split in zip(pipelines, plan.splits, strict=True)
    ]
    outputs = _concatenate_outputs(fold_outputs, is_labelled)
    logits, y_pred = outputs[selected]

    def describe_row(row: int) -> dict[str, Any]:
        name = dataset.names[test_rows[input_ids[row]]]
        name += f", step {steps[row] + 1}" if dataset.input_spec.per_step else ""
        name = name.encode(errors="replace").decode()  # a lone surrogate cannot be saved
        record: dict[str, Any] = {"input": name[:_MAX_CHARACTERS] + "…" * (len(name) > _MAX_CHARACTERS)}
        if target.multi_label:
            for key, indicators in (("truth", y_true[row]), ("prediction", y_pred[row])):
                record[key] = ", ".join(labels[index] for index in np.flatnonzero(indicators))
            return record
        if target.labels:
            record |= {"truth": labels[int(y_true[row])], "prediction": labels[y_pred[row]]}
            record["probability"] = float(softmax(logits[row])[y_pred[row]])
        else:
            record |= {
                "truth": float(test.targets.values[is_labelled][row]),
                "prediction": float(y_pred[row]),
            }
        if dataset.input_spec.is_text:
            pipeline, text = pipelines[folds[input_ids[row]]], test.inputs.take(input_ids[[row]])
            effects = sorted(compute_word_effects(pipeline, text, 100_000), key=lambda pair: -pair[1])
            record["for"] = [pair for pair in effects[:_MAX_WORDS] if pair[1] > 0]
            record["against"] = [pair for pair in effects[::-1][:_MAX_WORDS] if pair[1] < 0]
        return record

    def describe_distinct(rows: np.ndarray, keys: np.ndarray, count: int) -> list[dict[str, Any]]:
        return list(map(describe_row, rows[~pd.Index(keys[rows]).duplicated()][:count]))

    if target.multi_label:
        y_pred = np.pad(y_pred, [(0, 0), (0, len(dataset.unseen_labels))])
        losses = (np.logaddexp(0, logits) - logits * y_true[:, : target.output_size]).sum(axis=1)
    elif target.labels:
        true_entries = np.arange(len(y_true)), np.minimum(y_true, target.output_size - 1).astype(int)
        losses = np.where(y_true < target.output_size, -log_softmax(logits, axis=1)[true_entries], np.inf)
    else:
        losses = np.abs(logits[:, 0] - y_true)
    order = np.argsort(-losses, kind="stable")
    is_error = (y_pred != y_true if target.labels else losses > 0).reshape(len(order), -1).any(axis=1)[order]
    target_keys = y_true.argmax(axis=1) if target.multi_label else y_true
    units = plan.units[test_rows][input_ids]
    return _compare_models(target, outputs, y_true, units, dataset.unseen_labels) | {
        "mistakes": describe_distinct(order[is_error], test.hash_inputs()[input_ids], _MAX_ERRORS),
        "successes": describe_distinct(order[~is_error][::-1], target_keys, _MAX_SUCCESSES),
    }


def compute_word_effects(
    pipeline: ClassifierPipeline, text: TokenizedTexts, token_budget: int = 2_000_000
) -> list[tuple[str, float]]:
    """Ablate each distinct word of one text, and return the drop in the prediction's log-odds or value.

    Words are ablated in order of appearance, until `token_budget` tokens have been scored.
    """
    word_ids, tokens = np.unique(text.tokens.values, return_inverse=True)
    text = TokenizedTexts(text.tokens.with_values(tokens), text.words.take(word_ids), text.keys[word_ids])
    token_budget //= _ENCODER_COST if pipeline.pretrained else 1
    words = pd.unique(tokens)[: max(token_budget // max(len(tokens), 1), 1)]
    mask = tokens != np.r_[-1, words][:, None]  # row 0 is the whole text
    variants = Ragged.from_lengths(np.broadcast_to(tokens, mask.shape)[mask], mask.sum(axis=1))
    inputs: Inputs = replace(text, tokens=variants)
    if pipeline.pretrained:  # contextual vectors change with every ablation
        inputs = [" ".join(map(text.get_word, variants[row])) for row in range(len(variants))]
    logits = pipeline.predict_logits(inputs).astype(np.float64)
    values = pipeline.target.decode(logits)
    if pipeline.target.multi_label:
        values = logits[:, logits[0].argmax()]
    elif pipeline.target.labels:
        values = logits[:, values[0]] - np.logaddexp.reduce(np.delete(logits, values[0], axis=1), axis=1)
    return list(zip(map(text.get_word, words), (values[0] - values[1:]).tolist(), strict=True))
