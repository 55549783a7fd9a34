"""PyTorch's kernels for the standard cells, which are cuDNN on CUDA."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from gatework._torch_compat import update_flat_weights
from gatework.engine.backends.base import Backend, BackendRequest, Path
from gatework.engine.types import BatchLayout, ScanInputs, ScanOutputs, ScanSpec, StackSpec

# By cell ID: the kernel of a whole stack, and that of a single step.
KERNELS: dict[str | None, Any] = {
    "rnn_tanh": (torch.rnn_tanh, torch.rnn_tanh_cell),
    "rnn_relu": (torch.rnn_relu, torch.rnn_relu_cell),
    "lstm": (torch.lstm, torch.lstm_cell),
    "gru": (torch.gru, torch.gru_cell),
}


def is_small_step(batch_size: int, gate_count: int, input_size: int, hidden_size: int) -> bool:
    """Whether the launch overhead of a compiled kernel exceeds its gain over PyTorch's, on a CPU."""
    # In multiply-adds. The element-wise operations on one unit cost 400. Up to 4 rows are memory-bound.
    return max(batch_size, 4) * gate_count * hidden_size * (input_size + hidden_size + 400) < 15_000_000


class AtenBackend(Backend):
    path = Path("pytorch", "PyTorch has a kernel for this cell")

    def get_unsupported_reason(self, request: BackendRequest) -> str | None:
        spec = request.stack and request.stack.spec
        is_standard = spec and spec.cell_id in KERNELS and not spec.traced
        has_resets = request.layout is not None and request.layout.resets is not None
        is_supported = (
            is_standard and not has_resets and (request.allow_shared_dropout_mask or not spec.masked)
        )
        return None if is_supported else "PyTorch has no kernel for this cell and these options"

    def run_scan(self, spec: ScanSpec, layout: BatchLayout, inputs: ScanInputs) -> ScanOutputs:
        """Run a single step. Sequences go through `run_stack`."""
        x, (weights,) = inputs.x, inputs.weights
        h = [x.new_zeros(x.shape[0], weights.weight_hh.shape[1]) if s is None else s for s in inputs.state]
        result = KERNELS[spec.cell_id][1](x, h if len(h) > 1 else h[0], *weights[:4])
        state = result if len(h) > 1 else [result]
        return ScanOutputs(state[:1], state)

    def run_stack(self, layer: Any, stack: StackSpec, layout: BatchLayout, inputs: ScanInputs) -> tuple:
        """All sequences share one recurrent dropout mask, which is folded into `weight_hh`."""
        if inputs.x.is_cuda:
            update_flat_weights(layer)  # cuDNN needs one weight buffer, which replacing a parameter undoes.
        if not stack.spec.masked:
            return *_run_kernel(layer, stack, layout, inputs), ()
        ones, rate = torch.ones_like(inputs.weights[0].weight_hh[0]), layer.recurrent_dropout
        masked = [w._replace(weight_hh=w.weight_hh * dropout(ones, rate)) for w in inputs.weights]
        with warnings.catch_warnings():
            # The masked weights are new in each call, so cuDNN must copy them regardless.
            warnings.filterwarnings("ignore", "RNN module weights are not part")
            return *_run_kernel(layer, stack, layout, inputs._replace(weights=masked)), ()


BACKEND = AtenBackend()


def _run_kernel(layer: Any, stack: StackSpec, layout: BatchLayout, inputs: ScanInputs) -> tuple:
    (x, state, weights), (batch_size, step_count, batch_first, lengths, batch_sizes) = inputs[:3], layout[:5]
    shapes = [(len(weights), batch_size, width) for width in (stack.output_size, stack.hidden_size)]
    initial = [x.new_zeros(shapes[k]) if s is None else s for k, s in enumerate(state)]
    flat_weights = [tensor for group in weights for tensor in group if tensor is not None]
    options = (flat_weights, layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional)

    def call_kernel(data: Sequence[Tensor], hx: Sequence[Tensor], *flags: bool) -> tuple:
        results = KERNELS[stack.spec.cell_id][0](*data, hx if len(hx) > 1 else hx[0], *options, *flags)
        return results[0], results[1:]

    if batch_sizes is not None:
        return call_kernel([x, batch_sizes], initial)
    if lengths is None or batch_size == 0:
        return call_kernel([x], initial, batch_first)
    # Packing rejects empty sequences, so they run for one step of zeros, whose result is discarded.
    # Sorting on the host avoids the copies in PyTorch's unsorted packing, which wait for the GPU.
    sorted_lengths, order = lengths.clamp(min=1).sort(descending=True)
    host_tensors = order, order.argsort(), (lengths == 0)[:, None]
    order, inverse, is_empty = (tensor.to(x.device, non_blocking=x.is_cuda) for tensor in host_tensors)
    row_mask, batch_axis = (is_empty[:, None], 0) if batch_first else (is_empty, 1)
    x = x.masked_fill(row_mask, 0).index_select(batch_axis, order)
    packed = pack_padded_sequence(x, sorted_lengths, batch_first)
    output, final = call_kernel(packed[:2], [s.index_select(1, order) for s in initial])
    output, _ = pad_packed_sequence(PackedSequence(output, packed.batch_sizes), batch_first, 0, step_count)
    final = [i.where(is_empty, s.index_select(1, inverse)) for i, s in zip(initial, final, strict=True)]
    return output.index_select(batch_axis, inverse).masked_fill(row_mask, 0), final
