"""A linear-chain conditional random field. Its forward algorithm runs as a compiled cell."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gatework.cells import Cell, Step
from gatework.engine.backends.base import BackendRequest
from gatework.engine.dispatch import select_backend
from gatework.engine.types import BatchLayout, ScanInputs, ScanSpec, StackSpec, Weights
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.tag_decoding import decode_viterbi
from gatework.training.device import copy_to_device, is_asynchronous

# Added to each state's potential, so that it and its gradient stay finite in float32.
_MIN_POTENTIAL = 1e-25


def crf_forward(step: Step, alpha: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    """One step of the scaled forward algorithm. The weights and the input are potentials."""
    alpha = step.recurrent("transition", alpha) * step.raw_input() + _MIN_POTENTIAL
    total = alpha.sum(-1, keepdim=True)
    return alpha / total, log_scale + total.log()


_SCAN_SPEC = ScanSpec(Cell(crf_forward, gates=("transition",), states=("alpha", "log_scale")))


class Crf(torch.nn.Module):
    """`transitions[i, j]` scores state j after state i. The last index is the sentence boundary."""

    allowed: Tensor

    def __init__(self, state_count: int) -> None:
        super().__init__()
        self.transitions = torch.nn.Parameter(torch.zeros(state_count + 1, state_count + 1))
        self.register_buffer("allowed", torch.ones(state_count + 1, state_count + 1, dtype=torch.bool))

    def forward(self, emissions: Tensor, states: np.ndarray, offsets: np.ndarray) -> Tensor:
        """Return the total negative log-likelihood of `states`. `emissions` is (tokens, states)."""
        # Without the Triton kernels, a GPU would run the scan in the slower reference loop.
        emissions = emissions if is_asynchronous(emissions.device) else emissions.cpu()
        emissions = emissions - emissions.detach().amax(dim=1, keepdim=True)
        device, size = emissions.device, len(self.transitions)
        transitions = self.mask_transitions().to(device)
        boundaries = np.full(len(offsets) - 1, size - 1)
        sources, targets = (
            np.insert(states, offsets[:-1], boundaries),
            np.insert(states, offsets[1:], boundaries),
        )
        gold_transitions = transitions.flatten().index_select(
            0, copy_to_device(sources * size + targets, device)
        )
        gold_emissions = emissions.gather(1, copy_to_device(states[:, None], device))
        log_partitions = _compute_log_partitions(emissions, transitions, offsets)
        return log_partitions.sum() - gold_emissions.sum() - gold_transitions.sum()

    def decode(self, emissions: Tensor, offsets: np.ndarray) -> np.ndarray:
        transitions = self.mask_transitions().detach().cpu().numpy()
        return decode_viterbi(emissions.cpu().numpy(), transitions, offsets)

    def mask_transitions(self) -> Tensor:
        return self.transitions.masked_fill(~self.allowed, -torch.inf)


def _compute_log_partitions(emissions: Tensor, transitions: Tensor, offsets: np.ndarray) -> Tensor:
    """Return each sentence's log partition function. Its gradient is the backward algorithm."""
    tokens, size = Ragged(np.arange(len(emissions)), offsets), len(transitions)
    indices = copy_to_device(tokens.to_padded(), emissions.device)
    x = pad(emissions.exp(), (0, 1)).index_select(0, indices.flatten()).unflatten(0, indices.shape)
    potentials = transitions.exp()
    initial = pad(x.new_ones(1, len(x), 1), (size - 1, 0))
    inputs = ScanInputs(
        x, [initial, None], [Weights(torch.zeros_like(potentials), potentials.T.contiguous())]
    )
    layout = BatchLayout(len(x), x.shape[1], batch_first=True, lengths=torch.from_numpy(tokens.lengths))
    stack = StackSpec(_SCAN_SPEC, size, size, size, has_bias=False)
    backend, _ = select_backend(BackendRequest("stack", inputs.flatten(), None, stack, layout))
    alpha, log_scale = backend.run_scan(_SCAN_SPEC, layout, inputs).state
    return log_scale[0, :, 0] + (alpha[0] @ potentials[:, -1]).log()
