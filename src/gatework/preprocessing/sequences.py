"""The inputs of a numeric sequence classifier: patches for its network, and features for its linear model."""

from typing import Any, NamedTuple, Self

import numpy as np

from gatework.errors import DataError
from gatework.preprocessing.ragged import Ragged, concat_ranges

STEP_CONTEXT = 2  # the steps on each side that the features of a step include
_SEGMENT_COUNT = 4
_MAX_Z_SCORE = 20


class Standardizer(NamedTuple):
    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        masked = np.ma.masked_invalid(values)
        mean, std = masked.mean(axis=0).filled(0), masked.std(axis=0).filled(0)
        return cls(mean, np.where(std > 1e-12 * np.abs(mean), std, np.inf))

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return clipped z-scores, with zero for a missing value and for a constant channel."""
        z_scores = np.nan_to_num((values - self.mean) / self.std)
        return z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE).astype(np.float32)


def concatenate_sequences(items: list[Any]) -> Ragged:
    arrays = []
    for index, item in enumerate(items):
        try:
            array = np.asarray(item, np.float64)
        except (TypeError, ValueError):
            array = np.empty(0)
        if array.ndim not in (1, 2) or not array.size or np.isinf(array).any():
            raise DataError(
                f"Input {index} is {str(item)[:60]!r}. The inputs must all be texts, or all be arrays of "
                "finite numbers or NaN, of shape (steps,) or (steps, channels), with at least one step."
            )
        arrays.append(array.reshape(len(array), -1))
        if arrays[-1].shape[1] != arrays[0].shape[1]:
            raise DataError(
                f"Sequence {index} has {arrays[-1].shape[1]} channels, but the first has "
                f"{arrays[0].shape[1]}. Each must have the shape (steps, channels)."
            )
    return Ragged.from_lengths(np.concatenate(arrays), list(map(len, arrays)))


def drop_trailing_steps(sequences: list[np.ndarray]) -> Ragged:
    """Concatenate (steps, channels) arrays without trailing all-NaN steps. Each keeps its first step."""
    lengths = [np.flatnonzero(~np.isnan(x).all(axis=1)).max(initial=0) + 1 for x in sequences]
    return Ragged.from_lengths(
        np.concatenate([x[:n] for x, n in zip(sequences, lengths, strict=True)]), lengths
    )


def standardize_channels(sequences: Ragged, scaler: Standardizer) -> Ragged:
    if (actual := sequences.values.shape[1]) != (expected := len(scaler.mean)):
        raise DataError(
            f"These sequences have {actual} channels, but the model was trained on {expected}. "
            "Each must have the shape (steps, channels)."
        )
    return sequences.with_values(scaler.transform(sequences.values))


def build_patches(scaled: Ragged, difference_scaler: Standardizer, stride: int) -> Ragged:
    """Return zero-padded patches of `stride` steps, with each channel and its first difference."""
    values = np.hstack([scaled.values, difference_scaler.transform(compute_differences(scaled))])
    patches = Ragged.from_lengths(np.empty(0), -(-scaled.lengths // stride))
    padded = np.zeros((patches.offsets[-1] * stride, values.shape[1]), np.float32)
    padded[concat_ranges(patches.offsets[:-1] * stride, scaled.lengths)] = values
    return patches.with_values(padded.reshape(-1, stride * values.shape[1]))


def compute_differences(sequences: Ragged) -> np.ndarray:
    differences = np.diff(sequences.values, axis=0, prepend=sequences.values[:1])
    differences[sequences.offsets[:-1]] = 0
    return differences


def compute_linear_features(sequences: Ragged, per_step: bool, look_ahead: bool) -> np.ndarray:
    return (
        _compute_step_features(sequences, look_ahead) if per_step else _compute_sequence_features(sequences)
    )


def _compute_sequence_features(sequences: Ragged) -> np.ndarray:
    """Per sequence: the length, and each channel's first, last, sum, min, max, std and segment means."""
    values, starts, lengths = sequences.values.astype(np.float64), sequences.offsets[:-1], sequences.lengths
    cumsum = np.concatenate([np.zeros_like(values[:1]), values.cumsum(axis=0)])
    sums = cumsum[starts + lengths] - cumsum[starts]
    deviations = values - np.repeat(sums / lengths[:, None], lengths, axis=0)
    features = [values[starts], values[starts + lengths - 1], sums, lengths[:, None]]
    features += [np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)]
    features.append(np.sqrt(np.add.reduceat(np.square(deviations), starts) / lengths[:, None]))
    for segment in range(_SEGMENT_COUNT):
        first, end = lengths * segment // _SEGMENT_COUNT, -(-lengths * (segment + 1) // _SEGMENT_COUNT)
        features.append((cumsum[starts + end] - cumsum[starts + first]) / (end - first)[:, None])
    return np.concatenate(features, axis=1)


def _compute_step_features(sequences: Ragged, look_ahead: bool) -> np.ndarray:
    """A row per step: its channels, those of two steps before and, with `look_ahead`, of two after."""
    first = np.repeat(sequences.offsets[:-1], sequences.lengths)
    last = np.repeat(sequences.offsets[1:], sequences.lengths) - 1
    indices = np.arange(len(first))[:, None] + np.arange(-STEP_CONTEXT, 1 + STEP_CONTEXT * look_ahead)
    windows = sequences.values[indices.clip(first[:, None], last[:, None])]
    return windows.reshape(len(first), -1).astype(np.float64)
