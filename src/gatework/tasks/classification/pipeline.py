"""A fitted classifier: its encoders, network and linear model, and the weights that combine the two."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from gatework.classical.linear import LinearModel
from gatework.errors import DataError
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.tokenization import TokenizedTexts, tokenize_texts
from gatework.runs import SavedRun
from gatework.tasks.classification.calibration import LogitWeights, combine_logits
from gatework.tasks.classification.encoders import EmbeddedTexts, SequenceEncoder, TextEncoder
from gatework.tasks.classification.inputs import InputSpec
from gatework.tasks.classification.network import ClassifierNetwork
from gatework.tasks.classification.target import TargetEncoder
from gatework.tasks.common.encoder import PretrainedTextEncoder
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.warm_start import TrainingRecord
from gatework.training.weights import add_key_prefix, load_module, strip_key_prefix

Inputs = list[str] | TokenizedTexts | Ragged

_CHARACTERS_PER_CHUNK = 1 << 20


@dataclass(frozen=True, eq=False)
class ClassifierPipeline:
    input_spec: InputSpec
    target: TargetEncoder
    encoder: TextEncoder | SequenceEncoder
    network: ClassifierNetwork
    linear: LinearModel
    logit_weights: dict[str, LogitWeights]  # by model; the selected one, which may be "blend", is first
    pretrained: PretrainedTextEncoder | None
    record: TrainingRecord

    @property
    def selected_model(self) -> str:
        return next(iter(self.logit_weights))

    def predict_raw_logits(self, inputs: Any, names: Collection[str]) -> dict[str, np.ndarray]:
        """Return uncalibrated logits, for `TokenizedTexts` or `Ragged` sequences."""
        logits = self.target.constant_logits
        if "network" in names:
            logits["network"] = self.network.predict_logits(self.encoder.encode_network_inputs(inputs))
        if "linear" in names:
            logits["linear"] = self.linear.predict_scores(self.encoder.encode_linear_features(inputs))
        return logits

    def predict_logits_by_model(self, inputs: Inputs, models: Collection[str]) -> dict[str, np.ndarray]:
        """Return calibrated (rows, outputs) logits, or standardized numbers, for each of `models`."""
        if not len(inputs):
            return {name: np.empty((0, self.target.output_size), np.float32) for name in models}
        if isinstance(inputs, Ragged) == self.input_spec.is_text:
            expected, actual = ("texts", "numeric sequences")[:: 1 if self.input_spec.is_text else -1]
            raise DataError(f"This classifier was trained on {expected}, but these inputs are {actual}.")
        terms = {term for name in models for term in self.logit_weights[name]}
        chunk_size = _CHARACTERS_PER_CHUNK // (8 if self.pretrained else 1)
        chunks = (
            map(self._encode_texts, _iter_text_chunks(inputs, chunk_size))
            if isinstance(inputs, list)
            else [inputs]
        )
        raw = [self.predict_raw_logits(chunk, terms) for chunk in chunks]
        return {
            m: np.concatenate([combine_logits(self.logit_weights[m], part) for part in raw]) for m in models
        }

    def _encode_texts(self, texts: list[str]) -> TokenizedTexts:
        tokenized = tokenize_texts(texts)
        return (
            EmbeddedTexts.attach(tokenized, self.pretrained.encode_texts(texts))
            if self.pretrained
            else tokenized
        )

    def predict_logits(self, inputs: Inputs) -> np.ndarray:
        return self.predict_logits_by_model(inputs, [self.selected_model])[self.selected_model]

    def state_dict(self) -> dict[str, Any]:
        return self.input_spec.state_dict() | {
            "target": self.target.state_dict(),
            "design": self.network.hyperparameters.state_dict(),
            "recipes": list(self.logit_weights.items()),
            "pretrained": self.pretrained and self.pretrained.state_dict(),
        }

    def get_weights(self) -> dict[str, np.ndarray]:
        return (
            add_key_prefix("encoder", self.encoder.state_dict())
            | add_key_prefix("network", self.network.state_dict())
            | {"linear.weights": self.linear.weights, "linear.bias": self.linear.bias}
            | add_key_prefix("pretrained", self.pretrained.get_weights() if self.pretrained else {})
            | self.record.get_weights()
        )

    @classmethod
    def from_run(cls, run: SavedRun, device: torch.device) -> Self:
        state, weights = run.state, run.weights
        spec, target = InputSpec.from_state_dict(state), TargetEncoder.from_state_dict(state["target"])
        encoder_class = TextEncoder if spec.is_text else SequenceEncoder
        encoder = encoder_class.from_state_dict(strip_key_prefix("encoder", weights))
        hyperparameters = Hyperparameters.from_state_dict(state["design"])
        build_network = partial(ClassifierNetwork, hyperparameters, encoder, target.output_size)
        network = load_module(build_network, strip_key_prefix("network", weights), device)
        linear = LinearModel(weights["linear.weights"], weights["linear.bias"])
        pretrained = state["pretrained"] and PretrainedTextEncoder.from_state_dict(
            state["pretrained"], strip_key_prefix("pretrained", weights), device
        )
        return cls(
            spec,
            target,
            encoder,
            network,
            linear,
            dict(state["recipes"]),
            pretrained,
            TrainingRecord.from_run(run),
        )


def _iter_text_chunks(texts: list[str], character_count: int) -> Iterator[list[str]]:
    chunk_ids = np.cumsum([len(text) + 1 for text in texts]) // character_count
    bounds = [0, *(np.flatnonzero(np.diff(chunk_ids)) + 1), len(texts)]
    return (texts[start:end] for start, end in pairwise(bounds))
