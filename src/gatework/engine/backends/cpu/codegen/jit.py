"""Compiles LLVM IR to machine code, caches it on disk, and loads it into this process."""

import ctypes
import logging
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding as llvm
from llvmlite import ir

from gatework._torch_compat import PARALLEL_FOR, find_parallel_for
from gatework.engine import disk_cache

from .builder import FunctionBuilder, define
from .target import Target, get_host_target
from .values import IntPointer

logger = logging.getLogger(__name__)

Kernel = Callable[[bytes], None]
Emitter = Callable[[Any, Target], None]

_lock = threading.RLock()
_loaded_digests: set[str] = set()


def compile_kernel(
    description: str,
    cache_key: str,
    body: Callable[[FunctionBuilder, IntPointer], None],
    matmul_dtype: str = "float32",
) -> Kernel:
    """Compile `body`, which reads its arguments from an array of int64. It runs without the GIL.

    Args:
        description: The kernel's name in the log message.
        cache_key: All that the code depends on, besides the engine's sources and the target.
        matmul_dtype: Selects the matrix products, which `gemm.load_library` must have loaded, as for any
            kernel with a parallel loop.
    """
    cache_key += matmul_dtype
    name = f"gatework_{_hash_key(cache_key)}"

    def emit_entry(f: FunctionBuilder, arguments: IntPointer) -> None:
        with f.flush_denormals():
            body(f, arguments)

    def emit(module: Any, target: Target) -> None:
        define(
            module,
            target._replace(matmul_dtype=matmul_dtype),
            name,
            [IntPointer],
            emit_entry,
            is_callback=True,
        )

    with _lock:
        _load_object(description, cache_key, emit)
        return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_get_engine().get_function_address(name))


def compile_library(description: str, emit: Emitter) -> None:
    """Compile functions that later kernels call by name."""
    with _lock:
        _load_object(description, description, emit)


def emit_object_code(emit: Emitter, target: Target) -> bytes:
    module = ir.Module()
    module.triple = target.triple
    emit(module, target)
    machine = _create_target_machine(target)
    parsed = llvm.parse_assembly(str(module))
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def _load_object(description: str, cache_key: str, emit: Emitter) -> None:
    digest = _hash_key(cache_key)
    if digest in _loaded_digests:
        return
    jit_engine = _get_engine()
    code = disk_cache.read_entry(f"{digest}.o")
    if code is None:
        logger.info("Compiling %s for this processor; later runs reuse it.", description)
        code = emit_object_code(emit, get_host_target())
        disk_cache.write_entry(f"{digest}.o", code)
    jit_engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    jit_engine.finalize_object()
    _loaded_digests.add(digest)


def _hash_key(cache_key: str) -> str:
    return disk_cache.hash_key(repr((get_host_target(), llvmlite.__version__)) + cache_key)


def _create_target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    reloc = "static" if target.triple.startswith("x86") else "default"
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc=reloc, codemodel="jitdefault", jit=True
    )


@cache
def _get_engine() -> Any:
    if find_parallel_for() is None:
        raise RuntimeError(f"The CPU kernels need {PARALLEL_FOR}, which this PyTorch build does not export.")
    llvm.add_symbol(PARALLEL_FOR, find_parallel_for())
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(get_host_target()))
