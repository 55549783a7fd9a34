"""The target processor, its LLVM types, and its vector, tile and cache sizes."""

import os
from functools import cache
from typing import NamedTuple

import torch
from llvmlite import binding as llvm
from llvmlite import ir

INT32, INT64 = ir.IntType(32), ir.IntType(64)
FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
# PyTorch's name for an extension, and LLVM's.
_ARM_FEATURES = {"dot": "dotprod", "bf16": "bf16"}
_BINDING_VARIABLES = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int  # floats in a vector
    tile_rows: int
    tile_vectors: int
    l2_floats: int  # floats in one core's L2
    matmul_dtype: str = "float32"  # of the operands of matrix products: `ScanSpec.matmul_dtype`

    @property
    def panel_width(self) -> int:
        """Columns in a register tile."""
        return self.lanes * self.tile_vectors

    @property
    def has_slow_masked_stores(self) -> bool:
        """AMD implements AVX's masked store in microcode."""
        return self.lanes == 8 and self.cpu.startswith("znver")


def make_target(triple: str, cpu: str, features: str, cache_bytes: int) -> Target:
    """Choose the largest tile whose accumulators, one row of weights and one broadcast fit the registers."""
    enabled = features.split(",")
    if "+avx512f" in enabled:
        shape = (16, 6, 4)
    elif "+avx" in enabled:
        shape = (8, 6, 2)
    elif triple.startswith(("aarch64", "arm64")):
        shape = (4, 6, 4)
    else:
        shape = (4, 5, 2)
    return Target(triple, cpu, features, *shape, cache_bytes // 4)


@cache
def get_host_target() -> Target:
    """Return the host processor, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES overrides it."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    capabilities: dict = getattr(torch.cpu, "get_capabilities", dict)()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
        if "+neon" in features:  # LLVM does not report every Arm extension of the host.
            features += "".join(f",+{name}" for key, name in _ARM_FEATURES.items() if capabilities.get(key))
    return make_target(
        llvm.get_process_triple(), cpu, features, capabilities.get("l2_cache_size") or 512 * 1024
    )


@cache
def count_processors() -> int:
    """Return the number of logical processors on which this process can run."""
    # When OpenMP binds its threads, the calling thread's affinity is only its own core.
    if hasattr(os, "sched_getaffinity") and _BINDING_VARIABLES.isdisjoint(os.environ):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
