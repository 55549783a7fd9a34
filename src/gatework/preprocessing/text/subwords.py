"""Hashed character n-grams."""

import numpy as np

from gatework.preprocessing.hash_table import HASH_MULTIPLIER
from gatework.preprocessing.ragged import Ragged, concat_ranges
from gatework.preprocessing.text.tokenization import TokenizedTexts

_WORD_BOUNDARY = 0x110000  # above every code point
# The target entropy of the shortest and of the longest n-gram.
_MIN_NGRAM_BITS, _MAX_NGRAM_BITS = 9, 22


def infer_ngram_range(texts: TokenizedTexts) -> tuple[int, int]:
    """Return the minimum and maximum n: about (2, 5) for an alphabet, and (1, 3) for a syllabary."""
    counts = np.bincount(texts.words.values, np.repeat(texts.count_words(), texts.words.lengths))
    probabilities = counts[counts > 0] / counts.sum()
    entropy = max(-float(probabilities @ np.log2(probabilities)), 4.0)
    return max(round(_MIN_NGRAM_BITS / entropy), 1), max(round(_MAX_NGRAM_BITS / entropy), 2)


def hash_ngrams(words: Ragged, min_size: int, max_size: int) -> Ragged:
    """Hash each word's character n-grams. The word is padded with a boundary symbol on both sides."""
    padded = Ragged.from_lengths(np.empty(0), words.lengths + 2)
    count = int(padded.offsets[-1])
    code_points = np.full(count + max_size, _WORD_BOUNDARY, np.uint64)
    code_points[concat_ranges(padded.offsets[:-1] + 1, words.lengths)] = words.values
    remaining_lengths = np.repeat(padded.offsets[1:], padded.lengths) - np.arange(count)
    sizes = np.arange(min_size, max_size + 1)
    keys, rolling_hash = np.empty((count, len(sizes)), np.uint64), np.ones(count, np.uint64)
    for size in range(1, max_size + 1):
        rolling_hash = (rolling_hash ^ code_points[size - 1 : size - 1 + count]) * HASH_MULTIPLIER
        rolling_hash ^= rolling_hash >> np.uint64(32)
        if size >= min_size:
            keys[:, size - min_size] = rolling_hash
    is_valid = remaining_lengths[:, None] >= sizes
    if min_size == 1:
        is_valid[:, 0] = code_points[:count] != _WORD_BOUNDARY
    return Ragged(keys.ravel(), padded.offsets * len(sizes)).filter_values(is_valid.ravel())


def make_singleton_bags(keys: np.ndarray) -> Ragged:
    return Ragged(keys, np.arange(len(keys) + 1))
