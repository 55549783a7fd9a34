"""The encoder-decoder network, and its default hyperparameters."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.beam_search import search_in_batches
from gatework.preprocessing.text.seq2seq_tokenizer import BOS_EOS_ID
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.warm_start import copy_weights
from gatework.tasks.seq2seq.decoder import Decoder, DecoderOutput
from gatework.tasks.seq2seq.encoders import EncoderOutput, ImageEncoder, TextEncoder, VectorEncoder
from gatework.tasks.seq2seq.step_decoder import TorchStepDecoder
from gatework.training import LossOutput, copy_to_device


class Seq2SeqNetwork(torch.nn.Module):
    """`source_shape` is (vocabulary size,) for text, (regions, features) for vectors, and () for images."""

    def __init__(
        self, hyperparameters: Hyperparameters, source_shape: Sequence[int], vocabulary_size: int
    ) -> None:
        super().__init__()
        self.hyperparameters, self.source_shape = hyperparameters, list(source_shape)
        encoder_class = (ImageEncoder, TextEncoder, VectorEncoder)[len(source_shape)]
        self.encoder = encoder_class(hyperparameters, *source_shape)
        self.decoder = Decoder(hyperparameters, vocabulary_size)

    @torch.no_grad()
    def initialize_from(self, initial: "Seq2SeqNetwork") -> None:
        """Copy the weights of a network with a prefix of this one's tokens. New tokens start improbable."""
        for name, parameter in self.decoder.output.named_parameters():
            parameter[:] = initial.decoder.output.get_parameter(name).mean(0).to(parameter.device)
        copy_weights(initial, self)

    def forward(self, sources: Ragged, targets: Ragged) -> DecoderOutput:
        """Decode with teacher forcing."""
        encoded = self._encode(sources)
        previous_ids = np.roll(targets.to_padded(), 1, axis=1)
        previous_ids[:, 0] = BOS_EOS_ID
        states, lengths = self.decoder.get_initial_states(encoded), torch.from_numpy(targets.lengths)
        return self.decoder(self._to_tensor(previous_ids), states, encoded, lengths)

    def compute_loss(self, sources: Ragged, targets: Ragged, normalizer: float) -> LossOutput:
        """The summed loss is divided by `normalizer`, so a token has the same weight in every batch."""
        valid_indices = self._to_tensor(np.flatnonzero(targets.get_valid_mask()))
        outputs = self(sources, targets).outputs.flatten(0, 1).index_select(0, valid_indices)
        smoothed_loss, loss = self.decoder.compute_losses(outputs, self._to_tensor(targets.values))
        token_count = len(valid_indices)
        return LossOutput(smoothed_loss / normalizer, token_count, loss.detach(), is_sum=True)

    @torch.no_grad()
    def generate(self, sources: Ragged, max_lengths: np.ndarray, beam_size: int) -> list[list[int]]:
        def start_decoder(batch: Ragged) -> TorchStepDecoder:
            return TorchStepDecoder(self.decoder, self._encode(batch))

        return search_in_batches(start_decoder, sources, max_lengths, beam_size)

    def _encode(self, sources: Ragged) -> EncoderOutput:
        return self.encoder(self._to_tensor(sources.to_padded()), torch.from_numpy(sources.lengths))

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return copy_to_device(array, self.decoder.query_scale.device)


def infer_hyperparameters(target_lengths: np.ndarray, has_text_sources: bool) -> Hyperparameters:
    token_count = int(target_lengths.sum())
    is_large = token_count > 150_000
    return Hyperparameters(
        hidden=256 if is_large else 128,
        layers=2 if has_text_sources or is_large else 1,
        ensemble_size=1,
        input_size=64,
        dropout=0.1 if is_large else 0.2,
        epochs=int(np.clip(round(30 * (40_000 / token_count) ** 0.5), 3, 40)),
        batch_size=int(np.clip(round(1.5 * token_count**0.5 / target_lengths.mean()), 4, 256)),
        learning_rate=(0.004 if is_large else 0.007) if has_text_sources else 0.002,
        weight_decay=0.1,
    )
