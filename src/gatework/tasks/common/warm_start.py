"""Continues training from a saved run (`init_from`), without ever scoring on rows that it trained on."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from gatework._validation import String, validate_parameter
from gatework.data.splits import DatasetSplit, EvaluationPlan, plan_evaluation
from gatework.errors import DataError, SettingError
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.runs import SavedRun, compute_fingerprint, read_run
from gatework.runs.ownership import MANIFEST
from gatework.tasks.common.config import RecurrentTaskConfig
from gatework.tasks.common.embedding import FeatureVocabulary
from gatework.tasks.common.hyperparameters import Hyperparameters

_RECORD_KEY, _EXAMPLES_KEY = "trained_rows", "trained_examples"
_MIN_NEW_FRACTION, _NEW_LABEL_FRACTION = 0.05, 0.8
_ARCHITECTURE = ("cell", "hidden", "layers", "bidirectional")
# A parameter that has its default value is taken from the initial run.
_DEFAULTS = {"cell": "lstm", "bidirectional": True}
NOT_EVALUATED_AFTER_UPDATE = "Not evaluated: too few examples are known to be new to the run of `init_from`."
NO_RECORD_NOTE = (
    "The run of `init_from` does not record its training rows, so no row of the data is held out. For a "
    "score, run `evaluate` on data that neither run trained on."
)


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """32-bit hashes of the rows that a model and its ancestors trained on.

    A collision only keeps one more row out of the held-out parts. `hashes` is None if the rows are unknown:
    the model is, or descends from, a run in format 1. `example_hashes` also cover each row's labels.
    """

    hashes: np.ndarray | None
    example_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))

    @classmethod
    def make_empty(cls) -> Self:
        return cls(np.empty(0, np.uint32))

    def add_rows(self, keys: np.ndarray, example_keys: np.ndarray | None = None) -> Self:
        """`keys` are 64-bit hashes of the inputs, which must not depend on the rest of the file."""
        hashes = None if self.hashes is None else np.union1d(self.hashes, keys.astype(np.uint32))
        examples = np.empty(0) if example_keys is None else example_keys
        return type(self)(hashes, np.union1d(self.example_hashes, examples.astype(np.uint32)))

    def find_seen_rows(self, keys: np.ndarray, validation_start: int | None = None) -> np.ndarray:
        """Mask the rows that the model may have trained on. Without hashes, only `valid` is trusted."""
        if self.hashes is None:
            return np.arange(len(keys)) < (len(keys) if validation_start is None else validation_start)
        return np.isin(keys.astype(np.uint32), self.hashes)

    def estimate_new_fraction(self, keys: np.ndarray, known: np.ndarray | None = None) -> float:
        """Return the fraction of new rows after `keys` are added to `known`, which defaults to `hashes`."""
        if self.hashes is None:  # they may be new or old in any proportion
            return 0.25
        known = self.hashes if known is None else known
        return max(1 - len(known) / len(np.union1d(known, keys.astype(np.uint32))), _MIN_NEW_FRACTION)

    def describe_rows(self, is_seen: np.ndarray, noun: str) -> str:
        if self.hashes is None:
            unchecked = "The run of `init_from` does not record its training rows: `valid` is assumed new."
            return NO_RECORD_NOTE if is_seen.all() else unchecked
        return (
            f"The run of `init_from` trained on {is_seen.sum():,} of the {len(is_seen):,} {noun}, and none "
            "of those is held out."
        )

    def get_weights(self) -> dict[str, np.ndarray]:
        arrays = {} if self.hashes is None else {_RECORD_KEY: self.hashes}
        return arrays | ({_EXAMPLES_KEY: self.example_hashes} if len(self.example_hashes) else {})

    @classmethod
    def from_run(cls, run: SavedRun) -> Self:
        return cls(run.weights.get(_RECORD_KEY), run.weights.get(_EXAMPLES_KEY, np.empty(0, np.uint32)))


class ReplaySampler:
    """An epoch of an update: every new example, and as many old ones, which are resampled in each epoch.

    Attributes:
        lengths: The sequence length of each item of an epoch, for `NetworkTrainer.train`.
        total_count: The examples that the model has trained on after the update.
        new_fraction: The new examples as a fraction of `total_count`.
    """

    def __init__(
        self, is_new: np.ndarray, lengths: np.ndarray, total_count: int, new_fraction: float
    ) -> None:
        self.total_count, self.new_fraction = max(total_count, len(lengths)), new_fraction
        new_rows, old_rows = np.flatnonzero(is_new), np.flatnonzero(~is_new)
        replay_count = min(int(np.ceil(self.new_fraction * self.total_count)), len(old_rows))
        # An item is a range of `_rows`: one new example, or old examples of similar length.
        self._rows = np.r_[new_rows, old_rows[np.argsort(lengths[old_rows], kind="stable")]]
        old_offsets = len(new_rows) + np.arange(replay_count + 1) * len(old_rows) // max(replay_count, 1)
        self._offsets = np.r_[np.arange(len(new_rows)), old_offsets]
        self.lengths = lengths[self._rows[self._offsets[1:] - 1]]

    @classmethod
    def from_record(cls, record: TrainingRecord, example_keys: np.ndarray, lengths: np.ndarray) -> Self:
        """An example is new unless `record` has its input with the same labels, so a corrected row is new."""
        is_new = ~np.isin(example_keys.astype(np.uint32), record.example_hashes)
        new_fraction = record.estimate_new_fraction(example_keys, record.example_hashes)
        return cls(is_new, lengths, len(record.example_hashes) + int(is_new.sum()), new_fraction)

    def sample_rows(self, items: np.ndarray) -> np.ndarray:
        """Map a batch of items to rows. It uses PyTorch's generator, which checkpoints restore."""
        starts, ends = self._offsets[items], self._offsets[items + 1]
        return self._rows[starts + torch.randint(2**31, (len(items),)).numpy() % (ends - starts)]

    def scale_schedule(
        self,
        initial: Hyperparameters,
        defaults: Hyperparameters,
        config: RecurrentTaskConfig,
        has_new_labels: bool = False,
    ) -> Hyperparameters:
        """Return the architecture of `initial` with the schedule of `defaults`, shortened for few new rows.

        `defaults` are the hyperparameters for training on `total_count` examples from the start.
        """
        check_architecture(config, {name: getattr(initial, name) for name in _ARCHITECTURE})
        # The output weights of a new label start untrained, however few its examples are.
        fraction = max(self.new_fraction, _NEW_LABEL_FRACTION * has_new_labels)
        rate_scale = get_learning_rate_scale(fraction)
        return replace(
            initial,
            dropout=initial.dropout if config.dropout is None else config.dropout,
            epochs=config.epochs or max(round(defaults.epochs * get_epoch_scale(fraction)), 2),
            batch_size=defaults.batch_size,
            learning_rate=defaults.learning_rate * rate_scale,
            embedding_learning_rate=defaults.embedding_learning_rate * rate_scale,
        )


def get_epoch_scale(new_fraction: float) -> float:
    return new_fraction**0.4


def get_learning_rate_scale(new_fraction: float) -> float:
    return new_fraction**0.25


def read_initial_run(init_from: str | os.PathLike[str], *tasks: str) -> SavedRun:
    run = read_run(validate_parameter("init_from", init_from, String()))
    if run.task not in tasks:
        raise SettingError(f"`init_from` is a {run.task!r} run, but it must be a {tasks[0]!r} run.")
    return run


def get_protected_paths(run: SavedRun | None) -> list[Path]:
    """Return the entries for `OutputOptions.inputs` that keep `out` from replacing the initial run."""
    return [run.directory / MANIFEST] if run and run.directory else []


def compute_run_digest(run: SavedRun | None) -> str | None:
    """Return the entry for `FitInput.options`, so that resuming requires the same initial run."""
    return compute_fingerprint(run.weights[name] for name in sorted(run.weights)) if run else None


def check_architecture(config: Any, architecture: Mapping[str, Any], **defaults: Any) -> None:
    """Raise if `config` sets a parameter to another value than the initial run's, in `architecture`."""
    for name, actual in architecture.items():
        if (value := getattr(config, name)) not in (None, actual, (_DEFAULTS | defaults).get(name)):
            raise SettingError(
                f"`{name}` is {value!r}, but the run of `init_from` has {actual!r}, and training continues "
                f"with its architecture. Omit `{name}`, or train without `init_from`."
            )


def check_encoder(name: str | None, initial_name: str | None) -> None:
    """Raise if `name` is set and is not the initial run's pretrained encoder."""
    if name is not None and Path(name).name != Path(initial_name or "").name:
        raise SettingError(
            f"`encoder` is {name!r}, but the run of `init_from` has {initial_name or 'none'}. Omit "
            "`encoder`, or train without `init_from`."
        )


def add_seen_groups(is_seen: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Also mask each group in which at least half of the rows are seen."""
    group_ids = pd.factorize(groups, use_na_sentinel=False)[0]
    return is_seen | (np.bincount(group_ids, is_seen) >= np.bincount(group_ids) / 2)[group_ids]


def plan_update_evaluation(
    is_seen: np.ndarray,
    keys: np.ndarray,
    strata: np.ndarray,
    seed: int,
    groups: np.ndarray | None = None,
    *,
    validation_start: int | None = None,
    item_count: int | None = None,
) -> EvaluationPlan:
    """Apply `plan_evaluation` to the new rows, and add the rows of `is_seen` to every training part.

    Seen rows of the validation file are unused.
    """
    is_training = np.arange(len(keys)) < (len(keys) if validation_start is None else validation_start)
    if groups is not None and validation_start is None:
        is_seen = add_seen_groups(is_seen, groups)
    is_planned = ~is_seen if validation_start is None else ~is_seen | is_training
    rows, seen_rows = np.flatnonzero(is_planned), np.flatnonzero(~is_planned & is_training)
    if validation_start is not None and len(np.unique(keys[rows[validation_start:]])) < 2:
        raise DataError("The run of `init_from` trained on the data of `valid`. Supply other data for it.")
    if not len(rows):
        return EvaluationPlan("none", [DatasetSplit(seen_rows, rows, rows)], np.arange(len(keys)))
    plan = plan_evaluation(
        keys[rows],
        strata[rows],
        seed,
        None if groups is None else groups[rows],
        validation_start=validation_start,
        item_count=item_count and max(item_count * len(rows) // len(keys), 1),
        is_time_limited=True,
    )
    units = np.full(len(keys), -1)
    units[rows] = plan.units
    splits = [
        DatasetSplit(np.union1d(seen_rows, rows[training]), rows[validation], rows[test])
        for training, validation, test in plan.splits
    ]
    return replace(plan, splits=splits, units=units)


def extend_vocabulary(initial: FeatureVocabulary, fitted: FeatureVocabulary) -> FeatureVocabulary:
    """Append the features and word vectors that only `fitted` has. Existing features keep their indices."""
    keys, vectors = fitted.features.keys, initial.vectors
    features = HashVocabulary(np.r_[initial.features.keys, keys[initial.features.get_indices(keys) < 0]])
    if fitted.vectors:
        if not vectors or vectors.values.shape[1] != fitted.vectors.values.shape[1]:
            raise SettingError("`vectors` must be the file that the run of `init_from` used, or be omitted.")
        is_new = ~np.isin(fitted.vectors.keys, vectors.keys)
        vectors = type(vectors)(
            np.r_[vectors.keys, fitted.vectors.keys[is_new]],
            np.concatenate([vectors.values, fitted.vectors.values[is_new]]),
        )
    return FeatureVocabulary(features, vectors)


@torch.no_grad()
def copy_weights(
    initial: torch.nn.Module, network: torch.nn.Module, indices: Mapping[str, np.ndarray] | None = None
) -> None:
    """Copy each tensor of `initial` into the leading entries of `network`'s, which may be larger.

    Args:
        indices: By the prefix of tensor names, such as "heads.", the row in `network` of each row of
            `initial`, for tensors whose rows are reordered.
    """
    targets = network.state_dict()
    for name, tensor in initial.state_dict().items():
        region: list[Any] = [slice(size) for size in tensor.shape]
        for prefix, rows in (indices or {}).items():
            if name.startswith(prefix):
                region[0] = torch.as_tensor(rows, device=targets[name].device)
        targets[name][tuple(region)] = tensor.to(targets[name].device)
