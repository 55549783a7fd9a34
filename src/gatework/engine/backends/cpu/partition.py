"""The table that assigns the sequences of a batch, and their input rows, to partitions.

Its sections, in order: the first sequence of each partition, and the total; the same for positions; each
sequence's batch index; each sequence's length; each step's first input row; with `resets`, each input
row's flag. Sequences are listed by partition, longest first.
Input row = step's first row + batch index * stride.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import torch

from gatework.engine.types import BatchLayout


class PartitionTable(NamedTuple):
    values: array  # For a small batch, lists and `array` are several times faster than NumPy.
    address: int
    stride: int
    is_padded: bool
    resets_offset: int = 0  # 0 without `resets`


def build_partition_table(layout: BatchLayout, position_count: int, count: int) -> PartitionTable:
    """Raise ValueError unless every row index in the table is within the input."""
    if layout.resets is not None:
        table = build_partition_table(BatchLayout(*layout[:-1]), position_count, count)
        if layout.resets.numel() != position_count:
            raise ValueError(f"`resets` must have {position_count} values, got {tuple(layout.resets.shape)}.")
        values = table.values + array("q", layout.resets.numpy().astype("int64").tobytes())
        return PartitionTable(
            values, values.buffer_info()[0], table.stride, table.is_padded, len(table.values)
        )
    batch_size, step_count, batch_first = layout[:3]
    if layout.batch_sizes is not None:
        sizes = _to_list(layout.batch_sizes, step_count)
        ascending = sorted(sizes)
        if (
            ascending[::-1] != sizes
            or sizes[-1] < 0
            or sizes[0] != batch_size
            or sum(sizes) != position_count
        ):
            raise ValueError(f"batch_sizes must be non-increasing and sum to {position_count}.")
        lengths = [step_count - bisect_right(ascending, index) for index in range(batch_size)]
        step_rows = accumulate(sizes[:-1], initial=0)
        return _build_table(_assign_by_length(lengths, count), lengths, step_rows, 1, False)
    if position_count != batch_size * step_count:
        raise ValueError(f"{position_count} rows are not {batch_size} sequences of {step_count} steps.")
    if layout.lengths is None:
        return _build_dense_table(batch_size, step_count, batch_first, count)
    lengths = _to_list(layout.lengths, batch_size)
    if min(lengths) < 0 or max(lengths) > step_count:
        raise ValueError(f"lengths must be between 0 and the input's {step_count} steps.")
    return _build_table(_assign_by_length(lengths, count), lengths, *_get_step_rows(*layout[:3]), True)


def _to_list(tensor: torch.Tensor, count: int) -> list[int]:
    if tensor.shape != (count,) or tensor.dtype != torch.int64:
        raise ValueError(f"Expected {count} int64 values, got {tuple(tensor.shape)} of {tensor.dtype}.")
    return tensor.tolist()


def _get_step_rows(batch_size: int, step_count: int, batch_first: bool) -> tuple[range, int]:
    if batch_first:
        return range(step_count), step_count
    return range(0, step_count * batch_size, batch_size), 1


@lru_cache(maxsize=256)
def _build_dense_table(batch_size: int, step_count: int, batch_first: bool, count: int) -> PartitionTable:
    size, larger_count = divmod(batch_size, count)
    bounds = [index * size + min(index, larger_count) for index in range(count + 1)]
    groups, lengths = [*map(range, bounds, bounds[1:])], [step_count] * batch_size
    return _build_table(groups, lengths, *_get_step_rows(batch_size, step_count, batch_first), False)


def _assign_by_length(lengths: list[int], count: int) -> list[list[int]]:
    """Round-robin assignment, longest first, balances the work of the partitions."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    return [order[i::count] for i in range(count)]


def _build_table(
    groups: Sequence[Sequence[int]],
    lengths: list[int],
    step_rows: Iterable[int],
    stride: int,
    is_padded: bool,
) -> PartitionTable:
    grouped_lengths = [[*map(lengths.__getitem__, group)] for group in groups]
    first_sequences = accumulate(map(len, groups), initial=0)
    first_positions = accumulate(map(sum, grouped_lengths), initial=0)
    table = array("q", [*chain(first_sequences, first_positions, *groups, *grouped_lengths, step_rows)])
    return PartitionTable(table, table.buffer_info()[0], stride, is_padded)
