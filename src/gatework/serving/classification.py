"""Serves a classifier or regressor of texts or of numeric sequences."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gatework.errors import DataError
from gatework.preprocessing import sequences as sequence_inputs
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.labels import select_classes
from gatework.preprocessing.ragged import Ragged, make_sorted_batches
from gatework.preprocessing.text import classifier_features
from gatework.preprocessing.text.context_vectors import locate_words
from gatework.preprocessing.text.tfidf import TfidfFeatures
from gatework.preprocessing.text.tokenization import TokenizedTexts, tokenize_texts
from gatework.serving.files import Export
from gatework.serving.named_columns import select_named_columns
from gatework.serving.words import MAX_BATCH_WORDS, WordInputs

_MAX_BATCH_CHARACTERS, _MAX_BATCH_STEPS = 6 * MAX_BATCH_WORDS, 4096

Response = dict[str, Any]


class TextClassifier:
    """A request is a text. None and NaN are empty texts."""

    def __init__(self, export: Export) -> None:
        self.graph, self.parameters, self.words = export.graph, export.parameters, WordInputs(export)
        if "linear_columns" in self.graph.inputs:
            terms, grams = (
                HashVocabulary.from_hex(self.parameters[f"linear_{k}"]) for k in ("terms", "grams")
            )
            idf = np.array(self.parameters["idf"], np.float32)
            self.tfidf = TfidfFeatures(self.words.ngram_range, terms, grams, idf)

    def predict(self, requests: list[Any]) -> list[Response]:
        texts, responses = list(map(_parse_text, requests)), dict[int, Response]()
        for rows in make_sorted_batches(np.array(list(map(len, texts))), _MAX_BATCH_CHARACTERS):
            (outputs,) = self.graph.run(self._build_arrays([texts[row] for row in rows]))
            responses.update(zip(rows.tolist(), _list_responses(outputs, self.parameters), strict=True))
        return [responses[row] for row in range(len(texts))]

    def _build_arrays(self, texts: list[str]) -> dict[str, np.ndarray]:
        tokenized, limits = (
            tokenize_texts(texts),
            (self.parameters["first_words"], self.parameters["last_words"]),
        )
        subwords = classifier_features.hash_subwords(tokenized, self.words.ngram_range)
        tokens = classifier_features.truncate_middle(tokenized.tokens, *limits)
        weights = classifier_features.compute_subword_weights(subwords)
        arrays = self.words.build_arrays(tokens, tokenized.keys, subwords, weights)
        if encoder := self.words.context_encoder:
            encoded = encoder.encode(*locate_words(texts))
            pooled_mean = np.array(self.parameters["pooled_mean"], np.float32)
            arrays["context"] = classifier_features.truncate_middle(encoded.words, *limits).to_padded()
            arrays["pooled"] = classifier_features.normalize_pooled(encoded, pooled_mean)
        return arrays | self._build_tfidf(tokenized) if "linear_columns" in self.graph.inputs else arrays

    def _build_tfidf(self, texts: TokenizedTexts) -> dict[str, np.ndarray]:
        words, grams = self.tfidf.apply_idf(self.tfidf.count_features(texts))
        gram_columns = grams.columns.with_values(grams.columns.values + len(self.tfidf.words))
        values = words.columns.with_values(words.values).concat_rows(grams.columns.with_values(grams.values))
        columns = words.columns.concat_rows(gram_columns)
        return {"linear_columns": columns.to_padded(), "linear_values": values.to_padded()}


class StreamState(NamedTuple):
    recurrent: Mapping[str, np.ndarray]
    last_steps: np.ndarray  # standardized; the differences and linear features of the next steps need them


class SequenceClassifier:
    """A request has the shape (steps,) or (steps, channels), or named channels. None and NaN are missing."""

    def __init__(self, export: Export) -> None:
        self.graph, self.parameters = export.graph, export.parameters
        self.per_step = "steps" in next(iter(self.graph.outputs.values()))["shape"]
        self.scalers = {
            name: _parse_scaler(self.parameters[name])
            for name in ("levels", "changes", "summaries")
            if name in self.parameters
        }

    def predict(self, requests: list[Any]) -> list[Response]:
        scaled, responses = self._standardize(requests), dict[int, Response]()
        for rows in make_sorted_batches(scaled.lengths, _MAX_BATCH_STEPS):
            arrays = self._build_arrays(scaled.take(rows))
            outputs, _ = self.graph.run_with_state(arrays, self.graph.make_zero_state(len(rows)))
            if self.per_step:
                pairs = zip(outputs, scaled.lengths[rows], strict=True)
                batch = [_decode_outputs(output[:length], self.parameters) for output, length in pairs]
            else:
                batch = _list_responses(outputs, self.parameters)
            responses.update(zip(rows.tolist(), batch, strict=True))
        return [responses[row] for row in range(len(scaled))]

    def stream(self, request: Any, state: StreamState | None) -> tuple[Response, StreamState]:
        chunk = self._standardize([request]).values
        recurrent, last_steps = state or (self.graph.make_zero_state(1), chunk[:0])
        steps = np.concatenate([last_steps, chunk])
        arrays = self._build_arrays(Ragged.from_lengths(steps, [len(steps)]))
        arrays = {name: array[:, len(last_steps) :] for name, array in arrays.items() if array.ndim > 1}
        outputs, recurrent = self.graph.run_with_state({**arrays, "lengths": [len(chunk)]}, recurrent)
        next_state = StreamState(recurrent, steps[-sequence_inputs.STEP_CONTEXT :].copy())
        return _decode_outputs(outputs[0], self.parameters), next_state

    def _standardize(self, requests: list[Any]) -> Ragged:
        names, channel_count = self.parameters["channels"], len(self.scalers["levels"].mean)
        sequences = sequence_inputs.concatenate_sequences(
            [select_named_columns(request, names, channel_count) for request in requests]
        )
        if self.parameters["drops_trailing_steps"]:
            sequences = sequence_inputs.drop_trailing_steps([sequences[row] for row in range(len(sequences))])
        return sequence_inputs.standardize_channels(sequences, self.scalers["levels"])

    def _build_arrays(self, scaled: Ragged) -> dict[str, np.ndarray]:
        patches = sequence_inputs.build_patches(scaled, self.scalers["changes"], self.parameters["stride"])
        arrays = {"values": patches.to_padded(), "lengths": patches.lengths, "step_counts": scaled.lengths}
        if "summary" in self.graph.inputs:
            look_ahead = self.per_step and self.parameters["window_offsets"][-1] > 0
            features = sequence_inputs.compute_linear_features(scaled, self.per_step, look_ahead)
            features = self.scalers["summaries"].transform(features)
            arrays["summary"] = scaled.with_values(features).to_padded() if self.per_step else features
        return arrays


def create_predictor(export: Export) -> TextClassifier | SequenceClassifier:
    return TextClassifier(export) if export.parameters["input"] == "text" else SequenceClassifier(export)


def _parse_text(request: Any) -> str:
    if not isinstance(request, str | Real | None):
        raise DataError(f"This classifier takes texts, but a request is {str(request)[:60]!r}.")
    return "" if request is None or request != request else str(request)


def _parse_scaler(state: Mapping[str, Any]) -> sequence_inputs.Standardizer:
    with np.errstate(divide="ignore"):  # A constant channel has the factor 0.
        return sequence_inputs.Standardizer(np.array(state["centre"]), 1 / np.array(state["factor"], float))


def _decode_outputs(outputs: np.ndarray, parameters: Mapping[str, Any]) -> Response:
    """Return a list for each key of a response, with an entry per row of `outputs`."""
    if not parameters["labels"]:
        return {"prediction": outputs.tolist()}
    labels, multi_label = np.array(parameters["labels"], object), parameters["multi_label"]
    probabilities = outputs.astype(np.float64)
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities) - (np.log1p(-probabilities) if multi_label else 0)
    selected = select_classes(logits, parameters["label_weights"], multi_label, parameters["requires_label"])
    predictions = [labels[row].tolist() for row in selected] if multi_label else labels[selected].tolist()
    return {"prediction": predictions, "probabilities": outputs.tolist()}


def _list_responses(outputs: np.ndarray, parameters: Mapping[str, Any]) -> list[Response]:
    columns = _decode_outputs(outputs, parameters)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
