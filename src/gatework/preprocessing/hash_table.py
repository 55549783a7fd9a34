"""Vectorized hash tables of 64-bit keys."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gatework.preprocessing.ragged import Ragged

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_FACTORIZE_BITS = 22  # a larger table misses the cache more often than it avoids a collision


def factorize(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each integer's index among the distinct ones, and those in order of first occurrence."""
    positions = np.arange(len(keys))
    first_positions, pending, hashes = None, positions, keys.astype(np.uint64)
    # Each round resolves the first key of every slot, and rehashes the keys that collided with it.
    while first_positions is None or len(pending):
        bit_count = min(len(pending).bit_length() + 1, _MAX_FACTORIZE_BITS)
        hashes *= HASH_MULTIPLIER
        slots, table = _get_slots(hashes, bit_count), np.full(1 << bit_count, len(keys))
        np.minimum.at(table, slots, pending)
        if first_positions is None:
            first_positions = table[slots]
            collisions = np.flatnonzero(keys[first_positions] != keys)
        else:
            first_positions[pending] = table[slots]
            collisions = np.flatnonzero(keys[table[slots]] != keys[pending])
        pending, hashes = pending[collisions], hashes[collisions]
    distinct = np.flatnonzero(first_positions == positions)
    positions[distinct] = np.arange(len(distinct))
    return positions[first_positions], keys[distinct]


@dataclass(frozen=True, eq=False)
class HashVocabulary:
    """The hashes of the features that have a row in a weight table, by descending frequency."""

    keys: np.ndarray

    @classmethod
    def fit(cls, keys: np.ndarray, counts: np.ndarray | None, min_count: int, max_size: int) -> Self:
        """Keep the `max_size` most frequent `keys` that reach `min_count`. `counts` weights each entry."""
        codes, unique_keys = factorize(keys)
        totals = np.bincount(codes, counts, len(unique_keys))
        frequent = np.flatnonzero(totals >= min_count)
        # Ties are broken by hash, so that words outside the training rows cannot affect the order.
        return cls(unique_keys[frequent[np.lexsort((unique_keys[frequent], -totals[frequent]))[:max_size]]])

    @classmethod
    def from_hex(cls, keys: Iterable[str]) -> Self:
        return cls(np.frombuffer(bytes.fromhex("".join(keys)), ">u8").astype(np.uint64))

    def to_hex(self) -> list[str]:
        """Many JSON parsers round large integers."""
        return [f"{key:016x}" for key in self.keys.tolist()]

    def __len__(self) -> int:
        return len(self.keys)

    def get_indices(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each key, or -1 for an unknown key."""
        if not len(self):
            return np.full(len(keys), -1)
        table, slots = self._table, self._get_home_slots(keys)
        indices = table[slots].astype(np.int64)
        pending = np.flatnonzero((indices >= 0) & (self.keys[indices] != keys))
        slots = slots[pending]
        while len(pending):
            slots = (slots + 1) & (len(table) - 1)
            indices[pending] = found = table[slots]
            is_collision = (found >= 0) & (self.keys[found] != keys[pending])
            pending, slots = pending[is_collision], slots[is_collision]
        return indices

    def encode_bags(self, features: Ragged) -> Ragged:
        """Replace each known feature with its index, and drop the others."""
        indices = self.get_indices(features.values)
        return features.with_values(indices).filter_values(indices >= 0)

    @property
    def _bit_count(self) -> int:
        return len(self).bit_length() + 2

    def _get_home_slots(self, keys: np.ndarray) -> np.ndarray:
        return _get_slots(keys.astype(np.uint64, copy=False) * HASH_MULTIPLIER, self._bit_count)

    @cached_property
    def _table(self) -> np.ndarray:
        """Each slot's index into `keys`, or -1, with linear probing and a load factor below 1/4."""
        table = np.full(1 << self._bit_count, -1, np.int32)
        pending, slots = np.arange(len(self)), self._get_home_slots(self.keys)
        while len(pending):
            is_free = table[slots] < 0
            table[slots[is_free]] = pending[is_free]
            is_collision = table[slots] != pending
            pending, slots = pending[is_collision], (slots[is_collision] + 1) & (len(table) - 1)
        return table


def _get_slots(hashes: np.ndarray, bit_count: int) -> np.ndarray:
    return (hashes >> np.uint64(64 - bit_count)).view(np.int64)
