"""The encoded training and validation rows, and the plan for scoring on them."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from gatework.data.splits import DatasetSplit, EvaluationPlan, can_hold_out_groups, plan_evaluation
from gatework.data.tabular.table import format_count, format_list
from gatework.errors import DataError
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.classifier_features import FIRST_WORDS, LAST_WORDS
from gatework.preprocessing.text.tokenization import TokenizedTexts, hash_sequences, tokenize_texts
from gatework.runs import compute_fingerprint
from gatework.tasks.classification.config import ClassifierConfig
from gatework.tasks.classification.examples import Examples
from gatework.tasks.classification.inputs import InputSpec
from gatework.tasks.classification.labels import get_label_texts, infer_label_type
from gatework.tasks.classification.pipeline import ClassifierPipeline
from gatework.tasks.classification.target import TargetEncoder, describe_labels, find_labelled
from gatework.tasks.common.warm_start import TrainingRecord, plan_update_evaluation

# With fewer sequences, a fold would have none left for validation.
_MIN_SEQUENCE_GROUPS = 4
_MIN_VALIDATION_LABELS = 50


@dataclass(frozen=True, eq=False)
class LabelledRows:
    inputs: Any  # TokenizedTexts, or Ragged sequences
    targets: Ragged  # one per input or per step; NaN where there is no label

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(self.inputs.take(indices), self.targets.take(indices))

    @property
    def position_count(self) -> int:
        """The number of tokens or time steps."""
        return int(self.inputs.lengths.sum())

    @property
    def is_labelled(self) -> np.ndarray:
        return find_labelled(self.targets.values)

    def get_y_true(self, target: TargetEncoder) -> np.ndarray:
        return target.standardize(self.targets.values[self.is_labelled])

    def hash_inputs(self) -> np.ndarray:
        """Return keys that are equal for inputs that the models cannot distinguish."""
        if isinstance(self.inputs, TokenizedTexts):
            return hash_sequences(self.inputs.tokens.with_values(self.inputs.keys[self.inputs.tokens.values]))
        values = np.ascontiguousarray(self.inputs.values)
        return hash_sequences(Ragged(values.view(np.uint64).ravel(), self.inputs.offsets * values.shape[1]))


@dataclass(frozen=True, eq=False)
class ClassifierDataset:
    input_spec: InputSpec
    target: TargetEncoder
    rows: LabelledRows  # what `plan` indexes
    names: list[str]
    plan: EvaluationPlan
    refit_rows: LabelledRows  # `rows` before any split in time
    unseen_labels: list[str]  # those that only the validation data has
    metrics: dict[str, Any]  # the entries of metrics.json that describe the data and the split
    initial: ClassifierPipeline | None  # that of `init_from`
    is_seen: np.ndarray  # masks the rows that `initial` trained on
    record: TrainingRecord  # of the rows that the final model trains on
    initial_fraction: float  # the weight of the class priors of `initial`: its rows that `rows` lacks

    def fit_target(self, rows: LabelledRows, config: ClassifierConfig) -> TargetEncoder:
        if not self.initial:
            return self.target.fit(rows.targets.values, config)
        if not self.target.labels:  # the weights expect the initial scale
            return self.target
        priors = np.array(self.initial.target.class_priors)
        priors = np.pad(priors, (0, self.target.output_size - len(priors)))
        return self.target.fit(rows.targets.values, config, priors, self.initial_fraction)

    def get_rows(self, indices: np.ndarray) -> LabelledRows:
        """Return rows to train or tune on, without the targets of `unseen_labels`."""
        rows = self.rows.take(indices)
        if self.target.multi_label:
            return replace(
                rows, targets=rows.targets.with_values(rows.targets.values[:, : self.target.output_size])
            )
        if self.unseen_labels:
            rows.targets.values[rows.targets.values >= self.target.output_size] = np.nan
        return rows


def build_dataset(
    examples: Examples,
    spec: InputSpec,
    valid: Any,
    config: ClassifierConfig,
    initial: ClassifierPipeline | None = None,
) -> tuple[ClassifierDataset, str]:
    """Return the dataset and its fingerprint. `valid` is the argument of `Classifier.fit`."""
    per_step, training_count, options = examples.per_step, len(examples.inputs), spec.read_options
    if initial:
        _check_input_kind(initial.input_spec, spec)
        target = initial.target.extend(examples, options, config.multi_label)
    else:
        target = TargetEncoder.from_examples(examples, config.regression, config.multi_label)
    unseen_labels, spec = list[str](), replace(spec, multi_label=target.multi_label)
    targets = target.encode(examples, options, per_step, unseen_labels)
    if spec.roles.label and examples.label_table is not None:
        # The source table's schema is complete once its labels have been parsed.
        spec = replace(spec, schema=examples.label_table.get_schema(), classes=target.labels)
    validation = [] if valid is None else spec.read_validation(valid)
    fingerprint = _compute_fingerprint([examples, *validation])
    if per_step and len(validation) == 1:
        validation = [_halve_single_sequence(validation[0])]
    chunks = [examples, *validation]
    label_notes = describe_labels(target.labels, targets) if target.labels else []
    validation_targets = [target.encode(chunk, options, per_step, unseen_labels) for chunk in validation]
    all_targets = target.concatenate([targets, *validation_targets])
    held_out = all_targets[len(targets) :]
    is_known = held_out[:, : target.output_size] == 1 if target.multi_label else held_out < target.output_size
    if unseen_labels and not is_known.any():
        raise DataError(
            f"The data of `valid` has the labels {format_list(unseen_labels)}, and none of the training "
            f"labels {format_list(target.labels)}."
        )
    inputs = _concatenate_inputs([chunk.inputs for chunk in chunks])
    lengths = inputs.lengths if per_step else [1] * len(inputs)
    all_rows = LabelledRows(inputs, Ragged.from_lengths(all_targets, lengths))
    labelled = np.flatnonzero(all_rows.targets.filter_values(all_rows.is_labelled).lengths)
    rows = refit_rows = all_rows.take(labelled)
    validation_start, keys = int(np.searchsorted(labelled, training_count)), rows.hash_inputs()
    names = np.array([name for chunk in chunks for name in chunk.names], object)[labelled].tolist()
    training_rows = all_rows.take(np.arange(training_count)) if validation else all_rows
    counts, notes = _count_anomalies(training_rows, keys[:validation_start], per_step)
    if unseen_labels:
        notes.append(f"validation labels unseen in training, counted as wrong: {format_list(unseen_labels)}")

    groups = None
    group_name = f"column {format_list(spec.roles.group)}" if spec.roles.group else "given by the caller"
    if all(chunk.groups is not None for chunk in chunks):
        groups = np.concatenate([np.asarray(chunk.groups) for chunk in chunks])[labelled]
        if empty_count := int((groups == "").sum()):
            notes.append(f"{format_count(empty_count, 'example')} with no group, kept together as one")
    elif examples.groups is not None:
        notes.append("the validation data has no groups, so it may share some with the training data")

    record = initial.record if initial else TrainingRecord.make_empty()
    is_seen = record.find_seen_rows(keys, validation_start if validation else None)
    initial_fraction = 0.5
    if record.hashes is not None:
        absent_count = len(record.hashes) - len(np.unique(keys[is_seen]))
        initial_fraction = max(absent_count, 0) / (absent_count + validation_start)
    if initial:
        notes.append(record.describe_rows(is_seen, "examples"))
        if new_labels := target.labels[len(initial.target.labels) :]:
            notes.append(f"labels added to those of `init_from`: {format_list(new_labels)}")
        if record.hashes is not None and absent_count > len(record.hashes) / 2:
            notes.append(
                "most rows that `init_from` trained on are not in the data, so the score does not show "
                "whether the model forgot them; include them to prevent that"
            )

    def make_plan(groups: np.ndarray | None) -> EvaluationPlan:
        strata = rows.targets.values
        # Regression quantiles would only restrict which groups can be held out.
        if target.multi_label:  # each row counts under its rarest label
            strata = (strata / strata.sum(axis=0).clip(1)).argmax(axis=1)
        elif per_step or (groups is not None and not target.labels):
            strata = np.zeros(len(keys))
        elif not target.labels:
            strata = np.searchsorted(np.quantile(strata, [0.2, 0.4, 0.6, 0.8]), strata)
        plan_rows = partial(plan_evaluation, is_time_limited=config.max_time is not None)
        return (partial(plan_update_evaluation, is_seen) if initial else plan_rows)(
            keys,
            strata,
            config.seed,
            groups,
            validation_start=validation_start if validation else None,
            item_count=int(rows.is_labelled.sum()),
        )

    plan = make_plan(groups)
    if per_step and plan.method == "none":
        if groups is None:
            groups, group_name = np.arange(len(keys)), "sequences"
            plan = make_plan(groups) if _can_hold_out_sequences(rows, target) else plan
        if plan.method == "none" and not is_seen.any() and (temporal_split := _split_by_time(rows)):
            rows, split = temporal_split
            names = [f"the test part of {name}" for name in names for _ in split]
            plan = EvaluationPlan("holdout", [split], rows.hash_inputs(), len(np.unique(groups)))
            notes.append("too few sequences to hold out whole ones: each is split in time, 70/15/15")
            is_seen = np.zeros(len(names), bool)
    if plan.method == "cross_validation":
        plan = _merge_small_validation_sets(plan, rows, is_update=initial is not None)
    record = record.add_rows(keys[:validation_start])
    metrics = {**plan.to_metrics(group_name), "counts": counts, "notes": examples.notes + notes + label_notes}
    update = initial, is_seen, record, initial_fraction
    dataset = ClassifierDataset(spec, target, rows, names, plan, refit_rows, unseen_labels, metrics, *update)
    return dataset, fingerprint


def _check_input_kind(initial: InputSpec, spec: InputSpec) -> None:
    expected, actual = (
        "texts" if s.is_text else f"sequences with a label per {'step' if s.per_step else 'sequence'}"
        for s in (initial, spec)
    )
    if expected != actual:
        raise DataError(f"The run of `init_from` was trained on {expected}, but the data has {actual}.")


def _merge_small_validation_sets(plan: EvaluationPlan, rows: LabelledRows, is_update: bool) -> EvaluationPlan:
    """Train on the folds' validation rows if they are too few to select anything reliably."""
    label_count = min(rows.take(split.validation).is_labelled.sum() for split in plan.splits)
    if label_count >= _MIN_VALIDATION_LABELS and not is_update:
        return plan
    splits = [
        DatasetSplit(np.union1d(training, valid), valid[:0], test) for training, valid, test in plan.splits
    ]
    return replace(plan, splits=splits)


def _compute_fingerprint(chunks: list[Examples]) -> str:
    parts: list[Any] = []
    for chunk in chunks:
        inputs, table = chunk.inputs, chunk.label_table
        parts += [inputs.values, inputs.offsets] if isinstance(inputs, Ragged) else [ascii(inputs)]
        parts.append(ascii(table and (get_label_texts(table), infer_label_type(table))))
        if chunk.groups is not None:
            parts.append(ascii(chunk.groups.tolist()))
    return compute_fingerprint(parts)


def _halve_single_sequence(examples: Examples) -> Examples:
    """Split a single sequence with per-step labels in time, because validation data needs two parts."""
    inputs = examples.inputs
    if not isinstance(inputs, Ragged) or len(inputs) != 1 or (length := len(inputs.values)) < 2:
        return examples
    return replace(
        examples,
        inputs=Ragged(inputs.values, np.array([0, length // 2, length])),
        names=[f"the {half} half of {examples.names[0]}" for half in ("first", "second")],
        groups=None if examples.groups is None else examples.groups.repeat(2),
    )


def _concatenate_inputs(chunks: list[Any]) -> TokenizedTexts | Ragged:
    types = ["texts" if isinstance(c, list) else f"sequences of {c.values.shape[1]} channels" for c in chunks]
    if len(set(types)) > 1:
        raise DataError(f"The training inputs are {types[0]}, but those of `valid` are {types[-1]}.")
    if isinstance(chunks[0], list):
        return tokenize_texts([text for chunk in chunks for text in chunk])
    if len(chunks) == 1:
        return chunks[0]
    lengths = np.concatenate([chunk.lengths for chunk in chunks])
    return Ragged.from_lengths(np.concatenate([chunk.values for chunk in chunks]), lengths)


def _can_hold_out_sequences(rows: LabelledRows, target: TargetEncoder) -> bool:
    sequence_ids, classes = rows.targets.get_row_ids()[rows.is_labelled], rows.get_y_true(target).astype(int)
    has_enough = len(rows.inputs) >= _MIN_SEQUENCE_GROUPS
    return has_enough and (not target.labels or can_hold_out_groups(sequence_ids, classes))


def _split_by_time(rows: LabelledRows) -> tuple[LabelledRows, DatasetSplit] | None:
    """Cut each sequence into three segments. Return None if one is too short or a part has no label."""
    starts = rows.inputs.offsets[:-1, None] + rows.inputs.lengths[:, None] * np.array([0, 70, 85]) // 100
    offsets = np.append(starts, rows.inputs.offsets[-1])
    segments = LabelledRows(Ragged(rows.inputs.values, offsets), Ragged(rows.targets.values, offsets))
    split = DatasetSplit(*np.arange(starts.size).reshape(-1, 3).T)
    has_labels = all(segments.take(part).is_labelled.any() for part in split)
    return (segments, split) if has_labels and segments.inputs.lengths.min() >= 10 else None


def _count_anomalies(
    rows: LabelledRows, keys: np.ndarray, per_step: bool
) -> tuple[dict[str, int], list[str]]:
    """Return the `counts` of metrics.json, and a note for each nonzero one."""
    inputs, is_text = rows.inputs, isinstance(rows.inputs, TokenizedTexts)
    counts, notes, noun = {"examples": len(inputs)}, [], "text" if is_text else "sequence"

    def add_count(key: str, count: Any, subject: str, treatment: str) -> None:
        counts[key] = int(count)
        if count:
            notes.append(f"{format_count(count, subject)} {treatment}")

    add_count(
        "unlabelled", (~rows.is_labelled).sum(), "step" if per_step else noun, "with no label, left out"
    )
    duplicate_count = len(keys) - len(np.unique(keys))
    add_count("duplicates", duplicate_count, noun, "repeating another, kept on its side of the split")
    if is_text:
        limit = FIRST_WORDS + LAST_WORDS
        truncation = f"the network reads the first {FIRST_WORDS} and the last {LAST_WORDS}"
        add_count("empty", (inputs.lengths == 0).sum(), "empty text", "kept")
        add_count("long", (inputs.lengths > limit).sum(), noun, f"of over {limit} words: {truncation}")
    else:
        add_count(
            "missing_values", np.isnan(inputs.values).sum(), "missing value", "read as the channel's mean"
        )
    return counts, notes
