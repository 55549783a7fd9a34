"""Selects the dtype of the matrix products, and converts 16-bit tensors for the float32 kernels."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gatework.engine.ir.graph import TracingError
from gatework.engine.ir.program import trace_program
from gatework.engine.types import ScanSpec

from .codegen.operand_formats import select_format
from .codegen.target import get_host_target

HALF_DTYPES = (torch.bfloat16, torch.float16)
_MAX_EXPONENT = 60  # A column of zeros gets the smallest factor, which removes its feature from the scale.


@cache
def resolve_matmul_dtype(matmul_dtype: str) -> str:
    """Return `matmul_dtype` if this processor has an instruction for it, and otherwise "float32"."""
    return select_format(get_host_target()._replace(matmul_dtype=matmul_dtype)).name


def select_matmul_dtype(input_dtype: torch.dtype) -> str:
    """Return the dtype of a call's matrix products. The `gatework::scan` operator is always float32."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input_dtype
    is_bfloat16 = dtype is torch.bfloat16 and not torch.compiler.is_compiling()
    return resolve_matmul_dtype("bfloat16") if is_bfloat16 else "float32"


def set_matmul_dtype(spec: ScanSpec, matmul_dtype: str) -> ScanSpec:
    return spec if spec.matmul_dtype == matmul_dtype else spec._replace(matmul_dtype=matmul_dtype)


def compute_feature_scales(spec: ScanSpec, input_weights: Sequence[Tensor]) -> Tensor:
    """Return powers of two that equalize the columns of the first layer's `weight_ih`, in all directions.

    The features of an input row share one int8 scale, and so do the columns of a weight row. Dividing each
    column by its factor, and multiplying its feature, keeps features of any magnitude at full precision.
    """
    norms = torch.cat([*input_weights]).double().norm(dim=0)
    with suppress(TracingError):
        if "raw_input" not in trace_program(spec).features and norms.any():
            exponents = (
                (norms / norms[norms > 0].median()).log2().clamp(-_MAX_EXPONENT, _MAX_EXPONENT).round()
            )
            return exponents.masked_fill(exponents.abs() < 2, 0).exp2().float()
    return torch.ones_like(norms, dtype=torch.float32)


def cast_tensors(value: Any, dtype: torch.dtype) -> Any:
    """Convert the floating-point tensors in nested lists, tuples and named tuples."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype is not dtype and value.is_floating_point() else value
    if not isinstance(value, (list, tuple)):
        return value
    items = [cast_tensors(item, dtype) for item in value]
    return type(value)(items) if type(value) in (list, tuple) else type(value)(*items)


def wrap_half_stream(run_stream: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """Make a float32 stream take and return tensors of `dtype`."""

    def run_half_stream(x: Any, state: Any, *args: Any) -> Any:
        tensors = (x, *state) if type(state) is tuple else (x,) if state is None else (x, state)
        if any(getattr(tensor, "dtype", None) is not dtype for tensor in tensors):
            return None
        return cast_tensors(run_stream(*cast_tensors((x, state), torch.float32), *args), dtype)

    return run_half_stream
