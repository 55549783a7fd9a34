"""The low-overhead path through a layer, for CPU calls without dropout or lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, float32, get_num_threads, is_autocast_enabled, is_grad_enabled

from gatework._torch_compat import get_parameter_dict
from gatework.engine.backends.base import BackendRequest
from gatework.engine.backends.cpu.inference_plan import InferencePlan
from gatework.engine.backends.cpu.launch import TensorValidator
from gatework.engine.backends.cpu.precision import select_matmul_dtype
from gatework.engine.backends.cpu.training_plan import plan_training
from gatework.engine.dispatch import get_backend, select_backend
from gatework.engine.types import BatchLayout, ScanSpec, Shape, StackSpec, Weights
from gatework.nn.inputs import check_resets


@dataclass
class _PlannedCall:
    stack: StackSpec
    layout: BatchLayout
    x: Shape
    weight_names: list[str]
    get_weights: Callable[..., tuple]

    @cached_property
    def inference(self) -> tuple[InferencePlan, TensorValidator]:
        batch = (self.layout.batch_size,) if len(self.x) == 3 else ()
        plan = InferencePlan(self.stack, self.layout, self.x, batch, prepacked=False)
        return plan, TensorValidator([self.x, *plan.weight_shapes])

    def try_train(self, x: Tensor, hx: Any, resets: Any, weights: tuple) -> tuple[Tensor, Any] | None:
        state_count = len(self.stack.spec.cell.states)
        state = () if hx is None else hx if state_count > 1 else (hx,)
        is_valid = hx is None or (type(state) is tuple and len(state) == state_count)
        if not (is_valid and len(self.x) == 3 and getattr(weights[0], "requires_grad", False)):
            return None
        plan = plan_training(self.stack, self.layout[:2], self.x, bool(state), get_num_threads())
        tensors = (x, *state, *weights)
        if plan is None or plan.validator.get_addresses(tensors) is None:
            return None
        layout = self.layout
        if resets is not None:
            if type(resets) is not Tensor or not resets.is_cpu:
                return None
            check_resets(resets, x)
            # The copy protects a double backward pass from a later change to the caller's tensor.
            layout = BatchLayout(*layout[:-1], resets.clone())
        results = plan.run(layout, tensors)
        return results if state_count == 1 else (results[0], results[1:])


def get_options(layer: Any) -> tuple:
    return (
        layer.input_size,
        layer.hidden_size,
        layer.proj_size,
        layer.num_layers,
        layer.bidirectional,
        layer.bias,
    )


def try_fast_call(layer: Any, x: Any, hx: Any, resets: Any) -> tuple[Tensor, Any] | None:
    """Return None for unsupported or invalid arguments, which the general path then handles."""
    if type(x) is not Tensor or not x.is_cpu or x.dtype is not float32:
        return None
    dtype = select_matmul_dtype(float32) if is_autocast_enabled("cpu") else "float32"
    call = _plan_call(layer.cell, get_options(layer), layer.batch_first, x.shape, dtype, get_num_threads())
    if call is None or not vars(layer).keys().isdisjoint(call.weight_names):
        return None
    try:
        weights = call.get_weights(get_parameter_dict(layer))
    except KeyError:
        return None  # A weight is computed, as by a parametrization.
    if is_grad_enabled():
        return call.try_train(x, hx, resets, weights)
    if resets is not None:
        return None
    plan, validator = call.inference
    addresses = validator.get_addresses((x := x.contiguous(), *weights))
    return addresses and plan.run(addresses, hx)


def make_stack_spec(spec: ScanSpec, options: tuple) -> StackSpec:
    input_size, hidden_size, proj_size, layer_count, bidirectional, bias = options
    output_size, direction_count = proj_size or hidden_size, 2 if bidirectional else 1
    return StackSpec(spec, input_size, hidden_size, output_size, layer_count, direction_count, bool(bias))


def list_weight_names(stack: StackSpec) -> list[str]:
    cell, has_bias = stack.spec.cell, stack.has_bias
    recurrent = cell.recurrent_gates
    exists = (True, recurrent, has_bias, has_bias and recurrent, stack.spec.projected, cell.vectors)
    directions = ("", "_reverse")[: stack.direction_count]
    suffixes = [f"_l{layer}{direction}" for layer in range(stack.layer_count) for direction in directions]
    return [field + suffix for suffix in suffixes for field in compress(Weights._fields, exists)]


@lru_cache(maxsize=1024)
def _plan_call(cell: Any, options: tuple, batch_first: bool, x: Shape, dtype: str, thread_count: int) -> Any:
    stack = make_stack_spec(ScanSpec(cell, projected=options[2] > 0, matmul_dtype=dtype), options)
    if len(x) not in (2, 3) or x[-1] != stack.input_size or 0 in x:
        return None
    batch_size, step_count = (1, x[0]) if len(x) == 2 else x[:2] if batch_first else (x[1], x[0])
    layout = BatchLayout(batch_size, step_count, batch_first)
    example = torch.empty((), dtype=float32, device="cpu").expand(x)
    if select_backend(BackendRequest("stack", [example], None, stack, layout))[0] is not get_backend("cpu"):
        return None
    names = list_weight_names(stack)
    return _PlannedCall(stack, layout, x, names, itemgetter(*names))
