"""The naive and seasonal naive baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gatework.classical.base import ClassicalModel, FitError, Floats, get_tail


@dataclass(frozen=True)
class Naive(ClassicalModel):
    """Repeats the last `season` steps. A missing one comes from an earlier season, else is the last value."""

    season: int = 1

    def _forecast(self, history: Floats, horizon: int) -> Floats:
        steps = np.arange(horizon) % self.season
        if len(last_cycle := history[-self.season :]) == self.season and not math.isnan(last_cycle.sum()):
            return last_cycle[steps]
        last_cycle = np.full(self.season, np.nan)
        for end in range(len(history), 0, -self.season):
            cycle = history[max(end - self.season, 0) : end]
            suffix = last_cycle[-len(cycle) :]
            np.copyto(suffix, cycle, where=np.isnan(suffix))
            if not np.isnan(last_cycle).any():
                break
        else:
            last_cycle[np.isnan(last_cycle)] = get_tail(history, 1)[0]
        return last_cycle[steps]


def fit_seasonal_naive(series: Floats, seasons: Sequence[int]) -> Naive:
    if not seasons:
        raise FitError("The series has no season.")
    if len(series) < seasons[0]:
        raise FitError(f"The series has {len(series)} steps, fewer than one season of {seasons[0]}.")
    return Naive(seasons[0])
