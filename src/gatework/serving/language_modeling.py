"""Serves a language model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gatework.errors import DataError
from gatework.preprocessing.text.lm_tokens import EOS_ID, UNKNOWN_ID, Vocabulary, split_tokens
from gatework.serving.files import Export

_MAX_CONTINUATION_TOKENS = 20
_MAX_STEPS = 256  # of one graph run, whose output has the vocabulary's size per step


class StreamState(NamedTuple):
    recurrent: Mapping[str, np.ndarray]
    log_probabilities: np.ndarray  # of the next token


class LanguageModel:
    """A request is a line. The response has its log-probability, and its greedy continuation."""

    def __init__(self, export: Export) -> None:
        self.graph = export.graph
        self.vocabulary = Vocabulary(export.parameters["tokens"], export.parameters["unit"])
        zero_state = StreamState(self.graph.make_zero_state(1), np.zeros(len(self.vocabulary)))
        _, self.initial_state = self._feed_tokens(np.array([EOS_ID]), zero_state)

    def predict(self, requests: list[Any]) -> list[dict[str, Any]]:
        responses = []
        for line in map(_parse_line, requests):
            total, state = self._feed_tokens(self.vocabulary.encode_line(line)[:-1], self.initial_state)
            total += float(state.log_probabilities[EOS_ID])
            responses.append({"log_probability": total, "continuation": self._continue_line(state)})
        return responses

    def stream(self, request: Any, state: StreamState | None) -> tuple[dict[str, Any], StreamState]:
        """A chunk has whole tokens. Only a newline in it ends a line."""
        token_ids = self.vocabulary.encode(split_tokens(_parse_text(request), self.vocabulary.unit))
        total, state = self._feed_tokens(token_ids, state or self.initial_state)
        return {"log_probability": total}, state

    def _feed_tokens(self, token_ids: np.ndarray, state: StreamState) -> tuple[float, StreamState]:
        """Return the tokens' total log-probability, and the state after them."""
        total = 0.0
        for start in range(0, len(token_ids), _MAX_STEPS):
            chunk = token_ids[start : start + _MAX_STEPS]
            (outputs,), recurrent = self.graph.run_with_state({"tokens": chunk[None]}, state.recurrent)
            total += float(state.log_probabilities[chunk[0]])
            total += float(outputs[np.arange(len(chunk) - 1), chunk[1:]].sum(dtype=float))
            state = StreamState(recurrent, outputs[-1].copy())
        return total, state

    def _continue_line(self, state: StreamState) -> str:
        tokens: list[str] = []
        while len(tokens) < _MAX_CONTINUATION_TOKENS:
            scores = state.log_probabilities.copy()
            scores[UNKNOWN_ID] = -np.inf
            if (token_id := int(scores.argmax())) == EOS_ID:
                break
            tokens.append(self.vocabulary.tokens[token_id])
            _, state = self._feed_tokens(np.array([token_id]), state)
        return (" " if self.vocabulary.unit == "words" else "").join(tokens)


def create_predictor(export: Export) -> LanguageModel:
    return LanguageModel(export)


def _parse_text(request: Any) -> str:
    if not isinstance(request, str):
        raise DataError(f"A language model takes texts, but a request is {str(request)[:60]!r}.")
    # Training and `predict` read text with universal newlines.
    return request.replace("\r\n", "\n").replace("\r", "\n")


def _parse_line(request: Any) -> str:
    line = _parse_text(request).removesuffix("\n")
    if "\n" in line:
        raise DataError(
            f"A request must be one line, but {request[:60]!r} has several. Split it, or stream it."
        )
    return line
