"""The predictive distribution: a quantile function for each step, joined by a Gaussian copula."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np

BOUND_LEVELS = {"lo80": 0.1, "hi80": 0.9, "lo95": 0.025, "hi95": 0.975}
LEVELS = np.array([0.005, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.975, 0.995])
MEDIAN_INDEX = len(LEVELS) // 2
STATUSES = ("ok", "short_history", "intermittent", "discontinued", "fallback")
_AR_COEFFICIENT = 0.7
_TOTAL_PATH_COUNT, _MAX_CHUNK_VALUES, _MEAN_NODE_COUNT = 1000, 2_000_000, 41


def compute_normal_scores(levels: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.array([NormalDist().inv_cdf(level) for level in levels])


SCORES = compute_normal_scores(LEVELS)


def compute_component_correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (4, ...) correlation between zero-based leads under each component of the copula.

    The components are white noise, a constant offset, a random walk and an AR(1) process.
    """
    early, late = np.minimum(first, second) + 1, np.maximum(first, second) + 1
    return np.stack([early == late, early > 0, np.sqrt(early / late), _AR_COEFFICIENT ** (late - early)])


@dataclass(frozen=True)
class ForecastDistribution:
    """One row for each forecast origin.

    Attributes:
        point: (rows, horizon) the mean where `is_mean`, and otherwise the median.
        mean: (rows, horizon)
        knots: (levels, rows, horizon) the ascending quantiles at `LEVELS`, before they are clipped to
            `limits`. Other quantiles are linear in the normal score.
        limits: (rows, 2) the lower and the upper bound.
        dependence: (rows, 4) the weights of the copula's components. They sum to 1.
        is_mean: (rows,)
        status_codes: (rows,) indices into `STATUSES`.
    """

    point: np.ndarray
    mean: np.ndarray
    knots: np.ndarray
    limits: np.ndarray
    dependence: np.ndarray
    is_mean: np.ndarray
    status_codes: np.ndarray

    @property
    def status(self) -> np.ndarray:
        return np.array(STATUSES)[self.status_codes]

    def integrate_quantiles(self) -> np.ndarray:
        """Return the (rows, horizon) mean that the quantiles imply."""
        scores = compute_normal_scores((np.arange(_MEAN_NODE_COUNT) + 0.5) / _MEAN_NODE_COUNT)
        median = self._interpolate_score(0.0)
        return median + sum(self._interpolate_score(score) - median for score in scores) / len(scores)

    def get_quantiles(self, levels: Sequence[float]) -> np.ndarray:
        """Return (levels, rows, horizon) quantiles."""
        quantiles = [self._interpolate_score(score) for score in compute_normal_scores(levels)]
        return np.array(quantiles).reshape(-1, *self.point.shape)

    def get_bounds(self) -> np.ndarray:
        """Return the (4, rows, horizon) quantiles at `BOUND_LEVELS`. Both intervals contain `point`."""
        bounds = self.get_quantiles(list(BOUND_LEVELS.values()))
        bounds[::2], bounds[1::2] = np.minimum(bounds[::2], self.point), np.maximum(bounds[1::2], self.point)
        return bounds

    def sample_paths(self, path_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return (path_count, rows, horizon) samples. Steps are dependent, and rows are independent."""
        noise = rng.standard_normal((4, path_count, *self.point.shape), np.float32)
        return self._transform_scores(self._mix_components(_build_components(noise)))

    def get_total_quantiles(self, levels: Sequence[float], step_count: int, seed: int = 0) -> np.ndarray:
        """Return (levels, rows) quantiles of the sum over the first `step_count` steps."""
        head = self.take_steps(np.arange(step_count)[None])
        # All rows share the draws, so that a row's result does not depend on the other rows.
        noise = np.random.default_rng(seed).standard_normal((_TOTAL_PATH_COUNT // 2, 4 * step_count))
        # Orthogonal, antithetic draws have the exact means and covariances, which reduces the sampling error.
        if noise.shape[1] <= len(noise):
            noise = np.linalg.qr(noise)[0] * np.sqrt(len(noise))
        components = _build_components(
            np.vstack([noise, -noise]).reshape(-1, 4, 1, step_count).swapaxes(0, 1)
        )
        chunk_size, chunks = max(_MAX_CHUNK_VALUES // (_TOTAL_PATH_COUNT * step_count), 1), []
        for start in range(0, len(self.point), chunk_size):
            chunk = head.select_rows(slice(start, start + chunk_size))
            totals = chunk._transform_scores(chunk._mix_components(components)).sum(2)
            chunks.append(np.quantile(totals, levels, axis=0))
        return np.hstack(chunks)

    def take_steps(self, steps: np.ndarray) -> Self:
        """Keep the (rows or 1, count) zero-based `steps`."""
        point, mean = (np.take_along_axis(array, steps, 1) for array in (self.point, self.mean))
        return replace(self, point=point, mean=mean, knots=np.take_along_axis(self.knots, steps[None], 2))

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        arrays = self.get_arrays()
        return self.from_arrays({k: v[:, rows] if k == "knots" else v[rows] for k, v in arrays.items()})

    def shift(self, offset: np.ndarray) -> Self:
        """Add a (rows, horizon) offset to the point forecast and to every quantile, within `limits`."""
        point, mean = self._clip(self.point + offset), self._clip(self.mean + offset)
        return replace(self, point=point, mean=mean, knots=self.knots + offset)

    def get_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"point": self.point, "mean": self.mean, "knots": self.knots, "limits": self.limits}
        return arrays | {"dependence": self.dependence, "is_mean": self.is_mean, "status": self.status_codes}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        keys = ("point", "mean", "knots", "limits", "dependence", "is_mean", "status")
        return cls(*(arrays[key] for key in keys))

    def _clip(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, self.limits[:, :1], self.limits[:, 1:])

    def _interpolate_score(self, score: float) -> np.ndarray:
        index, fraction = _locate_scores(np.array(score))
        return self._clip(self.knots[index] + fraction * (self.knots[index + 1] - self.knots[index]))

    def _transform_scores(self, scores: np.ndarray) -> np.ndarray:
        """Map (paths, rows, horizon) normal scores to values."""
        indices, fractions = _locate_scores(scores)
        below, above = (np.take_along_axis(self.knots, indices + offset, 0) for offset in (0, 1))
        return self._clip(below + fractions * (above - below))

    def _mix_components(self, components: np.ndarray) -> np.ndarray:
        weights = np.sqrt(self.dependence).T[..., None]
        return np.sum(weights[:, None] * components, 0)


def _locate_scores(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each score's interval of `SCORES` and its relative position there. The tails extrapolate."""
    indices = np.searchsorted(SCORES[1:-1], scores, "right")
    return indices, (scores - SCORES[indices]) / np.diff(SCORES)[indices]


def _build_components(components: np.ndarray) -> np.ndarray:
    """Turn (4, ..., horizon) white noise into the processes of `compute_component_correlations`, in place."""
    horizon = components.shape[-1]
    _, offset, walk, autoregression = components
    offset[:] = offset[..., :1]
    walk[:] = walk.cumsum(-1) / np.sqrt(np.arange(1, horizon + 1))
    for lead in range(1, horizon):
        autoregression[..., lead] *= np.sqrt(1 - _AR_COEFFICIENT**2)
        autoregression[..., lead] += _AR_COEFFICIENT * autoregression[..., lead - 1]
    return components
