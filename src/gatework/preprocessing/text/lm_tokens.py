"""The tokens of a language model."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

UNKNOWN_ID, EOS_ID = 0, 1


def split_tokens(text: str, unit: str) -> Sequence[str]:
    text = unicodedata.normalize("NFC", text)
    return text.replace("\n", " <eos> ").split() if unit == "words" else text


class Vocabulary:
    """`tokens` is indexed by id: <unk>, the end-of-line token, and the others by descending frequency."""

    def __init__(self, tokens: Sequence[str], unit: str) -> None:
        self.tokens, self.unit = list(tokens), unit
        self._id_by_token = {token: token_id for token_id, token in enumerate(tokens)}

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> np.ndarray:
        get_id = self._id_by_token.get
        return np.array([get_id(token, UNKNOWN_ID) for token in tokens], np.int32)

    def encode_line(self, line: str) -> np.ndarray:
        """Return the ids of the line's tokens, followed by `EOS_ID`."""
        return self.encode(split_tokens(line.removesuffix("\n") + "\n", self.unit))
