"""The inputs of a text classifier's network."""

import numpy as np

from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.context_vectors import EncodedTexts
from gatework.preprocessing.text.subwords import hash_ngrams, make_singleton_bags
from gatework.preprocessing.text.tokenization import TokenizedTexts

# The network reads only the start and the end of a longer text. The linear model reads all of it.
FIRST_WORDS, LAST_WORDS = 384, 128
_WORD_WEIGHT = 2  # relative to one n-gram
_POOLED_NORM = 1.5  # of each pooled vector among the linear features; each TF-IDF block has 1


def hash_subwords(texts: TokenizedTexts, ngram_range: tuple[int, int]) -> Ragged:
    """Return each distinct word's hash, followed by the hashes of its character n-grams."""
    return make_singleton_bags(texts.keys).concat_rows(hash_ngrams(texts.words, *ngram_range))


def compute_subword_weights(subwords: Ragged) -> np.ndarray:
    """Return the weight of each value of `hash_subwords`."""
    weights = np.repeat(subwords.lengths.astype(np.float32) ** -0.5, subwords.lengths)
    weights[subwords.offsets[:-1]] *= _WORD_WEIGHT
    return weights


def truncate_middle(words: Ragged, first_count: int = FIRST_WORDS, last_count: int = LAST_WORDS) -> Ragged:
    if words.lengths.max(initial=0) <= first_count + last_count:
        return words
    positions, lengths = words.get_step_indices(), np.repeat(words.lengths, words.lengths)
    return words.filter_values((positions < first_count) | (positions >= lengths - last_count))


def pool_vectors(encoded: EncodedTexts) -> np.ndarray:
    """Return (texts, 2, size): the sentence embedding, and the mean of the upper layers' word vectors."""
    sums = [encoded.words[row].sum(axis=0, dtype=np.float32) for row in range(len(encoded.words))]
    means = np.reshape(sums, encoded.pooled.shape) / encoded.words.lengths.clip(1)[:, None]
    return np.stack([encoded.pooled, means], axis=1, dtype=np.float32)


def normalize_pooled(encoded: EncodedTexts, mean: np.ndarray) -> np.ndarray:
    """Return features for the linear model. `mean` has a row for each pooled vector that it uses."""
    centered = pool_vectors(encoded)[:, : len(mean)] - mean
    centered *= _POOLED_NORM / np.linalg.norm(centered, axis=2, keepdims=True).clip(1e-6)
    return centered.reshape(len(centered), mean.size)
