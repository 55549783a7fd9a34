"""Interleaved timing of functions in one process, and the processor's peak FMA throughput."""

import statistics
import time
from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch

from gatework.engine.backends.cpu.codegen import gemm, jit
from gatework.engine.backends.cpu.codegen.builder import FunctionBuilder, Variable, WorkShard
from gatework.engine.backends.cpu.codegen.target import get_host_target
from gatework.engine.backends.cpu.codegen.values import FloatPointer, Int, IntPointer

# Enough independent accumulators to fill every FMA pipeline, within 16 registers.
_ACCUMULATOR_COUNT = 12


class Case(NamedTuple):
    """Gatework's cost and a peer's, for one workload."""

    name: str
    ours: float
    theirs: float
    unit: str = "s"
    flops: float = 0

    @property
    def gain(self) -> float:
        return self.theirs / self.ours


def time_interleaved(
    *functions: Callable[[], object], seconds: float = 0.6, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Return each function's median seconds per call. Interleaving exposes all to the same host load."""
    for function in (*functions, *functions):
        function()
    times: list[list[float]] = [[] for _ in functions]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 5:
        for function, durations in zip(functions, times, strict=True):
            # A time slice lasts a few milliseconds, as in a loop that runs nothing else.
            slice_end = time.perf_counter() + 0.004
            while time.perf_counter() < slice_end:
                start = clock()
                function()
                durations.append(clock() - start)
    return [statistics.median(durations) for durations in times]


def measure_fma_peak(seconds: float = 0.3, clock: Callable[[], float] = time.perf_counter) -> float:
    """GFLOP/s of float32 multiply-adds that touch no memory, on all of PyTorch's threads."""

    def emit_fma_loop(
        f: FunctionBuilder, shard: WorkShard, iteration_count: Int, memory: FloatPointer
    ) -> None:
        factor = memory.load(f.lanes)
        accumulators = [Variable(factor + k) for k in range(_ACCUMULATOR_COUNT)]
        with f.range(0, iteration_count):
            for accumulator in accumulators:
                accumulator.value = accumulator.value.fma(factor, factor)
        (memory + (shard.shard_index + 1) * f.lanes).store(
            sum((accumulator.value for accumulator in accumulators), factor)
        )

    def emit_kernel(f: FunctionBuilder, arguments: IntPointer) -> None:
        f.parallel_for(arguments[0], emit_fma_loop, arguments[1], f.to_pointer(FloatPointer, arguments[2]))

    threads, iteration_count, lanes = torch.get_num_threads(), 2_000_000, get_host_target().lanes
    memory = torch.full((threads + 1, lanes), 0.5)
    gemm.load_library()
    kernel = jit.compile_kernel("the FMA loop", f"fma peak {_ACCUMULATOR_COUNT}", emit_kernel)
    arguments = array("q", [threads, iteration_count, memory.data_ptr()]).tobytes()
    (call_seconds,) = time_interleaved(lambda: kernel(arguments), seconds=seconds, clock=clock)
    return 2 * threads * iteration_count * _ACCUMULATOR_COUNT * lanes / call_seconds / 1e9
