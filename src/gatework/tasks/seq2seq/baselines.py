"""The baselines: the target of the nearest training source, and the most frequent target."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from rapidfuzz.distance import Indel
from rapidfuzz.process import cdist

from gatework.preprocessing.text.tokenization import normalize_casefold
from gatework.tasks.seq2seq.sources import SourceValues

NEAREST_NEIGHBOUR, MOST_FREQUENT = "nearest neighbour", "most frequent target"
_MAX_STORED_SOURCES, _MAX_DISTANCES_PER_CHUNK = 200_000, 1 << 24
_MAX_COMPARED_CHARACTERS, _THUMBNAIL_SIZE = 256, 16


@dataclass(frozen=True, eq=False)
class Baselines:
    """`keys` are the training sources as case-folded texts, thumbnails or vectors, each with one target."""

    keys: SourceValues
    targets: list[str]
    most_frequent: str

    @classmethod
    def fit(cls, values: SourceValues, references: Sequence[Sequence[str]]) -> Self:
        counts = Counter(chain.from_iterable(references))
        word_counts = Counter(chain.from_iterable(map(str.split, counts)))
        max_count = max(counts.values())
        # Ties are broken by mean word frequency.
        most_frequent = max(
            (text for text, count in counts.items() if count == max_count),
            key=lambda text: sum(map(word_counts.__getitem__, set(text.split()))) / len(text.split()),
        )
        stride = -(-len(values) // _MAX_STORED_SOURCES)
        targets = [max(texts, key=counts.__getitem__) for texts in references[::stride]]
        return cls(_extract_keys(values[::stride]), targets, most_frequent)

    def extend(self, other: Self) -> Self:
        """Add the sources that only `other` has, and take its most frequent target if it is larger."""
        identify: Any = str if isinstance(self.keys, list) else np.ndarray.tobytes
        known = set(map(identify, self.keys))
        rows = [row for row, key in enumerate(other.keys) if identify(key) not in known]
        keys = [*self.keys, *(other.keys[row] for row in rows)]
        targets = self.targets + [other.targets[row] for row in rows]
        most_frequent = max(self, other, key=lambda baselines: len(baselines.targets)).most_frequent
        return type(self)(keys if isinstance(self.keys, list) else np.stack(keys), targets, most_frequent)

    def predict(self, values: SourceValues) -> dict[str, list[str]]:
        queries, chunk_size = _extract_keys(values), max(_MAX_DISTANCES_PER_CHUNK // len(self.keys), 1)
        if isinstance(queries, list):
            compare = partial(cdist, scorer=Indel.normalized_distance, workers=torch.get_num_threads())
            starts = range(0, len(queries), chunk_size)
            distances = (compare(queries[start : start + chunk_size], self.keys) for start in starts)
        else:
            keys, rows = (torch.tensor(array, dtype=torch.float32) for array in (self.keys, queries))
            # Pixels have a common scale. Features are standardised.
            scale = 1 if queries.dtype == np.uint8 else keys.std(0, correction=0).clamp(min=1e-12)
            keys, rows = ((tensor - keys.mean(0)) / scale for tensor in (keys, rows))
            rows[:, (keys == 0).all(0)] = 0
            distances = (torch.cdist(chunk, keys).numpy() for chunk in rows.split(chunk_size))
        nearest_targets = [self.targets[index] for chunk in distances for index in chunk.argmin(1)]
        return {NEAREST_NEIGHBOUR: nearest_targets, MOST_FREQUENT: [self.most_frequent] * len(values)}

    def get_weights(self) -> dict[str, np.ndarray]:
        keys = {"texts": _pack_texts(self.keys)} if isinstance(self.keys, list) else {"vectors": self.keys}
        return keys | {"answers": _pack_texts([*self.targets, self.most_frequent])}

    @classmethod
    def from_weights(cls, weights: Mapping[str, np.ndarray]) -> Self:
        *targets, most_frequent = _unpack_texts(weights["answers"])
        keys = _unpack_texts(weights["texts"]) if "texts" in weights else weights["vectors"]
        return cls(keys, targets, most_frequent)


def _extract_keys(values: SourceValues) -> SourceValues:
    if isinstance(values, list):
        return [normalize_casefold(text)[:_MAX_COMPARED_CHARACTERS] for text in values]
    if values.dtype != np.uint8:
        return values[:, 0]
    block_size = values.shape[1] // _THUMBNAIL_SIZE
    blocks = values.reshape(len(values), _THUMBNAIL_SIZE, block_size, _THUMBNAIL_SIZE, block_size, 3)
    return blocks.mean((2, 4), np.float32).astype(np.uint8).reshape(len(values), -1)


def _pack_texts(texts: list[str]) -> np.ndarray:
    return np.frombuffer("\n".join(texts).encode(), np.uint8)


def _unpack_texts(packed: np.ndarray) -> list[str]:
    return packed.tobytes().decode().split("\n")
