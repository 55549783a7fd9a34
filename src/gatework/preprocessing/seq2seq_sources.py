"""Validates and encodes the source texts or feature vectors of an encoder-decoder model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gatework.errors import DataError
from gatework.preprocessing.missing import is_null
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.seq2seq_tokenizer import Tokenizer, normalize_text

MAX_TEXT_LENGTH = 2000  # characters
_MAX_FEATURE_VALUE = 1e18  # its square fits float32


def normalize_cells(cells: Sequence[Any], locate_cell: Callable[[int], str]) -> list[str]:
    """Return normalised texts. A token list is joined by spaces, and a missing value is empty."""
    texts = []
    for row, cell in enumerate(cells):
        if isinstance(cell, list | tuple | np.ndarray):
            cell = " ".join(map(str, cell))
        texts.append("" if is_null(cell) else normalize_text(str(cell)))
        if len(texts[-1]) > MAX_TEXT_LENGTH:
            raise DataError(
                f"{locate_cell(row)} has {len(texts[-1]):,} characters; the limit is {MAX_TEXT_LENGTH:,}. "
                "Split it into sentences."
            )
    return texts


def parse_feature_rows(rows: Any, locate_cell: Callable[[int, int], str]) -> np.ndarray:
    try:
        values = np.array(rows, np.float64) if len(rows) else np.empty((0, 1))
    except (ValueError, TypeError):
        values = np.empty(0)
    if values.ndim != 2 or not values.shape[1]:
        raise DataError("The features must be numbers, and all rows must have the same length.")
    if len(invalid := np.argwhere(~(abs(values) < _MAX_FEATURE_VALUE))):
        raise DataError(f"{locate_cell(*invalid[0])} is missing, infinite or above {_MAX_FEATURE_VALUE:g}.")
    return values.astype(np.float32)


def encode_sources(values: list[str] | np.ndarray, tokenizer: Tokenizer | None) -> Ragged:
    """Tokenize texts. Each row of an array becomes a sequence of length 1."""
    if isinstance(values, np.ndarray):
        return Ragged(values, np.arange(len(values) + 1))
    if tokenizer is None:
        raise DataError("This model does not take texts.")
    return tokenizer.encode(values)
