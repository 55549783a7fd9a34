"""Window sizes, network sizes and training lengths. They depend on the data, never on the clock."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gatework.preprocessing.timeseries.series import PreparedSeries
from gatework.preprocessing.timeseries.windows import WindowSpec
from gatework.tasks.forecasting.models.base import DatasetProfile
from gatework.tasks.forecasting.network import Architecture
from gatework.tasks.forecasting.splits import get_median_length

MAX_SEASONS = 3
_MIN_HISTORY = 30
_TARGET_PATCH_COUNT, _MAX_SEASON_IN_WINDOW, _MAX_SEED_COUNT = 16, 200, 3
AMPLE_VALUE_COUNT, _MEDIUM_VALUE_COUNT, _LARGE_VALUE_COUNT = 20_000, 50_000, 200_000
_MIN_STEP_COUNT, _TRAINED_LEAD_COUNT = 100, 12


class NetworkTrainingConfig(NamedTuple):
    architecture: Architecture
    step_count: int
    batch_size: int
    learning_rate: float
    lead_stride: int = 1  # a training step scores every n-th step of the horizon

    def estimate_seconds(self, spec: WindowSpec) -> float:
        _, hidden, layer_count, bidirectional, *_ = self.architecture
        weight_count = 4 * hidden * (spec.patch_width + (2 * layer_count - 1) * hidden) * (1 + bidirectional)
        window_seconds = 6 * weight_count * spec.patch_count / 2e11 + spec.horizon * 1e-7
        return self.step_count * (1.5e-3 + self.batch_size * window_seconds)


def infer_window_spec(
    panel: Sequence[PreparedSeries], horizon: int, profile: DatasetProfile, window: int | None
) -> WindowSpec:
    length, seasons = get_median_length(list(map(len, panel))), profile.seasons[:MAX_SEASONS]
    short_seasons = [season for season in seasons if season <= _MAX_SEASON_IN_WINDOW]
    if window is None:
        sizes = [int(2.5 * horizon), 32, min(length // 8, 128), *(2 * season for season in short_seasons)]
        sizes += [min(length // 16, 14 * season) for season in short_seasons[:1]]
        window = max(min(max(sizes), 2048, 2 * length // 3), 4)
    minimum = math.ceil(window / _TARGET_PATCH_COUNT)
    # A patch size that divides the season keeps each input of the cell at one phase.
    divisors = [
        size for size in range(minimum, 2 * minimum + 1) if short_seasons and short_seasons[0] % size == 0
    ]
    feature_counts = panel[0].past_features.shape[1], panel[0].future_features.shape[1]
    min_history = max(min(length // 3, max(_MIN_HISTORY, 2 * min(short_seasons, default=0))), 1)
    patch_size = min(divisors, default=minimum)
    return WindowSpec(horizon, window, patch_size, seasons, *feature_counts, min_history, profile.bounds)


def infer_training_config(
    kind: str, value_count: int, series_count: int, config: Any
) -> NetworkTrainingConfig:
    """`config` is the `ForecasterConfig`, whose explicit values take precedence."""
    hidden = 96 if value_count >= _LARGE_VALUE_COUNT else 64 if value_count >= _MEDIUM_VALUE_COUNT else 32
    # Ample data is underfitted in the steps that it gets, so dropout only slows its training.
    is_ample = value_count >= AMPLE_VALUE_COUNT
    dropout = 0.1 * (not is_ample) if config.dropout is None else config.dropout
    architecture = Architecture(kind, config.hidden or hidden, config.layers, config.bidirectional, dropout)
    # It grows as the square root of `value_count`, and as its fourth root for large datasets.
    steps = 2.25 * (value_count * min(value_count, _MEDIUM_VALUE_COUNT)) ** 0.25
    # A few long series are overfitted quickly.
    learning_rate = 3e-3 if series_count < 10 and value_count >= 2000 else 6e-3
    # A step on little data is mostly overhead, so it takes few steps at a higher rate.
    learning_rate *= 1 if is_ample else float(np.clip(2 * steps / _MIN_STEP_COUNT, 1, 2))
    # The errors at adjacent leads are correlated, so a sample of the leads gives nearly the same gradient.
    lead_stride = max(config.horizon // _TRAINED_LEAD_COUNT, 1) if is_ample else 1
    step_count, batch_size = int(np.clip(steps, _MIN_STEP_COUNT, 1750)), 128 if value_count >= 5000 else 64
    return NetworkTrainingConfig(architecture, step_count, batch_size, learning_rate, lead_stride)


def get_seed_count(architecture_count: int, value_count: int) -> int:
    """Return the networks per architecture in the ensemble. More data makes the seed matter less."""
    total = 2 if value_count >= _LARGE_VALUE_COUNT else 3 if value_count >= AMPLE_VALUE_COUNT else 6
    return min(math.ceil(total / max(architecture_count, 1)), _MAX_SEED_COUNT)
