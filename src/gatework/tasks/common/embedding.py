"""fastText-style subword embeddings: a weighted `embedding_bag` over hashed features, updated sparsely."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from gatework.data.text.word_vectors import WordVectors
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.ragged import Ragged
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.training.device import copy_to_device, is_asynchronous
from gatework.training.optimizers import Optimizer, ParamGroup


class FeatureBags(NamedTuple):
    """For each distinct word: its known features' rows, their weights, and its pretrained vector if any."""

    rows: Ragged
    weights: np.ndarray
    pretrained: np.ndarray | None


@dataclass(frozen=True, eq=False)
class FeatureVocabulary:
    features: HashVocabulary
    vectors: WordVectors | None

    @cached_property
    def _pretrained(self) -> HashVocabulary | None:
        return self.vectors and HashVocabulary(self.vectors.keys)

    def encode_bags(self, features: Ragged, weights: np.ndarray, words: np.ndarray) -> FeatureBags:
        """`words` holds the hash of each case-folded word, and `features` the hashes of its features."""
        rows = self.features.get_indices(features.values)
        pretrained = None
        if self.vectors and self._pretrained:
            indices = self._pretrained.get_indices(words)
            pretrained = self.vectors.values[indices] * (indices >= 0)[:, None]
        known_rows = features.with_values(rows).filter_values(rows >= 0)
        return FeatureBags(known_rows, weights[rows >= 0].astype(np.float32), pretrained)

    def state_dict(self) -> dict[str, np.ndarray]:
        arrays = {"features": self.features.keys}
        return arrays | ({"words": self.vectors.keys, "vectors": self.vectors.values} if self.vectors else {})

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        vectors = WordVectors(arrays["words"], arrays["vectors"]) if "words" in arrays else None
        return cls(HashVocabulary(arrays["features"]), vectors)


class Lookup(NamedTuple):
    """The table lookup of one training step: `sums[word] += weight * table[row]` for each entry."""

    sums: Tensor
    words: Tensor
    rows: Tensor
    weights: Tensor


class WordEmbedding(torch.nn.Module):
    """One table with a block of columns per ensemble member. `RowAdagrad` trains it, outside autograd."""

    table: Tensor

    def __init__(self, vocabulary: FeatureVocabulary, hyperparameters: Hyperparameters) -> None:
        super().__init__()
        self.hyperparameters, vectors = hyperparameters, vocabulary.vectors
        width = hyperparameters.ensemble_size * hyperparameters.input_size
        self.register_buffer("table", torch.empty(len(vocabulary.features), width).uniform_(-0.02, 0.02))
        self.projection = vectors and torch.nn.Linear(vectors.values.shape[1], width, bias=False)
        self.lookup: Lookup | None = None

    def forward(self, bags: FeatureBags, words: np.ndarray | None = None) -> list[Tensor]:
        """Return each member's (words, input_size) vectors for the indices `words` of `bags`, or for all."""
        rows, weights, pretrained = bags
        if words is not None:
            entries = Ragged.from_lengths(rows.get_flat_indices(words), rows.lengths[words])
            drop_rate = self.hyperparameters.feature_dropout * self.training
            entries = entries.filter_values(torch.rand(len(entries.values)).numpy() >= drop_rate)
            rows = entries.with_values(rows.values[entries.values])
            weights = weights[entries.values] / (1 - drop_rate)
            pretrained = None if pretrained is None else pretrained[words]
        indices, offsets, scales = map(self._to_tensor, (rows.values, rows.offsets, weights))
        sums = functional.embedding_bag(
            indices, self.table, offsets, mode="sum", per_sample_weights=scales, include_last_offset=True
        )
        if self.training:
            self.lookup = Lookup(sums.requires_grad_(), self._to_tensor(rows.get_row_ids()), indices, scales)
        if self.projection and pretrained is not None:
            x = self._to_tensor(pretrained).float()
            sums = sums + self.projection(functional.dropout(x, self.hyperparameters.dropout, self.training))
        return list(sums.chunk(self.hyperparameters.ensemble_size, dim=1))

    def embed_with_dropout(self, bags: FeatureBags, tokens: Ragged) -> list[Tensor]:
        """Return each member's (sequences, steps, input_size) batch, with feature and word dropout."""
        indices, words = pd.factorize(tokens.values)
        inputs = self.gather_padded(self(bags, words), tokens.with_values(indices))
        keep_rate = 1 - self.hyperparameters.word_dropout
        return [x * (torch.rand(*x.shape[:2], 1, device=x.device) < keep_rate).div(keep_rate) for x in inputs]

    def gather_padded(self, member_vectors: list[Tensor], tokens: Ragged) -> list[Tensor]:
        """Return each member's (sequences, steps, input_size) batch. Padded steps hold arbitrary values."""
        indices = self._to_tensor(tokens.to_padded())
        if not len(tokens.values):
            return [vectors.sum(0).expand(*indices.shape, -1) for vectors in member_vectors]
        return [v.index_select(0, indices.flatten()).unflatten(0, indices.shape) for v in member_vectors]

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return copy_to_device(array, self.table.device)


class RowAdagrad(Optimizer):
    """Adagrad with one accumulator per row, for the rows of the embedding's latest lookup.

    The table's gradient is never formed: each row is updated from the gradients of the words that use it.
    """

    def __init__(self, embedding: WordEmbedding, lr: float) -> None:
        super().__init__([embedding.table], lr=lr)
        self.embedding = embedding
        self.state[embedding.table]["squares"] = embedding.table.new_full((len(embedding.table),), 1e-12)

    def update_group(self, group: ParamGroup) -> None:
        table, lookup = self.embedding.table, self.embedding.lookup
        self.embedding.lookup = None
        if lookup is None or (gradient := lookup.sums.grad) is None:
            return
        accumulators = self.state[table]["squares"]
        squared_gradients = gradient.square().mean(1).index_select(0, lookup.words)
        accumulators.index_add_(0, lookup.rows, squared_gradients * lookup.weights.square())
        step_sizes = accumulators.index_select(0, lookup.rows).rsqrt_().mul_(lookup.weights)
        # Sparse addmm_ has no other kernels, and on CUDA it waits for the GPU.
        if table.device.type not in ("cpu", "cuda") or is_asynchronous(table.device):
            table.index_add_(0, lookup.rows, gradient[lookup.words] * step_sizes[:, None], alpha=-group["lr"])
            return
        entries = torch.stack([lookup.rows, lookup.words])
        updates = torch.sparse_coo_tensor(
            entries, step_sizes, (len(table), len(gradient)), check_invariants=False
        )
        table.addmm_(updates, gradient, alpha=-group["lr"])
