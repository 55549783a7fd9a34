"""Preprocessed series, forecasts, and the constraints on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

Origins = dict[int, np.ndarray]
"""Ascending forecast origins by series index. Origin t sees `values[:t]`. Each origin is one row."""


@dataclass(frozen=True)
class PreparedSeries:
    """One series of n steps, and its encoded covariates.

    Attributes:
        values: (n,) NaN where missing.
        adjusted: (n,) (`values` - `effect`) / `factor`, with NaN for outliers and where `factor` is 0.
        effect: (n + horizon,) the additive effect of the future covariates.
        factor: (n + horizon,) their multiplicative effect; 0 where they imply a value of 0.
        past_features: (n, I) all covariates.
        future_features: (n + horizon, K) future covariates and calendar features.
    """

    values: np.ndarray
    adjusted: np.ndarray
    effect: np.ndarray
    factor: np.ndarray
    past_features: np.ndarray
    future_features: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def value_count(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.adjusted)))

    def trim_start(self, origin: int, value_count: int) -> Self:
        """Keep at most `value_count` values before `origin`."""
        steps = (~np.isnan(self.adjusted[:origin])).nonzero()[0][-value_count:]
        return self.slice(steps[0], len(self)) if len(steps) else self

    def slice(self, start: int, end: int) -> Self:
        """Return the steps from `start` as known at `end`: future features are not truncated."""
        if start == 0 and end >= len(self.values):
            return self
        values, adjusted, past = (
            self.values[start:end],
            self.adjusted[start:end],
            self.past_features[start:end],
        )
        effect, factor, future = self.effect[start:], self.factor[start:], self.future_features[start:]
        return type(self)(values, adjusted, effect, factor, past, future)


class Forecasts(NamedTuple):
    """One row per origin. A row of NaN marks a failed fit."""

    point: np.ndarray  # (rows, horizon)
    std: np.ndarray  # (rows, horizon) before calibration
    upper_std: np.ndarray | None = None  # of a model that learns quantiles; `std` is then the lower side's
