"""The interface between the layers and the backends."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout, linear

from gatework.engine.types import BatchLayout, ScanInputs, ScanOutputs, ScanSpec, StackSpec


class Path(NamedTuple):
    """How a call runs: on Gatework's kernels, on PyTorch's (cuDNN on CUDA), or in the reference loop."""

    name: Literal["compiled", "pytorch", "reference"]
    reason: str

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class BackendRequest(NamedTuple):
    operation: Literal["stack", "step", "stream", "cross_entropy"]
    tensors: Sequence[Any]  # the input first (for a stream, only weights); others may be None
    backend_name: str | None = None
    stack: Any = None  # a StackSpec, except for "cross_entropy"
    layout: BatchLayout | None = None  # for "stack" and "step"
    allow_shared_dropout_mask: bool = False


class Backend:
    """A subclass sets `path` and implements `run_scan`. The other operations have defaults."""

    path: Path

    def get_unsupported_reason(self, request: BackendRequest) -> str | None:
        """Return why this backend does not take the call, or None if it does. Dynamo traces this method."""
        return None

    def run_scan(self, spec: ScanSpec, layout: BatchLayout, inputs: ScanInputs) -> ScanOutputs:
        """Run one layer in all its directions, or a single step. The outputs are differentiable."""
        raise NotImplementedError

    def run_stack(self, layer: Any, stack: StackSpec, layout: BatchLayout, inputs: ScanInputs) -> tuple:
        """Run all layers, given all their weights and states. `layer` supplies the mode and dropout rates.

        Returns the output, the final state and, for a traced scan, each layer's sequences and probes.
        """
        spec, _, hidden_size, output_size, layer_count, directions, _ = stack
        x, state, weights = inputs[:3]
        initial = [[s] * layer_count if s is None or layer_count == 1 else s.split(directions) for s in state]
        widths = [output_size, *[hidden_size] * (len(state) - 1)] if spec.traced else []
        final_states, traces, mask = [], [], None
        for index in range(layer_count):
            if index and layer.training and layer.dropout:
                x = _apply_dropout(x, layer.dropout, layout.batch_first)
            if spec.masked:
                mask = x.new_ones(directions, layout.batch_size, output_size)
                mask = dropout(mask, layer.recurrent_dropout)
            probes = [x.new_zeros(*x.shape[:-1], directions * width).requires_grad_() for width in widths]
            layer_weights = weights[index * directions : (index + 1) * directions]
            noise = sample_noise(spec, x, directions * hidden_size) if spec.training else ()
            layer_inputs = ScanInputs(x, [s[index] for s in initial], layer_weights, mask, probes, noise)
            sequences, final_state = self.run_scan(spec, layout, layer_inputs)
            x = sequences[0]
            final_states.append(final_state)
            traces.append((sequences, probes))
        if layer_count > 1:
            final_state = [torch.cat(parts) for parts in zip(*final_states, strict=True)]
        return x, final_state, traces

    def create_stream(self, stack: StackSpec, weights: Sequence[Tensor]) -> Callable[..., Any] | None:
        """Snapshot the weights, or return None to make `Stream` call a copy of the layer.

        The result maps `(x, state, has_step_axis)` to `(output, state)`, or to None if it cannot read them.
        """
        return None

    def compute_cross_entropy(
        self, x: Tensor, weight: Tensor, bias: Any, y: Tensor, ignore_index: int
    ) -> Tensor:
        """Return the loss of each row of x (N, H), or zero where the target in y (N,) is `ignore_index`."""
        return cross_entropy(linear(x, weight, bias), y, reduction="none", ignore_index=ignore_index)


def sample_noise(spec: ScanSpec, x: Tensor, width: int) -> list[Tensor]:
    """Sampled outside the time loop, so that a seed gives the same masks on every backend."""
    return [
        torch.rand(*x.shape[:-1], width, dtype=x.dtype, device=x.device)
        for _ in range(spec.get_noise_count())
    ]


def _apply_dropout(x: Tensor, rate: float, batch_first: bool) -> Tensor:
    if not batch_first:
        return dropout(x, rate)
    # Sampled in time-major order, as in `torch.nn`, so that a seed gives the same mask.
    return x * dropout(x.new_ones(x.shape[1], x.shape[0], x.shape[2]), rate).transpose(0, 1)
