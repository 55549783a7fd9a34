"""Reads and validates source texts, vectors or images, from table columns or Python objects."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from PIL import Image

from gatework.data import ReadOptions, Table
from gatework.data.io.images import ImageReference, ImageStore, is_image_name, read_pixels
from gatework.data.tabular.number_parsing import parse_numeric_columns
from gatework.data.tabular.table import format_count, format_list
from gatework.errors import DataError
from gatework.preprocessing.images import convert_to_image
from gatework.preprocessing.seq2seq_sources import normalize_cells, parse_feature_rows
from gatework.tasks.seq2seq.columns import ColumnRoles, is_vector_column
from gatework.tasks.seq2seq.encoders import IMAGE_SIZE

SourceValues = list[str] | np.ndarray  # texts, (N, regions, features) floats, or (N, size, size, 3) uint8


@dataclass(frozen=True, eq=False)
class Sources:
    """`items` are strings, feature rows or image references. `names` are their labels in reports."""

    kind: str
    items: list[Any]
    names: list[str]

    def __len__(self) -> int:
        return len(self.items)

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        return type(self)(self.kind, [self.items[row] for row in rows], [self.names[row] for row in rows])

    def load_values(self) -> SourceValues:
        if self.kind == "images":
            return read_pixels(self.items, IMAGE_SIZE)
        return self.items if self.kind == "text" else np.stack(self.items)[:, None]


def read_column_texts(table: Table, name: str) -> list[str]:
    column = table.columns[name]
    cells = column.to_pylist() if pa.types.is_nested(column.type) else table.get_texts(name)
    return normalize_cells(cells, lambda row: table.format_location(row, name))


def read_table_sources(
    table: Table, roles: ColumnRoles, options: ReadOptions, store: ImageStore | None
) -> Sources:
    def locate_cell(row: int, index: int = 0) -> str:
        return table.format_location(row, roles.source[index])

    column = roles.source[0]
    if store is not None:
        return _find_images(table.get_texts(column), store, locate_cell)
    if roles.kind == "text":
        texts = read_column_texts(table, column)
        return Sources("text", texts, texts)
    names = [f"{table.unit} {line}" for line in table.lines]
    if is_vector_column(table, column):
        return _parse_vectors(table.columns[column].to_pylist(), names, lambda row, _: locate_cell(row))
    return _parse_vectors(parse_numeric_columns(table, roles.source, options, []).T, names, locate_cell)


def read_python_sources(data: Any, kind: str | None, images: Any) -> Sources:
    """`kind` is the source kind of a trained model, or None to infer it."""
    if isinstance(data, str | bytes | dict) or not hasattr(data, "__iter__"):
        raise DataError(f"The sources must be a list, with one for each target, not a {type(data).__name__}.")
    items = list(data.to_numpy() if hasattr(data, "to_numpy") else data)
    kind = kind or ("images" if images is not None else _infer_source_kind(items[0] if items else ""))
    if kind == "text":
        if items and _infer_source_kind(items[0]) != "text" and not isinstance(items[0], str | list):
            raise DataError(f"This model takes texts, but received {_infer_source_kind(items[0])}.")
        texts = normalize_cells(items, "Source {}".format)
        return Sources(kind, texts, texts)
    if kind == "vectors":
        return _parse_vectors(items, [f"row {row}" for row in range(len(items))], "Row {}, feature {}".format)
    if images is not None:
        return _find_images(list(map(str, items)), ImageStore(images), "Source {}".format)
    references = [reference for row, item in enumerate(items) for reference in _list_images(item, row)]
    return Sources(kind, references, [reference.name for reference in references])


def is_image_input(data: Any) -> bool:
    """Whether `data` is an image, or a directory or zip of images, and not a table."""
    return isinstance(data, Image.Image) or is_image_name(data) or _is_image_store(data)


def locate_image_store(
    table: Table, column: str, images: Any, file: Any, training_location: Path | None
) -> ImageStore:
    """Try `images`, the table's directory, the working directory and `training_location`, in that order."""
    if images is not None:
        return ImageStore(images)
    names = table.sample_cells(column, 1)
    directories = [Path(file).parent, Path()] if isinstance(file, str | os.PathLike) else [Path()]
    for directory in directories:
        if all(os.path.isfile(directory / name) for name in names):
            return ImageStore(directory)
    if training_location:
        # After a run has been moved, only the base name of the training location still applies.
        relocated = [directory / training_location.name for directory in directories]
        for location in (training_location, *relocated):
            if os.path.exists(location):
                return ImageStore(location)
    raise DataError(f"There is no image {names[0]!r}. Set `images` to the directory or zip that has it.")


def _infer_source_kind(item: Any) -> str:
    is_file = is_image_name(item) and os.path.isfile(item)
    if is_file or isinstance(item, Image.Image | os.PathLike) or getattr(item, "ndim", 0) > 1:
        return "images"
    is_row = isinstance(item, list | tuple) or getattr(item, "ndim", 0) == 1
    return "vectors" if is_row and not any(isinstance(value, str) for value in item) else "text"


def _is_image_store(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and (os.path.isdir(item) or str(item).lower().endswith(".zip"))


def _list_images(item: Any, row: int) -> list[ImageReference]:
    if _is_image_store(item):
        return ImageStore(item).list_images()
    if isinstance(item, str | os.PathLike):
        return [ImageReference(str(item), Path(item).expanduser())]
    try:
        return [ImageReference(f"image {row}", convert_to_image(item))]
    except ValueError as error:
        raise DataError(f"Source {row} is not an image: {error}.") from None


def _find_images(cells: list[str], store: ImageStore, locate_cell: Callable[[int], str]) -> Sources:
    # Flickr8k appends the caption index: dog.jpg#0, dog.jpg#1.
    names = [re.sub(r"(\.\w+)#\d+$", r"\1", cell.strip()) for cell in cells]
    references = {name: store.find_image(name) for name in dict.fromkeys(names)}
    if missing := [name for name, reference in references.items() if reference is None]:
        raise DataError(
            f"{store.location} lacks {format_count(len(missing), 'image')}: {format_list(missing)}. "
            f"The first is at {locate_cell(names.index(missing[0]))}. Add them, or remove their rows."
        )
    return Sources("images", [references[name] for name in names], names)


def _parse_vectors(rows: Any, names: list[str], locate_cell: Callable[[int, int], str]) -> Sources:
    return Sources("vectors", list(parse_feature_rows(rows, locate_cell)), names)
