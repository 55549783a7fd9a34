"""The language model's network, and the exact loss of a text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout, linear, rms_norm
from torch.nn.utils.rnn import pad_sequence

import gatework.nn
from gatework.preprocessing.ragged import make_sorted_batches
from gatework.preprocessing.text.lm_tokens import EOS_ID, UNKNOWN_ID
from gatework.tasks.common.layers import LAYER_BY_CELL, apply_variational_dropout
from gatework.tasks.common.warm_start import copy_weights
from gatework.tasks.language_modeling.config import LanguageModelHyperparameters
from gatework.training import AdamW, copy_to_device, detach_state

_TOKENS_PER_CHUNK = 2048
_NORM_EPSILON = 1e-7


class LanguageModelNetwork(torch.nn.Module):
    """A pre-norm residual stack (RMSNorm) of recurrent layers over the token embeddings."""

    def __init__(self, hyperparameters: LanguageModelHyperparameters) -> None:
        super().__init__()
        self.hyperparameters, size = hyperparameters, hyperparameters.hidden_size
        self.embedding = torch.nn.Embedding(hyperparameters.vocabulary_size, size)
        self.layers, layer_class = torch.nn.ModuleList(), LAYER_BY_CELL[hyperparameters.cell]
        for _ in range(hyperparameters.layer_count):
            layer = layer_class(size, size, recurrent_dropout=hyperparameters.recurrent_dropout)
            layer.allow_shared_dropout_mask = True
            self.layers.append(layer)
        weight = torch.nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.output = None if hyperparameters.tied else torch.nn.Parameter(weight.detach().clone())
        self.bias = torch.nn.Parameter(torch.zeros(hyperparameters.vocabulary_size))

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight if self.output is None else self.output

    def forward(self, token_ids: Tensor, state: Any = None, lengths: Any = None) -> tuple[Tensor, list[Any]]:
        """Map (T, B) ids to (T, B, H) hidden vectors and each layer's detached final state."""
        x = self.embedding(copy_to_device(token_ids, self.bias.device))
        if self.training:  # word dropout
            x = x * dropout(x.new_ones(*token_ids.shape, 1), self.hyperparameters.dropout / 4)
        state = list(state or [None] * len(self.layers))
        for index, layer in enumerate(self.layers):
            normalized = rms_norm(x, x.shape[-1:], eps=_NORM_EPSILON)
            output, state[index] = layer(self._apply_dropout(normalized), state[index], lengths)
            x = x + output
        return self._apply_dropout(x), list(map(detach_state, state))

    @torch.no_grad()
    def initialize_from(self, initial: "LanguageModelNetwork", token_counts: np.ndarray) -> None:
        """Copy the weights of a network with a prefix of this one's tokens.

        The new tokens were <unk> to it, so they start from its vectors and divide its probability.
        """
        copy_weights(initial, self)
        size = initial.hyperparameters.vocabulary_size
        for weight in (self.embedding.weight, self.output_weight):
            weight[size:] = weight[UNKNOWN_ID]
        rows = np.r_[UNKNOWN_ID, size : len(token_counts)]
        counts = token_counts[rows] + 1
        self.bias[rows] = self.bias[UNKNOWN_ID] + self.bias.new_tensor(np.log(counts / counts.sum()))

    def make_step_function(self) -> Callable[[int, Any], tuple[Tensor, list[Any]]]:
        """Return a faster `forward` for one token of one sequence, on a snapshot of the layers."""
        streams, embeddings = list(map(gatework.nn.Stream, self.layers)), self.embedding.weight.detach()

        def run_step(token_id: int, state: Any) -> tuple[Tensor, list[Any]]:
            x, state = embeddings[token_id], list(state or [None] * len(streams))
            for index, stream in enumerate(streams):
                output, state[index] = stream(_normalize_vector(x), state[index])
                x = x + output
            return x, state

        return run_step

    def build_optimizer(self, learning_rate_scale: float = 1.0) -> AdamW:
        learning_rate = learning_rate_scale * 0.006 * min((160 / self.hyperparameters.hidden_size) ** 0.5, 2)
        learning_rate *= 0.4 if self.hyperparameters.cell == "rnn" else 1
        weights = [parameter for parameter in self.layers.parameters() if parameter.dim() > 1]
        biases = [parameter for parameter in self.layers.parameters() if parameter.dim() == 1]
        embeddings = [self.embedding.weight, *([] if self.output is None else [self.output])]
        groups: list[dict[str, Any]] = [
            {"params": weights},
            {"params": embeddings, "lr": 2 * learning_rate},
            {"params": [self.bias, *biases], "weight_decay": 0.0},
        ]
        return AdamW(groups, learning_rate, 0.1, betas=(0.9, 0.99))

    def compute_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        targets = copy_to_device(targets.long(), hidden.device)
        return gatework.nn.linear_cross_entropy(
            hidden, self.output_weight, targets, linear_bias=self.bias, reduction="none"
        )

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.output_weight, self.bias)

    def _apply_dropout(self, x: Tensor) -> Tensor:
        return apply_variational_dropout(x, self.hyperparameters.dropout, self.training, time_axis=0)


def _normalize_vector(x: Tensor) -> Tensor:
    """`rms_norm` of one vector. On a CPU, that dispatches seven operators."""
    if not x.is_cpu:
        return rms_norm(x, x.shape, eps=_NORM_EPSILON)
    values = x.numpy()
    return torch.from_numpy(values * (float(values @ values) / len(values) + _NORM_EPSILON) ** -0.5)


@torch.no_grad()
def iter_token_losses(network: LanguageModelNetwork, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield, in chunks, the loss of each token of one text, conditioned on all the preceding tokens."""
    state, previous_id = None, torch.tensor([[EOS_ID]], dtype=torch.int32)
    for block in filter(len, blocks):
        for targets in torch.tensor(block)[:, None].split(_TOKENS_PER_CHUNK):
            hidden, state = network(torch.cat([previous_id, targets[:-1]]), state)
            previous_id = targets[-1:]
            yield network.compute_losses(hidden, targets)[:, 0].cpu().double().numpy()


@torch.no_grad()
def compute_line_losses(network: LanguageModelNetwork, lines: Sequence[np.ndarray]) -> np.ndarray:
    """Return the total loss of each line, starting from the zero state."""
    totals, lengths = np.zeros(len(lines)), np.array([len(line) for line in lines], np.int64)
    for rows in make_sorted_batches(lengths, max_tokens := 4 * _TOKENS_PER_CHUNK):
        if lengths[rows[0]] > max_tokens:
            totals[rows] = sum(losses.sum() for losses in iter_token_losses(network, [lines[rows[0]]]))
            continue
        targets = pad_sequence([torch.tensor(lines[row]) for row in rows], padding_value=-100)
        inputs = torch.cat([torch.full_like(targets[:1], EOS_ID), targets[:-1].clamp(min=0)])
        hidden, _ = network(inputs, lengths=lengths[rows].tolist())
        totals[rows] = network.compute_losses(hidden, targets).cpu().double().sum(0).numpy()
    return totals
