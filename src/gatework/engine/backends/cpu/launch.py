"""Validates a scan's tensors, allocates its results and calls the compiled kernels, without autograd."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatework._torch_compat import create_tensor_guard
from gatework.engine.ir.program import Program
from gatework.engine.ir.shapes import ScanShapes, infer_shapes
from gatework.engine.types import PLAIN_TENSOR_TYPES, BatchLayout, Shape, Tensors, Weights

from .buffer_pool import pool
from .codegen import gemm, jit
from .codegen.backward import emit_backward
from .codegen.forward import emit_forward
from .memory_plan import MemoryPlan, ThreadPartition, choose_partition, plan_memory
from .partition import PartitionTable, build_partition_table


class Launch(NamedTuple):
    """The launch parameters, which the forward and backward pass must share."""

    program: Program
    shapes: ScanShapes
    config: ThreadPartition
    table: PartitionTable


def prepare_launch(program: Program, layout: BatchLayout, tensors: Tensors, config: Shape = ()) -> Launch:
    return create_launch(program, layout, infer_shapes(program, layout, tensors), config)


def create_launch(program: Program, layout: BatchLayout, shapes: ScanShapes, config: Shape = ()) -> Launch:
    config = ThreadPartition(*config) if config else select_partition(program, shapes)
    table = build_partition_table(layout, shapes.sizes.position_count, config.partition_count)
    return Launch(program, shapes, config, table)


def select_partition(program: Program, shapes: ScanShapes) -> ThreadPartition:
    if min(shapes.sizes) < 1:
        raise RuntimeError(f"Every size must be at least 1, got {shapes.sizes}.")
    return choose_partition(program, shapes.sizes, torch.get_num_threads())


def run_forward(launch: Launch, inputs: Tensors, save: bool) -> tuple[list[Tensor], Tensor | None]:
    program, shapes, partition, _ = launch
    plan = plan_memory(program, shapes.sizes, partition, save, backward=False, pack=False)
    results = [pool.allocate(shape) for shape in shapes.results]
    saved = pool.allocate((plan.saved_size,)) if save else None
    _call_kernel(launch, plan, False, saved, _validate_inputs(shapes, inputs) + results)
    return results, saved


def run_backward(
    launch: Launch, inputs: Tensors, saved: Tensor, d_results: Tensors, needs_grad: Sequence[bool]
) -> list[Tensor | None]:
    (program, shapes, partition, _), cell = launch, launch.program.spec.cell
    plan = plan_memory(program, shapes.sizes, partition, save=True, backward=True, pack=False)
    # The kernel always writes the gradients of the probes, and never that of the mask, at index 1.
    probes = range(2 + len(cell.states), 2 + 2 * len(cell.states)) if program.spec.traced else ()
    gradients = [
        pool.allocate(shape) if shape and ((needed and index != 1) or index in probes) else None
        for index, (shape, needed) in enumerate(zip(shapes.inputs, needs_grad, strict=True))
    ]
    if has_unused_recurrent_gate(program):
        gradients = [None if gradient is None else gradient.zero_() for gradient in gradients]
    d_x = gradients[0]
    d_x_reverse = pool.allocate(d_x.shape) if d_x is not None and shapes.sizes.direction_count == 2 else None
    pairs = zip(d_results, shapes.results, strict=True)
    upstream = [None if d is None else validate_tensor(d, shape) for d, shape in pairs]
    tensors = [*_validate_inputs(shapes, inputs), *upstream, *_pad_directions(shapes, gradients), d_x_reverse]
    _call_kernel(launch, plan, True, validate_tensor(saved, (plan.saved_size,)), tensors)
    return gradients


def has_unused_recurrent_gate(program: Program) -> bool:
    """The kernel does not write the recurrent weight gradient of a gate that has no matmul."""
    multiplied_count = sum(matmul.gate_count for matmul in program.matmuls if not matmul.is_projection)
    return multiplied_count < len(program.spec.cell.recurrent_gates)


def _call_kernel(
    launch: Launch, plan: MemoryPlan, backward: bool, saved: Tensor | None, rest: Tensors
) -> None:
    scratch = pool.allocate((plan.scratch_size,))
    address = scratch.data_ptr()
    values = [address if saved is None else saved.data_ptr(), address, address, True]
    values += [0 if tensor is None else tensor.data_ptr() for tensor in rest]
    get_kernel(launch.program, backward)(pack_static_arguments(launch, plan) + array("q", values).tobytes())


def pack_static_arguments(launch: Launch, plan: MemoryPlan, layer_index: int = 0) -> bytes:
    """Return the leading kernel arguments, which do not depend on any tensor's address."""
    return plan.arguments + array("q", (*launch.table[1:], layer_index)).tobytes()


@cache
def get_kernel(program: Program, backward: bool) -> jit.Kernel:
    matmul_dtype = program.spec.matmul_dtype
    gemm.load_library(matmul_dtype)
    name, emit = ("backward", emit_backward) if backward else ("forward", emit_forward)
    description = f"the {name} pass of {program.spec.cell.name}"
    return jit.compile_kernel(description, name + program.fingerprint, partial(emit, program), matmul_dtype)


def _validate_inputs(shapes: ScanShapes, inputs: Tensors) -> list[Tensor | None]:
    tensors: list[Tensor | None] = []
    for tensor, shape, is_required in zip(inputs, shapes.inputs, shapes.is_required, strict=True):
        if tensor is None and is_required:
            raise RuntimeError(f"A tensor of shape {shape} is missing.")
        tensors.append(None if tensor is None else validate_tensor(tensor, shape))
    return _pad_directions(shapes, tensors)


def _pad_directions(shapes: ScanShapes, tensors: list[Tensor | None]) -> list[Tensor | None]:
    return tensors if shapes.sizes.direction_count == 2 else tensors + [None] * len(Weights._fields)


def validate_tensor(tensor: Tensor, shape: Shape | None) -> Tensor:
    """Return `tensor`, or a contiguous copy. Every pointer in a launch comes from here or from the pool."""
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_cpu:
        actual = f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        raise RuntimeError(f"Expected a float32 CPU tensor of shape {shape}, got {actual}.")
    if tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr():
        return tensor
    return pool.allocate(tensor.shape).copy_(tensor.detach())


def get_addresses(tensors: Sequence[Any], shapes: Sequence[Shape]) -> list[int] | None:
    """Return None unless each tensor has its expected shape, and a kernel can read it without a copy."""
    if len(tensors) != len(shapes):
        return None
    addresses = []
    for tensor, shape in zip(tensors, shapes):  # noqa: B905
        if type(tensor) not in PLAIN_TENSOR_TYPES or not tensor.is_cpu or tensor.dtype is not torch.float32:
            return None
        if tensor.shape != shape or not tensor.is_contiguous() or tensor.is_neg():
            return None
        addresses.append(tensor.data_ptr())
    return addresses if all(addresses) else None


class TensorValidator:
    """Accepts tensors like the last valid ones several times faster than by validating them again."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._shapes = shapes
        self._guard: Callable[..., bool] = lambda *_: False
        self._is_reused = False

    def get_addresses(self, tensors: Sequence[Any]) -> list[int] | None:
        """Return None unless each tensor has its expected shape, and a kernel can read it without a copy."""
        if not self._guard(*tensors):
            if get_addresses(tensors, self._shapes) is None:
                return None
            # A guard costs several validations, and the shape of a packed batch may never recur.
            if self._is_reused:
                self._guard = create_tensor_guard(tensors)
            self._is_reused = True
        addresses = [*map(Tensor.data_ptr, tensors)]
        return addresses if all(addresses) else None

    def validate(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[int]]:
        """Return the results of `validate_tensor`, which the caller must keep alive, and their addresses."""
        if addresses := self.get_addresses(tensors):
            return tensors, addresses
        tensors = [validate_tensor(*pair) for pair in zip(tensors, self._shapes, strict=True)]
        return tensors, [*map(Tensor.data_ptr, tensors)]
