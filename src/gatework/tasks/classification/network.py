"""The classifier's network, and its default hyperparameters."""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear, ModuleList, functional

from gatework.preprocessing.ragged import Ragged, make_sorted_batches
from gatework.tasks.classification.encoders import NetworkInputs, SequenceEncoder, TextEncoder
from gatework.tasks.classification.front_end import ConvolutionalFrontEnd, augment_patches
from gatework.tasks.classification.target import TargetEncoder
from gatework.tasks.common.embedding import WordEmbedding
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.layers import add_projected, apply_variational_dropout
from gatework.training import LossOutput, copy_to_device

_STEPS_PER_BATCH = 16384
_FRONT_END_SIZE = 64
_PRETRAINED_DROPOUT = 0.3
_MIN_ROWS_FOR_FULL_SCHEDULE = 2000


class ClassifierNetwork(torch.nn.Module):
    """An ensemble of recurrent stacks, each with a linear head over every step or over pooled steps."""

    def __init__(
        self, hyperparameters: Hyperparameters, encoder: TextEncoder | SequenceEncoder, output_size: int
    ) -> None:
        super().__init__()
        self.hyperparameters, self.output_size = hyperparameters, output_size
        self.per_step = isinstance(encoder, SequenceEncoder) and encoder.per_step
        vocabulary = encoder.vocabulary if isinstance(encoder, TextEncoder) else None
        self.embedding = vocabulary and WordEmbedding(vocabulary, hyperparameters)
        members = range(hyperparameters.ensemble_size)
        self.front_ends, self.projection = ModuleList(), None
        size = hyperparameters.input_size
        if isinstance(encoder, TextEncoder):
            if encoder.pretrained_size:
                self.projection = Linear(encoder.pretrained_size, len(members) * size, bias=False)
        elif encoder.convolutions:
            self.front_ends.extend(
                ConvolutionalFrontEnd(encoder.input_size, encoder.stride, size) for _ in members
            )
        self.stacks = ModuleList(hyperparameters.build_recurrent_layer() for _ in members)
        pooled_size = hyperparameters.output_size * (1 if self.per_step else 2 if vocabulary else 3)
        self.heads = ModuleList(Linear(pooled_size, output_size) for _ in members)

    def forward(self, inputs: list[Tensor], lengths: Tensor, step_indices: Tensor | None = None) -> Tensor:
        """Map each member's (B, T, size) word vectors or patches to (members, B, outputs) logits.

        Per-step logits are (members, B, T, outputs), or with flat `step_indices` (members, steps, outputs).
        """
        divisors, logits = copy_to_device(lengths.clamp(min=1)[:, None], inputs[0].device).to(inputs[0]), []
        if self.front_ends:
            inputs = [front_end(x, lengths) for front_end, x in zip(self.front_ends, inputs, strict=True)]
        for x, stack, head in zip(inputs, self.stacks, self.heads, strict=True):
            h, state = stack(x, lengths=lengths)
            if self.per_step:
                features = h if step_indices is None else h.flatten(0, 1).index_select(0, step_indices)
            else:
                # Padding is zero, so the maximum is clamped at zero whether or not a row is padded.
                pooled = [h.amax(dim=1).relu(), h.sum(dim=1) / divisors]
                if self.embedding is None:
                    final_hidden = state[0] if isinstance(state, tuple) else state
                    pooled += final_hidden[-1 - self.hyperparameters.bidirectional :].unbind()
                features = torch.cat(pooled, dim=1)
            logits.append(head(functional.dropout(features, self.hyperparameters.dropout, self.training)))
        return torch.stack(logits)

    def compute_loss(self, inputs: NetworkInputs, targets: Ragged, rows: np.ndarray) -> LossOutput:
        """Return the mean of the members' separate losses, which keeps the members diverse."""
        batch, y = inputs.sequences.take(rows), targets.take(rows).values
        embedded = (
            self.embedding.embed_with_dropout(inputs.bags, batch) if self.embedding and inputs.bags else None
        )
        logits = self._run_batch(batch, self._add_pretrained(embedded, inputs, rows))
        if y.ndim > 1:
            y_true = copy_to_device(torch.from_numpy(y).to(logits.dtype), logits.device).expand_as(logits)
            total = functional.binary_cross_entropy_with_logits(logits, y_true, reduction="sum")
            return LossOutput(total / (len(logits) * len(y)), len(y))
        if (is_missing := np.isnan(y)).any():
            labelled = np.flatnonzero(~is_missing)
            logits, y = logits.index_select(1, copy_to_device(labelled, logits.device)), y[labelled]
        y_true = copy_to_device(torch.from_numpy(y).to(logits.dtype), logits.device).repeat(len(logits))
        if self.output_size == 1:
            total = functional.mse_loss(logits.flatten(), y_true, reduction="sum") / 2
        else:
            total = functional.cross_entropy(logits.flatten(0, 1), y_true.long(), reduction="sum")
        return LossOutput(total / max(len(y_true), 1), len(y))

    @torch.no_grad()
    def predict_logits(self, inputs: NetworkInputs) -> np.ndarray:
        """Return the ensemble mean, with a row per sequence or per step."""
        sequences, word_vectors = inputs.sequences, self.embedding(inputs.bags) if self.embedding else []
        row_count = len(sequences.values if self.per_step else sequences)
        logits = np.empty((row_count, self.output_size), np.float32)
        for rows in make_sorted_batches(sequences.lengths, _STEPS_PER_BATCH):
            batch, indices = sequences.take(rows), sequences.get_flat_indices(rows) if self.per_step else rows
            embedded = self.embedding.gather_padded(word_vectors, batch) if self.embedding else None
            logits[indices] = (
                self._run_batch(batch, self._add_pretrained(embedded, inputs, rows)).mean(0).cpu().numpy()
            )
        return logits

    def _add_pretrained(
        self, embedded: list[Tensor] | None, inputs: NetworkInputs, rows: np.ndarray
    ) -> list[Tensor] | None:
        if not (embedded and self.projection and inputs.pretrained):
            return embedded
        vectors = copy_to_device(inputs.pretrained.take(rows).to_padded(), embedded[0].device).float()
        projected = self.projection(apply_variational_dropout(vectors, _PRETRAINED_DROPOUT, self.training, 1))
        return add_projected(embedded, projected)

    def _run_batch(self, batch: Ragged, embedded: list[Tensor] | None) -> Tensor:
        device = next(self.parameters()).device
        inputs = embedded or [copy_to_device(batch.to_padded(), device)] * len(self.stacks)
        step_indices = (
            copy_to_device(np.flatnonzero(batch.get_valid_mask()), device) if self.per_step else None
        )
        lengths = torch.from_numpy(batch.lengths)
        # A class survives a small distortion, but a number to predict may not.
        if self.training and self.front_ends and self.output_size > 1:
            inputs = [augment_patches(inputs[0], lengths, cast(int, self.front_ends[0].stride))] * len(inputs)
        return self(inputs, lengths, step_indices)


def infer_text_hyperparameters(
    lengths: np.ndarray, target: TargetEncoder, has_encoder: bool
) -> Hyperparameters:
    """Fewer rows get more epochs. Many classes get wider layers and less input dropout."""
    row_count, has_many_classes = len(lengths), target.output_size > 10
    epochs = int(np.clip(round((14 if has_many_classes else 9) * (6000 / row_count) ** 0.3), 2, 30))
    hidden_size = 96 if has_many_classes else 64 if has_encoder else 32
    # Each text has a fixed overhead of about 10 words.
    member_cost = epochs * (lengths.sum() + 10 * row_count) * hidden_size / 32
    defaults = Hyperparameters(
        hidden=hidden_size,
        layers=1,
        ensemble_size=int(np.clip(18_000_000 // member_cost, 1, 2)),
        input_size=hidden_size,
        dropout=0.35 if has_many_classes else 0.2,
        epochs=epochs,
        batch_size=int(np.clip(2 ** round(math.log2(row_count**0.5)), 16, 256)),
        learning_rate=0.008,
        weight_decay=0.4,
        embedding_learning_rate=0.2 if has_many_classes else 0.3,
        feature_dropout=0.5 if has_many_classes else 0.65,
        word_dropout=0.1 if has_many_classes or row_count > 20_000 else 0.25,
    )
    if row_count >= _MIN_ROWS_FOR_FULL_SCHEDULE or target.multi_label:
        return defaults
    # On few rows, the blend is as accurate with one network that takes fewer, larger steps.
    return replace(
        defaults,
        hidden=min(hidden_size, 48),
        ensemble_size=1,
        input_size=min(hidden_size, 64),
        dropout=0.2,
        epochs=round(11 * (800 / max(row_count, 100)) ** 0.3),
        batch_size=int(np.clip(2 ** round(math.log2(2 * row_count**0.5)), 16, 64)),
        learning_rate=0.03 if has_many_classes else 0.016,
        embedding_learning_rate=0.5 if has_many_classes else 0.4,
    )


def infer_sequence_hyperparameters(lengths: np.ndarray, encoder: SequenceEncoder) -> Hyperparameters:
    row_count = len(lengths)
    batch_size = int(np.clip(2 ** round(math.log2(row_count**0.5)), 4, 128))
    # Convolutions find local shapes in few updates, and leave less for the recurrent layer to do.
    is_small = encoder.convolutions is not None and row_count < 1000
    update_count = max(200 if is_small else 600, 20 * row_count**0.5)
    epochs = int(np.clip(round(update_count / math.ceil(row_count / batch_size)), 3, 200))
    return Hyperparameters(
        hidden=32 if is_small else 64,
        layers=1,
        ensemble_size=int(np.clip(4_000_000 // (epochs * lengths.sum()), 1, 3)),
        input_size=_FRONT_END_SIZE if encoder.convolutions else encoder.input_size,
        dropout=0.1,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=0.01,
        weight_decay=0.05,
    )
