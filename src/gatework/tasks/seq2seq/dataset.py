"""Reads examples: distinct sources, each with all of its reference targets."""

import hashlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from gatework.data import ReadHints, TableSchema, iter_table_chunks, read_table
from gatework.data.io.chunks import concat_tables
from gatework.data.io.readers import is_table
from gatework.data.splits import merge_duplicated_groups
from gatework.data.tabular.table import canonicalize_id, format_count, format_list
from gatework.errors import DataError, SettingError
from gatework.preprocessing.seq2seq_sources import normalize_cells
from gatework.preprocessing.text.tokenization import hash_words, normalize_casefold
from gatework.tasks.seq2seq.columns import ColumnRoles, InputOptions
from gatework.tasks.seq2seq.lexicon import is_lexicon, iter_lexicon_chunks
from gatework.tasks.seq2seq.sources import (
    Sources,
    SourceValues,
    locate_image_store,
    read_column_texts,
    read_python_sources,
    read_table_sources,
)

logger = logging.getLogger("gatework")

_FINAL_PUNCTUATION = re.compile(r"(?<=\w) ?[.!?。]+$")


@dataclass(frozen=True, eq=False)
class Examples:
    """`values` are the network's inputs. Examples with the same id in `groups` are in the same split."""

    sources: Sources
    values: SourceValues
    targets: list[list[str]]
    groups: np.ndarray
    keys: np.ndarray  # a hash of each source
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: np.ndarray) -> Self:
        values, targets = self.values, [self.targets[row] for row in rows]
        values = values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]
        return type(self)(self.sources.take(rows), values, targets, self.groups[rows], self.keys[rows])

    @property
    def counts(self) -> dict[str, int]:
        return {"examples": len(self), "targets": sum(map(len, self.targets))}


@dataclass(frozen=True)
class InputSpec:
    """How the training data was read, and so how later inputs are. `images` is its directory or zip."""

    columns: ColumnRoles
    schema: TableSchema = field(default_factory=TableSchema)
    images: Path | None = None


def read_examples(
    data: Any, targets: Any, options: InputOptions, spec: InputSpec | None = None
) -> tuple[Examples, InputSpec]:
    """`spec` is that of a trained model, or None for training data."""
    training_roles = spec.columns if spec else None
    images = None if options.images is None else Path(options.images).expanduser().resolve()
    if targets is not None or not is_table(data):
        examples, columns = _read_python_examples(data, targets, options, training_roles)
        return examples, InputSpec(columns, images=images)
    if not isinstance(options.group, str | None):
        raise SettingError("With a table, `group` must be a column name.")
    schema = spec.schema if spec else None
    if is_lexicon(data):
        table = concat_tables(list(iter_lexicon_chunks(data, options.read_options.encoding, schema)))
    else:
        hints = ReadHints(options.column_names, free_text=True)
        table = read_table(data, options.read_options, schema, hints=hints)
    if not len(table):
        raise DataError(f"{table.source} has no rows.")
    columns = spec.columns.resolve(table, options, True) if spec else ColumnRoles.infer(table, options)
    store, training_images = None, spec.images if spec else None
    if columns.kind == "images":
        store = locate_image_store(table, columns.source[0], options.images, data, training_images)
    target_columns = [read_column_texts(table, name) for name in columns.target]
    references = list(map(list, zip(*target_columns, strict=True)))
    groups = read_column_texts(table, table.find_column(options.group, "`group`")) if options.group else None
    sources = read_table_sources(table, columns, options.read_options, store)
    examples = _merge_rows(sources, references, groups)
    roles = f"sources from {format_list(columns.source, 3)} and targets from {format_list(columns.target)}"
    notes = [f"{table.source}: {roles}", *table.notes, *examples.notes]
    return replace(examples, notes=notes), InputSpec(columns, table.get_schema(), images)


def iter_source_chunks(data: Any, options: InputOptions, spec: InputSpec) -> Iterator[Sources]:
    """Yield one source per table row, in chunks of bounded size."""
    kind = spec.columns.kind
    if is_lexicon(data):
        chunks = iter_lexicon_chunks(data, options.read_options.encoding, spec.schema)
    else:
        hints = ReadHints(options.column_names, free_text=True, allow_lines=kind != "vectors")
        chunks = iter_table_chunks(data, options.read_options, spec.schema, hints=hints)
    columns = store = None
    for table in chunks:
        for note in table.notes:
            logger.info("%s", note)
        columns = columns or spec.columns.resolve(table, options, with_target=False)
        if kind == "images":
            store = store or locate_image_store(table, columns.source[0], options.images, data, spec.images)
        yield read_table_sources(table, columns, options.read_options, store)


def _read_python_examples(
    data: Any, targets: Any, options: InputOptions, training_roles: ColumnRoles | None
) -> tuple[Examples, ColumnRoles]:
    if targets is None:
        pairs = list(data) if hasattr(data, "__iter__") else []
        is_pair = (isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2 for pair in pairs)
        if not pairs or not all(is_pair):
            raise DataError("Pass a table, a list of (source, target) pairs, or separate lists of each.")
        data, targets = zip(*pairs, strict=True)
    feature_names = _get_column_names(data)
    if feature_names and training_roles and training_roles.kind == "vectors" and training_roles.header_names:
        if missing := [name for name in training_roles.source if name not in feature_names]:
            raise DataError(f"The DataFrame lacks the feature columns {format_list(missing)}.")
        data = data[training_roles.source]
    sources = read_python_sources(data, training_roles.kind if training_roles else None, options.images)
    if isinstance(targets, str) or not hasattr(targets, "__iter__"):
        raise DataError("The targets must be a list. To name a column of a table, set `target`.")
    targets = list(targets)
    if len(targets) != len(sources):
        counts = f"{format_count(len(sources), 'source')} but {format_count(len(targets), 'target')}"
        raise DataError(f"There are {counts}.")
    # An image or a vector may have several targets. For a text, a list is one target's tokens.
    sequence_types = list | tuple if sources.kind != "text" else ()
    references = [
        normalize_cells(target if isinstance(target, sequence_types) else [target], f"Target {row}".format)
        for row, target in enumerate(targets)
    ]
    feature_count = len(sources.items[0]) if sources.kind == "vectors" and len(sources) else 1
    names = [f"column{index + 1}" for index in range(feature_count + 1)]
    groups = None if options.group is None else normalize_cells(list(options.group), "Group {}".format)
    if groups is not None and (isinstance(options.group, str) or len(groups) != len(sources)):
        raise SettingError("With lists of sources and targets, `group` must have one value per source.")
    columns = ColumnRoles(sources.kind, names[:-1], names[-1:], [])
    if feature_names and sources.kind == "vectors":
        columns = replace(columns, source=feature_names, header_names=[*feature_names, *columns.target])
    return _merge_rows(sources, references, groups), columns


def _get_column_names(data: Any) -> list[str]:
    """Return a DataFrame's column names if they are distinct strings. Others are matched by index."""
    names = list(getattr(data, "columns", ()))
    return names if all(isinstance(name, str) for name in names) and len(set(names)) == len(names) else []


def _merge_rows(sources: Sources, targets: list[list[str]], groups: list[str] | None) -> Examples:
    """Drop empty rows, merge the rows of each source, and assign group ids."""
    is_text = sources.kind == "text"
    pairs = zip(sources.items, targets, strict=True)
    rows = np.flatnonzero([any(texts) and (not is_text or bool(source)) for source, texts in pairs])
    if not len(rows):
        raise DataError("No row has both a source and a target.")
    dropped = len(sources) - len(rows)
    notes = [f"left out {format_count(dropped, 'row')} with an empty source or target"] if dropped else []
    # Deduplicate by name, so that each image is decoded once, and then by content.
    name_ids, first_indices = _factorize([sources.names[row] for row in rows])
    named_sources = sources.take(rows[first_indices])
    values = named_sources.load_values()
    if isinstance(values, list):  # "Run!" and "run." in different splits would leak
        contents, key_texts = (
            values,
            [_FINAL_PUNCTUATION.sub("", normalize_casefold(text)) for text in values],
        )
    else:
        contents = key_texts = [hashlib.sha256(value.tobytes()).hexdigest() for value in values]
    content_ids, first_indices = _factorize(contents)
    source_ids = content_ids[name_ids]
    references: list[list[str]] = [[] for _ in first_indices]
    for row, source_id in zip(rows, source_ids, strict=True):
        references[source_id] += filter(None, targets[row])

    named = Examples(named_sources, values, [[]] * len(named_sources), content_ids, hash_words(key_texts))
    distinct = named.take(first_indices)
    keys = pd.factorize(distinct.keys)[0]
    if groups:
        keys = _assign_groups(keys[source_ids], [groups[row] for row in rows])[keys]
    return replace(distinct, targets=references, groups=keys, notes=notes)


def _factorize(keys: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return each key's code, in order of first appearance, and each code's first index."""
    codes, _ = pd.factorize(np.array(keys, object))
    return codes, np.unique(codes, return_index=True)[1]


def _assign_groups(keys: np.ndarray, labels: list[str]) -> np.ndarray:
    """Return a group id for each key. If the groups of a key are not merged, it joins the first of them."""
    groups, _ = _factorize([canonicalize_id(label) or key for label, key in zip(labels, keys, strict=True)])
    return merge_duplicated_groups(groups, keys)[np.unique(keys, return_index=True)[1]]
