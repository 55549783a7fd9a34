"""The TF-IDF transform of words, word bigrams and character n-grams."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.subwords import hash_ngrams
from gatework.preprocessing.text.tokenization import TokenizedTexts, mix_hash


class SparseRows(NamedTuple):
    """A matrix in CSR format: each row's distinct column indices, and the float32 value of each."""

    columns: Ragged
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class TfidfFeatures:
    """Two column blocks, words with bigrams and character n-grams, each L2-normalized per row.

    Attributes:
        ngram_range: The shortest and the longest n-gram.
        idf: Of the columns of both blocks.
    """

    ngram_range: tuple[int, int]
    words: HashVocabulary
    grams: HashVocabulary
    idf: np.ndarray

    def count_features(self, texts: TokenizedTexts) -> list[SparseRows]:
        words = self.words.encode_bags(hash_words_and_bigrams(texts))
        grams = self.grams.encode_bags(hash_ngrams(texts.words, *self.ngram_range))
        return [_count_columns(words, len(self.words)), self._sum_bags(texts.tokens, grams, len(self.grams))]

    def apply_idf(self, blocks: list[SparseRows]) -> list[SparseRows]:
        """Convert the counts of `count_features` to sublinear TF-IDF."""
        results = []
        for (columns, counts), idf in zip(blocks, np.split(self.idf, [len(self.words)]), strict=True):
            values, is_filled = (1 + np.log(counts)) * idf[columns.values], columns.lengths > 0
            norms = np.sqrt(np.add.reduceat(np.square(values), columns.offsets[:-1][is_filled]))
            values /= np.repeat(norms, columns.lengths[is_filled])
            results.append(SparseRows(columns, values))
        return results

    @staticmethod
    def _sum_bags(tokens: Ragged, bags: Ragged, column_count: int) -> SparseRows:
        """Count, for each row of `tokens`, the columns in the `bags` that it indexes."""
        entries = bags.take(tokens.values)
        return _count_columns(Ragged(entries.values, entries.offsets[tokens.offsets]), column_count)


def hash_words_and_bigrams(texts: TokenizedTexts) -> Ragged:
    keys = texts.keys[texts.tokens.values]
    previous_keys = np.where(texts.tokens.get_step_indices() == 0, np.uint64(0), np.roll(keys, 1))
    return Ragged(np.stack([keys, mix_hash(previous_keys) ^ keys], axis=1).ravel(), 2 * texts.tokens.offsets)


def _count_columns(rows: Ragged, column_count: int) -> SparseRows:
    shift = column_count.bit_length()
    cells, counts = np.unique((rows.get_row_ids() << shift) | rows.values, return_counts=True)
    offsets = np.searchsorted(cells, np.arange(len(rows) + 1) << shift)
    return SparseRows(Ragged(cells & ((1 << shift) - 1), offsets), counts.astype(np.float32))
