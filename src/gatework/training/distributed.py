"""Collective operations under torchrun. Every rank must call them in the same order."""

import atexit
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as distributed

from gatework import _distributed_env
from gatework.errors import GateworkError

T = TypeVar("T")

_POLL_INTERVAL_SECONDS, _TIMEOUT_SECONDS = 0.05, 1800  # The timeout is the default of PyTorch's store.


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def initialize(cls, device: torch.device) -> Self:
        """Under torchrun, join the default process group, and initialize it if the caller has not."""
        if _distributed_env.get_world_size() == 1:
            return cls()
        if not distributed.is_initialized():
            store, rank, world_size = next(distributed.rendezvous("env://"))
            # The store outlives a restart, and still holds the addresses of the terminated workers.
            store = distributed.PrefixStore(f"attempt-{_agree_on_attempt(store, rank, world_size)}", store)
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
            atexit.register(_destroy_process_group)
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def run_on_main_and_broadcast(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Every rank returns its result or raises its GateworkError."""
        if self.world_size == 1:
            return function()
        result_and_error: list[Any] = [None, None]
        if self.is_main_process:
            try:
                result_and_error[0] = function()
            except GateworkError as error:
                result_and_error[1] = error
        distributed.broadcast_object_list(result_and_error, 0)
        if result_and_error[1] is not None:
            raise result_and_error[1]
        return result_and_error[0]

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_reduce_sum(self, values: list[float], device: torch.device) -> list[float]:
        if self.world_size == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64, device=device)
        distributed.all_reduce(total)
        return total.tolist()


def _agree_on_attempt(store: distributed.Store, rank: int, world_size: int) -> int:
    """Return a number that the running workers share, and that no terminated worker has used.

    torchrun's restart count differs between nodes, because each counts only its own workers' failures.
    Instead, each rank opens a new request, which only the running rank 0 can answer.
    """
    if rank:
        attempt = int(store.get(f"gatework/reply-{store.add('gatework/request-count', 1)}"))
        store.add(f"gatework/joined-count-{attempt}", 1)
        return attempt
    attempt, reply_count = store.add("gatework/attempt-count", 1), 0
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (joined_count := 1 + store.add(f"gatework/joined-count-{attempt}", 0)) < world_size:
        if time.monotonic() > deadline:
            raise GateworkError(f"Only {joined_count} of {world_size} ranks joined in {_TIMEOUT_SECONDS} s.")
        while reply_count < store.add("gatework/request-count", 0):
            reply_count += 1
            store.set(f"gatework/reply-{reply_count}", str(attempt))
        time.sleep(_POLL_INTERVAL_SECONDS)
    return attempt


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
