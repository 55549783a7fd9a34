"""Locates images in a directory or a zip, and decodes them to upright 8-bit RGB."""

import os
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gatework.data.tabular.table import format_count, format_list
from gatework.errors import DataError
from gatework.preprocessing.images import (
    IMAGE_ERRORS,
    IMAGE_FORMATS,
    READ_ERRORS,
    ImageContent,
    describe_image_error,
    read_letterboxed,
)

MAX_ZIPPED_BYTES = 512 << 20
_EXTENSION_PATTERN = re.compile(r"\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|p[bgp]m|avif)$", re.IGNORECASE)
_HIDDEN_PATH_PATTERN = re.compile(r"(^|/)(\.|__MACOSX/)")


class ImageReference(NamedTuple):
    """An image that has not been decoded yet."""

    name: str
    content: ImageContent


def is_image_name(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and bool(_EXTENSION_PATTERN.search(str(name).strip()))


class ImageStore:
    """The images in a directory tree or a zip."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = Path(location).expanduser()
        self._archive: zipfile.ZipFile | None = None
        if self.location.is_dir():
            return
        try:
            self._archive = zipfile.ZipFile(self.location)
        except FileNotFoundError:
            raise DataError(f"There is no directory or zip of images {str(location)!r}.") from None
        except READ_ERRORS as error:
            raise DataError(f"{location} is neither a directory nor a readable zip ({error}).") from None

    @cached_property
    def names(self) -> list[str]:
        if self._archive:
            names = self._archive.namelist()
        else:
            names = [path.relative_to(self.location).as_posix() for path in self.location.rglob("*")]
        return sorted(name for name in names if is_image_name(name) and not _HIDDEN_PATH_PATTERN.search(name))

    def list_images(self) -> list[ImageReference]:
        if not self.names:
            raise DataError(f"{self.location} contains no images ({', '.join(IMAGE_FORMATS)}).")
        return [self._make_reference(name, name) for name in self.names]

    def find_image(self, name: str) -> ImageReference | None:
        """Return the image at path `name`, or the unique path-suffix match, ignoring case and extension."""
        if not self._archive and os.path.isfile(self.location / name):
            return ImageReference(name, self.location / name)
        for path_suffix in _list_path_suffixes(name):
            matches = self._names_by_path_suffix.get(path_suffix, [])
            if name in matches or len(matches) == 1:
                return self._make_reference(name, name if name in matches else matches[0])
            if matches:
                raise DataError(f"{name!r} could be {format_list(matches)} in {self.location}. Use its path.")
        return None

    @cached_property
    def _names_by_path_suffix(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self.names:
            stem = _EXTENSION_PATTERN.sub("", name)
            for path_suffix in _list_path_suffixes(name) + _list_path_suffixes(stem):
                index.setdefault(path_suffix, []).append(name)
        return index

    def _make_reference(self, name: str, path: str) -> ImageReference:
        if not self._archive:
            return ImageReference(name, self.location / path)
        if self._archive.getinfo(path).file_size > MAX_ZIPPED_BYTES:
            raise DataError(f"{path!r} in {self.location} is over the limit of {MAX_ZIPPED_BYTES >> 20} MiB.")
        return ImageReference(name, self._root / path)

    @cached_property
    def _root(self) -> zipfile.Path:
        return zipfile.Path(self._archive or self.location)


def _list_path_suffixes(name: str) -> list[str]:
    """Return a/b/c, b/c and c, case-folded and NFC-normalised."""
    parts = PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/")).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]


def read_pixels(references: Sequence[ImageReference], size: int) -> np.ndarray:
    """Return (N, size, size, 3) uint8 pixels: each image upright, in RGB, and letterboxed."""
    pixels = np.empty((len(references), size, size, 3), np.uint8)
    return read_images_into(pixels, references, lambda content: read_letterboxed(content, size))


def read_images_into(
    output: np.ndarray,
    references: Sequence[ImageReference],
    read: Callable[[ImageContent], np.ndarray],
) -> np.ndarray:
    """Fill row i of `output` with `read` of image i, in parallel, and return it.

    A ValueError of `read` is reported with the image's name.
    """

    def read_image(index: int) -> str | None:
        try:
            output[index] = read(references[index].content)
        except IMAGE_ERRORS as error:
            return describe_image_error(error)
        return None

    # Pillow warns about malformed metadata, which is not used.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(pa.cpu_count()) as pool:
        causes = list(pool.map(read_image, range(len(references))))
    failed = {reference.name: cause for reference, cause in zip(references, causes, strict=True) if cause}
    if failed:
        name, *others = failed
        message = f"The image {name!r} cannot be read: {failed[name].rstrip('.')}."
        if others:
            message += f" Nor can {format_count(len(others), 'other')}: {format_list(others, 20)}."
        raise DataError(f"{message} Replace or remove the unreadable images.")
    return output
