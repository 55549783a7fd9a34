"""Chooses between Triton and cuDNN for a standard cell, by timing both once for each class of shapes.

The choice is cached on disk, so later processes on the same device repeat it, and its rounding.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple

import torch

from gatework.engine import disk_cache
from gatework.engine.backends import aten
from gatework.engine.backends.base import Backend, BackendRequest
from gatework.engine.types import BatchLayout, ScanInputs, StackSpec, Weights

from .passes import get_precision

_REPEAT_COUNT = 5


class ShapeClass(NamedTuple):
    """Calls that share a choice. The batch sizes within one are less than 2x apart, and step counts 4x."""

    device: torch.device
    operation: str
    cell_id: str
    sizes: tuple[int, ...]  # a `StackSpec` without its cell
    batch_bucket: int
    step_bucket: int
    is_ragged: tuple[bool, bool]  # has `lengths`, is packed
    precision: str
    autocast_dtype: torch.dtype | None
    needs_grad: bool
    is_cudnn_enabled: bool


_choices: dict[ShapeClass, bool] = {}


def is_cudnn_faster(request: BackendRequest, backend: Backend) -> bool:
    """Whether PyTorch's kernels can run `request`, and do so faster than `backend`."""
    if request.layout is None or aten.BACKEND.get_unsupported_reason(request):
        return False
    if torch.are_deterministic_algorithms_enabled():  # The bits must not depend on a timing.
        return False
    shape_class = _classify_request(request, request.layout)
    if shape_class not in _choices:
        device = shape_class.device
        key = _describe_device(device) + repr(shape_class[1:])
        name = f"{disk_cache.hash_key(key)}.choice"
        choice = disk_cache.read_entry(name)
        if choice is None:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return False
            # A new thread does not inherit the caller's grad mode or saved-tensor hooks.
            with ThreadPoolExecutor(1) as executor:
                timing = executor.submit(time_backends, [aten.BACKEND, backend], request, shape_class)
            cudnn_seconds, triton_seconds = timing.result()
            choice = b"cudnn" if cudnn_seconds < triton_seconds else b"triton"
            disk_cache.write_entry(name, choice)
        _choices[shape_class] = choice == b"cudnn"
    return _choices[shape_class]


def _classify_request(request: BackendRequest, layout: BatchLayout) -> ShapeClass:
    x, device_type = request.tensors[0], request.tensors[0].device.type
    return ShapeClass(
        x.device,
        request.operation,
        request.stack.spec.cell_id,
        request.stack[1:],
        layout.batch_size.bit_length(),
        layout.step_count.bit_length() // 2,
        (layout.lengths is not None, layout.batch_sizes is not None),
        get_precision(x.dtype),
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in request.tensors),
        torch.backends.cudnn.enabled,
    )


@cache
def _describe_device(device: torch.device) -> str:
    import triton

    versions = torch.__version__, torch.backends.cudnn.version(), triton.__version__
    return repr((torch.cuda.get_device_name(device), versions))


def time_backends(backends: list[Backend], request: BackendRequest, shape_class: ShapeClass) -> list[float]:
    """Return each backend's shortest wall time for the call, or infinity if it runs out of memory."""
    run_call, seconds = _prepare_call(request, shape_class), [math.inf] * len(backends)
    for index, backend in list(enumerate(backends)) * (1 + _REPEAT_COUNT):
        _synchronize(shape_class.device)
        start_time = perf_counter()
        try:
            run_call(backend)
        except torch.OutOfMemoryError:
            continue
        _synchronize(shape_class.device)
        seconds[index] = min(seconds[index], perf_counter() - start_time)
    return seconds


def _synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _prepare_call(request: BackendRequest, shape_class: ShapeClass) -> Callable[[Backend], None]:
    """The call runs on zeros and without dropout, so it changes no gradient and draws no random number."""
    layout: Any = request.layout
    stack = request.stack._replace(spec=request.stack.spec._replace(masked=False))
    x, dtype = torch.zeros_like(request.tensors[0]), shape_class.autocast_dtype
    weight_ih = request.tensors[1 + len(stack.spec.cell.states)]
    layer = _build_layer(stack, x.device, weight_ih.dtype).train(shape_class.needs_grad)
    weights = [
        Weights._make(getattr(layer, f"{name}_l{index}{direction}", None) for name in Weights._fields)
        for index in range(stack.layer_count)
        for direction in ("", "_reverse")[: stack.direction_count]
    ]
    inputs = ScanInputs(x.requires_grad_(), [None] * len(stack.spec.cell.states), weights)

    def run_call(backend: Backend) -> None:
        autocast = torch.autocast(x.device.type, dtype, enabled=dtype is not None)
        with autocast, torch.set_grad_enabled(shape_class.needs_grad):
            if request.operation == "step":
                output = backend.run_scan(stack.spec, layout, inputs).sequences[0]
            else:
                output = backend.run_stack(layer, stack, layout, inputs)[0]
        if shape_class.needs_grad:
            # The device's autograd thread may be the caller, which waits for this one.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.grad(output.sum(), [x, *layer.parameters()])

    return run_call


def _build_layer(stack: StackSpec, device: torch.device, dtype: torch.dtype) -> torch.nn.RNNBase:
    """cuDNN is timed with its own flat weight buffer, as in a real call."""
    sizes = stack.input_size, stack.hidden_size, stack.layer_count, stack.has_bias
    layer = torch.nn.RNNBase(
        str(stack.spec.cell_id).upper(),
        *sizes,
        bidirectional=stack.direction_count == 2,
        proj_size=stack.output_size * stack.spec.projected,
        device="meta",
        dtype=dtype,
    ).to_empty(device=device)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    return layer
