"""Sequences of unequal length, concatenated in one array, and their batching."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Ragged:
    """Sequence i is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: Sequence[int] | np.ndarray) -> Self:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def get_row_ids(self) -> np.ndarray:
        """Return the sequence index of each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def get_step_indices(self) -> np.ndarray:
        """Return the position of each value within its sequence."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def get_flat_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices in `values` of the sequences `rows`."""
        return concat_ranges(self.offsets[rows], self.lengths[rows])

    def take(self, rows: np.ndarray) -> Self:
        return self.from_lengths(self.values[self.get_flat_indices(rows)], self.lengths[rows])

    def with_values(self, values: np.ndarray) -> Self:
        return type(self)(values, self.offsets)

    def filter_values(self, mask: np.ndarray) -> Self:
        """Return the same sequences with only the values where `mask` is true."""
        indices = np.flatnonzero(mask)
        return type(self)(self.values[indices], np.searchsorted(indices, self.offsets))

    def concat_rows(self, other: "Ragged") -> Self:
        """Append each sequence of `other` to the sequence with the same index."""
        values = np.empty(len(self.values) + len(other.values), self.values.dtype)
        offsets = self.offsets + other.offsets
        values[concat_ranges(offsets[:-1], self.lengths)] = self.values
        values[concat_ranges(offsets[:-1] + self.lengths, other.lengths)] = other.values
        return type(self)(values, offsets)

    def split_rows(self, max_length: int) -> Self:
        """Split sequences into consecutive chunks of at most `max_length` steps."""
        starts = np.flatnonzero(self.get_step_indices() % max_length == 0)
        return type(self)(self.values, np.append(starts, len(self.values)))

    def get_valid_mask(self) -> np.ndarray:
        """Return a (sequences, steps) mask that is False on the padding of `to_padded`."""
        return np.arange(max(self.lengths.max(initial=0), 1)) < self.lengths[:, None]

    def to_padded(self) -> np.ndarray:
        """Return a (sequences, steps, ...) array, right-padded with zeros."""
        mask = self.get_valid_mask()
        padded = np.zeros((*mask.shape, *self.values.shape[1:]), self.values.dtype)
        padded[mask] = self.values
        return padded


def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` for each pair."""
    indices = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    indices += np.arange(len(indices))
    return indices


def make_shuffled_batches(lengths: np.ndarray, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the row indices of shuffled, length-bucketed batches of about `batch_size` sequences."""
    # The noise varies the composition of the batches between epochs.
    order = np.argsort((lengths + 2) * rng.uniform(1, 1.5, len(lengths)), kind="stable")
    batches = np.array_split(order, -(-len(order) // batch_size))
    return [batches[index] for index in rng.permutation(len(batches))]


def make_sorted_batches(lengths: np.ndarray, max_steps: int) -> list[np.ndarray]:
    """Return row indices, longest first, in batches of one sequence or at most `max_steps` padded steps."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(max_steps // max(int(lengths[order[start]]), 1), 1)
        batches.append(order[start : start + size])
        start += size
    return batches
