"""Encodes texts or numeric sequences as the network's inputs and the linear model's features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from gatework.classical.tfidf import TfidfVectorizer
from gatework.data.text.word_vectors import WordVectors
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.sequences import (
    Standardizer,
    build_patches,
    compute_differences,
    compute_linear_features,
    standardize_channels,
)
from gatework.preprocessing.text.classifier_features import (
    compute_subword_weights,
    hash_subwords,
    normalize_pooled,
    pool_vectors,
    truncate_middle,
)
from gatework.preprocessing.text.context_vectors import EncodedTexts
from gatework.preprocessing.text.subwords import infer_ngram_range
from gatework.preprocessing.text.tokenization import TokenizedTexts
from gatework.tasks.classification.convolutions import RandomConvolutions
from gatework.tasks.common.embedding import FeatureBags, FeatureVocabulary
from gatework.tasks.common.warm_start import extend_vocabulary
from gatework.training.weights import add_key_prefix, strip_key_prefix

_MAX_FEATURES = 300_000
_MAX_MEDIAN_PATCHES = 32


class NetworkInputs(NamedTuple):
    sequences: Ragged  # word indices into `bags`, or (steps, channels) values
    bags: FeatureBags | None = None
    pretrained: Ragged | None = None  # a vector for each word of `sequences`


@dataclass(frozen=True, eq=False)
class EmbeddedTexts(TokenizedTexts):
    """Texts with the vectors of a pretrained encoder."""

    vectors: EncodedTexts

    @classmethod
    def attach(cls, texts: TokenizedTexts, vectors: EncodedTexts) -> Self:
        return cls(texts.tokens, texts.words, texts.keys, vectors)

    def take(self, rows: np.ndarray) -> Self:
        return replace(super().take(rows), vectors=self.vectors.take(rows))


@dataclass(frozen=True, eq=False)
class TextEncoder:
    vocabulary: FeatureVocabulary
    tfidf: TfidfVectorizer
    pooled_mean: np.ndarray | None = None  # (poolings, size), of the pretrained encoder's text vectors

    @property
    def pretrained_size(self) -> int:
        return 0 if self.pooled_mean is None else self.pooled_mean.shape[1]

    @classmethod
    def fit_transform(cls, texts: TokenizedTexts, y: Any, vectors: WordVectors | None) -> tuple[Self, Any]:
        """Return the encoder and the linear features of `texts`. `y` holds class indices, or is None."""
        tfidf, matrix = TfidfVectorizer.fit_transform(texts, infer_ngram_range(texts), y)
        pooled_mean = pool_vectors(texts.vectors).mean(axis=0) if isinstance(texts, EmbeddedTexts) else None
        encoder = cls(_fit_vocabulary(texts, tfidf.ngram_range, vectors), tfidf, pooled_mean)
        return encoder, encoder._append_pooled(matrix, texts)

    def extend(self, texts: TokenizedTexts, y: Any, vectors: WordVectors | None) -> tuple[Self, np.ndarray]:
        """Add the features of `texts`. Also return the new index of each existing linear feature."""
        tfidf, columns = self.tfidf.extend(texts, y)
        vocabulary = extend_vocabulary(self.vocabulary, _fit_vocabulary(texts, tfidf.ngram_range, vectors))
        if self.pooled_mean is not None:
            columns = np.r_[columns, len(tfidf.idf) + np.arange(self.pooled_mean.size)]
        return replace(self, vocabulary=vocabulary, tfidf=tfidf), columns

    def encode_network_inputs(self, texts: TokenizedTexts) -> NetworkInputs:
        subwords = hash_subwords(texts, self.tfidf.ngram_range)
        bags = self.vocabulary.encode_bags(subwords, compute_subword_weights(subwords), texts.keys)
        pretrained = truncate_middle(texts.vectors.words) if isinstance(texts, EmbeddedTexts) else None
        return NetworkInputs(truncate_middle(texts.tokens), bags, pretrained)

    def encode_linear_features(self, texts: TokenizedTexts) -> Any:
        return self._append_pooled(self.tfidf.transform(texts), texts)

    def _append_pooled(self, matrix: sparse.csr_array, texts: TokenizedTexts) -> sparse.csr_array:
        if not isinstance(texts, EmbeddedTexts) or self.pooled_mean is None:
            return matrix
        pooled = normalize_pooled(texts.vectors, self.pooled_mean)
        return sparse.hstack([matrix, sparse.csr_array(pooled)], format="csr")

    def state_dict(self) -> dict[str, np.ndarray]:
        arrays = add_key_prefix("lexicon", self.vocabulary.state_dict())
        arrays |= {} if self.pooled_mean is None else {"pooled_mean": self.pooled_mean}
        return arrays | add_key_prefix("tfidf", self.tfidf.state_dict())

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        vocabulary = FeatureVocabulary.from_state_dict(strip_key_prefix("lexicon", arrays))
        tfidf = TfidfVectorizer.from_state_dict(strip_key_prefix("tfidf", arrays))
        return cls(vocabulary, tfidf, arrays.get("pooled_mean"))


def _fit_vocabulary(
    texts: TokenizedTexts, ngram_range: tuple[int, int], vectors: WordVectors | None
) -> FeatureVocabulary:
    subwords = hash_subwords(texts, ngram_range)
    counts = np.repeat(texts.count_words(), subwords.lengths)
    return FeatureVocabulary(HashVocabulary.fit(subwords.values, counts, 2, _MAX_FEATURES), vectors)


@dataclass(frozen=True, eq=False)
class SequenceEncoder:
    value_scaler: Standardizer
    difference_scaler: Standardizer
    feature_scaler: Standardizer
    stride: int  # steps per patch; the network reads one patch at a time
    per_step: bool
    bidirectional: bool
    # With these, the network has a convolutional front end too. Per-step and format-1 models have neither.
    convolutions: RandomConvolutions | None = None

    @classmethod
    def fit_transform(
        cls, sequences: Ragged, per_step: bool, bidirectional: bool, seed: int
    ) -> tuple[Self, np.ndarray]:
        """Return the encoder and the linear features of `sequences`."""
        value_scaler = Standardizer.fit(sequences.values)
        scaled = sequences.with_values(value_scaler.transform(sequences.values))
        difference_scaler = Standardizer.fit(compute_differences(scaled))
        feature_scaler = Standardizer.fit(compute_linear_features(scaled, per_step, bidirectional))
        stride = 1 if per_step else -(-int(np.median(sequences.lengths)) // _MAX_MEDIAN_PATCHES)
        encoder = cls(value_scaler, difference_scaler, feature_scaler, stride, per_step, bidirectional)
        features = encoder.encode_linear_features(sequences)
        if per_step:
            return encoder, features
        convolutions, convolved = RandomConvolutions.fit_transform(scaled, seed)
        return replace(encoder, convolutions=convolutions), np.hstack([features, convolved])

    @property
    def input_size(self) -> int:
        return 2 * len(self.value_scaler.mean) * self.stride

    def encode_network_inputs(self, sequences: Ragged) -> NetworkInputs:
        scaled = standardize_channels(sequences, self.value_scaler)
        return NetworkInputs(build_patches(scaled, self.difference_scaler, self.stride))

    def encode_linear_features(self, sequences: Ragged) -> np.ndarray:
        scaled = standardize_channels(sequences, self.value_scaler)
        features = compute_linear_features(scaled, self.per_step, self.bidirectional)
        # Rows have about unit norm, like TF-IDF rows.
        features = self.feature_scaler.transform(features) / np.float32(np.sqrt(features.shape[1]))
        return np.hstack([features, self.convolutions.transform(scaled)]) if self.convolutions else features

    def state_dict(self) -> dict[str, np.ndarray]:
        return add_key_prefix("convolutions", self.convolutions.get_arrays() if self.convolutions else {}) | {
            "levels": np.stack(self.value_scaler),
            "changes": np.stack(self.difference_scaler),
            "summaries": np.stack(self.feature_scaler),
            "layout": np.array([self.stride, self.per_step, self.bidirectional]),
        }

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        values, differences, features = (Standardizer(*arrays[k]) for k in ("levels", "changes", "summaries"))
        stride, per_step, bidirectional = arrays["layout"].tolist()
        kernels = strip_key_prefix("convolutions", arrays)
        convolutions = RandomConvolutions(kernels) if kernels else None
        return cls(values, differences, features, stride, bool(per_step), bool(bidirectional), convolutions)
