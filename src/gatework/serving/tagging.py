"""Serves a tagger."""

from typing import Any

import numpy as np

from gatework.errors import DataError
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.ragged import make_sorted_batches
from gatework.preprocessing.text.context_vectors import join_words
from gatework.preprocessing.text.pretokenizer import PreTokenizer
from gatework.preprocessing.text.tag_decoding import convert_states, decode_viterbi
from gatework.preprocessing.text.tagger_features import TokenizedSentences
from gatework.serving.files import Export
from gatework.serving.words import MAX_BATCH_WORDS, WordInputs


class Tagger:
    """A list of words gets a list of tags. A text is tokenized, and gets a list of [word, tag]."""

    def __init__(self, export: Export) -> None:
        self.graph, self.parameters, self.words = export.graph, export.parameters, WordInputs(export)
        # JSON has null for a forbidden transition.
        transitions = np.array(self.parameters["transitions"], np.float32)
        self.transitions = np.where(np.isnan(transitions), np.float32(-np.inf), transitions)
        self.state_tags, self.pretokenizer = np.array(self.parameters["tags"], object), None
        if "known_words" in self.parameters:
            known_words = HashVocabulary.from_hex(self.parameters["known_words"])
            self.pretokenizer = PreTokenizer(known_words, self.parameters["clitics"])

    def predict(self, requests: list[Any]) -> list[list[Any]]:
        sentences, responses = list(map(self._split_request, requests)), dict[int, list[Any]]()
        for rows in make_sorted_batches(np.array(list(map(len, sentences))), MAX_BATCH_WORDS):
            for row, tags in zip(rows, self._tag_batch([sentences[row] for row in rows]), strict=True):
                is_text = isinstance(requests[row], str)
                responses[row] = list(map(list, zip(sentences[row], tags, strict=True))) if is_text else tags
        return [responses[row] for row in range(len(requests))]

    def _split_request(self, request: Any) -> list[str]:
        if isinstance(request, str):
            if self.pretokenizer is None:
                raise DataError("An export of format 1 takes lists of words. To tag texts, export it again.")
            return self.pretokenizer.split_text(request)
        if not isinstance(request, list | tuple | np.ndarray) or not all(map(np.isscalar, request)):
            raise DataError(f"A request must be a text or a list of words, not {str(request)[:60]!r}.")
        return list(map(str, request))

    def _tag_batch(self, sentences: list[list[str]]) -> list[list[Any]]:
        tokenized, parameters = TokenizedSentences.from_sentences(sentences), self.parameters
        tokens, features = tokenized.texts.tokens, tokenized.extract_features(self.words.ngram_range)
        arrays = self.words.build_arrays(tokens, tokenized.texts.keys, *features)
        if encoder := self.words.context_encoder:
            arrays["context"] = encoder.encode(*join_words(sentences)).words.to_padded()
        emissions = self.graph.run(arrays)[0][tokens.get_valid_mask()]
        states = tokens.with_values(decode_viterbi(emissions, self.transitions, tokens.offsets))
        scheme = self.state_tags, parameters["notation"], parameters["boundary_tags"]
        return [
            [parameters["tag_values"].get(tag, tag) for tag in convert_states(states[row], *scheme)]
            for row in range(len(states))
        ]


def create_predictor(export: Export) -> Tagger:
    return Tagger(export)
