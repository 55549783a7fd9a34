"""A trained network with its tokenizers, its baselines and its input format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from gatework.data import TableSchema
from gatework.errors import DataError
from gatework.preprocessing.seq2seq_sources import encode_sources
from gatework.preprocessing.text.beam_search import MaxLengthRule
from gatework.preprocessing.text.seq2seq_tokenizer import Tokenizer
from gatework.runs import SavedRun
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.warm_start import TrainingRecord
from gatework.tasks.seq2seq.baselines import Baselines
from gatework.tasks.seq2seq.columns import ColumnRoles
from gatework.tasks.seq2seq.dataset import InputSpec
from gatework.tasks.seq2seq.network import Seq2SeqNetwork
from gatework.tasks.seq2seq.pretrained import PretrainedEncoder
from gatework.tasks.seq2seq.sources import Sources, SourceValues
from gatework.training.weights import add_key_prefix, load_module, strip_key_prefix

_IMAGES_PER_CHUNK = 1000


@dataclass(frozen=True, eq=False)
class Seq2SeqPipeline:
    """`report_arrays` holds the report's sample images and attention maps."""

    source_tokenizer: Tokenizer | None
    target_tokenizer: Tokenizer
    network: Seq2SeqNetwork
    length_rule: MaxLengthRule
    baselines: Baselines
    input_spec: InputSpec
    image_encoder: PretrainedEncoder | None
    record: TrainingRecord
    report_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)

    def predict(self, sources: Sources, beam_size: int) -> list[str]:
        texts, encoder = [], self.image_encoder
        chunk_size = _IMAGES_PER_CHUNK if sources.kind == "images" else max(len(sources), 1)
        for start in range(0, len(sources), chunk_size):
            chunk = sources.take(range(len(sources))[start : start + chunk_size])
            values = encoder.extract_features(chunk.items) if encoder else chunk.load_values()
            texts += self.generate(values, beam_size)
        return texts

    def check_feature_count(self, values: SourceValues) -> None:
        if len(shape := self.network.source_shape) == 2 and (actual := np.shape(values)[-1]) != shape[1]:
            raise DataError(f"This model reads {shape[1]:,} features, but each row has {actual:,}.")

    def generate(self, values: SourceValues, beam_size: int) -> list[str]:
        """Return one output per source. An empty source has an empty output."""
        self.check_feature_count(values)
        inputs = encode_sources(values, self.source_tokenizer)
        max_lengths = self.length_rule.compute_max_lengths(inputs.lengths)
        texts = map(self.target_tokenizer.decode, self.network.generate(inputs, max_lengths, beam_size))
        return [text if len(value) else "" for text, value in zip(texts, values, strict=True)]

    def generate_with_baselines(self, values: SourceValues, beam_size: int) -> dict[str, list[str]]:
        return {"network": self.generate(values, beam_size)} | self.baselines.predict(values)

    @torch.no_grad()
    def compute_attention(self, value: SourceValues, output: str) -> tuple[list[str], list[str], np.ndarray]:
        """Return one source's tokens, the output's tokens, and the last layer's (output, source) weights."""
        source, target = self.source_tokenizer, self.target_tokenizer
        inputs, outputs = encode_sources(value, source), target.encode([output])
        weights = self.network(inputs, outputs).attention[-1][0, :-1].cpu().numpy()
        source_tokens = [source.tokens[token_id] for token_id in inputs[0]] if source else []
        return source_tokens, [target.tokens[token_id] for token_id in outputs[0][:-1]], weights

    def state_dict(self) -> dict[str, Any]:
        """The estimator adds "images", which is relative to the run directory."""
        return {
            "design": self.network.hyperparameters.state_dict(),
            "shape": self.network.source_shape,
            "limit": {"stretch": self.length_rule.ratio, "slack": self.length_rule.offset},
            "source": self.source_tokenizer and self.source_tokenizer.state_dict(),
            "target": self.target_tokenizer.state_dict(),
            "columns": self.input_spec.columns.state_dict(),
            "schema": self.input_spec.schema.state_dict(),
            "pretrained": self.image_encoder and self.image_encoder.state_dict(),
        }

    def get_weights(self) -> dict[str, np.ndarray]:
        return (
            add_key_prefix("network", self.network.state_dict())
            | add_key_prefix("baselines", self.baselines.get_weights())
            | self.record.get_weights()
            | add_key_prefix("pictures", self.report_arrays)
            | add_key_prefix(
                "pretrained", self.image_encoder.model.state_dict() if self.image_encoder else {}
            )
        )

    @classmethod
    def from_run(cls, run: SavedRun, device: torch.device) -> Self:
        state, get_weights = run.state, partial(strip_key_prefix, arrays=run.weights)
        source = state["source"] and Tokenizer.from_state_dict(state["source"])
        target = Tokenizer.from_state_dict(state["target"])
        shape = [len(source)] if source else state["shape"]
        build = partial(Seq2SeqNetwork, Hyperparameters.from_state_dict(state["design"]), shape, len(target))
        network = load_module(build, get_weights("network"), device)
        length_rule = MaxLengthRule(state["limit"]["stretch"], state["limit"]["slack"])
        baselines = Baselines.from_weights(get_weights("baselines"))
        images = state["images"] and Path(run.directory or "", state["images"]).resolve()
        columns = ColumnRoles.from_state_dict(state["columns"])
        spec = InputSpec(columns, TableSchema.from_state_dict(state["schema"]), images)
        if encoder := state["pretrained"]:
            encoder = PretrainedEncoder.from_state_dict(encoder, get_weights("pretrained"), device)
        parts = source, target, network, length_rule, baselines, spec, encoder
        return cls(*parts, TrainingRecord.from_run(run), get_weights("pictures"))
