"""Resolves the source and target columns of a table."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import pyarrow as pa

from gatework.data import ReadOptions, Table
from gatework.data.io.first_row import are_codes, is_common_name
from gatework.data.io.images import is_image_name
from gatework.data.options import DEFAULTS, Columns, SequenceKeywords
from gatework.data.tabular.table import format_list
from gatework.data.tabular.type_inference import CellType, infer_column_type
from gatework.errors import DataError, SettingError

SOURCE_NAMES = ("source", "src", "input", "source_text", "input_text")
TARGET_NAMES = ("target", "tgt", "trg", "output", "target_text", "output_text")
_RESPONSE_NAME = re.compile(r"translat|answer|response|summary|pronunc|phonem|reference|번역", re.IGNORECASE)
_CAPTION_NAME = re.compile(r"caption|comment|description|sentence|text|target|캡션|설명", re.IGNORECASE)
_IMAGE_NAME = re.compile(r"image|img|file|path|photo|이미지|파일", re.IGNORECASE)
_TEXT_NAME = re.compile(r"(source |input )?(text|sentence|phrase|word|query|prompt|question)", re.I)
_DECIMAL_MARK = re.compile(r"[.,]")
_ID_NAME = re.compile(r"(.*[_ ])?(id|index|no\.?)|column1|unnamed: 0|#|번호", re.IGNORECASE)


class InputKeywords(SequenceKeywords, total=False):
    """The keywords that describe the input. `Seq2Seq.fit` documents them."""

    source: str | int | None
    target: Columns
    features: Columns
    group: Any
    images: str | os.PathLike[str] | None


@dataclass(frozen=True)
class InputOptions:
    """`InputKeywords` in normalised form. Several columns are separated by commas."""

    source: str | None = None
    target: str | None = None
    features: str | None = None
    group: Any = None
    images: Any = None
    read_options: ReadOptions = DEFAULTS

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        remaining = dict(keywords)
        source, target, features = (
            _join_names(remaining.pop(role, None)) for role in ("source", "target", "features")
        )
        images, group = remaining.pop("images", None), remaining.pop("group", None)
        group = str(group) if isinstance(group, int) else group
        return cls(source, target, features, group, images, ReadOptions(**remaining))

    @property
    def column_names(self) -> tuple[str, ...]:
        values = (self.source, self.target, self.features, self.group)
        texts = [value for value in values if isinstance(value, str)]
        return tuple(name for text in texts for name in (text, *text.split(",")))


def _join_names(names: Any) -> str | None:
    items = names if isinstance(names, list | tuple) else [names]
    return None if names is None else ",".join(map(str, items))


@dataclass(frozen=True)
class ColumnRoles:
    """Attributes:
    kind: "text", "vectors" or "images".
    source: One column, or one per feature.
    target: Columns that each hold one reference for the row's source.
    header_names: All columns of the training table. Empty if it had no header.
    """

    kind: str
    source: list[str]
    target: list[str]
    header_names: list[str]

    @classmethod
    def infer(cls, table: Table, options: InputOptions) -> Self:
        if len(table.names) < 2:
            raise DataError(
                f"{table.source} has one column, but a source and a target are needed. "
                "Separate them with a tab, or set `separator`."
            )
        if options.features and (options.source or options.images is not None):
            raise SettingError("`features` cannot be combined with `source` or `images`.")
        target = table.find_columns(options.target, "`target`") if options.target else []
        assigned = [*target, *([table.find_column(options.group, "`group`")] if options.group else [])]
        candidates = [name for name in table.names if name not in assigned]
        if len(table.names) > 2 and candidates and _is_row_number(table, candidates[0]):
            del candidates[0]
        if table.has_header and options.images is None:
            candidates = [name for name in candidates if not _is_record_id(table, name)]
        kind, source = _find_source(table, options, candidates, bool(target))
        if overlap := set(source) & set(target):
            raise SettingError(f"{min(overlap)!r} cannot be both the source and the target.")
        candidates = [name for name in candidates if name not in source]
        if kind == "text" and source and not target:
            target = _find_text_target(table, source[0], candidates, bool(options.source))
        target = target or ([] if kind == "text" else _find_captions(table, candidates))
        if not source or not target:
            raise DataError(f"Set `source` and `target` to columns among {format_list(table.names, 30)}.")
        return cls(kind, source, target, table.names if table.has_header else [])

    def state_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "source": self.source, "target": self.target, "every": self.header_names}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(state["kind"], state["source"], state["target"], state["every"])

    def resolve(self, table: Table, options: InputOptions, with_target: bool) -> Self:
        """Return the same roles in another table, matched by name or else by index."""
        if not (requested := options.features or options.source):
            source = self._match_columns(table, self.source, "`source`")
        elif self.kind == "vectors":
            source = table.find_columns(requested, "`features`")
        else:
            source = [table.find_column(requested, "`source`")]
        target = []
        is_indexed = table.has_header and not (
            requested or self.header_names or _lookup_first(table, SOURCE_NAMES)
        )
        # With two columns, evaluation needs both.
        if is_indexed and self.kind == "text" and len(table.names) > 1 + with_target:
            _check_indexed_source(table, source[0], [name for name in table.names if name not in source])
        if with_target and options.target:
            target = table.find_columns(options.target, "`target`")
        elif with_target:
            target = self._match_columns(table, self.target, "`target`")
        if set(source) & set(target):
            raise DataError(f"{table.source} has no target column. Set `target`.")
        return type(self)(self.kind, source, target, self.header_names)

    def _match_columns(self, table: Table, expected: list[str], parameter: str) -> list[str]:
        is_source = expected is self.source
        conventional = _lookup_first(table, SOURCE_NAMES if is_source else TARGET_NAMES)
        conventional = conventional if len(expected) == 1 else []
        if table.has_header and not self.header_names:
            # The training table started with its source, so a leading id column shifts every index.
            has_id = self.source[0] == "column1" and _ID_NAME.fullmatch(table.names[0])
            names = table.names[1:] if has_id and self.kind != "images" else table.names
            if self.kind == "text":  # an unnamed, empty column is a spreadsheet's spacer
                names = [name for name in names if not name.startswith("column") or table.sample_cells(name)]
            if matches := conventional or self._select_by_index(names, expected):
                return matches
        matches = [name for name in map(table.lookup_column, expected) if name]
        if len(matches) == len(expected) or (matches and not is_source):
            return matches
        # A column that had another role in training, such as the target, is never the source.
        is_renamed = len(expected) == 1 and not any(map(table.lookup_column, self.header_names))
        if is_source and len(table.names) == len(expected) and (is_renamed or not table.has_header):
            return table.names
        matches = conventional if table.has_header else self._select_by_index(table.names, expected)
        return matches or [table.find_column(name, parameter) for name in expected]

    def _select_by_index(self, names: list[str], expected: list[str]) -> list[str]:
        """Return the `names` at the training indices of `expected`, or [] if there are too few."""
        header = self.header_names
        indices = list(map(header.index if header else _parse_column_index, expected))
        return [names[index] for index in indices] if max(indices) < len(names) else []


def _parse_column_index(name: str) -> int:
    return int(name.removeprefix("column")) - 1


def _find_source(
    table: Table, options: InputOptions, candidates: list[str], has_target: bool
) -> tuple[str, list[str]]:
    """Return the kind of source, and its columns."""
    sample = partial(table.sample_cells, size=20)
    numeric = (name for name in candidates if infer_column_type(sample(name)) is CellType.NUMBER)
    if options.features:
        return "vectors", [*numeric] if options.features == "all" else table.find_columns(options.features)
    if options.source:
        source = [table.find_column(options.source, "`source`")]
    elif options.images is not None:
        paths = [name for name in candidates if any(is_image_name(c.split("#")[0]) for c in sample(name))]
        source = (paths or list(filter(_IMAGE_NAME.search, candidates)) or candidates)[:1]
    elif not (source := [name for name in _lookup_first(table, SOURCE_NAMES) if name in candidates]):
        named_targets = [] if has_target else _lookup_first(table, TARGET_NAMES)
        source, features = [name for name in candidates if name not in named_targets][:1], list(numeric)
        # Several columns of decimals are features, not a source text and its target.
        decimal_count = sum(any(map(_DECIMAL_MARK.search, sample(name))) for name in features[:50])
        if decimal_count > 1 and len(features) == len(candidates) - (not has_target):
            return "vectors", features
    if options.images is not None:
        return "images", source
    return "vectors" if source and is_vector_column(table, source[0]) else "text", source


def _find_text_target(table: Table, source: str, candidates: list[str], is_source_given: bool) -> list[str]:
    """An earlier column needs a name that says it is the target, because it may be a note or a key."""
    named = [name for name in _lookup_first(table, TARGET_NAMES) if name in candidates]
    later = [name for name in candidates if table.names.index(name) > table.names.index(source)]
    only = candidates if len(candidates) == 1 and (is_source_given or is_common_name(candidates[0])) else []
    return (named or list(filter(_RESPONSE_NAME.search, candidates)) or later or only)[:1]


def _find_captions(table: Table, candidates: list[str]) -> list[str]:
    texts = [name for name in candidates if infer_column_type(table.sample_cells(name)) is CellType.TEXT]
    texts = texts or candidates
    first = (list(filter(_CAPTION_NAME.search, texts)) or texts)[:1]
    # caption1, caption2, ... are references for the same image.
    stems = {name.rstrip("0123456789_ ") for name in first} - {"column"}
    return [name for name in texts if name.rstrip("0123456789_ ") in stems] or first


def _lookup_first(table: Table, names: tuple[str, ...]) -> list[str]:
    return list(filter(None, map(table.lookup_column, names)))[:1]


def _is_row_number(table: Table, name: str) -> bool:
    cells = table.sample_cells(name)
    if not cells or not all(cell.isdecimal() and len(cell) < 19 for cell in cells):
        return False
    numbers = list(map(int, cells))
    return (
        bool(_ID_NAME.fullmatch(name))
        and len(set(numbers)) == len(numbers)
        and (table.has_header or numbers[-1] - numbers[0] == len(table) - 1)
    )


def _is_record_id(table: Table, name: str) -> bool:
    """Whether the column has the name of an id, and cells such as "x17". "id" also stands for Indonesian."""
    return bool(_ID_NAME.fullmatch(name)) and are_codes(table.sample_cells(name))


def _check_indexed_source(table: Table, source: str, others: list[str]) -> None:
    """Raise if `source`, which only its index selected, is more likely an id or a note than the text."""
    if is_common_name(source) or not others:
        return
    has_ids = are_codes(table.sample_cells(source))
    if has_ids or any(_TEXT_NAME.fullmatch(name) for name in others):
        raise DataError(
            f"The run has no column names to match in {table.source}. Set `source` to one of "
            f"{format_list(table.names, 30)}."
        )


def is_vector_column(table: Table, name: str) -> bool:
    """Whether each cell is a list of floats, such as an embedding in Parquet or a DataFrame."""
    item_type = getattr(table.columns[name].type, "value_type", None)
    return item_type is not None and pa.types.is_floating(item_type)
