"""The training loop."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from gatework.errors import GateworkError
from gatework.training.callbacks import EpochMetrics, LossOutput, Progress, ProgressCallback, TrainingHistory
from gatework.training.checkpoint_io import clone_state
from gatework.training.checkpoint_manager import CheckpointManager, Stage
from gatework.training.config import TrainerConfig
from gatework.training.data_parallel import DataParallelLoss, LossFunction
from gatework.training.device import is_asynchronous
from gatework.training.grad_clipping import clip_global_norm
from gatework.training.optimizers import Optimizer
from gatework.training.rng import get_rng_state, set_rng_state
from gatework.training.state import TrainerState

Batch = TypeVar("Batch")

_PROGRESS_INTERVAL_SECONDS = 0.1


class TrainingError(GateworkError):
    """The loss, a gradient or a weight is not finite."""


def train(
    model: torch.nn.Module,
    optimizers: Sequence[Optimizer],
    get_batches: Callable[[int], Iterable[Batch]],
    loss_fn: Callable[[Batch], Tensor | LossOutput],
    config: TrainerConfig,
    *,
    stage_id: str,
    name: str = "training",
    validate: Callable[[], float] | None = None,
    progress_callback: ProgressCallback | None = None,
    checkpoints: CheckpointManager | None = None,
    extra_state: dict[str, Any] | None = None,
) -> TrainingHistory:
    """Train `model` in place, and leave it in evaluation mode.

    Args:
        get_batches: Takes the zero-based epoch index. A resumed run replays the earlier batches, so they may
            use a private seeded RNG freely, but PyTorch's global RNG only before an epoch's first batch.
        loss_fn: The forward pass for one batch, or under torchrun for one shard.
        stage_id: The stable identifier of this stage in checkpoints.
        name: The label of this stage in progress records and errors.
        validate: Returns the validation loss. Called after each epoch, in evaluation mode, without gradients.
        progress_callback: Called about ten times a second, and after each epoch.
        extra_state: Nested tensors and plain values, such as a recurrent state. Its entries are saved with
            each checkpoint, and replaced on resuming.
    """
    checkpoints = checkpoints or CheckpointManager()
    stage, distributed = checkpoints.begin_stage(stage_id), checkpoints.distributed
    state = TrainerState(model, optimizers, {} if extra_state is None else extra_state, distributed)
    trainer = Trainer(state, config, name, stage, checkpoints, progress_callback)
    if stage.is_done:
        model.eval()
        return state.history

    def compute_local_loss(batch: Batch) -> LossOutput:
        loss = loss_fn(batch)
        return loss if isinstance(loss, LossOutput) else LossOutput(loss)

    compute_loss: LossFunction = compute_local_loss
    if distributed.world_size > 1:
        compute_loss = DataParallelLoss(model, compute_local_loss, distributed, config.batch_axis)
    try:
        for epoch_index in range(len(state.history.epochs), config.epochs):
            model.train()
            with torch.enable_grad():
                trainer.train_epoch(epoch_index, trainer.seek_batches(epoch_index, get_batches), compute_loss)
            model.eval()
            if validate is not None:
                with torch.no_grad():
                    state.position.validation_loss = distributed.all_gather_object(validate())[0]
            if trainer.end_epoch():
                break
        trainer.check_finite_weights()
    finally:
        trainer.set_lr_scale(1.0)
        model.zero_grad()
    if state.best_weights:
        model.load_state_dict(state.best_weights)
    if checkpoints.directory is not None:
        final_state = clone_state(state.state_dict(is_done=True))
        checkpoints.finish_stage(stage, lambda: final_state)
    return state.history


@dataclass
class Trainer:
    """Advances `state`, and decides when to stop and when to save a checkpoint."""

    state: TrainerState
    config: TrainerConfig
    name: str
    stage: Stage
    checkpoints: CheckpointManager
    progress_callback: ProgressCallback | None

    def __post_init__(self) -> None:
        try:
            if self.stage.saved_state is not None:
                self.state.load_state_dict(self.stage.saved_state, self.stage.is_done)
        except KeyError as error:
            raise self.checkpoints.make_mismatch_error(f"{self.name!r} has no key {error}") from error
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise self.checkpoints.make_mismatch_error(f"{self.name!r} has another network") from error
        self.parameters = [tensor for tensor in self.state.model.parameters() if tensor.requires_grad]
        groups = [group for optimizer in self.state.optimizers for group in optimizer.param_groups]
        self.base_lrs = [(group, group["lr"]) for group in groups]
        self.total_steps = self.config.epochs * self.config.steps_per_epoch
        # Reading a loss waits for the GPU, so that is left to the next progress report or checkpoint. Several
        # processes read at every step, because they must all stop at the same one.
        self.defers_readback = is_asynchronous(self.state.device) and self.state.distributed.world_size == 1
        self.pending_steps: list[tuple[LossOutput, Tensor | float]] = []

    def train_epoch(self, epoch_index: int, batches: Iterable[Any], compute_loss: LossFunction) -> None:
        """Take one step per batch, until the batches are exhausted or `max_time` is reached."""
        config, position, checkpoints = self.config, self.state.position, self.checkpoints
        report_time = checkpoints.get_virtual_time()
        start_time = report_time - position.seconds
        for batch in batches:
            fraction = min(position.batch_count, config.steps_per_epoch - 1) / config.steps_per_epoch
            epoch = max(epoch_index + fraction, config.epochs * position.time_fraction)
            self.set_lr_scale(config.schedule(epoch))
            self.train_step(compute_loss(batch))
            now = checkpoints.get_virtual_time()
            position.seconds = now - start_time
            is_checkpoint_due = self.synchronize_clock()
            if position.time_fraction >= 1:
                break
            if is_checkpoint_due:
                self.save_checkpoint()
            if now - report_time > _PROGRESS_INTERVAL_SECONDS:
                self.report_progress()
                report_time = now
        self.read_pending_steps()
        if checkpoints.directory is not None and not checkpoints.has_weights:
            self.save_checkpoint()

    def seek_batches(self, epoch_index: int, get_batches: Callable[[int], Iterable[Any]]) -> Iterable[Any]:
        """Return the epoch's remaining batches. After resuming, the consumed ones are replayed first."""
        state, position = self.state, self.state.position
        if position.batch_count == 0:
            position.epoch_rng_state = get_rng_state(state.device)
            return get_batches(epoch_index)
        rng_state, extra_state = get_rng_state(state.device), dict(state.extra_state)
        for earlier_index in range(epoch_index):
            deque(get_batches(earlier_index), 0)
        set_rng_state(position.epoch_rng_state, state.device)
        batches = iter(get_batches(epoch_index))
        deque(islice(batches, position.batch_count), 0)
        set_rng_state(rng_state, state.device)
        state.extra_state.update(extra_state)
        return () if position.time_fraction >= 1 else batches

    def train_step(self, loss: LossOutput) -> None:
        position = self.state.position
        position.step += 1
        position.batch_count += 1
        for parameter in self.parameters:
            parameter.grad = None
        loss.objective.backward()
        max_norm = self.config.max_grad_norm
        gradient_norm = 0.0 if max_norm is None else clip_global_norm(self.parameters, max_norm)
        self.pending_steps.append((loss._replace(objective=loss.objective.detach()), gradient_norm))
        if not self.defers_readback:
            self.read_pending_steps()
        for optimizer in self.state.optimizers:
            optimizer.step()

    def read_pending_steps(self) -> None:
        """Check the losses and gradient norms that have not been read yet, and add them to the totals."""
        position, pending, self.pending_steps = self.state.position, self.pending_steps, []
        for step, (loss, gradient_norm) in enumerate(pending, position.step - len(pending) + 1):
            objective = float(loss.objective)
            mean_loss = objective if loss.loss_sum is None else float(loss.loss_sum) / max(loss.item_count, 1)
            self.check_finite("loss", mean_loss, step)
            self.check_finite("loss", objective, step)
            self.check_finite("gradient", float(gradient_norm), step)
            position.item_count += loss.item_count
            position.loss_sum += loss.item_count * mean_loss

    def end_epoch(self) -> bool:
        """Record the epoch's metrics, and return whether training stops."""
        config, position, history = self.config, self.state.position, self.state.history
        number, loss = len(history.epochs) + 1, position.validation_loss
        epoch = EpochMetrics(
            number, position.step, position.mean_loss, loss, position.item_count, position.seconds
        )
        history.epochs.append(epoch)
        best_loss = history.best.validation_loss if history.best else None
        if loss is not None and loss < (math.inf if best_loss is None else best_loss):
            history.best = epoch
            if config.restore_best_weights:
                weights = self.state.model.state_dict()
                self.state.best_weights = {key: tensor.clone() for key, tensor in weights.items()}

        self.synchronize_clock()
        patience = config.early_stopping_patience or math.inf
        if number < config.epochs or position.step < self.total_steps:
            if position.time_fraction >= 1:
                history.stop_reason = "out of time"
            elif history.best and number - history.best.number >= patience:
                history.stop_reason = "no improvement"
        is_last = history.stop_reason != "finished" or number == config.epochs
        self.report_progress(is_last)
        position.batch_count, position.item_count, position.loss_sum, position.seconds = 0, 0, 0.0, 0.0
        return is_last

    def synchronize_clock(self) -> bool:
        """Set `time_fraction` from the main process's clock, and return whether a checkpoint is due."""
        checkpoints, state = self.checkpoints, self.state
        elapsed_seconds = checkpoints.get_virtual_time() - self.stage.start_time
        values = [elapsed_seconds / (self.config.max_time or math.inf), checkpoints.is_write_due()]
        values = values if state.distributed.is_main_process else [0, 0]
        state.position.time_fraction, is_due = state.distributed.all_reduce_sum(values, state.device)
        return bool(is_due)

    def save_checkpoint(self) -> None:
        self.read_pending_steps()
        self.check_finite_weights()
        self.checkpoints.save_partial_stage(self.stage, self.state.state_dict(is_done=False))

    def check_finite_weights(self) -> None:
        weights = [weight for group, _ in self.base_lrs for weight in group["params"]]
        total = sum(weight.detach().sum().item() for weight in weights)
        self.check_finite("weights", total, self.state.position.step)

    def check_finite(self, quantity: str, value: float, step: int) -> None:
        if math.isfinite(value):
            return
        if step == 1:
            cause = "That is the first step, so the data holds a missing, infinite or extreme value."
        else:
            cause = (
                f"Training diverged at a learning rate of {self.base_lrs[0][0]['lr']:.3g}, or this batch "
                "holds a missing, infinite or extreme value. Check the data, or use a smaller network."
            )
        raise TrainingError(f"The {quantity} of {self.name} became {value} at step {step}. {cause}")

    def set_lr_scale(self, scale: float) -> None:
        for group, base_lr in self.base_lrs:
            group["lr"] = base_lr * scale

    def report_progress(self, is_last: bool = False) -> None:
        self.read_pending_steps()
        if self.progress_callback is not None:
            position, step = self.state.position, self.state.position.step
            total = step if is_last else max(self.total_steps, step + 1)
            done = step if is_last else min(max(step, int(position.time_fraction * total)), total - 1)
            throughput = position.item_count / max(position.seconds, 1e-9)
            losses = position.mean_loss, position.validation_loss
            self.progress_callback(Progress(self.name, done, total, *losses, throughput))
