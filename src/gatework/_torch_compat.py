"""Every use of PyTorch's private APIs, so that a new PyTorch release needs changes in one module only."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

PARALLEL_FOR = "torch_parallel_for"

is_jit_tracing = torch._C._is_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
disable_autocast = torch._C._DisableAutocast  # Unlike `torch.autocast`, it costs under a microsecond.
get_dispatch_mode_count = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage
get_fp32_precision = torch._C._get_fp32_precision_getter  # cudnn.rnn can shadow the public setting.
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm
get_operator_schema = attrgetter("_schema")
get_parameter_dict = attrgetter("_parameters")
get_rnn_weight_names = attrgetter("_all_weights")
get_buffer_dict = attrgetter("_buffers")
get_version = attrgetter("_version")
# (shape, strides, dtype): `torch.empty_strided` without its argument parsing and dispatch.
allocate_cpu_tensor = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo, which takes a second.


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_transforming() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def get_weight(module: torch.nn.Module, name: str) -> Any:
    """`getattr`, without the microsecond that `Module.__getattr__` takes to find a parameter."""
    if name in module._parameters and name not in module.__dict__:
        return module._parameters[name]
    return getattr(module, name)


def create_tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a check that its arguments have the types, dtypes, devices, shapes and strides of `tensors`."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def update_flat_weights(layer: torch.nn.RNNBase) -> None:
    layer._update_flat_weights()


def record_scan(
    step: Callable[..., Any], state: list[Any], sequences: list[Any], constants: list[Any]
) -> Any:
    """Record a loop for export. `step(*state, *slices, *constants)` returns the state and outputs."""
    from torch._higher_order_ops.scan import scan_op

    return scan_op(step, state, sequences, tuple(constants))


def break_graph() -> None:
    torch._dynamo.graph_break()


def assume_constant_result(function: Any) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


@cache
def find_parallel_for() -> int | None:
    """Return the address of PyTorch's parallel loop in the loaded library, or None if it is not exported."""
    # Windows finds a loaded DLL by its base name. Elsewhere the lookup also searches the dependencies.
    library = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    try:
        return ctypes.cast(ctypes.CDLL(library)[PARALLEL_FOR], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None
