"""The forward pass of a stack without autograd, planned once for each input shape.

On a short sequence Python overhead exceeds the kernel time. With a plan, a call only validates its tensors,
allocates its results and passes their addresses.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import accumulate, chain, compress, count
from operator import call, itemgetter
from struct import Struct
from typing import Any

from torch import Tensor, get_num_threads
from torch.compiler import disable, is_dynamo_compiling

from gatework.engine.ir.program import Program, trace_program
from gatework.engine.ir.shapes import compute_layer_shapes
from gatework.engine.types import PLAIN_TENSOR_TYPES, BatchLayout, Shape, StackSpec, Tensors

from .buffer_pool import acquire_workspace, create_allocator, release_workspace
from .codegen.kernel_args import STATIC_ARGUMENTS, WEIGHT_ARGUMENTS, get_call_argument_names
from .codegen.operand_formats import ENCODED_DEPTHS
from .launch import create_launch, get_addresses, get_kernel, pack_static_arguments, validate_tensor
from .memory_plan import GUARD_SIZE, plan_memory
from .precision import compute_feature_scales

_FLOAT_BYTES = 4


class InferencePlan:
    """`x` is the input shape; `batch` is (B,) or (). With `prepacked` the caller owns the packed weights."""

    def __init__(
        self, stack: StackSpec, layout: BatchLayout, x: Shape, batch: Shape, prepacked: bool
    ) -> None:
        program, (output_size, layer_count, directions) = trace_program(stack.spec), stack[3:6]
        input_shape = x if layout.batch_sizes is not None else (*layout[:2], x[-1])
        layers = list(compute_layer_shapes(stack, layout[:2], input_shape))
        # The launches own the partition tables that the static arguments point to.
        self._launches = [create_launch(program, layout, shapes) for shapes, _ in layers]
        plans = [
            plan_memory(program, c.shapes.sizes, c.config, False, False, prepacked) for c in self._launches
        ]
        self.packed_sizes = [plan.packed_size for plan in plans]
        # By layer, then direction, then field of `Weights`.
        self.weight_shapes = [shape for _, fields in layers for shape in fields * directions if shape]
        states, output_shape = layers[0][0].results[1:], (*x[:-1], directions * output_size)
        self.state_shapes = [(layer_count * directions, *batch, shape[-1]) for shape in states]
        self._allocators = [*map(create_allocator, [output_shape, *self.state_shapes])]
        self._zero_state, self._kernel = [0] * len(states), get_kernel(program, False)

        # The workspace holds two alternating layer outputs, and then one layer's scratch buffer.
        output_stride = -(-math.prod(output_shape) // GUARD_SIZE) * GUARD_SIZE
        scratch_start = min(layer_count - 1, 2) * output_stride
        starts = [scratch_start - prepacked * plan.packed_size for plan in plans]
        self._workspace_size = max(
            start + plan.scratch_size for start, plan in zip(starts, plans, strict=True)
        )
        offsets = [[start, layer % 2 * output_stride] for layer, start in enumerate(starts)]
        self._offsets = [offset * _FLOAT_BYTES for offset in chain(*offsets)][:-1]
        has_field = tuple(shape is not None for shape in layers[0][1]) * directions
        selectors = _map_arguments(program, has_field, layer_count, prepacked)
        self._calls = [
            (pack_static_arguments(self._launches[layer], plans[layer], layer), select)
            for layer, select in enumerate(selectors)
        ]
        self._pack = Struct(f"{len(get_call_argument_names(program, False)) - len(STATIC_ARGUMENTS)}q").pack

    def run(self, inputs: Sequence[int], state: Any, pack: bool = True) -> Any:
        """Return the output and the final state, or None if the kernel cannot read `state`.

        Args:
            inputs: The addresses of an input and of weights that `get_addresses` accepts. For a `prepacked`
                plan, they are followed by those of each layer's packed weights, which `pack` writes.
        """
        if state is None:
            state = self._zero_state
        else:
            shapes = self.state_shapes
            state = get_addresses(state if len(shapes) > 1 and type(state) is tuple else (state,), shapes)
            if state is None:
                return None
        results, workspace = (*map(call, self._allocators),), acquire_workspace(self._workspace_size)
        buffers = map(workspace.data_ptr().__add__, self._offsets)
        values = (0, pack, *state, *map(Tensor.data_ptr, results), *buffers, *inputs)
        for static_arguments, select in self._calls:
            self._kernel(static_arguments + self._pack(*select(values)))
        release_workspace(workspace, self._workspace_size)
        return results if len(results) == 2 else (results[0], results[1:])


@cache
def _map_arguments(program: Program, has_field: tuple, layer_count: int, prepacked: bool) -> list[Callable]:
    """Return the functions that select each layer's arguments from the values in `InferencePlan.run`."""
    state_count, selectors = len(program.spec.cell.states), list[Callable]()
    counts = [1, 1, state_count, 1 + state_count, 2 * layer_count - 1, 1, layer_count * sum(has_field)]
    null, pack, state, result, buffer, x, weight, packed = accumulate(counts, initial=0)
    names = get_call_argument_names(program, False)[len(STATIC_ARGUMENTS) :]
    for layer in range(layer_count):
        scratch = buffer + 2 * layer
        indices = {"saved": scratch, "scratch": scratch, "panels": packed + layer if prepacked else scratch}
        indices |= {"pack_weights": pack, "input": scratch - 1 if layer else x}
        indices["output0"] = result if layer == layer_count - 1 else scratch + 1
        indices |= zip(compress(WEIGHT_ARGUMENTS, has_field), count(weight + layer * sum(has_field)))
        for k in range(state_count):
            indices |= {f"initial{k}": state + k, f"final{k}": result + 1 + k}
        selectors.append(itemgetter(*(indices.get(name, null) for name in names)))
    return selectors


class PackedStack:
    """A snapshot of a stack's weights, packed once in the format of `stack.spec.matmul_dtype`."""

    def __init__(self, stack: StackSpec, weights: Sequence[Tensor]) -> None:
        plan = _plan_stream(stack, (stack.input_size,), False, get_num_threads())
        weights = [validate_tensor(w, shape) for w, shape in zip(weights, plan.weight_shapes, strict=True)]
        self._feature_scales = None
        if stack.spec.matmul_dtype == "int8" and stack.input_size in ENCODED_DEPTHS:
            first_layer = len(weights) // stack.layer_count
            inputs = slice(0, first_layer, first_layer // stack.direction_count)
            if (scales := compute_feature_scales(stack.spec, weights[inputs])).ne(1).any():
                self._feature_scales, weights[inputs] = scales, [w / scales for w in weights[inputs]]
        # Not pooled: int8 writes only a quarter of each buffer, and the other pages then use no memory.
        self._stack, self._buffers = stack, [weights[0].new_empty(size) for size in plan.packed_sizes]
        packed = [buffer.data_ptr() for buffer in self._buffers]
        zeros = weights[0].new_zeros(stack.input_size)
        plan.run([zeros.data_ptr(), *map(Tensor.data_ptr, weights), *packed], None)
        # Only packing reads the matrices. The kernels read the vectors in every call.
        self._vectors = [weight.clone() if weight.dim() == 1 else None for weight in weights]
        self._addresses = [0 if vector is None else vector.data_ptr() for vector in self._vectors] + packed

    def run_steps(self, x: Any, state: Any, has_step_axis: bool) -> Any:
        """Run a `Stream`'s call, or return None if the kernel cannot read the arguments."""
        if type(x) not in PLAIN_TENSOR_TYPES or not (addresses := get_addresses((x,), (shape := x.shape,))):
            return None
        plan = _plan_stream(self._stack, shape, has_step_axis, get_num_threads())
        if plan and self._feature_scales is not None:
            addresses = [(x := x.detach() * self._feature_scales).data_ptr()]
        return plan and plan.run(addresses + self._addresses, state, False)

    def run(self, x: Tensor, state: Tensors, layout: BatchLayout) -> tuple[Tensor, Sequence[Tensor]]:
        """Run a layer's call, whose shapes the layer has validated."""
        # After a graph break at the layer, Dynamo traces the functions that the layer calls.
        if is_dynamo_compiling():
            return disable(self.run)(x, state, layout)
        is_dense = layout.lengths is None and layout.batch_sizes is None and layout.resets is None
        create_plan = _plan_batch if is_dense else _plan_batch.__wrapped__
        plan = create_plan(self._stack, layout, x.shape, get_num_threads())
        x = x if self._feature_scales is None else x * self._feature_scales
        x, initial = validate_tensor(x, x.shape), None
        if state[0] is not None:
            initial = tuple(map(validate_tensor, state, plan.state_shapes))  # type: ignore[arg-type]
        hx = initial[0] if initial and len(initial) == 1 else initial
        output, final = plan.run([x.data_ptr(), *self._addresses], hx, False)
        return output, final if len(state) > 1 else [final]


@lru_cache(maxsize=1024)
def _plan_batch(stack: StackSpec, layout: BatchLayout, x: Shape, thread_count: int) -> InferencePlan:
    return InferencePlan(stack, layout, x, (layout.batch_size,), True)


@lru_cache(maxsize=1024)
def _plan_stream(stack: StackSpec, x: Shape, has_step_axis: bool, thread_count: int) -> Any:
    """Return None if the shape `x` is invalid. The plan depends on the current `thread_count`."""
    if len(x) - has_step_axis not in (1, 2) or x[-1] != stack.input_size or 0 in x:
        return None
    batch = tuple(x[has_step_axis:-1])
    return InferencePlan(stack, BatchLayout(math.prod(batch), x[0] if has_step_axis else 1), x, batch, True)
