"""Token accuracy and span precision, recall and F1, for the network and the most-frequent-tag baseline."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple, TypedDict

import numpy as np
import pandas as pd

from gatework.data.splits import EvaluationSummary
from gatework.data.tabular.table import format_count, format_list
from gatework.metrics import classification
from gatework.metrics.significance import RatioMetric, compare_paired
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.tagger_features import TokenizedSentences
from gatework.tasks.base import Metrics
from gatework.tasks.common.metrics import NetworkMetrics
from gatework.tasks.tagging.dataset import TaggedCorpus
from gatework.tasks.tagging.pipeline import TaggerPipeline, Tags
from gatework.tasks.tagging.scheme import TagScheme

_FREQUENCY_BASELINE, _LINEAR_BASELINE = "most frequent tag", "logistic regression"
_MAX_EXAMPLES, _MAX_EXAMPLE_TOKENS = 15, 80


class TaggerScores(TypedDict, total=False):
    """Span tags have `f1`, `precision` and `recall`. Other tags have `macro_f1`."""

    accuracy: float
    f1: float
    precision: float
    recall: float
    macro_f1: float
    unseen_word_accuracy: float


class ErrorExample(TypedDict):
    sentence: str
    errors: int


class _ErrorAnalysis(TaggerScores, total=False):
    classes: list[classification.ClassMetrics]
    confusion: classification.ConfusionMatrix
    mistakes: list[ErrorExample]


class TaggerComparison(Metrics, _ErrorAnalysis):
    model: str


class TaggerEvaluation(TaggerComparison):
    counts: dict[str, int]
    notes: list[str]


class TaggerMetrics(NetworkMetrics, _ErrorAnalysis):
    evaluation: EvaluationSummary
    tags: list[str]


class Predictions(NamedTuple):
    tags_by_model: dict[str, Tags]  # the network is first
    is_unseen: np.ndarray  # for each token, whether its word is absent from the training data


def compute_predictions(pipeline: TaggerPipeline, sentences: Tags, context: Ragged | None) -> Predictions:
    tokenized = TokenizedSentences.from_sentences(sentences)
    word_indices = pipeline.baseline.words.get_indices(tokenized.token_keys)
    states_by_model = {_FREQUENCY_BASELINE: pipeline.baseline.states[word_indices]}
    if context and pipeline.linear_baseline:
        states_by_model[_LINEAR_BASELINE] = pipeline.linear_baseline.predict_scores(context.values).argmax(1)
    tags_by_model = {"network": pipeline.predict_tags(tokenized, context=context)}
    for name, states in states_by_model.items():
        tags = tokenized.texts.tokens.with_values(pipeline.scheme.tags[states])
        tags_by_model[name] = [tags[row].tolist() for row in range(len(tags))]
    return Predictions(tags_by_model, word_indices < 0)


def compute_primary_metric(y_true: Tags, y_pred: Tags, scheme: TagScheme | None) -> RatioMetric:
    """Return span F1 if `scheme` has spans, and otherwise token accuracy, with one entry per sentence."""
    counts = []
    for true_tags, tags in zip(y_true, y_pred, strict=True):
        if scheme and scheme.notation:
            true_spans, spans = set(scheme.find_spans(true_tags)), set(scheme.find_spans(tags))
            counts.append((2 * len(true_spans & spans), len(true_spans) + len(spans)))
        else:
            counts.append((sum(map(str.__eq__, true_tags, tags)), len(tags)))
    return RatioMetric(*np.array(counts).T)


def evaluate_corpus(
    pipeline: TaggerPipeline, corpus: TaggedCorpus, known_tags: Collection[str]
) -> TaggerEvaluation:
    y_true, groups, notes = pipeline.scheme.convert(corpus.tags), corpus.groups, list(corpus.notes)
    if new_tags := [tag for tag in chain(*y_true) if tag not in known_tags]:
        notes.append(
            f"{format_count(len(new_tags), 'token')} with a tag that is absent from the training data, "
            f"counted as wrong: {format_list(sorted(set(new_tags)))}"
        )
    units = pd.Series(groups.ids if groups and len(set(groups.ids)) > 1 else range(len(y_true))).to_numpy()
    predictions = compute_predictions(pipeline, corpus.sentences, pipeline.encode_context(corpus.sentences))
    comparison = compare_models([predictions], corpus.sentences, y_true, pipeline.scheme, units)
    return {**comparison, "counts": corpus.counts | {"unseen_label": len(new_tags)}, "notes": notes}


def compare_models(
    predictions: Sequence[Predictions], sentences: Tags, y_true: Tags, scheme: TagScheme, units: np.ndarray
) -> TaggerComparison:
    """Pool the `predictions` for consecutive parts of `sentences`, such as folds, and score them.

    `units` has each sentence's independent unit for the confidence interval, such as its document.
    """
    names, by_span = list(predictions[0].tags_by_model), bool(scheme.notation)
    y_preds = [[tags for fold in predictions for tags in fold.tags_by_model[name]] for name in names]
    is_unseen = np.concatenate([fold.is_unseen for fold in predictions])
    codes, labels = pd.factorize(np.array(list(chain(*y_true, *chain(*y_preds))), object), sort=True)
    true_codes, *predicted_codes = codes.reshape(1 + len(names), -1)
    unit_codes, scores, class_metrics, primary_metrics = pd.factorize(units)[0], [], [], []
    for y_pred, model_codes in zip(y_preds, predicted_codes, strict=True):
        metric, is_correct = compute_primary_metric(y_true, y_pred, scheme), true_codes == model_codes
        primary_metrics.append(RatioMetric(*(np.bincount(unit_codes, terms) for terms in metric)))
        row: TaggerScores = {"accuracy": float(is_correct.mean())}
        if by_span:
            classes, precision, recall = _score_spans(y_true, y_pred, scheme)
            row |= {"f1": metric.value, "precision": precision, "recall": recall}
        else:
            classes = classification.compute_class_metrics(list(labels), true_codes, model_codes)
            row["macro_f1"] = float(np.mean([entry["f1"] for entry in classes]))
        row["unseen_word_accuracy"] = float(is_correct[is_unseen].mean()) if is_unseen.any() else np.nan
        scores.append(row)
        class_metrics.append(classes)
    best = max(range(1, len(names)), key=lambda index: primary_metrics[index].value)
    network, baseline = primary_metrics[0], primary_metrics[best]
    description = f"each word's {names[best]}" if best == 1 else f"{names[best]} on the encoder's vectors"
    return {
        "model": "network",
        **scores[0],
        "verdict": f"The network {compare_paired(network, baseline)} {description}: "
        f"{'span F1' if by_span else 'accuracy'} {network.value:.1%} against {baseline.value:.1%}.",
        "scores": [{"model": name, **row} for name, row in zip(names, scores, strict=True)],
        "classes": class_metrics[0],
        "confusion": classification.compute_confusion_matrix(list(labels), true_codes, predicted_codes[0]),
        "mistakes": _select_error_examples(sentences, y_true, y_preds[0]),
    }


def _score_spans(
    y_true: Tags, y_pred: Tags, scheme: TagScheme
) -> tuple[list[classification.ClassMetrics], float, float]:
    """Return the metrics of each span type, and the micro-averaged precision and recall."""
    true = {(row, *span) for row, tags in enumerate(y_true) for span in scheme.find_spans(tags)}
    predicted = {(row, *span) for row, tags in enumerate(y_pred) for span in scheme.find_spans(tags)}
    correct = true & predicted
    counters = [Counter(span[-1] for span in spans) for spans in (correct, true, predicted)]
    types = sorted(counters[1] | counters[2])
    type_counts = ([counter[name] for name in types] for counter in counters)
    classes = classification.compute_f_scores(types, *type_counts)
    return classes, len(correct) / max(len(predicted), 1), len(correct) / max(len(true), 1)


def _select_error_examples(sentences: Tags, y_true: Tags, y_pred: Tags) -> list[ErrorExample]:
    correct_counts, lengths = compute_primary_metric(y_true, y_pred, scheme=None)
    error_counts, examples = lengths - correct_counts, list[ErrorExample]()
    for row in np.argsort(-error_counts, kind="stable")[: min(_MAX_EXAMPLES, np.count_nonzero(error_counts))]:
        tokens = zip(sentences[row], y_true[row], y_pred[row], strict=True)
        texts = [word if true == tag else f"[{word}: {tag}, not {true}]" for word, true, tag in tokens]
        text = " ".join(texts[:_MAX_EXAMPLE_TOKENS]) + " …" * (len(texts) > _MAX_EXAMPLE_TOKENS)
        examples.append({"sentence": text, "errors": int(error_counts[row])})
    return examples
