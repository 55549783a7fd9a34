"""Classical forecasting models and baselines. Inputs are arrays, with NaN for a missing value."""

from gatework.classical.api import (
    MODELS,
    Failure,
    backtest_many,
    fit,
    fit_many,
    from_state_dict,
    to_state_dict,
)
from gatework.classical.arima.diagnostics import ArimaSummary, summarize
from gatework.classical.arima.model import Arima, start_arima_compilation
from gatework.classical.base import ClassicalModel, FitError
from gatework.classical.seasonality import find_seasons, find_weak_season

__all__ = [
    "MODELS",
    "Arima",
    "ArimaSummary",
    "ClassicalModel",
    "Failure",
    "FitError",
    "backtest_many",
    "find_seasons",
    "find_weak_season",
    "fit",
    "fit_many",
    "from_state_dict",
    "start_arima_compilation",
    "summarize",
    "to_state_dict",
]
