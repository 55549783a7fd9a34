"""Scaled input windows. B is the batch size, H the horizon and A the number of base forecasts."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from . import base_forecasts
from .base_forecasts import compute_ewma, fill_nan, shift_forward
from .series import PreparedSeries

TARGET_CHANNELS = 3  # the value, its seasonal difference, and a presence mask
INTERMITTENT_VOLATILITY = -3.0  # marks a series whose forecast is a mean; other values are above -2.5
_MAX_GROUP_STEPS = 4000
_MAX_INPUT = 20.0  # scaled inputs are clipped, so that one spike cannot dominate a window


class WindowSpec(NamedTuple):
    """The sizes of a model's input and output. The window is read in patches of `patch_size` steps."""

    horizon: int
    window: int
    patch_size: int
    seasons: tuple[int, ...]
    past_feature_count: int
    future_feature_count: int
    min_history: int = 0  # a series with fewer values is short; 0 disables decisions by series (format 1)
    bounds: tuple[float | None, float | None] = (None, None)
    max_count_mean: float = 3.0  # integers with zeros and a lower mean are intermittent; 0 disables this

    @property
    def patch_count(self) -> int:
        return -(-self.window // self.patch_size)

    @property
    def patch_width(self) -> int:
        return self.patch_size * (TARGET_CHANNELS + self.past_feature_count)

    @property
    def context_length(self) -> int:
        """The number of values before an origin that can affect a forecast."""
        return 24 * max(self.window, self.horizon, *self.seasons, 200)


class Batch(NamedTuple):
    """Float32 arrays or tensors, named as the ONNX inputs. Values are (x - `center`) / `scale`."""

    history: Any  # (B, patch_count, patch_width)
    known: Any  # (B, H, future_feature_count)
    anchors: Any  # (B, A, H) the base forecasts
    log_errors: Any  # (B, 2, A) of each base forecast, at leads 1 and H
    slopes: Any  # (B, SLOPE_COUNT)
    volatility: Any  # (B, 1) `scale` relative to the values; 0 without a log transform
    center: Any  # (B, 1)
    scale: Any  # (B, 1)


class SeriesScaler(NamedTuple):
    """Standardizes a series, after a log transform unless it has negative values or is mostly 0."""

    floor: float | None  # the minimum argument of the logarithm; None without a log transform
    shift: float
    mean: float
    std: float
    is_intermittent: bool = False

    @classmethod
    def fit(cls, history: np.ndarray, is_intermittent: bool = False) -> Self:
        if not len(values := history[~np.isnan(history)]):
            return cls(None, 0.0, 0.0, 1.0)
        ordered = np.sort(values)
        minimum, median = (
            float(ordered[0]),
            float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2,
        )
        floor, shift = None, 0.0
        if minimum >= 0 and median > 0 and not is_intermittent:
            shift = 0.0 if minimum > 0.02 * median else 0.1 * median
            floor, values = (minimum + shift) / 4, np.log(values + shift)
        # Rounding gives a constant series a standard deviation near 1e-16.
        mean, std = float(np.add.reduce(values)) / len(values), 1.0 if floor else abs(float(values[0])) or 1.0
        if ordered[-1] > minimum:
            std = (float(np.add.reduce(np.square(values - mean))) / len(values)) ** 0.5
        return cls(floor, shift, mean, std, is_intermittent)

    def transform(self, values: np.ndarray) -> np.ndarray:
        if self.floor is not None:
            values = np.log(np.maximum(values + self.shift, self.floor))
        return np.minimum(np.maximum((values - self.mean) / self.std, -1e9), 1e9)


class WindowStore:
    """Gathers windows on demand. A position indexes the concatenated, padded series."""

    def __init__(
        self, panel: Sequence[PreparedSeries], scalers: Sequence[SeriesScaler], spec: WindowSpec
    ) -> None:
        self.spec = spec
        sizes = np.array([len(series) + spec.horizon + 1 for series in panel])
        self.starts = np.cumsum(sizes) - sizes + 1
        tables: list[np.ndarray] = []
        # Series of equal length are processed together. Each has one padding row before it and H after.
        for size in np.unique(sizes):
            equal = np.flatnonzero(sizes == size)
            for indices in np.array_split(equal, min(len(equal), len(equal) * size // _MAX_GROUP_STEPS + 1)):
                blocks = _build_tables([panel[i] for i in indices], [scalers[i] for i in indices], spec)
                tables = tables or [np.zeros((sizes.sum(), block.shape[2]), np.float32) for block in blocks]
                for table, block in zip(tables, blocks, strict=True):
                    table[self.starts[indices] + np.arange(len(block))[:, None]] = block
        self._steps, self._known, self._profiles, self._state = tables
        self._start_by_position = np.repeat(self.starts, sizes)

        self._lags, self._leads = np.arange(-spec.patch_count * spec.patch_size, 0), np.arange(spec.horizon)
        self._lags[: -spec.window] = -len(self._steps)
        profiles = base_forecasts.build_seasonal_profiles(spec.seasons)
        self._periods, radii = np.array([(p.period, p.smoothing_radius) for p in profiles]).T[..., None]
        self._profile_indices = np.array(base_forecasts.get_profile_indices(spec.seasons))
        self._phase_offsets = ((self._leads + radii) % self._periods - self._periods) * len(profiles)
        self._phase_offsets += np.arange(len(profiles))[:, None]

    def get_batch(self, origins: np.ndarray) -> Batch:
        """Return the windows that end just before the positions `origins`."""
        base_count, starts = len(self._profile_indices), self._start_by_position[origins, None]
        center, scale, input_scale, volatility, levels, log_errors, slopes = np.split(
            self._state[origins - 1], [1, 2, 3, 4, 4 + base_count, 4 + 3 * base_count], 1
        )
        # The padding row before each series replaces every step before its start.
        history = self._steps.take(np.maximum(origins[:, None] + self._lags, starts - 1), 0)
        history[..., 0] = (history[..., 0] - center) * history[..., 2] / input_scale
        history[..., 1] = history[..., 1] / scale * 0.5
        history = history.clip(-_MAX_INPUT, _MAX_INPUT, out=history)
        history = history.reshape(len(origins), self.spec.patch_count, -1)

        phases = origins[:, None, None] * len(self._periods) + self._phase_offsets
        anchors = self._profiles.take(phases, mode="clip").take(self._profile_indices, 1)
        anchors += (levels - center)[..., None]
        # Before one complete cycle, a seasonal base forecast is the last value.
        is_complete = (origins[:, None] - starts >= self._periods.T)[:, self._profile_indices]
        anchors *= (is_complete / scale)[..., None]
        known = self._known.take(origins[:, None] + self._leads, 0)
        log_errors = log_errors.reshape(-1, 2, base_count)
        return Batch(history, known, anchors, log_errors, slopes, volatility, center, scale)

    def get_targets(
        self, origins: np.ndarray, batch: Batch, steps: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled (B, H) values after each window at `steps`, and their presence mask."""
        future = self._steps.take(origins[:, None] + self._leads[steps], 0)
        return (future[..., 0] - batch.center) / batch.scale, future[..., 2]


def _build_tables(
    panel: Sequence[PreparedSeries], scalers: Sequence[SeriesScaler], spec: WindowSpec
) -> list[np.ndarray]:
    """Return the (steps, series, width) rows of each `WindowStore` table, for series of equal length."""
    values = np.stack([scaler.transform(s.adjusted) for s, scaler in zip(panel, scalers, strict=True)], 1)
    span = max(spec.window, 16)
    base = base_forecasts.compute_base_forecasts(values, spec.seasons, spec.horizon, span // 2)
    last_value = base.levels[..., 0]
    differences = values - shift_forward(values, spec.seasons[0] if spec.seasons else 1)
    past_features = np.stack([series.past_features for series in panel], 1)
    steps = np.nan_to_num(np.dstack([values, differences, ~np.isnan(values), past_features]))
    known = np.stack([series.future_features[: len(values) + spec.horizon] for series in panel], 1)

    # A base forecast with no error history gets twice the naive forecast's error.
    naive_mae = fill_nan(compute_ewma(np.abs(values - shift_forward(last_value, 1)), 0.0))[..., None, None]
    naive = base.errors[..., :1]
    naive = np.where(np.isnan(naive), naive_mae * np.array([[1], [spec.horizon**0.5]]), naive)
    errors = np.where(np.isnan(base.errors), 2 * naive, base.errors)
    errors[..., :1] = naive
    errors += 0.02 * naive_mae + 1e-5
    scale = errors.min(3).mean(2)
    input_scale = 2 * fill_nan(compute_ewma(np.abs(values - base.levels[..., 2]), 1 / span)) + scale
    log_errors = np.log(errors.reshape(*values.shape, -1) / scale[..., None])
    slopes = np.clip(base.slopes / scale[..., None], -_MAX_INPUT, _MAX_INPUT)
    # It distinguishes steady growth from a volatile rise, which must not be extrapolated.
    is_log, std, is_intermittent = np.array(
        [(s.floor is not None, s.std, s.is_intermittent) for s in scalers]
    ).T
    volatility = np.where(
        is_intermittent, INTERMITTENT_VOLATILITY, is_log * np.clip(np.log(scale * std) + 3, -5, 3) / 2
    )
    state = np.dstack([last_value, scale, input_scale, volatility, base.levels, log_errors, slopes])
    return [steps, known, base.profiles, state]
