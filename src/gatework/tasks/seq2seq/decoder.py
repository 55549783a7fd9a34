"""The decoder: recurrent layers, each followed by dot-product attention over the encoder states."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gatework import nn
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.layers import apply_variational_dropout, make_initial_state
from gatework.tasks.seq2seq.encoders import EncoderOutput

_LABEL_SMOOTHING = 0.1
_HIDDEN_GAIN = 3  # h is within ±1 and usually much smaller, while the context has unit variance
# Below these sizes, a CPU spends longer dispatching operators than computing.
_MAX_FUSED_ATTENTION_PRODUCTS, _MAX_UNFUSED_LOGITS = 2_000_000, 65_536


class DecoderOutput(NamedTuple):
    outputs: Tensor  # (N, T, H), the input of the output layer
    states: list[Any]  # per layer
    attention: list[Tensor]  # per layer, (B, N / B * T, S)


class Decoder(torch.nn.Module):
    """There is no input feeding, so under teacher forcing each layer runs in one compiled call."""

    def __init__(self, hyperparameters: Hyperparameters, vocabulary_size: int) -> None:
        super().__init__()
        self.hyperparameters = hyperparameters
        hidden, layer_count = hyperparameters.hidden, hyperparameters.layers
        self.embedding = torch.nn.Embedding(vocabulary_size, hyperparameters.input_size)
        self.bridge = torch.nn.Linear(hidden, layer_count * hidden)
        single_layer = replace(hyperparameters, layers=1, bidirectional=False)
        self.layers = torch.nn.ModuleList(
            replace(single_layer, input_size=input_size).build_recurrent_layer()
            for input_size in [hyperparameters.input_size, *[hidden] * (layer_count - 1)]
        )
        self.query_scale = torch.nn.Parameter(torch.ones(layer_count, hidden))
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(hidden) for _ in range(layer_count))
        self.output = torch.nn.Linear(hidden, vocabulary_size)

    def get_initial_states(self, encoded: EncoderOutput) -> list[Any]:
        cells = self.bridge(encoded.summary)[None].chunk(self.hyperparameters.layers, 2)
        return [make_initial_state(self.hyperparameters.cell, memory) for memory in cells]

    def forward(
        self, previous_ids: Tensor, states: list[Any], encoded: EncoderOutput, lengths: Tensor | None
    ) -> DecoderOutput:
        """`previous_ids` is (N, T). Each of the B rows of `encoded` serves N / B consecutive rows of it."""
        dropout, hidden = self.hyperparameters.dropout, self.hyperparameters.hidden
        x, next_states, attention = self.embedding(previous_ids), [], []
        scales = (self.query_scale * (2 * hidden**-0.5)).unbind()
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            inputs = apply_variational_dropout(x, dropout, self.training, 1)
            h, state = layer(inputs, states[index], lengths=lengths)
            is_fused = self.training and lengths is not None and _can_fuse_attention(h, encoded)
            apply = partial(_apply_fused_attention, lengths) if is_fused else _apply_attention
            x, weights = apply(h, x if index else None, encoded, scales[index], norm)
            next_states.append(state)
            attention.append(weights)
        return DecoderOutput(apply_variational_dropout(x, dropout, self.training, 1), next_states, attention)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed cross-entropy of (tokens, H) `outputs`, with and without label smoothing."""
        weight, bias = self.output.weight, self.output.bias
        if outputs.is_cpu and len(outputs) * len(weight) <= _MAX_UNFUSED_LOGITS:
            log_probabilities = self.output(outputs).log_softmax(1)
            loss = functional.nll_loss(log_probabilities, targets, reduction="sum")
            return torch.lerp(loss, log_probabilities.sum() / -len(weight), _LABEL_SMOOTHING), loss
        loss = nn.linear_cross_entropy(outputs, weight, targets, linear_bias=bias, reduction="sum")
        # Smoothing adds the target logit minus the mean logit, which needs no full logit matrix.
        weight_term = (outputs * (weight.index_select(0, targets) - weight.mean(0))).sum()
        bias_term = (bias.index_select(0, targets) - bias.mean()).sum()
        return loss + _LABEL_SMOOTHING * (weight_term + bias_term), loss


def _apply_attention(
    h: Tensor, residual: Tensor | None, encoded: EncoderOutput, scale: Tensor, norm: Any
) -> tuple[Tensor, Tensor]:
    """Return the normalised sum of `h`, its context and `residual`, and the attention weights."""
    source_count, _, hidden = encoded.states.shape
    queries = (h * scale).reshape(source_count, -1, hidden)
    weights = torch.baddbmm(encoded.padding_mask, queries, encoded.states.mT).softmax(2)
    attended = torch.add((weights @ encoded.states).view(h.shape), h, alpha=_HIDDEN_GAIN)
    return norm(attended if residual is None else residual + attended), weights


def _can_fuse_attention(h: Tensor, encoded: EncoderOutput) -> bool:
    is_small = h.numel() * encoded.states.shape[1] <= _MAX_FUSED_ATTENTION_PRODUCTS
    return is_small and h.is_cpu and h.dtype == encoded.states.dtype == torch.float32


def _apply_fused_attention(
    lengths: Tensor | None,
    h: Tensor,
    residual: Tensor | None,
    encoded: EncoderOutput,
    scale: Tensor,
    norm: Any,
) -> tuple[Tensor, Tensor]:
    from gatework.tasks.seq2seq.fused_attention import FusedAttention  # Prediction does not import Numba.

    constants = encoded.padding_mask, lengths, _HIDDEN_GAIN, norm.eps
    return FusedAttention.apply(constants, residual, h, encoded.states, scale, norm.weight, norm.bias)
