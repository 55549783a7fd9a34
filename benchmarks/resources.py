"""The layers' peak memory, and their scaling with the thread count."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter
from timeit import timeit

import torch

import gatework as gw
from benchmarks.layers import GATES, SHAPES, Shape, make_training_step
from benchmarks.timing import Case, measure_fma_peak

LARGE = {
    "stock": SHAPES["stock"],
    "ptb-medium": SHAPES["ptb-medium"],
    "long": Shape(1000, 32, 16, 128),
    "wide": Shape(20, 96, 300, 1000),
    "deep": Shape(60, 50, 90, 180, 3, bidirectional=True, ragged=True),
}


def get_peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure_training_memory(use_gatework: bool, cell: str, shape: Shape) -> float:
    """Return the MiB by which three steps raise the peak RSS, once the code and the weights are loaded."""
    layer_class, tiny_shape = (
        getattr(gw.nn if use_gatework else torch.nn, cell),
        shape._replace(steps=2, batch=2, hidden=4),
    )
    make_training_step(tiny_shape.build_layer(layer_class), tiny_shape.make_input())()
    layer, x = shape.build_layer(layer_class), shape.make_input()
    initial_peak = get_peak_mebibytes()
    step = make_training_step(layer, x)
    for _ in range(3):
        step()
    return get_peak_mebibytes() - initial_peak


def compare_memory(arguments) -> Iterator[Case]:
    """Each measurement runs in a new process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name, shape in (SHAPES | LARGE).items():
            for cell in GATES:
                peaks = (
                    pool.apply(measure_training_memory, (use_gatework, cell, shape))
                    for use_gatework in (True, False)
                )
                yield Case(f"{name} {cell}", *peaks, "MiB")


def bind_thread_count(threads: int, function: Callable) -> Callable:
    def call():
        torch.set_num_threads(threads)
        return function()

    return call


def compare_thread_counts(shapes: dict[str, Shape], *counts: int) -> Iterator[Case]:
    default_thread_count = torch.get_num_threads()
    for name, shape in shapes.items():
        for cell in GATES:
            step = make_training_step(shape.build_layer(getattr(gw.nn, cell)), shape.make_input())
            durations: dict[int, list[float]] = {count: [] for count in counts}
            for count in counts * 5:
                # The first call after a change creates or ends OpenMP's threads, so it is not timed.
                bind_thread_count(count, step)()
                end = perf_counter() + 0.02
                while perf_counter() < end:
                    durations[count].append(timeit(step, number=1))
            yield Case(f"{name} {cell}", *map(median, durations.values()))
    torch.set_num_threads(default_thread_count)


def compare_two_threads(arguments) -> Iterator[Case]:
    """A virtual machine's two cores may share one, so each case shows the FMA peak's speedup."""
    for case in compare_thread_counts(LARGE, 2, 1):
        two, one = (bind_thread_count(threads, lambda: measure_fma_peak(0.1))() for threads in (2, 1))
        yield case._replace(name=f"(peak {two / one:.2f}x) {case.name}")


def compare_oversubscribed(arguments) -> Iterator[Case]:
    """Four threads to a core, which is also more than some batches have rows."""
    return compare_thread_counts(SHAPES, 4 * os.cpu_count(), os.cpu_count())
