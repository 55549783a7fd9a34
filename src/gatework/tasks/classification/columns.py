"""Infers the input, label and group columns of a training table, and matches them in later tables."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gatework.data import ReadOptions, Table
from gatework.data.tabular.column_roles import find_time_columns, get_column_type
from gatework.data.tabular.table import dictionary_encode, format_list, normalize_column_name
from gatework.data.tabular.type_inference import CellType, infer_column_type
from gatework.errors import DataError, SettingError
from gatework.tasks.classification.labels import canonicalize_label
from gatework.tasks.classification.row_sequences import (
    MIN_STEP_COLUMNS,
    find_extra_columns,
    find_sequence_columns,
)

logger = logging.getLogger("gatework")

_QUANTITY = re.compile(r"[-+−]?\d[\d.,]*\s*([^\d\s.,:/-][^\d\s]{0,11}\d?)")
_TEXT_NAME = re.compile(
    r"(review|comment|message)?_?(text|sentence|review|document|message|content|comment|tweet|body)s?"
    r"|question|query|utterance|title|description|input|문장|리뷰|내용|텍스트"
)
_LABEL_NAMES = (  # in order of priority
    re.compile(r"labels?|class|target|y|라벨|레이블|정답"),
    re.compile(r"category|sentiment|intent|topic|score|rating|rate|stars|polarity|emotion|분류|감정|평점"),
)


@dataclass(frozen=True)
class ColumnRoles:
    """Either `text` or `features`, which without `id` hold a sequence per row. Lists have neither.

    With `indicators`, which are a 0/1 column per label, `label` is their names joined by commas.
    """

    label: str = ""
    text: Sequence[str] = ()
    id: Sequence[str] = ()
    time: Sequence[str] = ()
    features: Sequence[str] = ()
    column_count: int = 0
    group: Sequence[str] = ()
    indicators: Sequence[str] = ()

    @classmethod
    def infer(
        cls,
        table: Table,
        options: ReadOptions,
        text: str | None = None,
        label: str | None = None,
        features: str | None = None,
        group: str | None = None,
    ) -> Self:
        """Resolve the columns that the arguments name, and infer the others."""
        groups = table.find_columns(group, "group") if group and group != "none" else []
        label_columns = table.find_columns(label, "label") if label else []
        if len(label_columns) > 1:
            remaining = {n: c for n, c in table.columns.items() if n not in label_columns[1:]}
            roles = cls.infer(
                replace(table, columns=remaining), options, text, label_columns[0], features, group
            )
            return replace(roles, column_count=len(table.names))._with_labels(label_columns)
        label = label_columns[0] if label else None
        if (options.id or features) and text:
            raise SettingError("`text` is for texts, and `id` and `features` are for numeric sequences.")
        if options.id:
            roles = cls._infer_sequence_roles(table, options, label, features, groups)
            groups = list(roles.id[:1]) if group is None and len(roles.id) > 1 else groups
        elif options.time:
            raise SettingError("`time` is for numeric sequences with a row per step. Pass their `id` too.")
        elif not text and (row_roles := cls._infer_row_roles(table, label, features, groups)):
            roles = row_roles
        else:
            texts = table.find_columns(text, "text") if text else [_infer_text(table, [label or "", *groups])]
            roles = cls(label or _infer_label(table, [*texts, *groups]), texts)
        if roles.label in (*roles.text, *roles.id, *roles.features):
            raise SettingError(f"{roles.label!r} cannot be the label and also an input.")
        if conflicts := [name for name in groups if name in (roles.label, *roles.text, *roles.features)]:
            role = "the label" if conflicts[0] == roles.label else "an input"
            raise SettingError(f"{conflicts[0]!r} cannot be the group and also {role}.")
        return replace(roles, column_count=len(table.names), group=groups)

    def _with_labels(self, columns: Sequence[str]) -> Self:
        return replace(self, label=",".join(columns), indicators=columns if len(columns) > 1 else ())

    def _match_labels(self, table: Table, label: str | None) -> list[str]:
        """Return the label columns that `label` names, or else the indicator columns of training."""
        if label:
            return table.find_columns(label, "label")
        return list(map(table.find_column, self.indicators))

    @classmethod
    def _infer_row_roles(
        cls, table: Table, label: str | None, features: str | None, groups: Sequence[str]
    ) -> Self | None:
        """Return the roles of a table with a row per sequence, or None if it does not look like one."""
        label = label or _lookup_label(table, list(groups))
        if features:
            columns = table.find_columns(features, "features")
            if len(columns) < MIN_STEP_COLUMNS and not find_sequence_columns(table, columns):
                raise SettingError(
                    "With a row per step, pass the `id` of the sequences too. With a row per sequence, "
                    f"`features` must name lists of numbers, or at least {MIN_STEP_COLUMNS} steps."
                )
            return cls(label or _infer_label(table, [*columns, *groups]), features=columns)
        unused = [name for name in table.names if name not in (label, *groups)]
        # A table with a text column is about its texts, whatever numbers it also has.
        columns = find_sequence_columns(table, unused)
        if not columns or any(_has_prose(table, name) for name in unused if name not in columns):
            return None
        # The UCR archive has no header, and its label is first.
        if not label and len(columns) == len(unused) >= MIN_STEP_COLUMNS:
            label = _infer_label(table, [*columns[1:-1], *groups])
        label = label or _infer_label(table, [*columns, *groups])
        return cls(label, features=[name for name in columns if name != label])

    def match_rows(self, table: Table, label: str | None, needs_label: bool) -> Self:
        """Return the roles in a later table with a row per sequence."""
        group, labels = self._match_group(table, needs_label), []
        if needs_label:
            labels = self._match_labels(table, label or (None if self.indicators else self.label))
        if not self.features:
            roles = self._infer_row_roles(table, label, None, ())
            if roles is None:
                raise SettingError(
                    f"Name the column of {table.source} that identifies its sequences with `id`."
                )
            return roles if needs_label else replace(roles, label="")
        if table.has_header or len(table.names) == self.column_count:
            features = list(map(table.find_column, self.features))
            is_numbered = table.state.schema.format == "ts"
            if extra := find_extra_columns(table, features, is_numbered):
                raise DataError(f"{table.source} has {format_list(extra)}, which the training data lacked.")
        elif len(table.names) == len(self.features) and not needs_label:
            features = table.names
        else:
            raise DataError(
                f"{table.source} has {len(table.names)} columns and no header. The training data had "
                f"{self.column_count}, of which {len(self.features)} were inputs."
            )
        return type(self)(features=features, group=group)._with_labels(labels)

    @classmethod
    def _infer_sequence_roles(
        cls,
        table: Table,
        options: ReadOptions,
        label: str | None,
        features: str | None,
        groups: Sequence[str],
    ) -> Self:
        ids = table.find_columns(options.id or "", "id")
        channels = table.find_columns(features, "features") if features else []
        used = [*ids, *channels, *groups]
        used.append(label := _infer_label(table, used) if label is None else label)
        # An unnamed first column is the index that pandas writes.
        if table.has_header and normalize_column_name(table.names[0]) in ("column1", "unnamed:0"):
            used.append(table.names[0])
        time = find_time_columns(table, options, used)
        if not channels:
            channels = [n for n in table.names if n not in (*used, *time) and _is_channel(table, n)]
        if not channels:
            raise DataError(f"{table.source} has no numeric input column. Name some with `features`.")
        return cls(label, (), ids, time, channels)

    def match_sequences(
        self, table: Table, options: ReadOptions, label: str | None, needs_label: bool
    ) -> Self:
        if not options.id:
            return self.match_rows(table, label, needs_label)
        if not self.id:
            ids = table.find_columns(options.id, "id")
            label = table.find_column(label, "label") if label else _lookup_label(table, ids)
            label = label or (_infer_label(table, ids) if needs_label else "")
            roles = self._infer_sequence_roles(table, options, label, None, ())
            return replace(roles, label=roles.label if needs_label else "")
        ids, features = table.find_columns(options.id, "id"), list(map(table.find_column, self.features))
        trained_time = (table.find_column(name, "time") for name in self.time)
        time = find_time_columns(table, options, []) if options.time else list(trained_time)
        labels = (
            self._match_labels(table, label or (None if self.indicators else self.label))
            if needs_label
            else []
        )
        roles = type(self)("", (), ids, time, features, group=self._match_group(table, needs_label))
        return roles._with_labels(labels)

    def match_texts(
        self, table: Table, text: str | None, label: str | None, needs_label: bool, classes: Sequence[str]
    ) -> Self:
        """Return the roles in a later table, which may have other names or fewer columns."""
        is_aligned = table.has_header or self._is_aligned_by_position(table, classes)
        labels = self._match_labels(table, label) if label or needs_label else []
        if labels:
            label = labels[0]
        elif is_aligned:
            label = table.lookup_column(self.label)
        if text:
            texts = table.find_columns(text, "text")
        elif self.text and is_aligned and all(map(table.lookup_column, self.text)):
            texts = list(map(table.find_column, self.text))
        else:
            # Commas may be splitting plain lines, and a first text may have been read as a header.
            may_be_lines = (
                not table.has_header and table.separator == "," and len(table.names) > 1 + needs_label
            )
            texts = [] if may_be_lines or len(self.text) > 1 else [_infer_text(table, [label or ""])]
            if not texts or (table.has_header and table.separator and not _matches(_TEXT_NAME, texts[0])):
                in_training = f" that was {format_list(self.text)} in training" if self.text else ""
                raise DataError(
                    f"{table.source} has the columns {format_list(table.names)}, and it is not clear which "
                    f"holds the text{in_training}. Name it with `text`. If each line is one text, pass "
                    '`header=False` `separator="none"`.'
                )
            if len(table.names) > 1:
                logger.info("Reading the texts of %s from column %r.", table.source, texts[0])
        group = self._match_group(table, needs_label)
        label = (label or _infer_label(table, [*texts, *group])) if needs_label else ""
        roles = type(self)(label, texts, group=group)
        return roles._with_labels(labels) if labels and needs_label else roles

    def _is_aligned_by_position(self, table: Table, classes: Sequence[str]) -> bool:
        """Whether a headerless table's width and cells agree with the column positions of training."""
        if len(table.names) != self.column_count or not {*self.text, self.label} <= set(table.names):
            return False
        texts, labels = (set(table.sample_cells(name)) for name in (self.text[0], self.label))
        if not labels or set(map(canonicalize_label, labels)) & set(map(canonicalize_label, classes)):
            return True
        is_swapped = infer_column_type(labels) is CellType.TEXT and len("".join(labels)) > len("".join(texts))
        return not is_swapped and infer_column_type(texts) in (CellType.TEXT, CellType.EMPTY)

    def _match_group(self, table: Table, needs_label: bool) -> list[str]:
        """Return the group columns of a table that is scored. They are optional there."""
        is_comparable = needs_label and (table.has_header or len(table.names) == self.column_count)
        names = [name for name in map(table.lookup_column, self.group if is_comparable else []) if name]
        return names if len(names) == len(self.group) else []


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(normalize_column_name(name)))


def _has_prose(table: Table, name: str) -> bool:
    if get_column_type(table, name) is not CellType.TEXT:
        return False
    return (
        _matches(_TEXT_NAME, name) or sum(cell.count(" ") > 2 for cell in set(table.sample_cells(name))) > 5
    )


def _is_channel(table: Table, name: str) -> bool:
    """Whether the column holds measurements. A row counter does not, and would leak sorted labels."""
    if (column_type := get_column_type(table, name)) is not CellType.NUMBER:
        # A column such as "1169 mV" is typed as text, and would be dropped silently.
        cells = table.sample_cells(name) if column_type is CellType.TEXT else []
        units = [match[1] for cell in cells if (match := _QUANTITY.fullmatch(cell))]
        if len(units) > len(cells) / 2 and len(set(cells)) > 2 * len(set(units)):
            raise DataError(
                f"Column {name!r} of {table.source} has numbers with the unknown unit {units[0]!r}. "
                "Remove the unit, or list the other input columns in `features`."
            )
        return False
    first, last = table.get_cell(0, name), table.get_cell(len(table) - 1, name)
    if not (first.isdecimal() and last.isdecimal() and int(last) - int(first) == len(table) - 1 > 0):
        return True
    return table.get_texts(name) != list(map(str, range(int(first), int(last) + 1)))


def _infer_text(table: Table, used: list[str]) -> str:
    types = {name: get_column_type(table, name) for name in table.names if name not in used}
    if not (unused := list(types)):
        raise DataError(f"{table.source} has no column for the text, only {format_list(table.names)}.")
    if len(unused) == 1:
        return unused[0]
    # Only distinct cells count, so that a long name that many rows repeat is not taken for the text.
    sizes = {
        name: sum(map(len, set(table.sample_cells(name))))
        for name in unused
        if types[name] is CellType.TEXT and not _matches(_LABEL_NAMES[0], name)
    }
    by_name = [name for name in sizes if _matches(_TEXT_NAME, name)]
    if len(by_name) == 1 and 2 * sizes[by_name[0]] > max(sizes.values()):
        return by_name[0]
    ranked = sorted(sizes, key=lambda name: -sizes[name])
    if ranked and (len(ranked) == 1 or sizes[ranked[0]] > 2 * sizes[ranked[1]]):
        # Repeated single words beside numeric columns are a category, or sequence ids.
        numeric_count = list(types.values()).count(CellType.NUMBER)
        is_varied = len(dictionary_encode(table.columns[ranked[0]])[0]) > len(table) / 3
        if numeric_count < 2 or is_varied or any(" " in text for text in table.sample_cells(ranked[0])):
            return ranked[0]
    raise DataError(
        f"Which column of {table.source} holds the text? Name one of {format_list(ranked or unused)} with "
        "`text`. For numeric sequences, name the column that identifies them with `id`."
    )


def _lookup_label(table: Table, used: list[str]) -> str | None:
    """Return the one unused column with a conventional label name, if there is one."""
    names = [name for name in table.names if name not in used]
    if table.lookup_column("x") in names:  # then y is a coordinate
        names = [name for name in names if normalize_column_name(name) != "y"]
    for pattern in _LABEL_NAMES:
        if matches := [name for name in names if _matches(pattern, name)]:
            return matches[0] if len(matches) == 1 else None
    return None


def _infer_label(table: Table, used: list[str]) -> str:
    if not (unused := [name for name in table.names if name not in used]):
        names = format_list(table.names)
        raise DataError(f"{table.source} has no column for the label; its columns are {names}.")
    if label := (unused[0] if len(unused) == 1 else _lookup_label(table, used)):
        return label
    cardinalities = {n: np.count_nonzero(dictionary_encode(table.columns[n])[0].to_pylist()) for n in unused}
    if len(candidates := [name for name in unused if 2 <= cardinalities[name] <= len(table) / 2]) == 1:
        return candidates[0]
    names = format_list(candidates or unused)
    hint = (
        ", or several if each indicates one label"
        if sum(int(n) == 2 for n in cardinalities.values()) > 1
        else ""
    )
    raise DataError(
        f"Which column of {table.source} holds the label? Name one of {names} with `label`{hint}."
    )
