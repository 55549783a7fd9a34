"""A trained language model: the network, its vocabulary and the training file's schema."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from gatework.data.tabular.schema import TableSchema
from gatework.preprocessing.text.lm_tokens import UNKNOWN_ID, Vocabulary
from gatework.runs import SavedRun
from gatework.tasks.common.warm_start import TrainingRecord
from gatework.tasks.language_modeling.config import LanguageModelHyperparameters
from gatework.tasks.language_modeling.network import LanguageModelNetwork, compute_line_losses
from gatework.training.weights import load_module


@dataclass(frozen=True, eq=False)
class LanguageModelPipeline:
    network: LanguageModelNetwork
    vocabulary: Vocabulary
    schema: TableSchema
    record: TrainingRecord  # of lines

    def score_lines(self, lines: Iterable[str]) -> pd.DataFrame:
        line_ids = list(map(self.vocabulary.encode_line, lines))
        losses = compute_line_losses(self.network, line_ids)
        lengths = np.array([len(ids) for ids in line_ids], np.int64)
        unknown_counts = np.array([(ids == UNKNOWN_ID).sum() for ids in line_ids], np.int64)
        scores = {"prediction": -losses, "perplexity": np.exp(losses / lengths)}
        return pd.DataFrame(scores | {"tokens": lengths, "unknown": unknown_counts})

    def state_dict(self) -> dict[str, Any]:
        state = {"design": self.network.hyperparameters.state_dict(), "schema": self.schema.state_dict()}
        return {**state, "tokens": self.vocabulary.tokens, "unit": self.vocabulary.unit}

    def get_weights(self) -> dict[str, np.ndarray]:
        weights = {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}
        return weights | self.record.get_weights()

    @classmethod
    def from_run(cls, run: SavedRun, device: torch.device) -> Self:
        vocabulary = Vocabulary(run.state["tokens"], run.state["unit"])
        # With this size, loading fails if the weights do not match the vocabulary.
        state = run.state["design"] | {"size": len(vocabulary)}
        hyperparameters = LanguageModelHyperparameters.from_state_dict(state)
        record = TrainingRecord.from_run(run)
        weights = {name: run.weights[name] for name in run.weights.keys() - record.get_weights()}
        network = load_module(lambda: LanguageModelNetwork(hyperparameters), weights, device)
        return cls(network, vocabulary, TableSchema.from_state_dict(run.state["schema"]), record)
