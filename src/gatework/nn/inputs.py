"""Validates a layer's arguments, with `torch.nn`'s exception types, and converts them for the engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gatework.engine.types import BatchLayout, Tensors

Input = Tensor | PackedSequence
Lengths = Tensor | Sequence[int] | None
Resets = Tensor | PackedSequence | None


class LayerInputs(NamedTuple):
    x: Tensor  # a batch, padded or packed
    state: Tensors  # (layers D, B, width) for each state, in the order of x's sequences; None is zero
    layout: BatchLayout
    original: Input

    def format_output(self, output: Tensor) -> Any:
        if isinstance(self.original, PackedSequence):
            return PackedSequence(output, *self.original[1:])
        return output if self.original.dim() == 3 else output.squeeze(0 if self.layout.batch_first else 1)

    def format_state(self, state: Sequence[Tensor]) -> Any:
        if isinstance(self.original, PackedSequence):
            order = self.original.unsorted_indices
            state = state if order is None else [s.index_select(1, order) for s in state]
        elif self.original.dim() == 2:
            state = [s.squeeze(1) for s in state]
        return state[0] if len(state) == 1 else tuple(state)


def parse_inputs(
    layer: Any, names: Sequence[str], input: Input, hx: Any, lengths: Lengths, resets: Resets = None
) -> LayerInputs:
    """`names` is the names of the cell's states."""
    order, is_batched = None, True
    if isinstance(input, PackedSequence):
        x, batch_sizes, order, _ = input
        if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
            raise NotImplementedError("This exporter cannot take a PackedSequence; pass `lengths` instead.")
        if lengths is not None:
            raise ValueError("`lengths` requires a padded tensor; a PackedSequence has its own lengths.")
        if x.dim() != 2:
            raise RuntimeError(f"Packed data must have 2 dimensions, got {x.dim()}.")
        batch_size: Any = batch_sizes[0] if order is None else order.shape[0]
        # A TorchScript trace records a size only while it is a tensor.
        batch_size = batch_size if torch.jit.is_tracing() else int(batch_size)
        layout = BatchLayout(batch_size, batch_sizes.shape[0], False, None, batch_sizes)
    else:
        if input.dim() not in (2, 3):
            raise ValueError(f"{type(layer).__name__}: Expected input to be 2D or 3D, got {input.dim()}D.")
        batch_first, is_batched = layer.batch_first, input.dim() == 3
        x = input if is_batched else input.unsqueeze(0 if batch_first else 1)
        batch_size, step_count = (x.shape[0], x.shape[1]) if batch_first else (x.shape[1], x.shape[0])
        if step_count == 0:
            raise RuntimeError("Expected sequence length to be larger than 0.")
        lengths = None if lengths is None else _parse_lengths(lengths, batch_size, step_count)
        layout = BatchLayout(batch_size, step_count, batch_first, lengths)
    if x.shape[-1] != layer.input_size:
        message = f"Expected {layer.input_size}, got {x.shape[-1]}."
        raise RuntimeError(f"input.size(-1) must be equal to input_size. {message}")
    if resets is not None:
        layout = layout._replace(resets=_parse_resets(resets, input).reshape(x.shape[:-1]))
    if hx is None:
        return LayerInputs(x, [None] * len(names), layout, input)

    state, count = split_state(hx, names), layer.num_layers * (2 if layer.bidirectional else 1)
    for k, tensor in enumerate(state):
        width = layer.proj_size if k == 0 and layer.proj_size else layer.hidden_size
        expected = (count, batch_size, width) if is_batched else (count, width)
        if tensor.shape != expected:
            name = "hidden" if len(state) == 1 else f"hidden[{k}]"
            raise RuntimeError(f"Expected {name} size {expected}, got {list(tensor.shape)}.")
    state = state if is_batched else [s.unsqueeze(1) for s in state]
    return LayerInputs(
        x, state if order is None else [s.index_select(1, order) for s in state], layout, input
    )


def split_state(hx: Any, names: Sequence[str]) -> Sequence[Tensor]:
    if len(names) > 1 and len(hx) != len(names):
        raise RuntimeError(f"The state must be a tuple ({', '.join(names)}), got {len(hx)} items.")
    return [hx] if len(names) == 1 else list(hx)


def check_resets(resets: Any, x: Tensor) -> None:
    if not isinstance(resets, Tensor) or resets.dtype is not torch.bool:
        actual = resets.dtype if isinstance(resets, Tensor) else type(resets).__name__
        raise TypeError(f"`resets` must be a tensor of torch.bool, got {actual}.")
    if resets.shape != x.shape[:-1]:
        expected = f"the input's shape without its features, {tuple(x.shape[:-1])}"
        raise ValueError(f"`resets` must have {expected}, got {tuple(resets.shape)}.")


def _parse_resets(resets: Any, input: Input) -> Tensor:
    x = input
    if isinstance(x, PackedSequence):
        if isinstance(resets, PackedSequence):
            pairs = [(x.batch_sizes, resets.batch_sizes), (x.sorted_indices, resets.sorted_indices)]
            if not all(a is b or (a is not None and b is not None and a.equal(b)) for a, b in pairs):
                raise ValueError("`resets` must be packed with the same lengths and order as the input.")
            resets = resets.data
        x = x.data
    check_resets(resets, x)
    # The copy protects the backward pass from a later change to the caller's tensor.
    return resets.to(x.device, copy=True)


def _parse_lengths(values: Lengths, batch_size: int, step_count: int) -> Tensor:
    lengths = torch.as_tensor(values, device="cpu")
    lengths = lengths if lengths.dim() else lengths[None]
    if batch_size and (lengths.is_floating_point() or lengths.dtype is torch.bool):
        raise TypeError(f"lengths must be integers, got {lengths.dtype}.")
    if lengths.shape != (batch_size,):
        raise ValueError(f"lengths has shape {list(lengths.shape)}, but there are {batch_size} sequences.")
    # The copy protects the backward pass from a later change to the caller's tensor.
    lengths = lengths.to(torch.int64, copy=True)
    for length in map(int, lengths.aminmax()) if batch_size and not torch.compiler.is_compiling() else ():
        if not 0 <= length <= step_count:
            raise ValueError(f"lengths must be between 0 and the input's {step_count} steps, got {length}.")
    return lengths
