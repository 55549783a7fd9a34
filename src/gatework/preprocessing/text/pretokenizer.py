"""Splits running text into tokens by the conventions of the training data."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.text.tokenization import hash_words, normalize_casefold, split_words_verbatim

_CLITIC = re.compile(r"\w?'\w{0,2}")
# The lookbehinds keep the search linear in the length of a word.
_NUMBER_OR_ADDRESS = re.compile(
    r"(?<!\d)\d+([.,:]\d+)+|(https?://|www\.)\S*[\w/]|(?<![\w.+-])[\w.+-]+@\w[\w.-]*\w"
)


@dataclass(frozen=True)
class PreTokenizer:
    """Keeps the words of `vocabulary` whole, and splits punctuation and `clitics` from other words."""

    vocabulary: HashVocabulary
    clitics: Sequence[str]

    def split_text(self, text: str) -> list[str]:
        chunks = text.split()
        if not (candidates := [chunk for chunk in chunks if not (chunk.isascii() and chunk.isalnum())]):
            return chunks
        unknown = compress(candidates, ~self.is_known(candidates))
        splits = {chunk: self._split_chunk(chunk) for chunk in unknown}
        return [word for chunk in chunks for word in splits.get(chunk, [chunk])]

    def is_known(self, words: Sequence[str]) -> np.ndarray:
        return self.vocabulary.get_indices(hash_words(map(normalize_casefold, words))) >= 0

    def _split_chunk(self, chunk: str) -> list[str]:
        words, start = [], 0
        for match in _NUMBER_OR_ADDRESS.finditer(chunk):
            words += [*self._split_punctuation(chunk[start : match.start()]), match[0]]
            start = match.end()
        return words + self._split_punctuation(chunk[start:])

    def _split_punctuation(self, chunk: str) -> list[str]:
        words = []
        for word in split_words_verbatim(chunk):
            form = word.lower().replace("’", "'")
            size = next((len(suffix) for suffix in self.clitics if form[1:].endswith(suffix)), 0)
            words += [word[:-size], word[-size:]] if size else [word]
        return words


def find_clitics(words: Sequence[str], word_counts: np.ndarray) -> list[str]:
    """Return the short tokens with an apostrophe that are as frequent as any token that ends in them."""
    counts: Counter[str] = Counter()
    for word, count in zip(words, word_counts.tolist(), strict=True):
        if count and "'" in (form := word.lower().replace("’", "'")):
            counts[form] += count
    suffixes = [form for form in counts if counts[form] > 1 and form[-1] != "'" and _CLITIC.fullmatch(form)]
    max_counts = {end: max(counts[form] for form in counts if form.endswith(end)) for end in suffixes}
    return sorted((end for end in suffixes if counts[end] == max_counts[end]), key=len, reverse=True)
