"""Launches the fused linear layer and cross-entropy, as one differentiable operation."""

from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from gatework.engine.autograd import can_run_backward_kernel, recompute_gradients
from gatework.engine.types import Tensors

from .buffer_pool import pool
from .codegen import gemm, jit
from .codegen.cross_entropy import emit_backward, emit_forward
from .codegen.target import count_processors, get_host_target
from .launch import validate_tensor
from .memory_plan import MIN_THREAD_WORK, compute_row_stride


def compute_cross_entropy(x: Tensor, weight: Tensor, bias: Any, y: Tensor, ignore_index: int) -> Tensor:
    is_counted = y != ignore_index
    if is_counted.all():
        return _compute_losses(x, weight, bias, y)
    losses = _compute_losses(x[is_counted], weight, bias, y[is_counted])
    return x.new_zeros(len(x)).masked_scatter(is_counted, losses)


def _compute_reference(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [cross_entropy(linear(*inputs[:3]), inputs[3], reduction="none")]


def _compute_losses(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    if len(x) == 0:
        return _compute_reference((x, weight, bias, targets))[0]
    for target in map(int, torch.aminmax(targets)):
        if not 0 <= target < len(weight):
            raise IndexError(f"Target {target} is out of bounds for {len(weight)} classes.")
    save = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, weight, bias))
    # The packed rows must stay in L2 while the weights are streamed.
    chunk_count = -(-len(x) // max(get_host_target().l2_floats // (2 * x.shape[1]), 512))
    if chunk_count == 1:
        return _CrossEntropyFunction.apply(x, weight, bias, targets, save)
    pairs = zip(x.chunk(chunk_count), targets.chunk(chunk_count), strict=True)
    return torch.cat([_CrossEntropyFunction.apply(rows, weight, bias, y, save) for rows, y in pairs])


class _CrossEntropyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, save: bool) -> Tensor:
        thread_count, rows = _choose_thread_count(x, weight), len(x)
        logits = pool.allocate((len(weight), compute_row_stride(rows))) if save else None
        sums = x.new_zeros(3, thread_count, rows)
        maxima, totals, target_logits = sums
        maxima.fill_(torch.finfo(torch.float32).min)
        _call_kernel(False, thread_count, (x, weight, bias, targets), logits, (maxima, totals, target_logits))
        maximum = maxima.amax(0)
        total = (totals * (maxima - maximum).exp()).sum(0)
        ctx.save_for_backward(x, weight, bias, targets, logits, maximum, total)
        return total.log() + (maximum - target_logits.sum(0))

    @staticmethod
    def backward(ctx: Any, *d_losses: Tensor) -> Any:
        *inputs, logits, maximum, total = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad[:4]
        if not can_run_backward_kernel(d_losses):
            return *recompute_gradients(_compute_reference, inputs, d_losses, needs_grad), None
        x, weight, bias, _ = inputs
        thread_count, upstream = _choose_thread_count(x, weight), validate_tensor(d_losses[0], total.shape)
        d_x = pool.allocate((thread_count, *x.shape)).zero_() if needs_grad[0] else None
        d_weight = pool.allocate(weight.shape) if needs_grad[1] else None
        d_bias = pool.allocate(bias.shape) if needs_grad[2] else None
        vectors = maximum, upstream / total, upstream, x.new_ones(len(x))
        inputs_1d = [validate_tensor(vector, (len(x),)) for vector in vectors]
        logits = validate_tensor(logits, (len(weight), compute_row_stride(len(x))))
        _call_kernel(True, thread_count, inputs, logits, (*inputs_1d, d_x, d_weight, d_bias))
        return None if d_x is None else d_x.sum(0), d_weight, d_bias, None, None


def _choose_thread_count(x: Tensor, weight: Tensor) -> int:
    return max(
        min(torch.get_num_threads(), count_processors(), len(x) * weight.numel() // MIN_THREAD_WORK), 1
    )


def _call_kernel(
    backward: bool, thread_count: int, inputs: Any, logits: Tensor | None, rest: Tensors
) -> None:
    x, weight, bias, targets = inputs
    (rows, features), classes, target = x.shape, len(weight), get_host_target()
    if targets.shape != (rows,) or targets.dtype is not torch.int64 or not targets.is_cpu:
        raise RuntimeError(f"Expected {rows} int64 CPU targets, got {targets.shape} of {targets.dtype}.")
    tile_count = target.l2_floats // (4 * target.tile_rows * (rows + features))
    block_size = min(max(tile_count, 8), 64) * target.tile_rows
    tensors = [
        validate_tensor(x, (rows, features)),
        validate_tensor(weight, (classes, features)),
        validate_tensor(bias, (classes,)),
        targets.contiguous(),
        pool.allocate((rows + target.panel_width, features + target.panel_width)),
        pool.allocate((thread_count, block_size, compute_row_stride(rows))),
        logits,
        *rest,
    ]
    sizes = [rows, features, classes, compute_row_stride(rows), block_size, thread_count]
    _get_kernel(backward)(array("q", sizes + [0 if t is None else t.data_ptr() for t in tensors]).tobytes())


@cache
def _get_kernel(backward: bool) -> jit.Kernel:
    gemm.load_library()
    name, emit = ("backward", emit_backward) if backward else ("forward", emit_forward)
    return jit.compile_kernel(f"the {name} pass of the softmax", f"softmax {name}", emit)
