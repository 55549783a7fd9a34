"""Converts between texts and token ids, at word or character level."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from gatework.preprocessing.ragged import Ragged

# UNKNOWN_ID is for characters that are not in the training data.
BOS_EOS_ID, UNKNOWN_ID = 0, 1
_SPECIAL_TOKENS = ["", "\ufffd"]
_MAX_WORD_TOKENS = 16_000
_ASCII_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--")
# Captions stay at word level for longer, because a decoder cannot copy spellings from an image.
_MAX_SINGLETON_RATE, _MAX_CAPTION_SINGLETON_RATE = 0.2, 0.6


def normalize_text(text: str) -> str:
    """Apply NFC normalisation, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).encode(errors="replace").decode().split())


def infer_units(texts: Iterable[str], is_caption: bool) -> str:
    """Choose words if the singleton rate, which estimates the out-of-vocabulary rate, is low."""
    counts = Counter(chain.from_iterable(text.split() for text in set(texts)))
    singleton_count = sum(count == 1 for count in counts.values())
    max_rate = _MAX_CAPTION_SINGLETON_RATE if is_caption else _MAX_SINGLETON_RATE
    return "words" if singleton_count < max_rate * counts.total() else "characters"


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """A token includes its leading space. An out-of-vocabulary word falls back to characters."""

    units: str
    tokens: list[str]

    @classmethod
    def fit(cls, texts: Sequence[str], units: str | None, is_caption: bool = False) -> Self:
        """Except in captions, singleton words are excluded, which trains the character fallback."""
        units = units or infer_units(texts, is_caption)
        tokens = sorted(set(" ".join(texts)))
        if units == "words":
            counts: Counter[str] = Counter()
            for word, count in Counter(chain.from_iterable(map(str.split, texts))).items():
                counts.update(dict.fromkeys(_split_punctuation(word), count))
            common = counts.most_common(_MAX_WORD_TOKENS)
            tokens += [word for word, count in common if (count > 1 or is_caption) and len(word) > 1]
        return cls(units, _SPECIAL_TOKENS + tokens)

    def extend(self, texts: Sequence[str], is_caption: bool = False) -> Self:
        """Append the tokens that only `texts` have. Existing tokens keep their ids."""
        tokens = self.fit(texts, self.units, is_caption).tokens
        return type(self)(self.units, list(dict.fromkeys(self.tokens + tokens)))

    def state_dict(self) -> dict[str, Any]:
        return {"units": self.units, "tokens": self.tokens}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(state["units"], state["tokens"])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, texts: Sequence[str]) -> Ragged:
        """Return each text's token ids, followed by `BOS_EOS_ID`."""
        split = [text.split() if self.units == "words" else text for text in texts]
        ids_by_unit = {unit: self._encode_unit(unit) for unit in set(chain.from_iterable(split))}
        rows = [[*chain.from_iterable(map(ids_by_unit.__getitem__, units)), BOS_EOS_ID] for units in split]
        return Ragged.from_lengths(np.fromiter(chain.from_iterable(rows), np.int64), list(map(len, rows)))

    def decode(self, token_ids: Iterable[int]) -> str:
        return normalize_text("".join(map(self.tokens.__getitem__, token_ids)))

    @cached_property
    def _id_by_token(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self.tokens)}

    def _encode_unit(self, unit: str) -> list[int]:
        tokens = _split_punctuation(unit) if self.units == "words" else [unit]
        return list(chain.from_iterable(map(self._encode_token, tokens)))

    def _encode_token(self, token: str) -> list[int]:
        variants = [token]
        if not all(map(self._id_by_token.__contains__, token)):  # out-of-vocabulary characters
            normalized = unicodedata.normalize("NFKC", token).translate(_ASCII_PUNCTUATION)
            variants += [normalized, normalized.lower(), normalized.upper()]
        for variant in variants:
            if variant in self._id_by_token:
                return [self._id_by_token[variant]]
        return [UNKNOWN_ID] if len(token) == 1 else [*chain.from_iterable(map(self._encode_token, token))]


def _split_punctuation(word: str) -> list[str]:
    """Split off leading and trailing punctuation marks. The first token has the leading space."""
    letter_indices = [index for index, char in enumerate(word) if unicodedata.category(char)[0] != "P"]
    start, end = (letter_indices[0], letter_indices[-1] + 1) if letter_indices else (0, len(word))
    first, *rest = chain(word[:start], [word[start:end]], word[end:])
    return [f" {first}", *rest]
