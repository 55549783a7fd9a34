"""The interface through which backtesting, ensembling, saving and export use a model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch

from gatework.preprocessing.timeseries.series import Forecasts, PreparedSeries
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows, TrainingWindowSampler
from gatework.preprocessing.timeseries.windows import WindowSpec
from gatework.tasks.context import FitContext
from gatework.training import TrainingHistory

MIN_STAGE_SECONDS = 0.05
_MAX_SHORT_LENGTH, _MAX_SHORT_VALUE_COUNT = 12, 5000


class DatasetProfile(NamedTuple):
    seasons: tuple[int, ...]  # detected, or the `season` parameter
    period: tuple[int, ...]  # the shortest season, else the calendar's, else empty
    bounds: tuple[float | None, float | None] = (None, None)
    future_covariate_count: int = 0  # the leading columns of `future_features`; the calendar follows


@dataclass(frozen=True)
class TrainingData:
    """The input of `ForecastModel.fit` in one stage: "screening", "backtest" or "refit".

    Attributes:
        panel: Every series to learn from, with its level shifts adjusted.
        series_by_index: The series that will be forecast.
        compute_validation_loss: Scores a model on the validation windows. None when refitting.
        seed_count, seed_offsets: How many times to train a stochastic model, and what to add to each seed.
    """

    context: FitContext[Any]
    profile: DatasetProfile
    spec: WindowSpec
    stage: str
    panel: Sequence[PreparedSeries]
    series_by_index: Mapping[int, PreparedSeries]
    compute_validation_loss: Callable[["ForecastModel"], float] | None = None
    seed_count: int = 1
    seed_offsets: Iterator[int] = field(default_factory=lambda: repeat(0))

    @cached_property
    def sampler(self) -> TrainingWindowSampler:
        return TrainingWindowSampler(self.panel, self.spec)

    @cached_property
    def value_count(self) -> int:
        """It sizes the global models. It is capped for very short series, which have few patterns."""
        count = sum(series.value_count for series in self.panel)
        return min(count, _MAX_SHORT_VALUE_COUNT) if max(map(len, self.panel)) <= _MAX_SHORT_LENGTH else count

    def format_label(self, model_name: str) -> str:
        return {"screening": "screening ", "backtest": "", "refit": "refitting "}[self.stage] + model_name


@runtime_checkable
class ForecastModel(Protocol):
    """A candidate model. A subclass sets `name`, and defines `fit` and `predict`; the rest has defaults.

    Each run works on a deep copy. If the copy is selected, it is fitted again on all the data.

    Attributes:
        is_network: Its `networks` export to ONNX.
        is_global: It learns from windows of all series, with their past covariates.
        is_local: Its fit to a series depends on no other, so the backtest keeps those of screening.
        is_specialist: Unless `models` names it, it forecasts only intermittent and short series.
    """

    name: str
    is_network: bool = False
    is_specialist: bool = False
    is_global: bool = False
    is_local: bool = False
    networks: Sequence[Any] = ()
    training_history: TrainingHistory | None = None

    @abstractmethod
    def fit(self, data: TrainingData, max_time: float | None) -> None:
        """Fit within `max_time` seconds. Raise `gatework.classical.FitError` if the data is unsuitable."""

    @abstractmethod
    def predict(self, windows: InferenceWindows) -> Forecasts:
        """Forecast each row of `windows` from the values before its origin."""

    def estimate_seconds(self, data: TrainingData) -> float:
        """Estimate the duration of `fit`. A model gets a part of `max_time` only if this is above 0."""
        return 0.0

    def estimate_bytes(self, data: TrainingData) -> int:
        return 0

    def list_failures(self) -> list[str]:
        """Return one reason for each series whose fit failed."""
        return []

    def compute_gradient_norms(self, windows: InferenceWindows) -> dict[str, list[float]] | None:
        """Return the relative `gradient` norm of the forecast at each of `steps_back`."""
        return None

    def summarize_fits(self, data: TrainingData) -> dict[int, dict[str, Any]]:
        """Return the coefficient tables of a few series, by index."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the fitted state, apart from `get_weights`, as JSON values."""
        return {}

    def get_weights(self) -> dict[str, np.ndarray]:
        return {}

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        weights: Mapping[str, np.ndarray],
        spec: WindowSpec,
        device: torch.device,
    ) -> None:
        """Restore the results of `state_dict` and `get_weights`."""
        return None
