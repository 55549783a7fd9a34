"""Combines the members' forecasts into one calibrated distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .constraints import INTERMITTENT, SHORT, ForecastConstraints
from .distribution import LEVELS, MEDIAN_INDEX, SCORES, ForecastDistribution
from .series import Forecasts

# With fewer values the standard deviation is unknown, and a fraction of the last value replaces it.
_MIN_VALUES_FOR_STD, _FALLBACK_RELATIVE_STD = 3, 0.25
_EDGES = np.concatenate([[0], (LEVELS[1:] + LEVELS[:-1]) / 2, [1]])


@dataclass(frozen=True)
class Combiner:
    """The first axis of each array is the row's group, one of `GROUPS`.

    Attributes:
        weights: Each member's (groups,) weights.
        factors: (groups, levels, horizon) each quantile's distance from the point forecast, in standard
            deviations of its side.
        dependence: (groups, 4) as in `ForecastDistribution`.
        point: "median" or "mean". With None, it is the mean for intermittent series only.
        disagreement_weight: As in `average_forecasts`.
    """

    weights: Mapping[str, Sequence[float]]
    factors: np.ndarray
    dependence: np.ndarray
    point: str | None = None
    disagreement_weight: float = 1.0

    def combine(
        self, members: Mapping[str, Forecasts], constraints: ForecastConstraints
    ) -> ForecastDistribution:
        weights = {name: self.weights[name] for name in members if name in self.weights}
        (point, lower_std, upper_std), is_fallback = average_forecasts(
            members, weights, constraints, self.disagreement_weight
        )
        group, is_mean = constraints.group[:, 0], constraints.is_intermittent[:, 0]
        is_unknown = (constraints.value_count < _MIN_VALUES_FOR_STD) & ~constraints.is_closed
        min_std = _FALLBACK_RELATIVE_STD * np.abs(constraints.last_value) * is_unknown
        knots = self.factors.swapaxes(0, 1)[:, group]
        knots[:MEDIAN_INDEX] *= np.maximum(lower_std, min_std)
        knots[MEDIAN_INDEX:] *= np.maximum(upper_std, min_std)
        knots += point
        knots[:, is_mean] = _compute_demand_quantiles(
            point[is_mean], constraints.demand_size[is_mean], constraints.demand_variation[is_mean]
        )
        conditions = [constraints.is_discontinued[:, 0], is_fallback, group == INTERMITTENT, group == SHORT]
        limits = np.hstack([constraints.floor, constraints.ceiling])
        status_codes = np.select(conditions, [3, 4, 2, 1])
        result = ForecastDistribution(
            point, point, knots, limits, self.dependence[group], is_mean, status_codes
        )
        mean = np.where(is_mean[:, None], point, result.integrate_quantiles())
        if self.point:
            is_mean = np.full(len(point), self.point == "mean")
            point = mean if self.point == "mean" else result.get_quantiles([0.5])[0]
        return replace(result, point=point, mean=mean, is_mean=is_mean)

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "factors": self.factors,
            "dependence": self.dependence,
            "point": self.point,
            "disagreement_weight": self.disagreement_weight,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        factors, dependence = np.array(state["factors"], float), np.array(state["dependence"], float)
        return cls(state["weights"], factors, dependence, state["point"], state["disagreement_weight"])


def average_forecasts(
    members: Mapping[str, Forecasts],
    weights: Mapping[str, Sequence[float]],
    constraints: ForecastConstraints,
    disagreement_weight: float = 1.0,
) -> tuple[tuple[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    """Average the quantiles of the members in `weights` that did not fail, or else use the last value.

    As in a mixture, the variance of the members' point forecasts is added, times `disagreement_weight`.

    Returns:
        The point forecast, its lower and its upper standard deviation; and the rows where all failed.
    """
    forecasts = [members[name] for name in weights]
    by_row = np.array(list(weights.values()), float)[:, constraints.group]
    by_row = np.where(by_row.any(0), by_row, 1.0)  # An export can lack every member of a group.
    points = np.stack([constraints.apply(member.point) for member in forecasts])
    totals = np.sum(by_row * ~np.isnan(points[..., :1]), 0)
    point = np.nansum(by_row * points, 0) / np.where(totals, totals, 1)
    point = np.where(
        (totals > 0) & ~constraints.is_constant, point, constraints.apply(constraints.last_value)
    )

    # A member that has not learned quantiles knows less about the spread than one that has.
    learned = by_row * np.array([member.upper_std is not None for member in forecasts])[:, None, None]
    shares = np.where(learned.any(0), learned, by_row)
    shares = shares / shares.sum(0) * ~(constraints.is_constant | constraints.is_closed)
    lower = [member.std for member in forecasts]
    upper = [member.std if member.upper_std is None else member.upper_std for member in forecasts]
    variance = np.nansum(by_row * (points - point) ** 2, 0) / np.where(totals, totals, 1)
    disagreement = np.sqrt(disagreement_weight * variance)
    lower_std, upper_std = (
        np.hypot(np.nan_to_num(np.sum(shares * side, 0)), disagreement) for side in (lower, upper)
    )
    return (point, lower_std, upper_std), totals[:, 0] == 0


def _compute_demand_quantiles(mean: np.ndarray, size: np.ndarray, variation: np.ndarray) -> np.ndarray:
    """Return the `LEVELS` quantiles of demand that is 0, or log-normal with the probability `mean / size`."""
    size = np.maximum(size, mean)
    probability, sigma = np.maximum(mean / size, 1e-12), np.sqrt(np.log1p(variation))
    conditional_levels = 1 - (1 - LEVELS[:, None, None]) / probability
    scores = np.interp(conditional_levels, LEVELS, SCORES)
    sizes = size * np.exp(sigma * scores - sigma**2 / 2)
    # The knot next to the jump from 0 is scaled, so that interpolation preserves the mean.
    overlap = np.clip((_EDGES[1:, None, None] - 1 + probability) / np.diff(_EDGES)[:, None, None], 0, 1)
    return sizes * overlap
