"""Viterbi decoding, and the conversion of CRF states to tags."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gatework.preprocessing.compilation import compile_helper_or_use, compile_if_available

# State 0 is outside spans. A token of span type t has the state 1 + 4 * t + its position in the span.
FIRST, INNER, LAST, SINGLE = range(4)


def decode_viterbi(emissions: np.ndarray, transitions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each token's state on the best path, for concatenated sentences that start at `offsets`.

    Args:
        emissions: (tokens, states) float32.
        transitions: [i, j] scores state j after state i. The last index is the sentence boundary.
    """
    path = np.empty(len(emissions), np.int64)
    _run_viterbi(emissions.copy(), transitions, offsets, path)
    return path


def convert_states(
    states: np.ndarray, state_tags: np.ndarray, notation: str, boundary_tags: Sequence[str]
) -> list[str]:
    """Return one sentence's tags. In IOB1 and IOE1, a type's boundary tag separates its adjacent spans."""
    tags = state_tags[states].tolist()
    if notation in ("IOB1", "IOE1"):
        types, positions = np.divmod(states - 1, 4)
        is_adjacent = (types[1:] == types[:-1]) & (positions[:-1] >= LAST) & (states[1:] > 0)
        for index in np.flatnonzero(is_adjacent) + (notation == "IOB1"):
            tags[index] = boundary_tags[types[index]]
    return tags


@compile_helper_or_use(lambda vector, matrix, out: (vector[:, None] + matrix[:-1]).max(0, out=out))
def _multiply_max_plus(vector: Any, matrix: Any, out: Any) -> None:
    out[:] = -np.inf
    for i in range(len(vector)):
        value = vector[i]
        for j in range(len(out)):
            candidate = value + matrix[i, j]
            out[j] = candidate if candidate > out[j] else out[j]


@compile_if_available("the tagger's CRF")
def _run_viterbi(scores: Any, transitions: Any, offsets: Any, path: Any) -> None:
    """Overwrite `scores` with the score of the best path to each state, and backtrack into `path`."""
    boundary = scores.shape[1]
    best = np.empty(boundary + 1, np.float32)
    for sentence in range(len(offsets) - 1):
        start, end = offsets[sentence], offsets[sentence + 1]
        for token in range(start, end):
            if token > start:
                _multiply_max_plus(scores[token - 1], transitions, best)
            previous = best if token > start else transitions[boundary]
            for j in range(boundary):
                scores[token, j] += previous[j]
        next_state = boundary
        for token in range(end - 1, start - 1, -1):
            state, best_score = 0, scores[token, 0] + transitions[0, next_state]
            for i in range(1, boundary):
                path_score = scores[token, i] + transitions[i, next_state]
                if path_score > best_score:
                    state, best_score = i, path_score
            path[token] = next_state = state
