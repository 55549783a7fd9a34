"""The forward and backward pass of a stack as one autograd node, planned once for each input shape.

A node for each layer costs about 0.2 ms of Python and autograd, more than the kernels of a small layer.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate, compress
from operator import call, itemgetter
from struct import Struct
from types import SimpleNamespace
from typing import Any

from torch import Tensor, get_num_threads
from torch.autograd import Function

from gatework.engine.autograd import can_run_backward_kernel, recompute_gradients
from gatework.engine.backends import reference
from gatework.engine.ir.program import Program, trace_program
from gatework.engine.ir.shapes import compute_layer_shapes
from gatework.engine.types import BatchLayout, ScanInputs, Shape, StackSpec, Tensors, Weights

from .buffer_pool import acquire_workspace, create_allocator, release_workspace
from .codegen.kernel_args import TABLE_ARGUMENTS, WEIGHT_ARGUMENTS, get_call_argument_names
from .launch import TensorValidator, get_kernel, has_unused_recurrent_gate, select_partition, validate_tensor
from .memory_plan import GUARD_SIZE, plan_memory
from .partition import PartitionTable, build_partition_table

_FLOAT_BYTES = 4
# With more saved values and weights than this, a node for each layer costs under 1%. It frees memory sooner,
# and lets DistributedDataParallel reduce one layer's gradients during the next one's backward pass.
_MAX_SIZE = 1 << 24


class TrainingPlan:
    """`tensors` is the input, the initial states if `has_state`, and the weights that exist.

    The saved buffer holds each layer's saved values, and the outputs of all layers but the last.
    """

    def __init__(self, stack: StackSpec, batch_and_steps: Shape, x: Shape, has_state: bool) -> None:
        program, layer_count = trace_program(stack.spec), stack.layer_count
        layers = list(compute_layer_shapes(stack, batch_and_steps, x))
        (shapes, fields), self.stack, self._program = layers[0], stack, program
        self.has_field = tuple(shape is not None for shape in fields) * stack.direction_count
        self._position_count, (output, *states) = shapes.sizes.position_count, shapes.results
        states = [(layer_count * shape[0], *shape[1:]) for shape in states]
        weights = [s for _, fields in layers for s in fields * stack.direction_count if s is not None]
        self._input_shapes, self._result_shapes = [x, *states * has_state, *weights], [output, *states]
        self._state_count = len(states) * has_state

        partitions = [select_partition(program, shapes) for shapes, _ in layers]
        self._partition_counts = sorted({partition.partition_count for partition in partitions})
        forward, backward = (
            [
                plan_memory(program, shapes.sizes, partition, True, is_backward, False)
                for (shapes, _), partition in zip(layers, partitions, strict=True)
            ]
            for is_backward in (False, True)
        )
        output_size = -(-math.prod(output) // GUARD_SIZE) * GUARD_SIZE * (layer_count > 1)
        saved_sizes = [size for plan in forward for size in (plan.saved_size, output_size)][:-1]
        # The backward pass also needs two alternating gradients of layer outputs, and the reverse
        # direction's part of an input gradient.
        reverse_size = (stack.direction_count - 1) * max(math.prod(x), output_size)
        scratch_sizes = [max(plan.scratch_size for plan in backward), output_size, output_size, reverse_size]
        self._saved_offsets, self._scratch_offsets = map(_compute_offsets, (saved_sizes, scratch_sizes))
        self._scratch_sizes = max(plan.scratch_size for plan in forward), sum(scratch_sizes)
        saved_shape = (sum(saved_sizes),)
        self.size = sum(map(math.prod, [saved_shape, *weights]))
        self._forward_allocators = [*map(create_allocator, [*self._result_shapes, saved_shape])]
        self._gradient_allocators = [*map(create_allocator, self._input_shapes)]
        self._is_zeroed = has_unused_recurrent_gate(program)
        # An assignment to `.data`, or a hook on saved tensors, can change a tensor between the passes.
        self.validator = TensorValidator(self._input_shapes)
        self._saved_validator = TensorValidator([*self._input_shapes, saved_shape])
        tables = tuple(self._partition_counts.index(partition.partition_count) for partition in partitions)
        map_arguments = partial(_map_arguments, program, self.has_field, has_state, tables)
        self._calls = (
            [(plan.arguments, *map_arguments(layer, False)) for layer, plan in enumerate(forward)],
            [(plan.arguments, *map_arguments(layer, True)) for layer, plan in enumerate(backward)][::-1],
        )

    def run(self, layout: BatchLayout, tensors: Sequence[Tensor]) -> Any:
        """Return the output and the final states."""
        tables = [build_partition_table(layout, self._position_count, n) for n in self._partition_counts]
        return StackScanFunction.apply((self, tables, layout), *tensors)

    def run_forward(self, tables: list[PartitionTable], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the results, and then the saved buffer."""
        tensors, addresses = self.validator.validate(tensors)
        results = [*map(call, self._forward_allocators)]
        addresses += map(Tensor.data_ptr, results)
        self._run_kernels(False, tables, addresses.pop(), addresses)
        return results

    def run_backward(
        self, tables: list[PartitionTable], saved: Sequence[Tensor], d_results: Tensors, needs_grad: Sequence
    ) -> list[Tensor | None]:
        """`saved` is the tensors, and then the saved buffer."""
        saved, addresses = self._saved_validator.validate(saved)
        saved_address, pairs = addresses.pop(), zip(d_results, self._result_shapes, strict=True)
        d_results = [None if d is None else validate_tensor(d, shape) for d, shape in pairs]
        allocators = zip(self._gradient_allocators, needs_grad, strict=True)
        gradients = [allocate() if is_needed else None for allocate, is_needed in allocators]
        if self._is_zeroed:
            gradients = [None if gradient is None else gradient.zero_() for gradient in gradients]
        addresses += [0 if tensor is None else tensor.data_ptr() for tensor in d_results + gradients]
        self._run_kernels(True, tables, saved_address, addresses)
        return gradients

    def _run_kernels(
        self, backward: bool, tables: list[PartitionTable], saved: int, addresses: list[int]
    ) -> None:
        values, kernel = [*range(self.stack.layer_count + 1)], get_kernel(self._program, backward)
        scratch = acquire_workspace(self._scratch_sizes[backward])
        for table in tables:
            values += table[1:]
        values += map(saved.__add__, self._saved_offsets)
        values += map(scratch.data_ptr().__add__, self._scratch_offsets)
        values += addresses
        for static_arguments, select, pack in self._calls[backward]:
            kernel(static_arguments + pack(*select(values)))
        release_workspace(scratch, self._scratch_sizes[backward])

    def run_reference(self, layout: BatchLayout, tensors: Sequence[Any]) -> list[Tensor]:
        state = tensors[1 : 1 + self._state_count] or [None] * len(self.stack.spec.cell.states)
        remaining, count = iter(tensors[1 + self._state_count :]), len(Weights._fields)
        fields: list[Any] = [
            next(remaining) if exists else None for exists in self.has_field * self.stack.layer_count
        ]
        weights = [Weights(*fields[i : i + count]) for i in range(0, len(fields), count)]
        layer, inputs = SimpleNamespace(training=False), ScanInputs(tensors[0], state, weights)
        output, final_state, _ = reference.BACKEND.run_stack(layer, self.stack, layout, inputs)
        return [output, *final_state]


@cache
def _map_arguments(
    program: Program, has_field: tuple, has_state: bool, tables: tuple[int, ...], layer: int, backward: bool
) -> tuple[Callable, Callable]:
    """Return the functions that select a layer's arguments from `_run_kernels`' values and pack them.

    `tables` has the index of each layer's partition table.
    """
    layer_count, state_count, field_count = len(tables), len(program.spec.cell.states), sum(has_field)
    first_weight = 1 + state_count * has_state
    counts = [layer_count + 1, len(TABLE_ARGUMENTS) * (max(tables) + 1), 2 * layer_count - 1, 4]
    counts += [first_weight + layer_count * field_count, 1 + state_count]
    # The index of each group's first value. The constants count from 0, which is also the null address.
    constant, table, saved, scratch, tensor, result, gradient = accumulate(counts, initial=0)
    table += len(TABLE_ARGUMENTS) * tables[layer]
    indices = {name: table + i for i, name in enumerate(TABLE_ARGUMENTS)}
    indices |= {"layer_index": constant + layer, "pack_weights": constant + 1}
    indices |= {"saved": saved + 2 * layer, "scratch": scratch, "panels": scratch}
    weights = compress(WEIGHT_ARGUMENTS, has_field)
    offsets = {name: first_weight + layer * field_count + i for i, name in enumerate(weights)}
    offsets |= {f"initial{k}": 1 + k for k in range(state_count) if has_state}
    for name, offset in offsets.items():
        indices |= {name: tensor + offset, f"d_{name}": gradient + offset}
    for k in range(state_count):
        indices[f"final{k}"] = indices[f"d_final{k}"] = result + 1 + k
    is_last = layer == layer_count - 1
    indices["input"] = saved + 2 * layer - 1 if layer else tensor
    indices["output0"] = result if is_last else saved + 2 * layer + 1
    indices["d_input"] = scratch + 1 + layer % 2 if layer else gradient
    indices["d_output0"] = result if is_last else scratch + 1 + (layer + 1) % 2
    indices["d_input_reverse"] = scratch + 3
    names = get_call_argument_names(program, backward)
    return itemgetter(*(indices.get(name, constant) for name in names)), Struct(f"{len(names)}q").pack


def _compute_offsets(sizes: Sequence[int]) -> list[int]:
    """Return the offset, in bytes, of each of consecutive arrays of `sizes` floats."""
    return [offset * _FLOAT_BYTES for offset in accumulate(sizes, initial=0)][:-1]


class StackScanFunction(Function):
    @staticmethod
    def forward(ctx: Any, context: tuple, *tensors: Any) -> tuple[Tensor, ...]:
        plan, tables, _ = ctx.call = context
        *results, saved = plan.run_forward(tables, tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> Any:
        (plan, tables, layout), saved, needs_grad = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if can_run_backward_kernel(d_results):
            return None, *plan.run_backward(tables, saved, d_results, needs_grad)
        run_forward = partial(plan.run_reference, layout)
        return None, *recompute_gradients(run_forward, saved[:-1], d_results, needs_grad)


@lru_cache(maxsize=1024)
def plan_training(
    stack: StackSpec, batch_and_steps: Shape, x: Shape, has_state: bool, thread_count: int
) -> TrainingPlan | None:
    """Return None for a large stack. The plan depends on the current `thread_count`."""
    plan = TrainingPlan(stack, batch_and_steps, x, has_state)
    return plan if plan.size <= _MAX_SIZE else None


def try_train_stack(stack: StackSpec, layout: BatchLayout, inputs: ScanInputs) -> tuple | None:
    """Return the results of `Backend.run_stack`, or None if there is no plan for these weights."""
    state = [tensor for tensor in inputs.state if tensor is not None]
    plan = plan_training(stack, layout[:2], inputs.x.shape, bool(state), get_num_threads())
    weights: list[Any] = [weight for group in inputs.weights for weight in group]
    exists = tuple(weight is not None for weight in weights)
    if plan is None or exists != plan.has_field * stack.layer_count:
        return None
    output, *final_state = plan.run(layout, [inputs.x, *state, *compress(weights, exists)])
    return output, final_state, []
