"""Hashed word, shape, affix and character n-gram features. Saved runs depend on every detail."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, count
from typing import Self

import numpy as np

from gatework.preprocessing.hash_table import factorize
from gatework.preprocessing.ragged import Ragged, concat_ranges
from gatework.preprocessing.text import tokenization
from gatework.preprocessing.text.subwords import hash_ngrams
from gatework.preprocessing.text.tokenization import TokenizedTexts, hash_sequences, mix_hash, to_code_points

_AFFIX_SIZES = (1, 2, 3, -1, -2, -3, -4, -5)  # a negative size is a suffix
_FIXED_FEATURE_WEIGHTS = (0.7,) * 2 + (0.3,) * 10  # the word and its shape, then the others
_NGRAM_WEIGHT = 0.7
_MAX_LENGTH_FEATURE = 8
_SHAPE_BY_CATEGORY = {"Lu": "A", "Lt": "A", "Ll": "a", "Nd": "0", "So": "©"}


@dataclass(frozen=True, eq=False)
class TokenizedSentences:
    """`texts.words` has the case-folded form of each distinct word in `surface_forms`."""

    texts: TokenizedTexts
    surface_forms: list[str]

    @classmethod
    def from_sentences(cls, sentences: Sequence[Sequence[str]]) -> Self:
        forms: defaultdict[str, int] = defaultdict(count().__next__)
        indices = np.fromiter(map(forms.__getitem__, chain.from_iterable(sentences)), np.int64)
        half = tokenization.MAX_WORD_LENGTH // 2
        truncated = [form if len(form) <= 2 * half else form[:half] + form[-half:] for form in forms]
        words = to_code_points([tokenization.normalize_casefold(form) for form in truncated])
        tokens = Ragged.from_lengths(indices, [len(sentence) for sentence in sentences])
        return cls(TokenizedTexts(tokens, words, hash_sequences(words)), truncated)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, texts=self.texts.take(rows))

    @property
    def token_keys(self) -> np.ndarray:
        return self.texts.keys[self.texts.tokens.values]

    def extract_features(self, ngram_range: tuple[int, int]) -> tuple[Ragged, np.ndarray]:
        """Return each distinct word's feature hashes, and the weight of each."""
        words, keys, forms = self.texts.words, self.texts.keys, self.surface_forms
        # NFKD separates an ending that is fused into a syllable or an accented letter.
        letters = to_code_points([unicodedata.normalize("NFKD", form).casefold() for form in forms])
        shapes = _hash_shapes(to_code_points([unicodedata.normalize("NFKC", form) for form in forms]))
        lengths = np.minimum(words.lengths, _MAX_LENGTH_FEATURE).astype(np.uint64)
        affixes = [_hash_affixes(letters, size) for size in _AFFIX_SIZES]
        columns = [keys, shapes, shapes + lengths, shapes + keys, *affixes]
        salted = np.stack([mix_hash(column, salt) for salt, column in enumerate(columns, 2)], axis=1)
        fixed = Ragged.from_lengths(salted.ravel(), [len(columns)] * len(keys))
        fixed_weights = np.tile(_FIXED_FEATURE_WEIGHTS, len(keys))
        ngrams = hash_ngrams(words, *ngram_range)
        ngram_weights = np.repeat(_NGRAM_WEIGHT / np.sqrt(ngrams.lengths.clip(1)), ngrams.lengths)
        weights = fixed.with_values(fixed_weights).concat_rows(ngrams.with_values(ngram_weights))
        return fixed.concat_rows(ngrams), weights.values


def _hash_affixes(words: Ragged, size: int) -> np.ndarray:
    lengths = np.minimum(words.lengths, abs(size))
    starts = words.offsets[:-1] if size > 0 else words.offsets[1:] - lengths
    return hash_sequences(Ragged.from_lengths(words.values[concat_ranges(starts, lengths)], lengths))


def _hash_shapes(words: Ragged) -> np.ndarray:
    """Hash each word's shape: "McDonald's" has the shape AaAa'a, and "12.5" has 0.0."""
    indices, code_points = factorize(words.values)
    classes = np.array(list(map(_get_shape_class, code_points.tolist())), np.uint32)[indices]
    is_run_start = (classes != np.roll(classes, 1)) | (words.get_step_indices() == 0)
    return hash_sequences(words.with_values(classes).filter_values(is_run_start))


@cache
def _get_shape_class(code_point: int) -> int:
    category = unicodedata.category(character := chr(code_point))
    if category == "Lo":  # caseless letters are distinguished by script
        return 0x110000 + sum(unicodedata.name(character, "").replace("-", " ").partition(" ")[0].encode())
    return ord(_SHAPE_BY_CATEGORY.get(category, character))
