"""Encodes the prediction target: a class index, or a standardized number."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit, softmax

from gatework.data import ReadOptions, parse_numeric_column
from gatework.data.tabular.number_parsing import check_sentinels
from gatework.data.tabular.table import format_count, format_list
from gatework.data.tabular.type_inference import CellType, infer_column_type
from gatework.errors import DataError, SettingError
from gatework.preprocessing.labels import select_classes
from gatework.preprocessing.missing import MISSING_MARKERS
from gatework.tasks.classification import label_sets
from gatework.tasks.classification import labels as label_codec
from gatework.tasks.classification.config import ClassifierConfig
from gatework.tasks.classification.examples import Examples
from gatework.tasks.classification.labels import canonicalize_label, get_label_texts, normalize_label

_MAX_CLASSES = 5000
_LOW_CARDINALITY = 20
_INTEGER = re.compile(r"[-+]?\d+(\.0+)?")


@dataclass(frozen=True)
class TargetEncoder:
    """Without `labels` the task is regression, and the models predict `(value - mean) / std`.

    A target array holds class indices or numbers, as floats, with NaN where there is no label. With
    `multi_label` it is a (rows, labels) indicator matrix, and each output is the logit of one label.
    """

    labels: Sequence[str] = ()
    label_type: str = "float"
    label_values: Sequence[Any] = ()  # the Python object of each label; empty if they came from a file
    class_priors: Sequence[float] = ()
    class_weights: Sequence[float] = ()  # multiply the probabilities, or each label's odds, in `decode`
    mean: float = 0.0
    std: float = 1.0
    multi_label: bool = False
    separator: str | None = None  # of the labels in a cell; None for bracketed lists
    is_indicator: bool = False  # the caller's labels were a matrix, so predictions are one too
    requires_label: bool = False  # every training row had a label, so every prediction has one

    @classmethod
    def from_examples(
        cls, examples: Examples, regression: bool | None, multi_label: bool | None = None
    ) -> Self:
        """Infer the task and its classes. `fit` computes the statistics."""
        if (table := examples.label_table) is None:
            raise DataError("There are no labels. Call fit(inputs, labels), or name the `label` column.")
        texts = get_label_texts(table)
        counts, column = Counter(filter(None, texts)), f"Column {table.names[0]!r} of {table.source}"
        if multi_label is None and not (regression or examples.per_step):
            multi_label = examples.has_label_sets or label_sets.has_list_cells(counts)
            if multi_label:
                label_sets.check_label_lists(counts, column)
            elif separator := label_sets.detect_separator(counts):
                cells = (cell for cell, _ in counts.most_common())
                example = next(c for c in cells if len(label_sets.parse_label_list(c, separator)) > 1)
                raise DataError(
                    f"{column} has lists of labels, such as {example!r}. Pass `multi_label=True` to predict "
                    "each label, or `multi_label=False` to make each combination one class."
                )
        if multi_label:
            return cls._from_label_sets(examples, counts, column)
        if len(counts) < 2:
            contents = f"only the label {next(iter(counts))!r}" if counts else "no labels"
            raise DataError(f"{column} has {contents}. At least two distinct labels are required.")
        if regression is None:
            is_declared = table.state.schema.format == "ts" and table.names == ["target"]
            is_counter = examples.per_step and _is_counter(texts, counts)
            regression = is_declared or is_counter or _is_continuous(counts)
        if regression:
            return cls()
        if len(counts) > min(_MAX_CLASSES, max(0.8 * counts.total(), _LOW_CARDINALITY)):
            raise DataError(
                f"{column} has {len(counts):,} different labels in {counts.total():,} rows, such as "
                f"{format_list(list(counts), 3)}. Classes need examples, and the limit is {_MAX_CLASSES:,}. "
                "Name another column with `label`, or pass `regression=True` for a number."
            )
        labels, values = _sort_labels(counts), None if examples.has_label_sets else examples.label_values
        values = label_codec.select_label_values(labels, texts, values) if values else []
        return cls(labels, label_codec.infer_label_type(table), values)

    @classmethod
    def _from_label_sets(cls, examples: Examples, counts: Counter[str], column: str) -> Self:
        if examples.per_step:
            raise SettingError("`multi_label` needs one set of labels per sequence, but they change by step.")
        separator = label_sets.infer_separator(counts, column)
        labels = _sort_labels({x for cell in counts for x in label_sets.parse_label_list(cell, separator)})
        values = examples.label_values if examples.has_label_sets else None
        if values:
            texts = list(map(normalize_label, get_label_texts(label_codec.make_label_table(values))))
            labels = texts if examples.is_indicator else labels
            # The items of indicator vectors are not the labels.
            values = label_codec.select_label_values(labels, texts, values) if {*labels} <= {*texts} else []
        if not 2 <= len(labels) <= _MAX_CLASSES:
            raise DataError(
                f"{column} has {format_count(len(labels), 'distinct label')}. Multi-label classification "
                f"requires from 2 to {_MAX_CLASSES:,}."
            )
        return cls(
            labels,
            "str",
            values or [],
            multi_label=True,
            separator=separator,
            is_indicator=examples.is_indicator,
        )

    def extend(self, examples: Examples, options: ReadOptions, multi_label: bool | None) -> Self:
        """Append the labels that only `examples` have. Existing labels keep their indices."""
        new_labels: list[str] = []
        self.encode(examples, options, examples.per_step, new_labels)
        if not new_labels or examples.label_table is None:
            return self
        labels = [*self.labels, *new_labels]
        has_lists = label_sets.has_list_cells(new_labels) or label_sets.detect_separator(Counter(labels))
        if has_lists and multi_label is None and not self.multi_label:
            raise DataError(
                f"The new labels {format_list(new_labels)} include lists, but the run of `init_from` is "
                "single-label. Train without it, or pass `multi_label=False` to make each list a class."
            )
        if len(labels) > _MAX_CLASSES:
            raise DataError(f"There are {len(labels):,} labels, and the limit is {_MAX_CLASSES:,}.")
        label_values = examples.label_values or []
        texts = get_label_texts(label_codec.make_label_table(label_values)) if label_values else []
        values = (
            label_codec.select_label_values(new_labels, texts, label_values)
            if set(new_labels) <= set(texts)
            else new_labels
        )
        if self.label_type == "int" and all(label.lstrip("-").isdecimal() for label in new_labels):
            values = list(map(int, new_labels))
        return replace(self, labels=labels, label_values=[*self.get_label_values().tolist(), *values])

    def fit(
        self,
        targets: np.ndarray,
        config: ClassifierConfig,
        initial_priors: Any = 0,
        initial_fraction: float = 0,
    ) -> Self:
        """Return a copy with the statistics of `targets`, which are not standardized.

        The class priors are a mixture, in which `initial_priors` have the weight `initial_fraction`.
        """
        targets = targets[find_labelled(targets)]
        if not self.labels:
            return replace(self, mean=float(targets.mean()), std=float(targets.std()) or 1.0)
        if self.multi_label:
            priors = (targets[:, : len(self.labels)].sum(axis=0, dtype=float) + 0.5) / (len(targets) + 1)
        else:
            counts = np.bincount(targets.astype(int), minlength=len(self.labels)).clip(0.5)
            priors = counts / counts.sum()
        priors += initial_fraction * (initial_priors - priors)
        weights = config.compute_class_weights(self.labels, priors)
        fitted = replace(self, class_priors=priors.tolist(), class_weights=weights.tolist())
        if not self.multi_label:
            return fitted
        # An initial model that could predict the empty set still can.
        requires_label = bool(targets.any(axis=1).all()) and (self.requires_label or not initial_fraction)
        weights /= np.average(weights, weights=priors)
        return replace(fitted, class_weights=weights.tolist(), requires_label=requires_label)

    def state_dict(self) -> dict[str, Any]:
        return {
            "labels": self.labels,
            "kind": self.label_type,
            "shares": self.class_priors,
            "weights": self.class_weights,
            "centre": self.mean,
            "spread": self.std,
            "values": list(map(label_codec.serialize_label, self.label_values)),
            "multi_label": self.multi_label,
            "separator": self.separator,
            "is_indicator": self.is_indicator,
            "requires_label": self.requires_label,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        values = list(map(label_codec.deserialize_label, state["values"]))
        statistics = (state[key] for key in ("shares", "weights", "centre", "spread"))
        sets = (state[key] for key in ("multi_label", "separator", "is_indicator", "requires_label"))
        return cls(state["labels"], state["kind"], values, *statistics, *sets)

    @property
    def output_size(self) -> int:
        return len(self.labels) or 1

    @property
    def prior_logits(self) -> np.ndarray:
        """The output of a model that ignores its input."""
        if self.multi_label:
            return logit(self.class_priors)
        return np.log(self.class_priors) if self.labels else np.zeros(1)

    @property
    def constant_logits(self) -> dict[str, np.ndarray]:
        """The (1, outputs) terms that calibration adds to a model's logits."""
        prior = self.prior_logits[None].astype(np.float32)
        return {"prior": prior, "intercept": np.ones_like(prior)}

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        logits = logits.astype(np.float64)
        return expit(logits) if self.multi_label else softmax(logits, axis=1)

    def get_label_values(self) -> np.ndarray:
        """Return `labels` in the caller's types: an object array, unless all are numbers or all booleans."""
        if values := self.label_values:
            is_uniform = set(map(type, values)) in ({bool}, {int}, {float}, {int, float})
            return np.array(values) if is_uniform else np.fromiter(values, object, len(values))
        if self.label_type == "bool":
            return np.array(self.labels) == "true"
        return np.array(self.labels).astype(object if self.label_type == "str" else self.label_type)

    def encode(
        self, examples: Examples, options: ReadOptions, per_step: bool, unseen_labels: list[str]
    ) -> np.ndarray:
        """Return the targets. Unknown labels are appended to `unseen_labels`, and indexed after `labels`."""
        if (table := examples.label_table) is None or examples.per_step != per_step:
            raise DataError(f"The data to score needs a label for every {'step' if per_step else 'input'}.")
        if not self.labels:
            values = parse_numeric_column(table, table.names[0], options)
            check_sentinels(values[None], table, table.names, options)
            return self.standardize(values)
        texts = get_label_texts(table)
        if not self.multi_label:
            indices = self._index_labels(set(texts), options, unseen_labels)
            return np.array([indices[text] if text else np.nan for text in texts], float)
        is_positional = examples.is_indicator and examples.label_values == list(
            range(len(examples.label_values or ()))
        )
        if is_positional and len(examples.label_values or ()) != len(self.labels):
            raise DataError(f"The label matrix must have a column for each of the {len(self.labels)} labels.")
        cells = set(texts)
        separator = label_sets.match_separator(cells, self.labels, self.separator)
        lists = {cell: label_sets.parse_label_list(cell, separator) for cell in cells}
        if is_positional:
            positions = self.get_class_order()
            indices = {str(column): index for column, index in enumerate(positions)}
        else:
            indices = self._index_labels({x for row in lists.values() for x in row}, options, unseen_labels)
        targets = np.zeros((len(texts), len(self.labels) + len(unseen_labels)), np.float32)
        for row, text in zip(targets, texts, strict=True):
            row[[indices[label] for label in lists[text]]] = 1
        # In the long layout, an input has a row for each of its labels.
        if isinstance(examples.inputs, list) and all(lists[cell] == [cell] for cell in cells if cell):
            codes = pd.factorize(np.array(examples.inputs, object))[0]
            targets = pd.DataFrame(targets).groupby(codes).max().to_numpy()[codes]
        # A delimited cell has no other way to write the empty set.
        if not separator:
            targets[[not text for text in texts]] = np.nan
        return targets

    def concatenate(self, chunks: Sequence[np.ndarray]) -> np.ndarray:
        """Join the results of `encode`. Later ones may have columns for more unseen labels."""
        if self.multi_label:
            chunks = [np.pad(c, [(0, 0), (0, chunks[-1].shape[1] - c.shape[1])]) for c in chunks]
        return np.concatenate(chunks)

    def get_thresholds(self) -> dict[str, float]:
        """Return the probability above which each label of a multi-label task is predicted."""
        return {label: 1 / (1 + w) for label, w in zip(self.labels, self.class_weights, strict=True)}

    def format_label_set(self, labels: Sequence[Any]) -> str:
        """Return a cell in the format of the training data."""
        return label_sets.format_label_list(map(str, labels), self.separator)

    def get_class_order(self) -> np.ndarray:
        """Return the indices of `labels` in scikit-learn's order: that of the matrix's columns, or sorted."""
        if not self.is_indicator:
            with suppress(TypeError):  # labels of incomparable types keep their order
                return np.argsort(self.get_label_values(), kind="stable")
        return np.arange(len(self.labels))

    def _index_labels(
        self, texts: set[str], options: ReadOptions, unseen_labels: list[str]
    ) -> dict[str, int]:
        # Another program may have reformatted a label, such as 1 to 1.0. The closest unique match wins.
        indices: dict[str, int] = {}
        for normalize in (lambda text: canonicalize_label(text, options.decimal), normalize_label):
            keys = list(map(normalize, self.labels))
            key_counts, index_by_key = Counter(keys), {key: index for index, key in enumerate(keys)}
            indices |= {t: index_by_key[key] for t in texts if key_counts[key := normalize(t)] == 1}
        unseen_labels += sorted(texts - {"", *self.labels, *indices, *unseen_labels})
        return indices | {label: index for index, label in enumerate([*self.labels, *unseen_labels])}

    def standardize(self, targets: np.ndarray) -> np.ndarray:
        return (targets - self.mean) / self.std

    def decode(self, logits: np.ndarray) -> np.ndarray:
        """Convert (rows, outputs) logits to class indices, indicators, or numbers in the original units."""
        if self.labels:
            return select_classes(logits, self.class_weights, self.multi_label, self.requires_label)
        return logits[:, 0].astype(np.float64) * self.std + self.mean


def find_labelled(targets: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of a target array that have a label."""
    return ~np.isnan(targets if targets.ndim == 1 else targets[:, 0])


def _sort_labels(labels: Collection[str]) -> list[str]:
    return sorted(labels, key=float if all(map(_INTEGER.fullmatch, labels)) else None)


def describe_labels(labels: Sequence[str], targets: np.ndarray) -> list[str]:
    """Return a note for each property of the classes that may be a data error."""
    targets, variant_counts, notes = (
        targets[find_labelled(targets)],
        Counter(map(canonicalize_label, labels)),
        [],
    )
    if is_multi_label := targets.ndim > 1:
        counts = targets.sum(axis=0)
        notes.append(
            f"multi-label: {len(labels):,} labels, and {counts.sum() / len(targets):.1f} per example"
        )
        if empty_count := int((~targets.any(axis=1)).sum()):
            notes.append(f"{format_count(empty_count, 'example')} with the empty set of labels, kept")
    else:
        counts = np.bincount(targets.astype(int), minlength=len(labels))
    if singletons := [label for label, count in zip(labels, counts, strict=True) if count == 1]:
        subject = format_count(len(singletons), "label")
        notes.append(f"{subject} with a single example, used for training only: {format_list(singletons)}")
    if variants := [label for label in labels if variant_counts[canonicalize_label(label)] > 1]:
        notes.append(f"labels that differ only in spelling are separate classes: {format_list(variants)}")
    if not is_multi_label and len(labels) > _LOW_CARDINALITY and all(map(_INTEGER.fullmatch, labels)):
        notes.append(f"the {len(labels)} integer labels are classes; `regression=True` predicts a number")
    return notes


def _is_continuous(counts: Counter[str]) -> bool:
    """Whether the labels are measurements: of high cardinality, and either fractional or seldom repeated."""
    values, row_count = [label for label in counts if label.lower() not in MISSING_MARKERS], counts.total()
    if len(values) <= min(_LOW_CARDINALITY, row_count / 2):
        return False
    # A leading zero marks a code.
    if infer_column_type(values[:200]) is not CellType.NUMBER or any(re.match(r"0\d", v) for v in values):
        return False
    if all(map(_INTEGER.fullmatch, values)):
        return len(values) > max(row_count / 3, _LOW_CARDINALITY)
    return len(values) > min(row_count / 30, 200)


def _is_counter(step_labels: list[str], counts: Counter[str]) -> bool:
    """Whether the labels are integers that change often and by little, such as remaining useful life."""
    if len(counts) <= _LOW_CARDINALITY or not all(map(_INTEGER.fullmatch, counts)):
        return False
    values = np.array(list(filter(None, step_labels)), float)
    changes = np.abs(np.diff(values))
    return bool(np.mean(changes > 0) > 0.3 and np.median(changes[changes > 0]) < values.std() / 3)
