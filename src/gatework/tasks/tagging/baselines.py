"""The tagger's baselines, which classify each token independently."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from gatework.classical.linear import LinearModel
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.tasks.tagging.scheme import TagScheme

_MAX_LINEAR_TOKENS = 100_000
_INVERSE_REGULARIZATION = 20.0  # for vectors of unit norm


def _merge_states(states: np.ndarray, scheme: TagScheme) -> np.ndarray:
    """Replace each state by the first one that has the same tag."""
    _, first_states, tag_indices = np.unique(scheme.tags, return_index=True, return_inverse=True)
    return first_states[tag_indices[states]]


@dataclass(frozen=True, eq=False)
class MostFrequentTagBaseline:
    """`states` has an entry for each of `words`, and a last one for unknown words."""

    words: HashVocabulary
    states: np.ndarray

    @classmethod
    def fit(cls, token_keys: np.ndarray, states: np.ndarray, scheme: TagScheme) -> Self:
        pairs = pd.DataFrame({"word": token_keys, "state": _merge_states(states, scheme)})
        modes = pairs.value_counts().reset_index().drop_duplicates("word")
        return cls(HashVocabulary(modes["word"].to_numpy()), np.r_[modes["state"], pairs["state"].mode()[0]])

    def extend(self, other: Self) -> Self:
        """Add the words that only `other` has."""
        is_new = self.words.get_indices(other.words.keys) < 0
        states = np.r_[self.states[:-1], other.states[:-1][is_new], self.states[-1]]
        return type(self)(HashVocabulary(np.r_[self.words.keys, other.words.keys[is_new]]), states)


def fit_linear_baseline(vectors: np.ndarray, states: np.ndarray, scheme: TagScheme) -> LinearModel:
    """Fit a logistic regression from each token's pretrained vector to its state."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    rows = np.random.default_rng(0).permutation(len(states))[:_MAX_LINEAR_TOKENS]
    labels, size = _merge_states(states[rows], scheme), vectors.shape[1]
    weights = np.zeros((size, scheme.state_count), np.float32)
    bias = np.where(np.isin(np.arange(scheme.state_count), labels), 0, -np.inf).astype(np.float32)
    if len(classes := np.unique(labels)) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = LogisticRegression(C=_INVERSE_REGULARIZATION / size, max_iter=60)
            model.fit(vectors[rows].astype(np.float32), labels)
        classes = classes[-len(model.coef_) :]  # a binary model scores only the second class
        weights[:, classes], bias[classes] = model.coef_.T, model.intercept_
    return LinearModel(weights, bias)
