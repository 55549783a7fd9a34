"""Selects windows: at random for training, and at given origins for inference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from .constraints import ForecastConstraints, describe_demand
from .level_shifts import group_origins_by_regime
from .series import Forecasts, Origins, PreparedSeries
from .windows import Batch, SeriesScaler, WindowSpec, WindowStore

# Memory limits. Training samples fewer windows than `_MAX_TRAINING_STEPS`.
_MAX_TRAINING_STEPS, _MAX_CHUNK_STEPS, _MAX_BATCH_SIZE = 1_000_000, 200_000, 1024
_MAX_TRAINING_SERIES = 5000
_LENGTH_EXPONENT = 0.25
_STD_PER_MAE = math.sqrt(math.pi / 2)  # for a normal distribution, as are the next two
_DECILE_SCORE = 1.2816
DECILE_PER_MAE = _DECILE_SCORE * _STD_PER_MAE
_MIN_SHORT_HISTORY, _MAX_SHORT_SERIES, _SHORT_FRACTION = 8, 300, 0.05


class TrainingWindowSampler:
    """Samples series almost uniformly, and their windows with a bias towards recent ones.

    Some windows have a truncated history, so that models learn to forecast a new series from its peers.
    """

    def __init__(self, panel: Sequence[PreparedSeries], spec: WindowSpec) -> None:
        panel = [series for series in panel if series.value_count > 1]
        panel = panel[:: len(panel) // _MAX_TRAINING_SERIES + 1]
        max_values = max(_MAX_TRAINING_STEPS // max(len(panel), 1), spec.context_length // 8)
        panel = [series.trim_start(len(series), max_values) for series in panel]
        stride = math.ceil(sum(len(series) + spec.horizon for series in panel) / (2 * _MAX_TRAINING_STEPS))
        panel = panel[:: max(stride, 1)]

        truncated = _truncate_series(panel, spec)
        scalers = [
            SeriesScaler.fit(series.adjusted, describe_demand(series, len(series), spec)[1] > 0)
            for series in (*panel, *truncated)
        ]
        self.store = WindowStore([*panel, *truncated], scalers, spec)
        self._short_origins = (self.store.starts[len(panel) :, None] + np.arange(2, spec.min_history)).ravel()
        origins = []
        for start, series in zip(self.store.starts, panel, strict=False):
            steps = np.flatnonzero(~np.isnan(series.adjusted))
            origins.append(start + steps[min(len(steps) // 2, max(spec.horizon, spec.window // 2)) :])
        self._counts = np.array([len(positions) for positions in origins])
        self._ends, self._origins = np.cumsum(self._counts), np.concatenate(origins)
        # A series far shorter than the median would be overfitted if it were sampled as often.
        weights = np.minimum(self._counts, np.median(self._counts)) ** _LENGTH_EXPONENT
        self._probabilities = weights / weights.sum()
        # A strong recency bias would overfit a small panel.
        self._recency_exponent = 1.25 + min(len(panel) / 100, 1)

    def sample_origins(
        self,
        rng: np.random.Generator,
        batch_count: int,
        batch_size: int,
        short_fraction: float = _SHORT_FRACTION,
    ) -> np.ndarray:
        """Return (batch_count, batch_size) positions in `store`."""
        indices = rng.choice(len(self._counts), (batch_count, batch_size), p=self._probabilities)
        ages = (rng.random(indices.shape) ** self._recency_exponent * self._counts[indices]).astype(int)
        origins = self._origins[self._ends[indices] - 1 - ages]
        if len(self._short_origins):
            count = int(short_fraction * batch_size)
            origins[:, :count] = rng.choice(self._short_origins, (batch_count, count))
        return origins


def _truncate_series(panel: Sequence[PreparedSeries], spec: WindowSpec) -> list[PreparedSeries]:
    """Return random slices that start with a value, and are one horizon longer than a short history."""
    length, rng, slices = spec.min_history + spec.horizon, np.random.default_rng(0), []
    count = min(sum(map(len, panel)) // length, _MAX_SHORT_SERIES) * (spec.min_history >= _MIN_SHORT_HISTORY)
    for index in rng.integers(len(panel), size=count):
        if len(steps := np.flatnonzero(~np.isnan(panel[index].adjusted[:-length]))):
            slices.append(panel[index].slice(start := rng.choice(steps), start + length))
    return slices


class InferenceWindows:
    """The input of `ForecastModel.predict`: one row for each of `origins`.

    Attributes:
        training_indices: Maps an index in `panel` to that series' index in training. New series are absent.
        regimes: In row order: a series index, the series with its level shifts adjusted, and its origins.
    """

    def __init__(
        self,
        panel: Sequence[PreparedSeries],
        origins: Origins,
        spec: WindowSpec,
        training_indices: Mapping[int, int] | None = None,
    ) -> None:
        self.panel, self.origins, self.spec, self.horizon = panel, origins, spec, spec.horizon
        self.training_indices = {i: i for i in origins} if training_indices is None else training_indices
        self.constraints = ForecastConstraints.from_series(panel, origins, spec)
        leads = np.arange(spec.horizon)
        self.effect = np.concatenate([panel[i].effect[origins[i][:, None] + leads] for i in origins])
        self.factor = np.concatenate([panel[i].factor[origins[i][:, None] + leads] for i in origins])
        self.regimes = [(i, *pair) for i in origins for pair in group_origins_by_regime(panel[i], origins[i])]
        self.batches: list[Batch] = []
        self._scalers: list[tuple[SeriesScaler, int]] = []
        for chunk in self._iter_chunks():
            contexts, positions, scalers = zip(*chunk, strict=True)
            store = WindowStore(contexts, scalers, spec)
            rows = np.concatenate(positions) + np.repeat(store.starts, list(map(len, positions)))
            self.batches += map(store.get_batch, np.split(rows, range(0, len(rows), _MAX_BATCH_SIZE)[1:]))
            self._scalers += zip(scalers, map(len, positions), strict=True)

    def iter_histories(self) -> Iterator[np.ndarray]:
        """Yield a copy of each row's adjusted values before its origin, with NaN where missing."""
        return (series.adjusted[:origin].copy() for _, series, origins in self.regimes for origin in origins)

    def make_forecasts(self, point: ArrayLike) -> Forecasts:
        """Apply the covariate effects to (rows, horizon) forecasts of adjusted values, and estimate `std`."""
        if np.shape(point) != self.effect.shape:
            raise ValueError(f"The forecasts have shape {np.shape(point)}; expected {self.effect.shape}.")
        return Forecasts(np.asarray(point, float) * self.factor + self.effect, self.baseline_std)

    def inverse_transform(self, point: np.ndarray, mae: np.ndarray) -> Forecasts:
        """Convert forecasts and their expected absolute errors from the batches' units to the series'.

        If `mae` has two horizons of columns, they are the distances to the 0.1 and the 0.9 quantile,
        divided by `DECILE_PER_MAE`.
        """
        center, scale = np.hstack([(batch.center, batch.scale) for batch in self.batches])
        point, std = (point * scale + center).astype(float), _STD_PER_MAE * (mae * scale)
        scalers, row_counts = zip(*self._scalers, strict=True)
        columns = [(scaler.floor is not None, scaler.shift, scaler.mean, scaler.std) for scaler in scalers]
        is_log, shift, mean, deviation = np.repeat(columns, row_counts, 0).T[..., None]
        point, std = point * deviation + mean, std * deviation
        slope = np.exp(np.minimum(point * is_log, 300))
        point, slope = np.where(is_log, slope - shift, point) * self.factor + self.effect, slope * self.factor
        if std.shape == point.shape:
            return Forecasts(point, slope * std)
        lower, upper = np.hsplit(std, 2)
        lower_log, upper_log = (
            -np.expm1(-_DECILE_SCORE * lower),
            np.expm1(np.minimum(_DECILE_SCORE * upper, 3)),
        )
        lower, upper = np.where(is_log, np.array([lower_log, upper_log]) / _DECILE_SCORE, [lower, upper])
        return Forecasts(point, slope * lower, slope * upper)

    @cached_property
    def baseline_std(self) -> np.ndarray:
        """The standard deviation that the best base forecast's recent errors imply."""
        lead = np.log(np.arange(1, self.horizon + 1)) / max(math.log(self.horizon), 1e-9)
        points, errors = [], []
        for batch in self.batches:
            near, far = batch.log_errors.min(2).astype(float).T[..., None]
            points.append(batch.anchors[np.arange(len(near)), batch.log_errors.sum(1).argmin(1)])
            errors.append(np.exp(near + (far - near) * lead))
        return self.inverse_transform(np.concatenate(points), np.concatenate(errors)).std

    def _iter_chunks(self) -> Iterator[list[tuple[PreparedSeries, np.ndarray, SeriesScaler]]]:
        """Yield each regime's context, origins in that context and scaler, in chunks of bounded size."""
        chunk, step_count, row, is_intermittent = [], 0, 0, self.constraints.is_intermittent[:, 0]
        for _, series, origins in self.regimes:
            history = series.slice(0, origins[-1])
            context = history.trim_start(origins[0], self.spec.context_length)
            steps = origins - (len(history) - len(context))
            chunk.append(
                (context, steps, SeriesScaler.fit(context.adjusted[: steps[0]], is_intermittent[row]))
            )
            row += len(origins)
            if (step_count := step_count + len(context) + self.horizon) > _MAX_CHUNK_STEPS:
                yield chunk
                chunk, step_count = [], 0
        if chunk:
            yield chunk
