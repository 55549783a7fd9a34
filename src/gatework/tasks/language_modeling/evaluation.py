"""Perplexity, and the comparison of the network with the n-gram baseline."""

import math
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd

from gatework.data.text.corpus import Corpus, count_token, detect_mostly_unknown, iter_blocks
from gatework.errors import DataError
from gatework.metrics.significance import compute_margin_of_error, describe_interval
from gatework.preprocessing.text.lm_tokens import UNKNOWN_ID
from gatework.preprocessing.text.tokenization import mix_hash
from gatework.tasks.base import Metrics
from gatework.tasks.common.metrics import EpochRecord
from gatework.tasks.language_modeling.network import iter_token_losses
from gatework.tasks.language_modeling.pipeline import LanguageModelPipeline
from gatework.training import EpochMetrics

# Token losses are autocorrelated, so the t-interval is computed over the means of long segments.
_SEGMENT_COUNT = 20
# Independent natural texts share few n-grams of these sizes.
_OVERLAP_NGRAM_SIZES = {"words": 12, "characters": 60}
_MAX_OVERLAP_FRACTION = 0.15


class Perplexity(TypedDict):
    perplexity: float
    bits_per_character: NotRequired[float]


class TextScores(Perplexity):
    tokens: int
    unknown_share: float


class TextEvaluation(TextScores):
    verdict: NotRequired[str]  # present if most tokens are <unk>


class ModelComparison(Metrics, TextScores):
    notes: list[str]


class CurvePoint(EpochRecord):
    step: int
    items: int
    seconds: float


class LanguageModelMetrics(ModelComparison):
    network: dict[str, Any]
    passes: float
    curve: list[CurvePoint]


def summarize_epoch(epoch: EpochMetrics) -> CurvePoint:
    return {
        "number": epoch.number,
        "step": epoch.step,
        "loss": epoch.loss,
        "valid": epoch.validation_loss,
        "items": epoch.item_count,
        "seconds": epoch.seconds,
    }


def evaluate_text(pipeline: LanguageModelPipeline, token_ids: np.ndarray) -> TextEvaluation:
    if len(token_ids) == 0:
        raise DataError("The text is empty.")
    total_loss = sum(losses.sum() for losses in iter_token_losses(pipeline.network, iter_blocks(token_ids)))
    result: TextEvaluation = {**_score_text(total_loss / len(token_ids), token_ids, pipeline.vocabulary.unit)}
    if explanation := _explain_unknown_tokens(token_ids, pipeline.vocabulary.unit):
        result["verdict"] = explanation
    return result


def compare_models(corpus: Corpus, test_ids: np.ndarray, losses: Mapping[str, np.ndarray]) -> ModelComparison:
    """`losses` has the loss of each test token by model name: first the network, then the baseline."""
    unit, (network, baseline) = corpus.vocabulary.unit, losses
    rows = [{"model": name, **_compute_perplexity(values.mean(), unit)} for name, values in losses.items()]
    segments = np.array_split(losses[baseline] - losses[network], min(_SEGMENT_COUNT, len(test_ids)))
    improvements = np.array([segment.mean() for segment in segments])
    improvement, margin = improvements.mean(), compute_margin_of_error(improvements)
    verdict = (
        f"The {network} {describe_interval(improvement - margin, improvement + margin)} a {baseline} model: "
        f"perplexity {rows[0]['perplexity']:.4g} against {rows[1]['perplexity']:.4g}."
    )
    scores = _score_text(losses[network].mean(), test_ids, unit)
    notes = [
        f"Scored on {len(test_ids):,} held-out {unit} that were not used for model selection.",
        f"The vocabulary has {len(corpus.vocabulary):,} {unit}; "
        f"{corpus.token_counts[UNKNOWN_ID] / len(corpus.training):.1%} of the training text and "
        f"{scores['unknown_share']:.1%} of the scored text are <unk>.",
        *corpus.notes,
    ]
    verdict = _explain_unknown_tokens(test_ids, unit) or _explain_overlap(corpus, test_ids) or verdict
    if not corpus.is_held_out_unseen:
        notes[0] = f"Scored on {len(test_ids):,} {unit} that are not known to be held out."
        verdict = (
            "No verdict: too little text is known to be new to the run of `init_from`, so perplexity does "
            "not show performance on new text. Pass text that it never trained on as `valid`."
        )
    return {**scores, "scores": rows, "verdict": verdict, "notes": notes}


def _compute_perplexity(mean_loss: float, unit: str) -> Perplexity:
    if unit == "words":
        return {"perplexity": math.exp(mean_loss)}
    return {"perplexity": math.exp(mean_loss), "bits_per_character": mean_loss / math.log(2)}


def _score_text(mean_loss: float, token_ids: np.ndarray, unit: str) -> TextScores:
    fraction = count_token(token_ids, UNKNOWN_ID) / len(token_ids)
    return {**_compute_perplexity(mean_loss, unit), "tokens": len(token_ids), "unknown_share": fraction}


def _explain_unknown_tokens(token_ids: np.ndarray, unit: str) -> str | None:
    """Return the replacement for the verdict if most of `token_ids` are <unk>."""
    if not (fraction := detect_mostly_unknown(token_ids)):
        return None
    alternative = '`unit="characters"`, ' if unit == "words" else ""
    return (
        f"No verdict: {fraction:.0%} of the scored {unit} are <unk>, not counting line ends, so perplexity "
        f"measures the prediction of <unk> and not of the text. Train with {alternative}a larger "
        "`vocabulary` or more text of this kind."
    )


def _explain_overlap(corpus: Corpus, test_ids: np.ndarray) -> str | None:
    """Return the replacement for the verdict if the validation file duplicates training text."""
    if not corpus.has_validation_file:
        return None
    size = _OVERLAP_NGRAM_SIZES[corpus.vocabulary.unit]
    codes, unique_keys = pd.factorize(_hash_token_ngrams(test_ids, size))
    index, counts = pd.Index(unique_keys), np.zeros(len(unique_keys) + 1, np.int64)
    for block in iter_blocks(corpus.training):
        indices = index.get_indexer(pd.Index(_hash_token_ngrams(block, size)))
        counts += np.bincount(indices + 1, minlength=len(counts))
    # An n-gram that is frequent in training is boilerplate, which new text contains too.
    if (fraction := np.isin(counts[codes + 1], (1, 2)).sum() / max(len(codes), 1)) <= _MAX_OVERLAP_FRACTION:
        return None
    return (
        f"No verdict: {fraction:.0%} of the scored text duplicates training text, so perplexity does not "
        "show performance on new text. Pass independent text as `valid`, or omit it."
    )


def _hash_token_ngrams(token_ids: np.ndarray, size: int) -> np.ndarray:
    """Return a rolling hash of each n-gram: the sum of the hashes of its bigrams."""
    ids = token_ids.astype(np.uint64)
    sums = np.cumsum(mix_hash((ids[:-1] << np.uint64(32)) + ids[1:]))
    return sums[size - 1 :] - sums[: 1 - size]
