"""Chooses block sizes from the device's properties.

Nothing is timed at run time: on a given device a shape always gets the same kernel and rounding.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from .spec import KernelConfig, KernelSpec, divide_up, round_up_to_power_of_two

_WARP_SIZE = 32
_MIN_DOT_DEPTH = 16  # Triton's smallest inner dimension of a product
_WEIGHT_BYTES_PER_THREAD = 512  # half of the 255 registers that a thread can address


class DeviceLimits(NamedTuple):
    multiprocessor_count: int
    shared_memory_bytes: int  # per program


@cache
def get_device_limits(device: torch.device) -> DeviceLimits:
    properties: Any = torch.cuda.get_device_properties(device)
    return DeviceLimits(properties.multi_processor_count, properties.shared_memory_per_block_optin)


@lru_cache(maxsize=4096)
def list_configs(
    spec: KernelSpec, batch_size: int, is_backward: bool, limits: DeviceLimits
) -> tuple[KernelConfig, ...]:
    """In order of preference. The last needs little shared memory and no co-residency, so it always runs."""
    streaming = _make_streaming_config(spec, batch_size, limits)
    per_step = KernelConfig(False, 16, 16, 16, 4, is_cooperative=False)
    resident = [*_list_resident_configs(spec, batch_size, is_backward, limits)]
    if spec.has_reductions:
        resident = [config for config in resident if config.unit_block >= spec.hidden_size]
    best = sorted(resident, key=lambda config: _estimate_step_time(spec, batch_size, config, limits))[:1]
    return (*best, streaming, per_step)


def _get_whole_row_block(spec: KernelSpec) -> int:
    return max(round_up_to_power_of_two(spec.hidden_size), _MIN_DOT_DEPTH)


def _make_streaming_config(spec: KernelSpec, batch_size: int, limits: DeviceLimits) -> KernelConfig:
    """The smallest tile that leaves each multiprocessor at most one, or else the largest."""
    for unit_block, row_block in ((16, 16), (16, 32), (32, 32), (64, 32)):
        if spec.count_tiles(batch_size, unit_block, row_block) <= limits.multiprocessor_count:
            break
    gate_count = max((len(group.products) for group in spec.groups), default=1)
    column_block = 16 if spec.precision == "ieee" else 64
    while (
        column_block > 16
        and 12 * gate_count * (unit_block + row_block) * column_block > limits.shared_memory_bytes
    ):
        column_block //= 2
    return KernelConfig(False, unit_block, row_block, column_block, 4, is_cooperative=True, stage_count=3)


def _list_resident_configs(
    spec: KernelSpec, batch_size: int, is_backward: bool, limits: DeviceLimits
) -> Iterator[KernelConfig]:
    for unit_block in (8, 16, 32, 64, 128, 256):
        is_useful = unit_block == _get_whole_row_block(spec) or unit_block < spec.hidden_size
        if is_useful and spec.count_tiles(1, unit_block, 1) <= limits.multiprocessor_count:
            for row_block in (1, 2, 4, 8, 16):
                if config := make_resident_config(spec, unit_block, row_block, is_backward, limits):
                    yield config


def make_resident_config(
    spec: KernelSpec, unit_block: int, row_block: int, is_backward: bool, limits: DeviceLimits
) -> KernelConfig | None:
    """Complete a configuration from its tile, or return None if the weights would not fit on chip."""
    is_local = unit_block >= spec.hidden_size
    if spec.precision == "ieee" and not (is_local and row_block == 1 and unit_block <= 64):
        return None
    if (row_block == 1) != (spec.precision == "ieee"):
        return None
    column_block = unit_block if is_local else min(round_up_to_power_of_two(spec.hidden_size), 128)
    stacks_gates = unit_block < 128
    counts = [len(group.products) for group in spec.groups] or [1]
    stacks = [round_up_to_power_of_two(count) for count in counts] if stacks_gates else [1] * sum(counts)
    tile_bytes = max(stacks) * unit_block * column_block * spec.dtype.itemsize
    weight_bytes = sum(stacks) * tile_bytes // max(stacks) * divide_up(spec.hidden_size, column_block)
    warp_count = 8 if weight_bytes > 4 * _WARP_SIZE * _WEIGHT_BYTES_PER_THREAD else 4
    if is_local:
        warp_count = min(warp_count, max(unit_block // 16, unit_block * row_block // _WARP_SIZE))
    thread_count = warp_count * _WARP_SIZE
    depth = min(stacks) * unit_block if is_backward else column_block
    # A polled tile smaller than the program would be replicated, and the replicas could disagree.
    if depth < _MIN_DOT_DEPTH or not (is_local or is_backward or column_block * row_block >= thread_count):
        return None
    is_split = stacks_gates and (is_local == is_backward) and depth >= warp_count * _MIN_DOT_DEPTH
    split_count = warp_count if is_split and spec.precision != "ieee" else 1
    register_tile_count = thread_count * _WEIGHT_BYTES_PER_THREAD // tile_bytes
    scratch_bytes = 4 * row_block * (spec.hidden_size + split_count * max(stacks) * unit_block)
    shared_bytes = max(weight_bytes - register_tile_count * tile_bytes, tile_bytes) + scratch_bytes
    if shared_bytes > limits.shared_memory_bytes or unit_block * row_block > 4 * thread_count:
        return None
    return KernelConfig(
        True,
        unit_block,
        row_block,
        column_block,
        warp_count,
        not is_local,
        split_count,
        stacks_gates,
        register_tile_count,
    )


def _estimate_step_time(
    spec: KernelSpec, batch_size: int, config: KernelConfig, limits: DeviceLimits
) -> float:
    """In microseconds."""
    units, rows = config.unit_block, config.row_block
    weight_bytes = (
        sum(len(group.products) for group in spec.groups) * units * spec.hidden_size * spec.dtype.itemsize
    )
    time = 0.3 + weight_bytes / 400_000 * divide_up(rows, 8) + units * rows / 2500
    capacity = limits.multiprocessor_count // spec.count_tiles(1, units, 1)
    if config.is_cooperative:
        time += len(spec.groups) * (0.8 + rows * spec.hidden_size / 8000 + spec.hidden_size / units / 200)
    return time * divide_up(divide_up(batch_size, rows), capacity)
