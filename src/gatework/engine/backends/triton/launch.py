"""Passes a scan's buffers to a kernel, with the first configuration that the device can run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatework.engine.ir.shapes import ScanShapes
from gatework.engine.types import BatchLayout, ScanInputs, Tensors

from . import compiler, resident, streaming, tuning
from .spec import KernelConfig, KernelSpec, divide_up

_MAX_GRID_ROWS = 65535
# A captured CUDA graph copies from these host tensors at every replay.
_captured_schedules: list[Tensor] = []


class Launch(NamedTuple):
    """What the forward and backward pass of one scan share."""

    spec: KernelSpec
    shapes: ScanShapes
    layout: BatchLayout
    device: torch.device
    schedule: Tensor | None  # each sequence's length and then, for packed input, each step's first row


def upload_schedule(layout: BatchLayout, position_count: int, device: torch.device) -> Tensor | None:
    """Validate the lengths, from which kernels compute addresses, and copy them without synchronizing."""
    batch_size, step_count, _, lengths, batch_sizes = layout[:5]
    if batch_sizes is not None:
        sizes = batch_sizes.numpy()
        is_sorted = (np.diff(sizes, prepend=batch_size, append=0) <= 0).all()
        if not is_sorted or sizes.shape != (step_count,) or sizes.sum() != position_count:
            raise RuntimeError(
                f"batch_sizes must be non-increasing, at most {batch_size}, and sum to the input's "
                f"{position_count} rows, got {batch_sizes}."
            )
        values = np.concatenate([np.searchsorted(-sizes, -np.arange(batch_size)), sizes.cumsum() - sizes])
    elif position_count != batch_size * step_count:
        raise RuntimeError(f"Expected {step_count} steps of {batch_size} rows, got {position_count} rows.")
    elif lengths is None:
        return None
    else:
        values = lengths.numpy()
        if values.shape != (batch_size,) or values.min() < 0 or values.max() > step_count:
            raise ValueError(f"lengths must be {batch_size} values from 0 to {step_count}, got {lengths}.")
    schedule = torch.from_numpy(values.astype(np.int64))
    if device.type == "cuda":
        schedule = schedule.pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _captured_schedules.append(schedule)
    return schedule.to(device, non_blocking=True)


def run_kernel(
    launch: Launch, is_backward: bool, inputs: ScanInputs, buffers: Tensors, optional: Tensors
) -> None:
    """The arguments follow the order of `KernelWriter.build_source`.

    Args:
        buffers: Tensors that this backend allocated.
        optional: The initial states, or in the backward pass the gradients of the results. None is zero.
    """
    spec, shapes, layout, device, schedule = launch
    strides = (1, layout.step_count) if layout.batch_first else (layout.batch_size, 1)
    if layout.batch_sizes is not None:
        strides = (0, 1)
    step_inputs = [*inputs.probes, *inputs.noise]
    if "raw_input" in spec.program.features:
        is_shared = shapes.sizes.input_size != spec.direction_count * spec.hidden_size
        step_inputs.append(torch.cat([inputs.x, inputs.x], -1) if is_shared else inputs.x)
    buffer_arguments = [schedule, *buffers, layout.resets, inputs.mask, *step_inputs, *optional]
    weights = [tensor for direction in inputs.weights for tensor in direction[1:]]
    scalars = [layout.step_count, layout.batch_size, shapes.sizes.position_count, *strides]
    limits = tuning.get_device_limits(device)
    configs = tuning.list_configs(spec, layout.batch_size, is_backward, limits)
    for config in configs:
        try:
            if config.is_resident:
                return _run_resident(
                    launch, config, is_backward, [*buffer_arguments, *weights, *scalars], limits
                )
            return _run_streaming(
                launch, config, is_backward, [*buffer_arguments, *_align(weights), *scalars], limits
            )
        except compiler.ResourceError:
            if config is configs[-1]:
                raise


def _align(weights: Sequence[Any]) -> list[Any]:
    """Streaming kernels read matrices in 16-byte vectors, and a view of a flat buffer may start anywhere."""
    return [w if w is None or w.dim() == 1 or w.data_ptr() % 16 == 0 else w.clone() for w in weights]


def _run_resident(
    launch: Launch, config: KernelConfig, is_backward: bool, arguments: list[Any], limits: tuning.DeviceLimits
) -> None:
    """Row blocks are independent, so those that cannot all be resident at once take several launches."""
    spec, batch_size, device = launch.spec, launch.layout.batch_size, launch.device
    unit_blocks, directions = divide_up(spec.hidden_size, config.unit_block), spec.direction_count
    kernel, workspace = compiler.load_kernel(spec, config, is_backward, device.index), None
    capacity = (
        limits.multiprocessor_count // (unit_blocks * directions) if unit_blocks > 1 else _MAX_GRID_ROWS
    )
    for first_row in range(0, batch_size, capacity * config.row_block):
        row_blocks = min(capacity, divide_up(batch_size - first_row, config.row_block))
        if unit_blocks > 1:
            word_count = row_blocks * directions * resident.count_workspace_words(spec, config, is_backward)
            workspace = torch.zeros(word_count, dtype=torch.int32, device=device)
        kernel((unit_blocks, row_blocks, directions), [workspace, *arguments, first_row, 0])


def _run_streaming(
    launch: Launch, config: KernelConfig, is_backward: bool, arguments: list[Any], limits: tuning.DeviceLimits
) -> None:
    spec, (batch_size, step_count, *_), device = launch.spec, launch.layout, launch.device
    word_count = streaming.count_workspace_words(spec, config, is_backward, batch_size)
    workspace = torch.zeros(word_count, dtype=torch.int32, device=device)
    tile_count = streaming.count_programs(spec, config, batch_size)
    phase_count = streaming.count_phases(spec, is_backward, step_count)
    kernel = compiler.load_kernel(spec, config, is_backward, device.index)
    if config.is_cooperative:
        kernel((min(tile_count, limits.multiprocessor_count), 1, 1), [workspace, *arguments, 0, phase_count])
    else:
        for phase in range(phase_count):
            kernel((tile_count, 1, 1), [workspace, *arguments, phase, phase + 1])
