"""Fits TF-IDF features, and returns them as SciPy matrices."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.subwords import hash_ngrams
from gatework.preprocessing.text.tfidf import SparseRows, TfidfFeatures, hash_words_and_bigrams
from gatework.preprocessing.text.tokenization import TokenizedTexts

_MAX_WEIGHTS = 16_000_000  # features times classes
_MAX_FEATURES = 1_000_000


@dataclass(frozen=True, eq=False)
class TfidfVectorizer(TfidfFeatures):
    """`relevance` multiplies each column after the normalization."""

    relevance: np.ndarray

    @classmethod
    def fit_transform(
        cls, texts: TokenizedTexts, sizes: tuple[int, int], labels: np.ndarray | None
    ) -> tuple[Self, sparse.csr_array]:
        """With `labels`, columns that discriminate between classes get more weight.

        `labels` holds class indices, or is a (texts, classes) indicator matrix.
        """
        classes = None if labels is None else _build_class_matrix(labels)
        class_count = 1 if classes is None else classes.shape[1]
        max_features = min(_MAX_WEIGHTS // class_count, _MAX_FEATURES) // 2
        grams = hash_ngrams(texts.words, *sizes)
        tfidf = cls(
            sizes,
            HashVocabulary.fit(hash_words_and_bigrams(texts).values, None, 1, max_features),
            HashVocabulary.fit(grams.values, np.repeat(texts.count_words(), grams.lengths), 2, max_features),
            np.empty(0),
            np.empty(0),
        )
        blocks = tfidf.count_features(texts)
        frequency = np.concatenate(
            [
                np.bincount(block.columns.values, minlength=width)
                for block, width in zip(blocks, tfidf._block_widths, strict=True)
            ]
        )
        idf = (1 + np.log((1 + len(texts)) / (1 + frequency))).astype(np.float32)
        matrix = replace(tfidf, idf=idf)._build_matrix(blocks)
        relevance = np.ones_like(idf) if classes is None else _compute_relevance(matrix, classes)
        matrix.data *= relevance[matrix.indices]
        return replace(tfidf, idf=idf, relevance=relevance), matrix

    def extend(self, texts: TokenizedTexts, labels: np.ndarray | None) -> tuple[Self, np.ndarray]:
        """Add the features that only `texts` have. Also return the new index of each existing column."""
        fitted, _ = self.fit_transform(texts, self.ngram_range, labels)
        is_new_word = self.words.get_indices(fitted.words.keys) < 0
        is_new_gram = self.grams.get_indices(fitted.grams.keys) < 0
        is_new = np.r_[is_new_word, is_new_gram]
        positions = np.repeat([len(self.words), len(self.idf)], [is_new_word.sum(), is_new_gram.sum()])
        extended = replace(
            self,
            words=HashVocabulary(np.r_[self.words.keys, fitted.words.keys[is_new_word]]),
            grams=HashVocabulary(np.r_[self.grams.keys, fitted.grams.keys[is_new_gram]]),
            idf=np.insert(self.idf, positions, fitted.idf[is_new]),
            relevance=np.insert(self.relevance, positions, fitted.relevance[is_new]),
        )
        columns = np.arange(len(self.idf))
        return extended, columns + is_new_word.sum() * (columns >= len(self.words))

    def transform(self, texts: TokenizedTexts) -> sparse.csr_array:
        matrix = self._build_matrix(self.count_features(texts))
        matrix.data *= self.relevance[matrix.indices]
        return matrix

    @property
    def _block_widths(self) -> tuple[int, int]:
        return len(self.words), len(self.grams)

    def _build_matrix(self, counts: list[SparseRows]) -> sparse.csr_array:
        return sparse.hstack(list(map(_to_csr, self.apply_idf(counts), self._block_widths)), format="csr")

    @staticmethod
    def _sum_bags(tokens: Ragged, bags: Ragged, column_count: int) -> SparseRows:
        """A sparse matrix product is several times faster than sorting every occurrence."""
        product = _build_count_matrix(tokens, len(bags)) @ _build_count_matrix(bags, column_count)
        return SparseRows(Ragged(product.indices, product.indptr), product.data)

    def state_dict(self) -> dict[str, np.ndarray]:
        keys = {"sizes": np.array(self.ngram_range), "words": self.words.keys, "grams": self.grams.keys}
        return keys | {"idf": self.idf, "relevance": self.relevance}

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        words, grams = HashVocabulary(arrays["words"]), HashVocabulary(arrays["grams"])
        return cls(tuple(arrays["sizes"].tolist()), words, grams, arrays["idf"], arrays["relevance"])


def _to_csr(rows: SparseRows, column_count: int) -> sparse.csr_array:
    indices, offsets = (x.astype(np.int32, copy=False) for x in (rows.columns.values, rows.columns.offsets))
    return sparse.csr_array((rows.values, indices, offsets), (len(rows.columns), column_count))


def _build_count_matrix(rows: Ragged, column_count: int) -> sparse.csr_array:
    return _to_csr(SparseRows(rows, np.ones(len(rows.values), np.float32)), column_count)


def _build_class_matrix(labels: np.ndarray) -> sparse.csr_array:
    if labels.ndim > 1:
        return sparse.csr_array(labels.astype(np.float32))
    return _build_count_matrix(Ragged(labels, np.arange(len(labels) + 1)), int(labels.max()) + 1)


def _compute_relevance(matrix: sparse.csr_array, classes: sparse.csr_array) -> np.ndarray:
    """The square root of the std of naive Bayes log-likelihoods, scaled to preserve the mean row norm."""
    if not (matrix.nnz and classes.nnz):
        return np.ones(matrix.shape[1], np.float32)
    indicators = sparse.csr_array((np.ones_like(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
    counts = (classes.T.tocsr() @ indicators).toarray()
    counts = counts[counts.any(axis=1)]
    totals = counts.sum(axis=1, keepdims=True)
    relevance = np.sqrt(np.log(counts / totals + 1 / totals.mean()).std(axis=0) + 1e-6)
    weighted = matrix.data * relevance[matrix.indices]
    return relevance * np.sqrt(np.square(matrix.data).sum() / np.square(weighted).sum())
