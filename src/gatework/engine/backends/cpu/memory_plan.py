"""Partitions a scan among threads, and assigns a memory offset to each of its arrays.

A work item is one direction over one partition of the batch. Work items share only the weights, so they need
no barrier between steps. When rows are too few for the size of the weights, there is one partition, and each
matmul is parallelized instead.
"""

import math
from array import array
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import torch

from gatework.engine.ir.program import Program
from gatework.engine.ir.shapes import ScanSizes, get_width

from .codegen.target import count_processors, get_host_target
from .saved_values import plan_saved_values

# Unused floats before each array. They align arrays to cache lines, and tests check them for overwrites.
GUARD_SIZE = 16
# The input projection and the weight gradients are computed in chunks of this many rows.
_CHUNK_ROWS = 128
# The same with intra-op threads, or if each chunk loads the weights and their gradients from beyond L2.
_LONG_CHUNK_ROWS = 384
# Up to this many rows in total, reading the weights in place is faster than packing them.
_MAX_UNPACKED_ROWS = 16
# The same for the forward pass's transposing copy of weights that, with that copy, fill much of L2.
_MAX_UNPACKED_ROWS_LARGE = 64
# A large weight gradient is computed in blocks of this many rows: whole tiles, vectors and cache lines.
TRANSPOSED_ROWS = 48
# With fewer columns, transposing the left operand and packing the right one cost more than they save.
MIN_TRANSPOSED_COLUMNS = 128
# The minimum number of multiply-adds for each thread.
MIN_THREAD_WORK = 500_000
# The minimum number of vector operations in each shard of a parallel loop: a few microseconds.
GRAIN_SIZE = 24_000
ARRAY_FIELDS = ("offset", "row_stride", "copy_stride")


class ThreadPartition(NamedTuple):
    partition_count: int
    worker_count: int  # threads that run work items
    intra_op_threads: int  # threads within each work item


class MemoryPlan(NamedTuple):
    size_names: list[str]
    array_names: list[str]
    arguments: bytes  # each size, and then each array's `ARRAY_FIELDS`, in the kernel's calling convention
    saved_size: int  # floats in the buffer that is saved for the backward pass
    scratch_size: int  # floats in the temporary buffer of one call
    packed_size: int  # leading floats of the scratch buffer that depend only on the weights
    guard_offsets: tuple[list[int], list[int]]  # in the saved and the scratch buffer


@lru_cache(maxsize=1024)
def choose_partition(program: Program, sizes: ScanSizes, threads: int) -> ThreadPartition:
    target, cell, threads = get_host_target(), program.spec.cell, min(threads, count_processors())
    gate_rows = len(cell.gates) * sizes.hidden_size
    recurrent_weights = len(cell.recurrent_gates) * sizes.hidden_size * sizes.output_size // cell.head_count
    weights = recurrent_weights + gate_rows * sizes.input_size
    work = sizes.position_count * sizes.direction_count * (weights + 200 * gate_rows)
    if threads == 1 or work < 2 * MIN_THREAD_WORK:
        return ThreadPartition(1, 1, threads)
    count = min(threads // math.gcd(threads, sizes.direction_count), sizes.batch_size)
    item_count = count * sizes.direction_count
    # Each work item loads all weights at every step, and accumulates a separate gradient for them.
    weight_bytes = recurrent_weights * getattr(torch, program.spec.matmul_dtype).itemsize
    l2_fraction = weight_bytes / (4 * target.l2_floats)
    fits_l2 = l2_fraction <= 0.75
    # The measured number of rows whose arithmetic hides the loads of the weights that miss L2.
    min_rows = min(l2_fraction**1.5 * target.lanes / 8, 8 * target.tile_rows)
    has_rows = fits_l2 or sizes.batch_size >= min_rows * count
    has_positions = count == 1 or sizes.position_count >= 32 * count * min(max(l2_fraction, 1), 4)
    if item_count > 1 and has_rows and has_positions and (fits_l2 or item_count >= threads):
        return ThreadPartition(count, min(item_count, threads), 1)
    return ThreadPartition(1, 1, threads)


def compute_row_stride(width: int) -> int:
    """Round up to cache lines. An odd line count maps a column of wide rows to different cache sets."""
    lines = -(-width // GUARD_SIZE)
    return (lines if lines <= 4 else lines | 1) * GUARD_SIZE


def _get_value_strides(program: Program, sizes: ScanSizes) -> dict[str, int]:
    """Return the row strides of the states and the operands."""
    counts = {"state": len(program.spec.cell.states), "operand": program.operand_count}
    value_ids = [(kind, i) for kind, count in counts.items() for i in range(count)]
    return {f"{kind}{i}": compute_row_stride(get_width(program, sizes, (kind, i))) for kind, i in value_ids}


def _get_saved_strides(program: Program, sizes: ScanSizes) -> dict[str, int]:
    saved, lanes = plan_saved_values(program), get_host_target().lanes
    extra_columns = saved.activation_count * -(-sizes.hidden_size // lanes) * lanes + saved.statistic_count
    columns = {"slots": _count_slot_columns(program, sizes), "extra": extra_columns}
    return {name: compute_row_stride(n) for name, n in columns.items()} | _get_value_strides(program, sizes)


def get_saved_size(program: Program, sizes: ScanSizes) -> int:
    """The result is linear in `position_count` and `batch_size`, which may be symbolic."""
    rows = sizes.direction_count * (sizes.position_count + sizes.batch_size)
    strides = _get_saved_strides(program, sizes).values()
    return rows * sum(strides) + GUARD_SIZE * (len(strides) + 1)


def _count_slot_columns(program: Program, sizes: ScanSizes) -> int:
    return sum(get_width(program, sizes, ("slot", i)) for i in range(program.slot_count))


class _BufferLayout:
    """Adds each array's `ARRAY_FIELDS` to `arrays`."""

    def __init__(self, arrays: dict[str, tuple[int, int, int]]) -> None:
        self.arrays, self.guard_offsets, self.size = arrays, [0], GUARD_SIZE

    def add(self, name: str, rows: int, row_stride: int, copies: int = 1) -> None:
        stride = -(-rows * row_stride // GUARD_SIZE) * GUARD_SIZE + GUARD_SIZE
        self.arrays[name] = self.size, row_stride, stride
        self.guard_offsets += range(self.size + stride - GUARD_SIZE, self.size + copies * stride, stride)
        self.size += copies * stride


@lru_cache(maxsize=1024)
def plan_memory(
    program: Program, sizes: ScanSizes, threads: ThreadPartition, save: bool, backward: bool, pack: bool
) -> MemoryPlan:
    """The argument names depend only on `program` and `backward`. `pack` forces weight packing."""
    target, cell, directions = get_host_target(), program.spec.cell, sizes.direction_count
    item_count = threads.partition_count * directions
    batch_size = -(-sizes.batch_size // threads.partition_count)
    position_count = min(sizes.position_count, batch_size * sizes.step_count)
    gate_rows, slot_columns = len(cell.gates) * sizes.hidden_size, _count_slot_columns(program, sizes)
    weight_count = gate_rows * (sizes.input_size + sizes.output_size)
    has_long_chunks = threads.intra_op_threads > 1 or weight_count > 8 * target.l2_floats
    chunk_rows = min(position_count, max(batch_size, _LONG_CHUNK_ROWS if has_long_chunks else _CHUNK_ROWS))
    # Without packing, the forward pass has `lanes` accumulators, and 4 cannot hide their latency.
    is_large = not backward and weight_count > target.l2_floats // 4 and target.lanes > 4
    is_packed = pack or sizes.position_count > (_MAX_UNPACKED_ROWS_LARGE if is_large else _MAX_UNPACKED_ROWS)
    values = sizes._asdict() | threads._asdict() | {"save_for_backward": save, "is_packed": is_packed}
    # Helper threads would only spin if even the largest matmul is not split.
    largest_work = max(chunk_rows, 6) * gate_rows * max(sizes.input_size, sizes.output_size) // target.lanes
    has_team = threads.worker_count > 1 or largest_work >= 2 * GRAIN_SIZE
    team_size = threads.worker_count * threads.intra_op_threads if has_team else 1
    values |= {"chunk_rows": chunk_rows, "slot_columns": slot_columns, "team_size": team_size}

    arrays: dict[str, tuple[int, int, int]] = {}
    saved, scratch = _BufferLayout(arrays), _BufferLayout(arrays)
    shapes = {"ih": (gate_rows, sizes.input_size)}
    for i, matmul in enumerate(program.matmuls):
        shape = (matmul.gate_count * sizes.hidden_size, sizes.output_size // cell.head_count)
        shapes[str(i)] = (sizes.output_size, sizes.hidden_size) if matmul.is_projection else shape
    block_counts = [1, *map(program.count_diagonal_blocks, program.matmuls)]
    for (name, shape), count in zip(shapes.items(), block_counts, strict=True):
        block_shape = (shape[0] // count, shape[1])
        (depth, columns), width = block_shape if backward else block_shape[::-1], target.panel_width
        scratch.add(f"panels{name}", is_packed * depth * -(-columns // width), width, directions * count)
    if not backward:
        scratch.add("bias", 1, gate_rows, directions)
    packed_size, value_strides = scratch.size, _get_value_strides(program, sizes)

    # Without `save`, each work item reuses the rows of one chunk, in the scratch buffer.
    rows = directions * (sizes.position_count + sizes.batch_size) if save else item_count * chunk_rows
    for name, row_stride in _get_saved_strides(program, sizes).items():
        (saved if save else scratch).add(name, rows, row_stride)
    scratch.add("step_offsets", sizes.step_count + 1, 2, item_count)
    scratch.add("input_rows", position_count, 2, item_count)
    scratch.add("x", chunk_rows, compute_row_stride(sizes.input_size), item_count)
    if "reductions" in program.features:
        cached_count = plan_saved_values(program).get_pass(backward).cached_count
        row_stride = cached_count * compute_row_stride(sizes.hidden_size)
        scratch.add("row_cache", threads.intra_op_threads, row_stride, item_count)
    if backward:
        gradient_columns = slot_columns + ("raw_input" in program.features) * sizes.hidden_size
        vector_columns = len(cell.vectors) * sizes.hidden_size
        scratch.add("d_slots", chunk_rows, compute_row_stride(gradient_columns), item_count)
        if cell.vectors:
            scratch.add("d_vectors", threads.intra_op_threads, compute_row_stride(vector_columns), item_count)
        panel_count = -(-max(columns for _, columns in shapes.values()) // target.panel_width)
        scratch.add("operand_panels", chunk_rows * panel_count, target.panel_width, item_count)
        transposed_rows = threads.intra_op_threads * TRANSPOSED_ROWS
        scratch.add("transposed", transposed_rows, compute_row_stride(chunk_rows), item_count)
        scratch.add("sums", 1, slot_columns + vector_columns, item_count)
        scratch.add("zeros", 1, sizes.hidden_size)
        for name, row_stride in value_strides.items():
            buffer_count = 2 if name.startswith("state") else 1  # A state's gradient is double-buffered.
            scratch.add(f"d_{name}", buffer_count * batch_size, row_stride, item_count)
        # The first partition accumulates directly into the result.
        for name, shape in shapes.items():
            scratch.add(f"d_weight{name}", *shape, item_count - directions)
    arguments = array("q", [*chain(values.values(), *arrays.values())]).tobytes()
    guards = saved.guard_offsets, scratch.guard_offsets
    return MemoryPlan([*values], [*arrays], arguments, saved.size, scratch.size, packed_size, guards)
