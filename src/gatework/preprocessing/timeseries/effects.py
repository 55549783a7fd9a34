"""Applies the fitted effects of future covariates and of yearly events to one series."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

DAY_SECONDS = 86_400.0
_MAX_LOG_FACTOR = 30.0


@dataclass(frozen=True)
class CovariateEffects:
    """The regressors are the encoded future columns, followed by an indicator for each of `event_days`.

    Attributes:
        coefficients: By series id. They weight the regressors.
        is_multiplicative: The weighted sum is the logarithm of a factor.
        prior_mean, prior_variance: Of the coefficients across series, relative to a series' scale if they are
            additive. None in a format-1 run.
        closures: A regressor's index, and the value at which the target is 0.
        event_days: Days of the year, as 100 * month + day.
    """

    coefficients: Mapping[str, Sequence[float]]
    is_multiplicative: bool = False
    prior_mean: Sequence[float] | None = None
    prior_variance: Sequence[float] | None = None
    closures: Sequence[tuple[int, float]] = ()
    event_days: Sequence[int] = ()

    def build_regressors(self, future: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """`seconds` are the local times of the rows of `future`. They are read only if there are events."""
        if not self.event_days:
            return future
        return np.hstack([future, encode_days(seconds)[:, None] == self.event_days])

    def get_closed_mask(self, regressors: np.ndarray) -> np.ndarray:
        is_closed = np.zeros(len(regressors), bool)
        for index, value in self.closures:
            is_closed |= regressors[:, index] == value
        return is_closed

    def compute(self, series_id: str | None, regressors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the additive effect and the factor. An unknown series gets the prior mean."""
        zeros, ones = _get_neutral_effects(len(regressors))
        if not regressors.shape[1]:
            return zeros, ones
        total = regressors @ np.array(self.coefficients.get(series_id or "", self.prior_mean), float)
        is_open = ~self.get_closed_mask(regressors)
        if self.is_multiplicative:
            return zeros, is_open * np.exp(np.clip(total, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))
        return is_open * total, is_open * ones

    def state_dict(self) -> dict[str, Any]:
        return {
            "coefficients": self.coefficients,
            "is_multiplicative": self.is_multiplicative,
            "prior_mean": self.prior_mean,
            "prior_variance": self.prior_variance,
            "closures": self.closures,
            "event_days": self.event_days,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        keys = ("coefficients", "is_multiplicative", "prior_mean", "prior_variance", "closures", "event_days")
        return cls(*(state[key] for key in keys))


@lru_cache(maxsize=64)
def _get_neutral_effects(length: int) -> tuple[np.ndarray, np.ndarray]:
    return np.broadcast_to(0.0, length), np.broadcast_to(1.0, length)


def encode_days(seconds: np.ndarray) -> np.ndarray:
    """Return 100 * month + day for times in seconds since 1970."""
    days = (seconds // DAY_SECONDS).astype(np.int64).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    return 100 * (months.astype(np.int64) % 12 + 1) + (days - months).astype(np.int64) + 1
