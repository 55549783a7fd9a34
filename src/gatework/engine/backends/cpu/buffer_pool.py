"""A pool of large buffers. Page faults on new memory can cost more than the computation that uses it.

A block returns to the pool only when the last tensor that views it is freed, so reuse is not observable.
"""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gatework._torch_compat import allocate_cpu_tensor

# Below this many floats the system's allocator already reuses memory.
MIN_POOLED_SIZE = 32 * 1024
_ALIGNMENT = 64
_CPU = torch.device("cpu")
# Workspaces of this many floats are cached between calls, one for each concurrent call.
_WORKSPACE_SIZE = 1 << 19
_workspaces: list[Tensor] = []


class BufferPool:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._free_blocks: list[np.ndarray] = []
        # By the ID of a weak reference to the block's view. `weakref.finalize` is several times slower.
        self._used_blocks: dict[int, tuple[weakref.ref, np.ndarray]] = {}
        self._free_bytes = self._allocated_bytes = self._peak_bytes = 0
        self._reset_lock()

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()
        # Finalizers can run at any time, even while this thread holds the lock.
        self._released_blocks: deque[np.ndarray] = deque()

    def allocate(self, shape: Sequence[int]) -> Tensor:
        """Return an uninitialized float32 tensor on the CPU."""
        count = math.prod(shape)
        if count < MIN_POOLED_SIZE:
            return torch.empty(size=shape, dtype=torch.float32, device=_CPU)  # These forms parse fastest.
        block = self._acquire_block(count)
        view = np.ndarray(shape, np.float32, block)
        reference = weakref.ref(view, self._release_block)
        self._used_blocks[id(reference)] = reference, block
        return torch.from_numpy(view)

    def get_free_bytes(self) -> int:
        with self._lock:
            self._drain_released()
            return self._free_bytes

    def clear(self) -> None:
        with self._lock:
            self._drain_released()
            self._evict_to(0)
            self._peak_bytes = 0

    def _acquire_block(self, count: int) -> np.ndarray:
        with self._lock:
            self._drain_released()
            block = self._pop_best_fit(count, 2 * count)
            if block is None:
                # The new block replaces one that is slightly too small.
                self._pop_best_fit(count * 5 // 8, count)
                # Over-allocation lets the block serve batches of slightly different sizes.
                memory = np.empty(count * 9 // 8 + _ALIGNMENT, np.float32)
                block = memory[-memory.ctypes.data % _ALIGNMENT // 4 :][: count * 9 // 8]
            self._allocated_bytes += block.nbytes
            self._peak_bytes = max(self._peak_bytes, self._allocated_bytes)
            # This limit retains blocks that are used alternately, and evicts those of obsolete shapes.
            self._evict_to(2 * self._peak_bytes - self._allocated_bytes)
            return block

    def _pop_best_fit(self, low: int, high: int) -> np.ndarray | None:
        """Of equal blocks, the most recently used is the likeliest to be in cache."""
        sizes = [*map(len, reversed(self._free_blocks))]
        size = min(filter(low.__le__, sizes), default=high + 1)
        if size > high:
            return None
        block = self._free_blocks.pop(-1 - sizes.index(size))
        self._free_bytes -= block.nbytes
        return block

    def _release_block(self, reference: weakref.ref) -> None:
        self._released_blocks.append(self._used_blocks.pop(id(reference))[1])
        if self._lock.acquire(blocking=False):
            try:
                self._drain_released()
            finally:
                self._lock.release()

    def _drain_released(self) -> None:
        while self._released_blocks:
            self._free_blocks.append(self._released_blocks.popleft())
            self._free_bytes += self._free_blocks[-1].nbytes
            self._allocated_bytes -= self._free_blocks[-1].nbytes
            self._evict_to(self.limit_bytes)

    def _evict_to(self, limit_bytes: int) -> None:
        while self._free_bytes > limit_bytes and self._free_blocks:
            self._free_bytes -= self._free_blocks.pop(0).nbytes


pool = BufferPool(limit_bytes=1 << 30)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool._reset_lock)


def create_allocator(shape: Sequence[int]) -> Callable[[], Tensor]:
    """Return a function that calls `pool.allocate(shape)`, or for a small tensor a faster equivalent."""
    if math.prod(shape) >= MIN_POOLED_SIZE:
        return lambda: pool.allocate(shape)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return partial(allocate_cpu_tensor, tuple(shape), strides, torch.float32)


def acquire_workspace(size: int) -> Tensor:
    """Return at least `size` floats for use within one call, which then calls `release_workspace`."""
    if size > _WORKSPACE_SIZE:
        return pool.allocate((size,))
    try:
        return _workspaces.pop()
    except IndexError:
        return allocate_cpu_tensor((_WORKSPACE_SIZE,), (1,), torch.float32)


def release_workspace(workspace: Tensor, size: int) -> None:
    if size <= _WORKSPACE_SIZE:
        _workspaces.append(workspace)


def pooled_bytes() -> int:
    """Return the number of bytes cached for reuse, which never exceeds 1 GiB."""
    return pool.get_free_bytes()


def release_memory() -> None:
    """Free the memory that is cached for reuse."""
    pool.clear()
