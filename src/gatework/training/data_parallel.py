"""Shards each batch across ranks. DDP all-reduces the gradients to those of the whole batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gatework.training.callbacks import LossOutput
from gatework.training.distributed import DistributedContext
from gatework.training.rng import fork_seeded_rng

LossFunction = Callable[[Any], LossOutput]


class DataParallelLoss:
    """Wraps `loss_fn`. The result has this rank's objective, and the whole batch's statistics."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, context: DistributedContext, axis: int
    ) -> None:
        self.context, self.axis, self.device = context, axis, next(model.parameters()).device
        # find_unused_parameters also fixes the reduction order, which a resumed run must reproduce.
        self.ddp = DistributedDataParallel(_LossModule(model, loss_fn), find_unused_parameters=True)
        self.ddp.broadcast_buffers = False

    def __call__(self, batch: Any) -> LossOutput:
        rank, world_size = self.context.rank, self.context.world_size
        first_array = batch[0] if isinstance(batch, tuple) else batch
        has_rows = rank < (first_array.shape[self.axis] if self.axis else len(first_array))
        # A rank with an empty shard computes row 0 with zero weight, because all ranks must all-reduce.
        rows = slice(rank, None, world_size) if has_rows else slice(1)
        index = (*[slice(None)] * self.axis, rows) if self.axis else rows
        shard = tuple(array[index] for array in batch) if isinstance(batch, tuple) else batch[index]
        # Dropout masks differ between ranks, while the checkpointed RNG state stays identical.
        with fork_seeded_rng(int(torch.randint(2**32, (world_size,))[rank]), self.device):
            loss: LossOutput = self.ddp(shard)
        objective, item_count = loss.objective.item(), loss.item_count * has_rows
        reported_loss = objective if loss.loss_sum is None else float(loss.loss_sum) / max(loss.item_count, 1)
        # `0 * objective` propagates a non-finite objective through the sum, so that every rank stops.
        local_sums = [item_count, item_count * reported_loss + 0 * objective]
        total_count, loss_sum = self.context.all_reduce_sum(local_sums, self.device)
        scale = world_size * (has_rows if loss.is_sum else item_count / max(total_count, 1))
        return LossOutput(loss.objective * scale, int(total_count), loss_sum)


class _LossModule(nn.Module):
    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn
        # DDP prints a warning if find_unused_parameters finds none.
        self.unused = nn.Parameter(next(model.parameters()).new_zeros(1))

    def forward(self, batch: Any) -> LossOutput:
        return self.loss_fn(batch)
