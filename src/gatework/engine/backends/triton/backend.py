"""The `Backend` interface of the Triton kernels. Importing this module does not import Triton."""

import torch
from torch.compiler import is_compiling

from gatework._torch_compat import assume_constant_result, get_dispatch_mode_count
from gatework.engine.backends.base import BackendRequest, Path
from gatework.engine.backends.compiled import CompiledBackend
from gatework.engine.types import BatchLayout, ScanInputs, ScanOutputs, ScanSpec

from . import compiler, passes
from .selection import is_cudnn_faster

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@assume_constant_result
def _get_unavailable_reason(device: torch.device) -> str | None:
    return compiler.get_unavailable_reason(device)


class TritonBackend(CompiledBackend):
    name = "triton"
    path = Path("compiled", "the tensors are on a CUDA device that Triton supports")
    supported_features = frozenset({"resets", "reductions", "noise", "raw_input", "pruned_weights", "heads"})
    prepare_launch = staticmethod(passes.prepare_launch)
    run_forward = staticmethod(passes.run_forward)
    run_backward = staticmethod(passes.run_backward)
    get_saved_size = staticmethod(passes.get_saved_size)

    def get_unsupported_reason(self, request: BackendRequest) -> str | None:
        if request.stack is None:
            return "the Triton backend has no kernel for the loss"
        first, is_autocast = request.tensors[0], torch.is_autocast_enabled("cuda")
        for tensor in request.tensors:
            if tensor is None:
                continue
            if not tensor.is_cuda or tensor.device != first.device:
                return f"a tensor is on {tensor.device}"
            if tensor.dtype not in _DTYPES or not (is_autocast or tensor.dtype == first.dtype):
                return f"a tensor is {tensor.dtype}"
        reason = _get_unavailable_reason(first.device) or super().get_unsupported_reason(request)
        # Nothing can be timed while a graph is traced.
        if reason or request.backend_name or is_compiling() or get_dispatch_mode_count():
            return reason
        return "cuDNN is faster for this shape" if is_cudnn_faster(request, self) else None

    def run_scan(self, spec: ScanSpec, layout: BatchLayout, inputs: ScanInputs) -> ScanOutputs:
        if torch.is_autocast_enabled("cuda"):
            dtype = torch.get_autocast_dtype("cuda")
            inputs = ScanInputs.unflatten(
                spec, [None if t is None else t.to(dtype) for t in inputs.flatten()]
            )
        return super().run_scan(spec, layout, inputs)


BACKEND = TritonBackend()
