"""The parts that the tasks' exports share: word inputs, pretrained encoders and recurrent state."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gatework.export import ExportSpec, GraphSpec, TensorSpec
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.serving.words import TOKENIZERS_REQUIREMENT
from gatework.tasks.common.embedding import FeatureVocabulary, WordEmbedding
from gatework.tasks.common.encoder import PretrainedTextEncoder, SubwordVectors
from gatework.tasks.common.layers import get_cell

LENGTHS = TensorSpec("lengths", ("batch",), "The unpadded length of each row, from 0 to `steps`.", "steps")


class PaddedWordEmbedding(torch.nn.Module):
    """`WordEmbedding` on padded tensors. Pretrained vectors are projected once, and become further rows."""

    table: Tensor

    def __init__(self, embedding: WordEmbedding, vocabulary: FeatureVocabulary) -> None:
        super().__init__()
        self.ensemble_size, tables = embedding.hyperparameters.ensemble_size, [embedding.table.cpu()]
        if vocabulary.vectors and embedding.projection:
            pretrained = torch.tensor(vocabulary.vectors.values, dtype=torch.float32)
            tables.append(pretrained @ embedding.projection.weight.detach().cpu().T)
        # Padding indexes row 0, which must exist even if the vocabulary is empty.
        self.register_buffer("table", torch.cat([*tables, tables[0].new_zeros(1, tables[0].shape[1])]))

    def forward(self, rows: Tensor, weights: Tensor, tokens: Tensor) -> list[Tensor]:
        """Return each member's (batch, steps, input_size) inputs."""
        vectors = (weights[:, None] @ functional.embedding(rows, self.table))[:, 0]
        return [
            functional.embedding(tokens, member_vectors)
            for member_vectors in vectors.chunk(self.ensemble_size, 1)
        ]

    def get_input_specs(self) -> list[TensorSpec]:
        return [
            TensorSpec("rows", ("words", "slots"), "Each distinct word's feature rows.", len(self.table)),
            TensorSpec("weights", ("words", "slots"), "Their weights."),
            TensorSpec("tokens", ("batch", "steps"), "Each step's word index; 0 on padding.", "words"),
            LENGTHS,
        ]


def get_embedding_parameters(vocabulary: FeatureVocabulary, ngram_sizes: tuple[int, int]) -> dict[str, Any]:
    return {
        "unicode_version": unicodedata.unidata_version,
        "ngram_sizes": ngram_sizes,
        "features": vocabulary.features.to_hex(),
        "pretrained": HashVocabulary(vocabulary.vectors.keys).to_hex() if vocabulary.vectors else [],
    }


def describe_context(encoder: PretrainedTextEncoder) -> TensorSpec:
    return TensorSpec("context", ("batch", "steps", encoder.size), "Each word's vector from the encoder.")


def add_text_encoder(spec: ExportSpec, encoder: PretrainedTextEncoder | None) -> ExportSpec:
    """Add the graph and the tokenizer of the run's pretrained encoder, if it has one."""
    if encoder is None:
        return spec
    shape, vocabulary_size = ("batch", "subwords"), encoder.model.config.vocab_size
    inputs = [
        TensorSpec("token_ids", shape, "With special tokens, and at most `max_length`.", vocabulary_size),
        TensorSpec("lengths", ("batch",), "The unpadded length of each row.", "subwords", 1),
    ]
    outputs = [
        TensorSpec("vectors", (*shape, encoder.size), "The mean of the upper layers, each normalized."),
        TensorSpec("pooled", ("batch", encoder.size), "The mean of the last layer over the subwords."),
    ]
    state = {"name": encoder.name, "revision": encoder.revision, "max_length": encoder.max_length}
    return spec._replace(
        parameters={**spec.parameters, "encoder": state | {"tokenizer": encoder.tokenizer.to_str()}},
        other_graphs={"pretrained": GraphSpec(SubwordVectors(encoder.model), inputs, outputs)},
        packages=[TOKENIZERS_REQUIREMENT],
    )


def describe_state(cell: str, shape: Sequence[int | str]) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Return the inputs and the outputs for the recurrent state of `cell`."""
    names = get_cell(cell).states
    inputs = [TensorSpec(name, shape, "The state before the first step.") for name in names]
    return inputs, [TensorSpec(f"new_{name}", shape, "The state after the last step.") for name in names]


def split_state(state: Sequence[Tensor], module_count: int) -> list[Any]:
    """Split each state tensor along its first axis, into the state argument of each recurrent module."""
    parts = zip(*(tensor.chunk(module_count) for tensor in state), strict=True)
    return [tensors if len(tensors) > 1 else tensors[0] for tensors in parts]


def stack_states(states: Sequence[Any]) -> list[Tensor]:
    """The inverse of `split_state`."""
    tuples = (state if isinstance(state, tuple) else (state,) for state in states)
    return [torch.cat(tensors) for tensors in zip(*tuples, strict=True)]
