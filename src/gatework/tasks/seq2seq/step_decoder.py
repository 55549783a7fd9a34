"""The decoder network as the step function of beam search."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatework.preprocessing.text.beam_search import FIRST_TOKEN_ID, Candidates
from gatework.preprocessing.text.seq2seq_tokenizer import BOS_EOS_ID
from gatework.tasks.seq2seq.decoder import Decoder
from gatework.tasks.seq2seq.encoders import EncoderOutput


class TorchStepDecoder:
    """Implements `StepDecoder`. Only each hypothesis' likeliest tokens leave the device."""

    def __init__(self, decoder: Decoder, encoded: EncoderOutput) -> None:
        self.decoder, self.encoded, self.states = decoder, encoded, decoder.get_initial_states(encoded)

    def run_step(self, token_ids: np.ndarray, parents: np.ndarray) -> Candidates:
        states = _select_states(self.states, self._to_tensor(parents.ravel()))
        log_probabilities, self.states = run_decoder_step(
            self.decoder, self._to_tensor(token_ids), states, self.encoded
        )
        others = log_probabilities[..., FIRST_TOKEN_ID:]
        top = others.topk(min(token_ids.shape[1], others.shape[2]), sorted=False)
        values = torch.cat([log_probabilities[..., BOS_EOS_ID, None], top.values], 2)
        ids = torch.nn.functional.pad(top.indices + FIRST_TOKEN_ID, (1, 0), value=BOS_EOS_ID)
        return Candidates(values.cpu().numpy(), ids.cpu().numpy())

    def keep_sources(self, indices: np.ndarray) -> None:
        self.encoded = self.encoded.take(self._to_tensor(indices))

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.encoded.states.device)


def run_decoder_step(
    decoder: Decoder, token_ids: Tensor, states: list[Any], encoded: EncoderOutput
) -> tuple[Tensor, list[Any]]:
    """Map (sources, beams) `token_ids` to (sources, beams, vocabulary) log-probabilities, and new states."""
    outputs, states, _ = decoder(token_ids.reshape(-1, 1), states, encoded, None)
    return decoder.output(outputs).log_softmax(2).view(*token_ids.shape, -1), states


def _select_states(states: Any, indices: Tensor) -> Any:
    if isinstance(states, Tensor):
        return states.index_select(1, indices)
    return type(states)(_select_states(state, indices) for state in states)
