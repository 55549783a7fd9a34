"""The `Backend` interface of the CPU kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, float32

from gatework._torch_compat import PARALLEL_FOR, find_parallel_for
from gatework.engine.backends.aten import KERNELS, is_small_step
from gatework.engine.backends.base import BackendRequest, Path
from gatework.engine.backends.compiled import CompiledBackend
from gatework.engine.dispatch import is_tracing_or_transforming
from gatework.engine.ir.ops import FEATURES
from gatework.engine.types import BatchLayout, ScanInputs, ScanOutputs, ScanSpec, StackSpec

from . import cross_entropy, launch, memory_plan
from .inference_plan import PackedStack
from .precision import (
    HALF_DTYPES,
    cast_tensors,
    resolve_matmul_dtype,
    select_matmul_dtype,
    set_matmul_dtype,
    wrap_half_stream,
)
from .training_plan import try_train_stack

_HAS_PARALLEL_FOR = find_parallel_for() is not None
_MIN_LOSS_ROWS = 8  # The cross-entropy kernel puts one row in each vector lane.


class CpuBackend(CompiledBackend):
    name, config_size = "cpu", len(memory_plan.ThreadPartition._fields)
    path = Path("compiled", "the tensors are on the CPU")
    supported_features = frozenset(FEATURES)
    prepare_launch = staticmethod(launch.prepare_launch)
    run_forward = staticmethod(launch.run_forward)
    run_backward = staticmethod(launch.run_backward)
    get_saved_size = staticmethod(memory_plan.get_saved_size)

    def get_unsupported_reason(self, request: BackendRequest) -> str | None:
        operation, tensors, backend_name, stack, _, _ = request
        is_autocast, dtype = torch.is_autocast_enabled("cpu"), tensors[0].dtype
        # Only autocast allows mixed dtypes.
        dtypes = (float32, *HALF_DTYPES) if is_autocast else (dtype if dtype in HALF_DTYPES else float32,)
        for tensor in tensors:
            if tensor is not None and not (tensor.is_cpu and tensor.dtype in dtypes):
                return f"a tensor is {tensor.dtype}" if tensor.is_cpu else f"a tensor is on {tensor.device}"
        if not _HAS_PARALLEL_FOR:
            return f"this PyTorch build does not export {PARALLEL_FOR}"
        if stack is None and (is_tracing_or_transforming() or len(tensors[0]) < _MIN_LOSS_ROWS):
            return f"the loss is being traced, or has fewer than {_MIN_LOSS_ROWS} rows"
        if operation == "step" and stack.spec.cell_id in KERNELS and backend_name is None and not is_autocast:
            sizes = (tensors[0].shape[0], len(stack.spec.cell.gates), stack.input_size, stack.hidden_size)
            if not is_tracing_or_transforming() and is_small_step(*sizes):
                return "the step is small enough for PyTorch's kernel to be faster"
        return super().get_unsupported_reason(request)

    def run_scan(self, spec: ScanSpec, layout: BatchLayout, inputs: ScanInputs) -> ScanOutputs:
        if spec.matmul_dtype == "float32":
            spec = set_matmul_dtype(spec, select_matmul_dtype(inputs.x.dtype))
        if (dtype := _get_result_dtype(inputs)) is None:
            return super().run_scan(spec, layout, inputs)
        return cast_tensors(super().run_scan(spec, layout, cast_tensors(inputs, float32)), dtype)

    def run_stack(self, layer: Any, stack: StackSpec, layout: BatchLayout, inputs: ScanInputs) -> tuple:
        """The kernels read and write float32, so 16-bit tensors are converted once for the whole stack."""
        # This also replaces int8, which only a `PackedStack` runs.
        if (matmul_dtype := select_matmul_dtype(inputs.x.dtype)) != stack.spec.matmul_dtype:
            stack = stack._replace(spec=set_matmul_dtype(stack.spec, matmul_dtype))
        if (dtype := _get_result_dtype(inputs)) is None:
            return self._run_float32_stack(layer, stack, layout, inputs)
        output, state, traces = self._run_float32_stack(layer, stack, layout, cast_tensors(inputs, float32))
        return *cast_tensors((output, state), dtype), traces

    def _run_float32_stack(
        self, layer: Any, stack: StackSpec, layout: BatchLayout, inputs: ScanInputs
    ) -> tuple:
        spec = stack.spec
        has_dropout = spec.masked or spec.get_noise_count() or (layer.training and layer.dropout)
        # If the first layer is frozen, a node for each layer lets autograd skip it.
        is_training = torch.is_grad_enabled() and inputs.weights[0].weight_ih.requires_grad
        is_planned = is_training and not (is_tracing_or_transforming() or has_dropout or spec.traced)
        results = try_train_stack(stack, layout, inputs) if is_planned else None
        return results or super().run_stack(layer, stack, layout, inputs)

    def create_stream(self, stack: StackSpec, weights: Sequence[Tensor]) -> Callable[..., Any]:
        if (dtype := weights[0].dtype) is float32:
            return PackedStack(stack, weights).run_steps
        if dtype is torch.bfloat16:
            stack = stack._replace(spec=set_matmul_dtype(stack.spec, resolve_matmul_dtype("bfloat16")))
        return wrap_half_stream(PackedStack(stack, cast_tensors(weights, float32)).run_steps, dtype)

    def compute_cross_entropy(
        self, x: Tensor, weight: Tensor, bias: Any, y: Tensor, ignore_index: int
    ) -> Tensor:
        dtype = float32 if torch.is_autocast_enabled("cpu") else x.dtype
        x, weight, bias = cast_tensors((x, weight, bias), float32)
        return cross_entropy.compute_cross_entropy(x, weight, bias, y, ignore_index).to(dtype)


def _get_result_dtype(inputs: ScanInputs) -> torch.dtype | None:
    """Return None if every tensor is float32. Under autocast the results are float32."""
    if not torch.is_autocast_enabled("cpu"):
        return None if inputs.x.dtype is float32 else inputs.x.dtype
    dtypes = {tensor.dtype for tensor in inputs.flatten() if tensor is not None}
    return None if len(dtypes) == 1 and float32 in dtypes else float32


BACKEND = CpuBackend()
