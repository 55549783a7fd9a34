"""A vectorized word tokenizer that uses only Unicode character properties.

Saved runs hold the hashes of words, so neither the splitting nor the hash may change.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from gatework.preprocessing.hash_table import factorize
from gatework.preprocessing.ragged import Ragged, concat_ranges

# A longer run of letters is split: it is a clause in a script without spaces, or not a word.
MAX_WORD_LENGTH = 30
_SPACE, _LETTER, _HIRAGANA, _KATAKANA, _IDEOGRAPH, _SYMBOL, _MARK, _INVISIBLE = range(8)
_SCRIPTS = {"HIRAGANA": _HIRAGANA, "KATAKANA": _KATAKANA, "CJK": _IDEOGRAPH}


@dataclass(frozen=True, eq=False)
class TokenizedTexts:
    tokens: Ragged  # for each text, indices into `words`
    words: Ragged  # the code points of each distinct word
    keys: np.ndarray  # the hash of each distinct word

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def lengths(self) -> np.ndarray:
        return self.tokens.lengths

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, tokens=self.tokens.take(rows))

    def get_word(self, index: int) -> str:
        return unicodedata.normalize("NFC", "".join(map(chr, self.words[index])))

    def count_words(self) -> np.ndarray:
        return np.bincount(self.tokens.values, minlength=len(self.words))


def normalize_casefold(text: str) -> str:
    """Remove differences of case, width and Unicode composition."""
    return unicodedata.normalize("NFKC", text).casefold()


def to_code_points(texts: Sequence[str]) -> Ragged:
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    return Ragged.from_lengths(code_points, np.fromiter(map(len, texts), np.int64, len(texts)))


def hash_sequences(sequences: Ragged) -> np.ndarray:
    """Return a 64-bit hash of each sequence of integers."""
    terms = sequences.get_step_indices().view(np.uint64)
    terms <<= np.uint64(32)
    terms += sequences.values.astype(np.uint64)
    totals = np.zeros(len(terms) + 1, np.uint64)
    np.cumsum(mix_hash(terms), out=totals[1:])
    return np.diff(totals[sequences.offsets])


def hash_words(words: Iterable[str]) -> np.ndarray:
    return hash_sequences(to_code_points(list(words)))


def mix_hash(keys: np.ndarray, salt: int = 1) -> np.ndarray:
    """Apply the SplitMix64 finalizer to 64-bit keys."""
    keys = keys + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(multiplier)
    return keys ^ (keys >> np.uint64(31))


def tokenize_texts(texts: Sequence[str]) -> TokenizedTexts:
    characters = to_code_points([normalize_casefold(text).replace("’", "'") for text in texts])
    positions = _find_word_positions(characters)
    occurrences = positions.with_values(characters.values[positions.values])
    tokens, keys = factorize(hash_sequences(occurrences))
    representatives = np.empty(len(keys), np.int64)
    representatives[tokens] = np.arange(len(tokens))
    offsets = np.searchsorted(positions.values[positions.offsets[:-1]], characters.offsets)
    return TokenizedTexts(Ragged(tokens, offsets), occurrences.take(representatives), keys)


def find_word_spans(texts: Sequence[str]) -> Ragged:
    """Return the start and end character of each token of `tokenize_texts`, for texts in NFKC form."""
    characters = to_code_points(texts)
    indices, code_points = factorize(characters.values)
    # Case folding can expand a character.
    folds = [chr(code_point).casefold().replace("’", "'") for code_point in code_points.tolist()]
    folded = to_code_points(folds).take(indices)
    sources = np.repeat(characters.get_step_indices(), folded.lengths)
    text_offsets = folded.offsets[characters.offsets]
    positions = _find_word_positions(Ragged(folded.values, text_offsets))
    first, last = positions.values[positions.offsets[:-1]], positions.values[positions.offsets[1:] - 1]
    return Ragged(np.stack([sources[first], sources[last] + 1], 1), np.searchsorted(first, text_offsets))


def split_words_verbatim(text: str) -> list[str]:
    """Split one text into words, without normalization or case folding."""
    characters = to_code_points([text.replace("’", "'")])
    classes = _classify_characters(characters.values)
    starts, lengths = _find_word_bounds(characters, np.where(classes == _INVISIBLE, _MARK, classes))
    return [text[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def _find_word_positions(characters: Ragged) -> Ragged:
    """Return, for each word of case-folded texts, the indices of its visible characters."""
    classes = _classify_characters(characters.values)
    if (is_visible := classes != _INVISIBLE).all():
        starts, lengths = _find_word_bounds(characters, classes)
        indices = concat_ranges(starts, lengths)
    else:
        starts, lengths = _find_word_bounds(characters.filter_values(is_visible), classes[is_visible])
        indices = np.flatnonzero(is_visible)[concat_ranges(starts, lengths)]
    words = Ragged.from_lengths(indices, lengths)
    return words.split_rows(MAX_WORD_LENGTH) if lengths.max(initial=0) > MAX_WORD_LENGTH else words


def _find_word_bounds(characters: Ragged, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return starts and lengths. A word is an ideograph, or a run of one script or of one symbol."""
    code_points = characters.values
    is_start = np.zeros(len(code_points) + 1, bool)
    is_start[characters.offsets] = True
    is_mark = (classes == _MARK) & ~is_start[:-1]
    if is_mark.any():  # a combining mark inherits the class of its base character
        bases = np.maximum.accumulate(np.where(is_mark, 0, np.arange(len(code_points))))
        classes, code_points = classes[bases], code_points[bases]
    quotes = np.flatnonzero((code_points == ord("'")) & ~is_start[:-1] & ~is_start[1:])
    classes[quotes[(classes[quotes - 1] == _LETTER) & (classes[quotes + 1] == _LETTER)]] = _LETTER
    is_separate = (classes[1:] == _SYMBOL) & (code_points[1:] != code_points[:-1])
    is_separate |= classes[1:] == _IDEOGRAPH
    is_start[1:-1] |= ((classes[1:] != classes[:-1]) | is_separate) & ~is_mark[1:]
    boundaries = np.flatnonzero(is_start)
    is_word = classes[boundaries[:-1]] != _SPACE
    return boundaries[:-1][is_word], np.diff(boundaries)[is_word]


def _classify_characters(code_points: np.ndarray) -> np.ndarray:
    table = np.zeros(int(code_points.max(initial=0)) + 1, np.uint8)
    table[code_points] = 1
    present = np.flatnonzero(table)
    table[present] = list(map(_classify_character, present.tolist()))
    return table[code_points]


@cache
def _classify_character(code_point: int) -> int:
    category, name = unicodedata.category(chr(code_point)), unicodedata.name(chr(code_point), "")
    if category[0] == "Z" or category == "Cc" or name == "ZERO WIDTH SPACE":
        return _SPACE
    if category in ("Cf", "Cs") or name.startswith("VARIATION SELECTOR"):
        return _INVISIBLE
    if category[0] in "LN":
        return _SCRIPTS.get(name.replace("-", " ").partition(" ")[0], _LETTER)
    return _MARK if category[0] == "M" else _SYMBOL
