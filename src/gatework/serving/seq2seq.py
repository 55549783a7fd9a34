"""Serves a seq2seq or caption model: one run of the encoder graph, then beam search on the decoder step."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gatework.errors import DataError
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.seq2seq_sources import encode_sources, normalize_cells, parse_feature_rows
from gatework.preprocessing.text.beam_search import (
    FIRST_TOKEN_ID,
    Candidates,
    MaxLengthRule,
    search_in_batches,
)
from gatework.preprocessing.text.seq2seq_tokenizer import BOS_EOS_ID, Tokenizer
from gatework.serving.files import Export, Graph, import_package
from gatework.serving.named_columns import select_named_columns

_IMAGES_PER_BATCH = 16


class OnnxStepDecoder:
    """Implements `StepDecoder`."""

    def __init__(self, encoder: Graph, decoder: Graph, sources: Ragged) -> None:
        outputs = encoder.run({"sources": sources.to_padded(), "lengths": sources.lengths})
        self.decoder, self.encoded = decoder, dict(zip(encoder.outputs, outputs, strict=True))
        self.state = {name: self.encoded.pop(name) for name in decoder.state_names}

    def run_step(self, token_ids: np.ndarray, parents: np.ndarray) -> Candidates:
        state = {name: x.reshape(len(x), -1, x.shape[-1])[:, parents] for name, x in self.state.items()}
        outputs, self.state = self.decoder.run_with_state({"tokens": token_ids, **self.encoded}, state)
        # The graph has no TopK, because the beam size is not part of it.
        count = min(token_ids.shape[1], outputs.shape[2] - FIRST_TOKEN_ID)
        top_ids = np.argpartition(outputs[..., FIRST_TOKEN_ID:], -count)[..., -count:] + FIRST_TOKEN_ID
        ids = np.concatenate([np.full_like(top_ids[..., :1], BOS_EOS_ID), top_ids], 2)
        return Candidates(np.take_along_axis(outputs, ids, 2), ids)

    def keep_sources(self, indices: np.ndarray) -> None:
        self.encoded = {name: array[indices] for name, array in self.encoded.items()}


class Seq2Seq:
    """A request is a text, a feature vector, or an image: a path, a Pillow image or a uint8 array."""

    def __init__(self, export: Export) -> None:
        self.export, self.parameters = export, export.parameters
        source, self.target_tokenizer = (
            self.parameters["source"],
            Tokenizer.from_state_dict(self.parameters["target"]),
        )
        self.source_tokenizer = source and Tokenizer.from_state_dict(source)
        if self.parameters["input"] == "images":
            self.read_image = _create_image_reader(export)

    def predict(self, requests: list[Any]) -> list[dict[str, str]]:
        values = self._read_sources(requests)
        sources = encode_sources(values, self.source_tokenizer)
        rule = MaxLengthRule(self.parameters["length_ratio"], self.parameters["length_offset"])
        start_decoder = partial(OnnxStepDecoder, self.export.graph, self.export.other_graphs["decoder"])
        max_lengths = rule.compute_max_lengths(sources.lengths)
        outputs = search_in_batches(start_decoder, sources, max_lengths, self.parameters["beam"])
        texts = map(self.target_tokenizer.decode, outputs)
        return [{"prediction": text if len(value) else ""} for text, value in zip(texts, values, strict=True)]

    def _read_sources(self, requests: list[Any]) -> list[str] | np.ndarray:
        if self.parameters["input"] == "text":
            if any(isinstance(request, dict | bytes) for request in requests):
                raise DataError("This model takes texts, or lists of tokens.")
            return normalize_cells(requests, "Request {}".format)
        if self.parameters["input"] == "images":
            starts = range(0, len(requests), _IMAGES_PER_BATCH)
            return np.concatenate([self._read_images(requests[i : i + _IMAGES_PER_BATCH]) for i in starts])
        names, expected = self.parameters["features"], self.export.graph.inputs["sources"]["shape"][-1]
        requests = [select_named_columns(request, names, expected) for request in requests]
        rows = parse_feature_rows(requests, "Request {}, feature {}".format)
        if rows.shape[1] != expected:
            raise DataError(
                f"This model reads {expected:,} features, but each request has {rows.shape[1]:,}."
            )
        return rows[:, None]

    def _read_images(self, requests: list[Any]) -> np.ndarray:
        from gatework.preprocessing import images

        arrays = []
        for request in requests:
            name = repr(str(request)[:200]) if isinstance(request, str | os.PathLike) else "in a request"
            try:
                content = Path(request).expanduser() if isinstance(request, str | os.PathLike) else None
                arrays.append(self.read_image(content or images.convert_to_image(request)))
            except images.IMAGE_ERRORS as error:
                cause = images.describe_image_error(error).rstrip(".")
                raise DataError(f"The image {name} cannot be read: {cause}.") from error
        if graph := self.export.other_graphs.get("pretrained"):
            # Training stores the features in half precision.
            return graph.run({"pixel_values": np.stack(arrays)})[0].astype(np.float16)
        return np.stack(arrays)


def create_predictor(export: Export) -> Seq2Seq:
    return Seq2Seq(export)


def _create_image_reader(export: Export) -> Any:
    import_package("PIL.Image", "pillow")
    from gatework.preprocessing import images

    if "pretrained" not in export.other_graphs:
        return partial(images.read_letterboxed, size=export.graph.inputs["sources"]["shape"][2])
    encoder = export.parameters["encoder"]
    processor = images.restore_image_processor(import_package("transformers"), encoder["processor"])
    return partial(images.read_processed, processor=processor, letterbox_size=encoder["letterbox_size"])
