"""Pretrained word vectors from a UTF-8 text file, as GloVe, word2vec and fastText write them."""

import io
import os
import re
from collections.abc import Collection, Iterator
from typing import IO, NamedTuple

import numpy as np

from gatework.data.io.files import open_binary
from gatework.errors import DataError
from gatework.preprocessing.text.tokenization import hash_words, normalize_casefold

# The files are sorted by frequency. This many words are kept for prediction, even if training lacks them.
_FREQUENT_WORD_COUNT = 100_000
# The file has no size limit, so this bounds the memory that one line can take.
_MAX_LINE_LENGTH = 1 << 20
_HEADER_PATTERN = re.compile(r"\d+\s+\d+")


class WordVectors(NamedTuple):
    keys: np.ndarray  # the hash of each case-folded word
    values: np.ndarray  # (words, dimension) float16, with zero mean and unit variance


def read_word_vectors(source: str | os.PathLike[str], dataset_words: Collection[str]) -> WordVectors:
    """Read the most frequent words and `dataset_words`. Of case variants, the first is kept."""
    vectors: dict[str, np.ndarray] = {}
    dimension = 0
    with open_binary(source, limit_size=False) as (stream, name):
        for line_number, line in enumerate(_read_lines(stream, name), 1):
            line = line.strip(" \t\n").replace("\t", " ")
            if not line or (not dimension and _HEADER_PATTERN.fullmatch(line)):
                continue
            word, _, numbers = line.partition(" ")
            word = normalize_casefold(word)
            if word in vectors or (len(vectors) >= _FREQUENT_WORD_COUNT and word not in dataset_words):
                continue
            fields = numbers.split()
            dimension = dimension or len(fields)
            if len(fields) > dimension and not _is_vector(fields):
                continue  # a phrase, which no single word can match
            if not fields or len(fields) != dimension or not _is_vector(fields):
                raise DataError(
                    f"{name}, line {line_number} is not a word followed by {dimension or 'some'} numbers: "
                    f"{line[:60]!r}. `vectors` takes the text format of GloVe, word2vec or fastText."
                )
            vectors[word] = np.array(fields, np.float32)
    if not any(word in dataset_words for word in vectors):
        raise DataError(
            f"None of the {len(vectors):,} words in {name} occurs in the data. Check their language."
        )
    values = np.stack(list(vectors.values()))
    values -= values.mean(axis=0)
    values /= values.std() or 1
    return WordVectors(hash_words(vectors), values.astype(np.float16))


def _read_lines(stream: IO[bytes], name: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, "utf-8-sig")
    try:
        while line := text.readline(_MAX_LINE_LENGTH):
            if len(line) == _MAX_LINE_LENGTH:
                raise DataError(
                    f"{name} has a line of over {_MAX_LINE_LENGTH:,} characters, which is not a word vector."
                )
            yield line
    except UnicodeError as error:
        raise DataError(
            f"{name} is not UTF-8 text ({error}). `vectors` takes the text format of GloVe, word2vec or "
            "fastText in UTF-8: convert a binary model or another encoding first."
        ) from None


def _is_vector(fields: list[str]) -> bool:
    try:
        return bool(np.isfinite(np.array(fields, np.float32)).all())
    except ValueError:
        return False
