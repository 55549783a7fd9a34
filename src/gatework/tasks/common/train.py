"""Trains a network on each evaluation split, and refits it on all rows, within `max_time`."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gatework.data.splits import DatasetSplit, EvaluationPlan
from gatework.data.text.word_vectors import WordVectors, read_word_vectors
from gatework.preprocessing.ragged import make_shuffled_batches
from gatework.runs import compute_fingerprint
from gatework.tasks.common.config import RecurrentTaskConfig
from gatework.tasks.common.embedding import Lookup, RowAdagrad, WordEmbedding
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.context import FitContext
from gatework.training import (
    AdamW,
    LossOutput,
    Optimizer,
    TrainerConfig,
    TrainingHistory,
    check_available_memory,
    estimate_training_bytes,
    make_linear_warmup_decay,
    train,
)
from gatework.training.distributed import DistributedContext

# Fractions of the remaining time. The refit has more rows, and scoring and saving follow each fit.
_FIRST_FIT_FRACTION, _FINAL_FIT_FRACTION = 0.3, 0.8


class NetworkTrainer:
    """Runs every network fit of one `fit` call, and divides the time budget among them."""

    def __init__(self, context: FitContext[RecurrentTaskConfig]) -> None:
        self.context = context
        self._previous_time_limit = 0.0
        self._fold_fraction: float | None = None
        self._fold_label = ""

    def iterate_splits(self, plan: EvaluationPlan) -> Iterator[DatasetSplit]:
        """Yield each split. A call to `train` inside the loop gets that split's fraction of `max_time`."""
        split_count = len(plan.splits)
        refit_weight = (_FINAL_FIT_FRACTION / _FIRST_FIT_FRACTION - 1) * plan.needs_refit
        for index, split in enumerate(plan.splits):
            self._fold_fraction = _FINAL_FIT_FRACTION / (split_count - index + refit_weight)
            self._fold_label = f"fold {index + 1} of {split_count}" if split_count > 1 else ""
            yield split
        self._fold_fraction, self._fold_label = None, ""

    def check_memory(
        self,
        build_network: Callable[[], torch.nn.Module],
        hyperparameters: Hyperparameters,
        lengths: np.ndarray,
    ) -> None:
        """Raise if the largest batch would not fit in memory. No weights are allocated."""
        step_count = np.sort(lengths)[-hyperparameters.batch_size :].sum()
        check_available_memory(estimate_training_bytes(build_network, step_count), self.context.device)

    def read_vectors(self, words: Collection[str]) -> WordVectors | None:
        """Read the pretrained vectors for `words` from the file `config.vectors`, if it is set."""
        if self.context.config.vectors is None:
            return None
        vectors = read_word_vectors(self.context.config.vectors, words)
        fingerprint = compute_fingerprint(vectors)
        self.context.checkpoints.check_fingerprint("the file of `vectors`", fingerprint, "word_vectors")
        return vectors

    def train(
        self,
        network: torch.nn.Module,
        hyperparameters: Hyperparameters,
        lengths: np.ndarray,
        compute_loss: Callable[[np.ndarray], LossOutput],
        validate: Callable[[], float] | None,
        is_final: bool = False,
    ) -> TrainingHistory:
        """Train `network` in place.

        Args:
            lengths: The length of each training sequence.
            compute_loss: Takes the row indices of a batch.
            is_final: No refit follows, so this fit gets more time. Implied if `validate` is None.
        """
        epochs, batch_size = hyperparameters.epochs, hyperparameters.batch_size
        trainer_config = TrainerConfig(
            epochs,
            math.ceil(len(lengths) / batch_size),
            make_linear_warmup_decay(epochs),
            max_grad_norm=5.0,
            early_stopping_patience=max(math.ceil(epochs / 2), 3),
            restore_best_weights=True,
            max_time=self._allocate_time(is_final or not validate),
        )
        rng = np.random.default_rng(self.context.config.seed)
        return train(
            network,
            _build_optimizers(network, hyperparameters, self.context.checkpoints.distributed),
            lambda epoch: make_shuffled_batches(lengths, batch_size, rng),
            compute_loss,
            trainer_config,
            validate=validate,
            name=self._fold_label or ("training" if validate else "refitting"),
            stage_id="train_network" if validate else "refit_network",
            progress_callback=self.context.progress_callback,
            checkpoints=self.context.checkpoints,
        )

    def _allocate_time(self, is_final: bool) -> float | None:
        budget = self.context.time_budget
        fraction = self._fold_fraction or (_FINAL_FIT_FRACTION if is_final else _FIRST_FIT_FRACTION)
        # The final network must not have less time than the one that was scored.
        minimum = max(fraction * (budget.max_time or 0) / 10, self._previous_time_limit)
        time_limit = budget.get_remaining(fraction, minimum)
        self._previous_time_limit = time_limit or 0.0
        return time_limit


def _build_optimizers(
    network: torch.nn.Module, hyperparameters: Hyperparameters, distributed: DistributedContext
) -> list[Optimizer]:
    optimizers: list[Optimizer] = [
        AdamW(network.parameters(), hyperparameters.learning_rate, hyperparameters.weight_decay)
    ]
    for module in network.modules():
        if isinstance(module, WordEmbedding):
            optimizers.append(RowAdagrad(module, hyperparameters.embedding_learning_rate))
            if distributed.world_size > 1:
                optimizers[-1].before_step = partial(_all_gather_lookups, distributed, module)
    return optimizers


def _all_gather_lookups(distributed: DistributedContext, embedding: WordEmbedding) -> None:
    """Concatenate the lookups of all ranks. DDP cannot, because the table is outside autograd."""
    local = embedding.lookup
    if local is None or local.sums.grad is None:
        return
    tensors = (local.sums.grad / distributed.world_size, *local[1:])
    shards = distributed.all_gather_object([tensor.cpu().numpy() for tensor in tensors])
    offsets = np.cumsum([0, *(len(shard[0]) for shard in shards[:-1])])
    shifted = [
        (sums, words + offset, *rest) for (sums, words, *rest), offset in zip(shards, offsets, strict=True)
    ]
    gradient, *entries = (
        torch.from_numpy(np.concatenate(arrays)).to(local.sums.device)
        for arrays in zip(*shifted, strict=True)
    )
    embedding.lookup = Lookup(torch.empty_like(gradient), *entries)
    embedding.lookup.sums.grad = gradient


def get_refit_hyperparameters(
    hyperparameters: Hyperparameters, history: TrainingHistory, tolerance: float
) -> Hyperparameters:
    """Set `epochs` so that a full learning rate schedule has the area of the useful part of `history`.

    That part ends at the last epoch whose validation loss is within the relative `tolerance` of the best.
    """
    losses = [epoch.validation_loss for epoch in history.epochs if epoch.validation_loss is not None]
    if not losses or history.stop_reason == "out of time":
        return hyperparameters
    last_epoch = max(number for number, loss in enumerate(losses, 1) if loss <= min(losses) * (1 + tolerance))
    unused_area = (1 - last_epoch / hyperparameters.epochs) ** 2
    return replace(hyperparameters, epochs=max(round(hyperparameters.epochs * (1 - unused_area)), 1))


def select_refit_hyperparameters(candidates: Sequence[Hyperparameters]) -> Hyperparameters:
    """Return the candidate, of one per split, with the median number of epochs."""
    return sorted(candidates, key=lambda candidate: candidate.epochs)[len(candidates) // 2]
