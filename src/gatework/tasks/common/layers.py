"""Layer lookup and dropout for the networks of all tasks."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, ones_like, zeros_like
from torch.nn import functional

from gatework import nn
from gatework.nn.base import RecurrentBase

_ZONEOUT_RATE = 0.1

# Each takes the arguments of `torch.nn.GRU`, and `recurrent_dropout`.
LAYER_BY_CELL: dict[str, Callable[..., RecurrentBase]] = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn": nn.RNN,
    "lstm-layer-norm": partial(nn.LSTM, layer_norm=True),
    "gru-layer-norm": partial(nn.GRU, layer_norm=True),
    "lstm-zoneout": partial(nn.LSTM, zoneout=_ZONEOUT_RATE),
    "gru-zoneout": partial(nn.GRU, zoneout=_ZONEOUT_RATE),
    "slstm": nn.SLSTM,
    "mingru": nn.MinGRU,
}


@cache
def get_cell(name: str) -> nn.Cell:
    """Return the cell of `LAYER_BY_CELL[name]`, for its states and gates. No random number is consumed."""
    return LAYER_BY_CELL[name](1, 1, device="meta").cell


def count_matrices(name: str) -> int:
    """Return the number of (H, H) weight matrices in one layer whose input has H features."""
    return len(get_cell(name).gates) + len(get_cell(name).recurrent_gates)


def make_initial_state(name: str, memory: Tensor) -> Tensor | tuple[Tensor, ...]:
    """Return the state whose cell state, if it has one, is `memory`, and whose h is its tanh."""
    # sLSTM's n must be 1, because at 0 the cell would ignore c.
    parts: dict[str, Any] = {"h": torch.tanh, "c": Tensor.contiguous, "n": ones_like, "m": zeros_like}
    state = tuple(parts[part](memory) for part in get_cell(name).states)
    return state if len(state) > 1 else state[0]


def apply_dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Like `functional.dropout`, whose CPU kernel spends a 64-bit random number on each element."""
    return x * _sample_mask(x, x.shape, rate) if training and rate else x


def apply_variational_dropout(x: Tensor, rate: float, training: bool, time_axis: int) -> Tensor:
    """Apply dropout with one mask for all the steps along `time_axis`."""
    if not training or not rate:
        return x
    return x * _sample_mask(x, (*x.shape[:time_axis], 1, *x.shape[time_axis + 1 :]), rate)


def _sample_mask(x: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
    """Return a scaled dropout mask with the device and dtype of `x`. NumPy has the lower cost per call."""
    if rate >= 1 or not x.is_cpu:
        return functional.dropout(x.new_ones(shape), rate)
    count, threshold = math.prod(shape), min(round(rate * 2**16), 2**16 - 1) - 2**15
    bits = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None).numpy().view(np.int16)
    mask = (bits[:count].reshape(shape) >= threshold) * np.float32(1 / (1 - rate))
    return torch.from_numpy(mask).to(x.dtype)


def add_projected(inputs: list[Tensor], projected: Tensor) -> list[Tensor]:
    """Add to each member's inputs its block of the `projected` encoder vectors."""
    return list(map(torch.add, inputs, projected.chunk(len(inputs), dim=2)))
