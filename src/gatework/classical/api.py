"""Fits a model by name to one or many series, and serializes the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gatework.classical.arima.model import Arima, Order, fit_arima
from gatework.classical.arima.order_search import select_arima
from gatework.classical.base import ClassicalModel, FitError, Floats, to_series
from gatework.classical.exponential_smoothing import Ets, Theta, fit_ets, fit_theta
from gatework.classical.naive import Naive, fit_seasonal_naive
from gatework.errors import SettingError

_FITTERS: dict[str, Callable[[Floats, Sequence[int]], ClassicalModel]] = {
    "naive": lambda series, seasons: Naive(),
    "seasonal-naive": fit_seasonal_naive,
    "theta": fit_theta,
    "ets": fit_ets,
    "arima": select_arima,
}
MODELS = tuple(_FITTERS)


@dataclass(frozen=True)
class Failure:
    """The result of a fit that raised `FitError`. Its forecasts are NaN."""

    reason: str


# For each saved "kind": its class, and the saved key of each field, in field order.
_SCHEMAS: dict[str, tuple[type, tuple[str, ...]]] = {
    "naive": (Naive, ("season",)),
    "theta": (Theta, ("alpha", "drift", "seasons", "multiplicative")),
    "ets": (Ets, ("alpha", "beta", "gamma", "damping", "seasons", "multiplicative")),
    "arima": (Arima, ("order", "parameters", "variance", "centre", "scale", "window", "adjusted", "logged")),
    "failure": (Failure, ("reason",)),
}


def fit(
    name: str,
    values: ArrayLike,
    seasons: Sequence[int] = (),
    order: Sequence[int] | None = None,
    earlier: ClassicalModel | Failure | None = None,
) -> ClassicalModel:
    """Fit one of `MODELS` to one series, in which NaN is a missing value.

    `order` is ARIMA's (p, d, q) or (p, d, q, P, D, Q) at the shortest season; with None it is chosen.
    `earlier` is a fit to a prefix of `values`, which can save ARIMA the search for an order.

    Raises:
        FitError: This series is unsuited to the model.
    """
    if name not in _FITTERS:
        raise SettingError(f"There is no classical model {name!r}. Choose from {', '.join(MODELS)}.")
    periods = sorted({int(period) for period in seasons if period > 1})
    if name == "arima" and order is not None:
        return fit_arima(to_series(values), Order.from_sequence(order, periods))
    if name == "arima" and isinstance(earlier, Arima):
        return select_arima(to_series(values), periods, earlier)
    return _FITTERS[name](to_series(values), periods)


def fit_many(
    name: str,
    series: Sequence[ArrayLike],
    seasons: Sequence[int] = (),
    order: Sequence[int] | None = None,
    n_jobs: int = -1,
    earlier: Sequence[ClassicalModel | Failure | None] = (),
) -> list[ClassicalModel | Failure]:
    """Fit each series. Unless a joblib backend is set, ARIMA runs on threads and other models serially."""
    tasks = [(name, values, seasons, order, prior) for values, prior in zip_longest(series, earlier)]
    return _map_parallel(_fit_or_fail, tasks, n_jobs, is_compiled=name == "arima")


def backtest_many(
    fits: Sequence[ClassicalModel | Failure],
    series: Sequence[ArrayLike],
    origins: Sequence[Sequence[int]],
    horizon: int,
    n_jobs: int = -1,
) -> list[Floats]:
    """Return each series' (origins, horizon) forecasts: NaN if its fit failed or an origin has no history."""
    tasks = [(*arguments, horizon) for arguments in zip(fits, series, origins, strict=True)]
    is_compiled = any(isinstance(model, Arima) for model in fits)
    return _map_parallel(_backtest_or_nan, tasks, n_jobs, is_compiled)


def to_state_dict(model: ClassicalModel | Failure) -> dict[str, Any]:
    kind = next(kind for kind, (model_type, _) in _SCHEMAS.items() if type(model) is model_type)
    return {"kind": kind, **dict(zip(_SCHEMAS[kind][1], vars(model).values(), strict=True))}


def from_state_dict(state: dict[str, Any]) -> ClassicalModel | Failure:
    model_type, keys = _SCHEMAS[state["kind"]]
    return model_type(*(tuple(state[key]) if isinstance(state[key], list) else state[key] for key in keys))


def _fit_or_fail(*arguments: Any) -> ClassicalModel | Failure:
    try:
        return fit(*arguments)
    except FitError as error:
        return Failure(str(error))


def _backtest_or_nan(
    model: ClassicalModel | Failure, values: ArrayLike, origins: Sequence[int], horizon: int
) -> Floats:
    forecasts = np.full((len(origins), horizon), np.nan)
    is_present = np.isfinite(series := np.asarray(values, dtype=np.float64))
    if isinstance(model, ClassicalModel) and np.count_nonzero(is_present):
        first_index = is_present.argmax()
        rows = [row for row, origin in enumerate(origins) if origin > first_index]
        forecasts[rows] = model.backtest(series, [origins[row] for row in rows], horizon)
    return forecasts


def _map_parallel(
    function: Callable[..., Any], tasks: list[tuple], n_jobs: int, is_compiled: bool
) -> list[Any]:
    """Dispatch in batches, because one call can take less time than its dispatch."""
    batch_size = min(len(tasks) // 64 + 1, 32)
    import joblib  # Loaded here, so that `predict` starts without it.

    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    # Threads that mostly run Python contend for the GIL.
    if len(tasks) <= batch_size or (
        isinstance(backend, joblib.parallel.ThreadingBackend) and not is_compiled
    ):
        return _map_serial(function, tasks)
    batches = joblib.Parallel(n_jobs, prefer="threads")(
        joblib.delayed(_map_serial)(function, tasks[start : start + batch_size])
        for start in range(0, len(tasks), batch_size)
    )
    return [result for batch in batches for result in batch]


def _map_serial(function: Callable[..., Any], tasks: list[tuple]) -> list[Any]:
    return [function(*arguments) for arguments in tasks]
