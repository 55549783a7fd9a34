"""Serves the networks of a forecaster. `parameters` is that key of the export's description."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gatework.errors import DataError
from gatework.preprocessing.timeseries.combination import Combiner
from gatework.preprocessing.timeseries.constraints import describe_final_zeros
from gatework.preprocessing.timeseries.distribution import BOUND_LEVELS
from gatework.preprocessing.timeseries.effects import DAY_SECONDS, CovariateEffects
from gatework.preprocessing.timeseries.features import (
    ColumnEncoding,
    encode_columns,
    encode_cycles,
    prepare_series,
)
from gatework.preprocessing.timeseries.window_sampling import InferenceWindows
from gatework.preprocessing.timeseries.windows import WindowSpec
from gatework.serving.files import Export
from gatework.serving.forecast_requests import parse_columns, parse_local_seconds

logger = logging.getLogger("gatework")

_REQUEST_KEYS = ("values", "columns", "times", "series")


class Forecaster:
    """A request is a mapping with the arguments of `build_inputs`."""

    def __init__(self, export: Export) -> None:
        self.graph, self.parameters = export.graph, export.parameters
        self.effects = CovariateEffects.from_state_dict(self.parameters["effects"])
        self.encodings = list(map(ColumnEncoding.from_state_dict, self.parameters["columns"]))
        self.combiner = Combiner.from_state_dict(self.parameters["combiner"])

    def predict(self, requests: list[Any]) -> list[dict[str, list[float]]]:
        windows = list(map(self._build_windows, requests))
        batches = [window.batches[0]._asdict() for window in windows]
        outputs = self.graph.run({name: [batch[name][0] for batch in batches] for name in self.graph.inputs})
        return [self.decode_outputs(*row) for row in zip(windows, *outputs, strict=True)]

    def _build_windows(self, request: Any) -> InferenceWindows:
        if not isinstance(request, Mapping) or "values" not in request or set(request) - set(_REQUEST_KEYS):
            raise DataError(
                "A request must be an object with `values`, and optionally `columns`, `times` and `series`."
            )
        try:
            values = np.array(request["values"], float)
            if values.ndim != 1 or np.isnan(values).all() or np.isinf(values).any():
                raise DataError(
                    "`values` must be a list of finite numbers and nulls, with at least one number."
                )
            return self.build_inputs(**request)
        except DataError:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            raise DataError(f"The request has a value of the wrong type: {error}.") from error

    def build_inputs(
        self,
        values: Sequence[float | None],
        columns: Mapping[str, Sequence[Any]] | None = None,
        times: Sequence[str] = (),
        series: str | None = None,
    ) -> InferenceWindows:
        """Preprocess one series. `batches[0]` of the result has each ONNX input under its name.

        Args:
            values: One per step, oldest first; None where missing.
            columns: Each covariate's values. A future covariate also covers the horizon.
            times: The time of each forecast step, in ISO format, if the model has `cycles`.
            series: The series' id in training, if the model has future covariates.
        """
        parameters, effects, target = self.parameters, self.effects, np.array(values, float)
        horizon, length = parameters["horizon"], len(target)
        series = None if series is None else str(series)
        if len(effects.coefficients) == 1 and series is None:
            (series,) = effects.coefficients
        if effects.coefficients and series is None:
            raise DataError(
                "The request needs `series`, its id in training, to select its covariate effects."
            )
        if effects.coefficients and series not in effects.coefficients:
            raise DataError(f"Only training series have covariate effects, and {series!r} is not one.")
        needs_times = effects.event_days or parameters["cycles"]
        if needs_times and len(times) != horizon:
            raise DataError(f"This model needs the `times` of the next {horizon} steps.")
        arrays = parse_columns(parameters["columns"], {} if columns is None else columns, target, horizon)
        # Inference reads the calendar features of the forecast steps only.
        seconds = np.pad(parse_local_seconds(times if needs_times else (), parameters["zone"]), (length, 0))
        if effects.event_days:  # Only daily series have events.
            seconds = seconds[length] + DAY_SECONDS * np.arange(-length, horizon)
        encoded, cycles = encode_columns(self.encodings, arrays, length, horizon), parameters["cycles"]
        prepared = prepare_series(
            target,
            encoded,
            effects.compute(series, effects.build_regressors(encoded[1], seconds)),
            encode_cycles(seconds, cycles),
        )
        sizes = prepared.past_features.shape[1], prepared.future_features.shape[1]
        spec = WindowSpec(
            horizon, parameters["window"], parameters["patch"], (*parameters["seasons"],), *sizes
        )
        spec = spec._replace(min_history=parameters["min_history"], bounds=parameters["bounds"])
        spec = spec._replace(max_count_mean=parameters["max_count_mean"])
        if note := describe_final_zeros([prepared], [series or "values"], spec):
            logger.warning("%s For a stock-out, send null in place of 0.", note)
        return InferenceWindows([prepared], {0: np.array([length])}, spec)

    def decode_outputs(
        self, windows: InferenceWindows, point: np.ndarray, log_error: np.ndarray
    ) -> dict[str, list[float]]:
        """Return the forecast and its bounds, from one series' ONNX outputs, with a row per network."""
        members = map(windows.inverse_transform, point[:, None].astype(float), np.exp(log_error, dtype=float))
        distribution = self.combiner.combine(
            dict(zip(self.parameters["networks"], members, strict=True)), windows.constraints
        )
        bands = np.vstack([distribution.point, *distribution.get_bounds()])
        return dict(zip(("forecast", *BOUND_LEVELS), bands.tolist(), strict=True))


def create_predictor(export: Export) -> Forecaster:
    return Forecaster(export)
