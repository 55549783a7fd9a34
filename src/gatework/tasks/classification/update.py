"""Continues from the pipeline of `init_from`: its compatibility, and the rows to train on."""

import numpy as np

from gatework.tasks.classification.config import ClassifierConfig
from gatework.tasks.classification.dataset import LabelledRows
from gatework.tasks.classification.pipeline import ClassifierPipeline
from gatework.tasks.common.warm_start import ReplaySampler, TrainingRecord, check_architecture, check_encoder


def check_initial_config(initial: ClassifierPipeline, config: ClassifierConfig) -> None:
    """Raise if `config` asks for another architecture, task or encoder than that of `initial`."""
    hyperparameters, target = initial.network.hyperparameters, initial.target
    architecture = {n: getattr(hyperparameters, n) for n in ("cell", "hidden", "layers", "bidirectional")}
    task = {"regression": not target.labels, "multi_label": target.multi_label}
    check_architecture(config, architecture | task)
    check_encoder(config.encoder, initial.pretrained.name if initial.pretrained else None)


def find_misfit_rows(initial: ClassifierPipeline, rows: LabelledRows) -> np.ndarray:
    """Mask the rows whose labels `initial` does not reproduce, such as those that were corrected."""
    target, y_true = initial.target, rows.targets.values
    y_pred = target.decode(initial.predict_logits(rows.inputs))
    if target.multi_label:
        return (np.pad(y_pred, [(0, 0), (0, y_true.shape[1] - y_pred.shape[1])]) != y_true).any(axis=1)
    return y_pred != y_true if target.labels else np.abs(y_pred - y_true) > target.std / 2


def build_replay_sampler(
    record: TrainingRecord, keys: np.ndarray, is_new: np.ndarray, lengths: np.ndarray
) -> ReplaySampler:
    """`keys` hash inputs. `is_new` and `lengths` describe them, or with per-step labels their chunks."""
    known = record.add_rows(keys).hashes
    total_count = max(0 if known is None else len(known), len(keys)) * len(lengths) // len(keys)
    new_fraction = record.estimate_new_fraction(keys)
    if record.hashes is not None:  # relabelled rows have known inputs
        new_fraction = max(new_fraction, is_new.sum() / total_count)
    return ReplaySampler(is_new, lengths, total_count, new_fraction)
