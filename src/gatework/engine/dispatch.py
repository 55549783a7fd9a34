"""The table of backends, and the selection of one for each call."""

from importlib import import_module
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from gatework import _experimental
from gatework import _torch_compat as compat
from gatework._torch_compat import get_dispatch_mode_count, is_jit_tracing, is_transforming
from gatework.engine.backends.base import Backend, BackendRequest, Path

# Name: (module that defines BACKEND, device type or None for any), in order of preference. "reference"
# accepts every call, so later entries run only when requested. A module is imported on first use.
BACKENDS: dict[str, tuple[str, str | None]] = {
    "cpu": ("gatework.engine.backends.cpu.backend", "cpu"),
    "aten": ("gatework.engine.backends.aten", None),
    "reference": ("gatework.engine.backends.reference", None),
    "onnx": ("gatework.engine.backends.onnx", None),
    "triton": ("gatework.engine.backends.triton.backend", "cuda"),
}
if _experimental.IS_GPU_ENABLED:
    BACKENDS = {"triton": BACKENDS["triton"]} | BACKENDS
_loaded_backends: dict[str, Any] = {}


def select_backend(request: BackendRequest) -> tuple[Backend, Path]:
    """Return the backend for a call and the reason for it. One that is requested by name runs or raises."""
    name, reasons = request.backend_name, []
    if is_exporting() and request.operation == "stack" and torch.onnx.is_in_onnx_export():
        return get_backend("onnx"), get_backend("onnx").path
    if is_transforming():
        # PyTorch's kernels have no batching rule, and oneDNN's have no forward derivative.
        if is_compiling() and request.stack is not None:
            compat.break_graph()
        reasons.append("a torch.func transform or forward-mode differentiation is active")
    elif name is None and request.operation == "step" and is_exporting():
        reasons.append("an exported step uses only standard operators")
    if name is not None:
        backend = get_backend(name)
        reason = reasons[0] if reasons and name != "reference" else backend.get_unsupported_reason(request)
        if reason is not None:
            raise RuntimeError(f"backend={name!r} cannot run this call: {reason}.")
        return backend, Path(backend.path.name, f"backend={name!r} was requested")
    x = request.tensors[0]
    actual_type = "cpu" if x.is_cpu else x.device.type  # `device.type` is slow.
    for name, (_, device_type) in () if reasons else BACKENDS.items():
        if device_type is None and not reasons:
            reasons.append(f"a tensor is on {x.device}")
        if device_type is None or device_type == actual_type:
            backend = get_backend(name)
            reason = backend.get_unsupported_reason(request)
            if reason is None:
                return backend, Path(backend.path.name, ", and ".join(reasons)) if reasons else backend.path
            reasons.append(reason)
    return get_backend("reference"), Path("reference", reasons[0])


def get_backend(name: str) -> Any:
    if name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Choose from {', '.join(BACKENDS)}.")
    if is_dynamo_compiling():
        _load_backends(*BACKENDS)  # Dynamo reads `_loaded_backends` only once for each graph.
    elif name not in _loaded_backends:
        _load_backends(name)
    return _loaded_backends[name]


@compat.assume_constant_result
def _load_backends(*names: str) -> bool:
    _loaded_backends.update({name: import_module(BACKENDS[name][0]).BACKEND for name in names})
    return True


def is_tracing_or_transforming() -> bool:
    """Whether operations are being recorded or transformed, which a direct kernel call would bypass."""
    return is_compiling() or is_jit_tracing() or get_dispatch_mode_count() > 0 or is_transforming()
