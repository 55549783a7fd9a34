"""`gatework.Forecaster`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from shutil import copyfile
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np
import pandas as pd

from gatework._validation import Integer, refuse_unknown_keywords, to_list, validate_parameter
from gatework.classical import start_arima_compilation
from gatework.data import ReadOptions, write_csv
from gatework.data.options import Columns, SeriesKeywords
from gatework.errors import DataError, SettingError
from gatework.runs import SavedRun
from gatework.runs.directory import Files
from gatework.tasks.base import Estimator, FitInput, FitResult
from gatework.tasks.context import FitContext
from gatework.tasks.forecasting.config import ForecasterConfig
from gatework.tasks.forecasting.dataset import ForecastInput
from gatework.tasks.forecasting.evaluation import ForecasterMetrics
from gatework.tasks.forecasting.input_roles import InputRoles, read_training_series
from gatework.tasks.forecasting.models.base import ForecastModel
from gatework.tasks.forecasting.models.registry import ORDER_MASKS
from gatework.tasks.forecasting.pipeline import ForecasterPipeline, TrainingOutputs
from gatework.tasks.forecasting.prediction import Prediction
from gatework.tasks.forecasting.train import train_forecaster
from gatework.training import OutputOptions, ProgressCallback

if TYPE_CHECKING:
    from gatework.export import ExportSpec
    from gatework.report import Page

logger = logging.getLogger("gatework")

_MAX_SAMPLED_VALUES = 50_000_000


class Forecaster(Estimator[ForecasterConfig, ForecastInput, ForecasterPipeline, ForecasterMetrics]):
    """Backtests networks and classical models on one series or many, and forecasts with the best ensemble.

    The parameters are the options of `gatework forecast`. `models` also takes `ForecastModel` instances.
    """

    task, config_class = "forecast", ForecasterConfig

    def __init__(
        self,
        horizon: int,
        *,
        models: str | Sequence[str | ForecastModel] | None = (),
        window: int | None = None,
        season: int | str | Sequence[int] | None = (),
        order: str | Sequence[int] | None = (),
        hidden: int | None = None,
        layers: int = 1,
        bidirectional: bool = False,
        dropout: float | None = None,
        quantiles: float | str | Sequence[float] | None = (),
        total_steps: int | None = None,
        point: str | None = None,
        metric: str | None = None,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        backtest_windows: int | None = None,
        holidays: str | None = None,
        reconciliation: str = "mint",
        seed: int = 0,
        max_time: float | None = None,
        device: str = "auto",
    ) -> None:
        super().__init__(locals())

    @refuse_unknown_keywords
    def fit(
        self,
        data: Any,
        target: Columns = None,
        *,
        past: Columns = (),
        future: Columns = (),
        future_data: Any = None,
        categorical: Columns = (),
        static: Columns = (),
        availability: str | None = None,
        hierarchy: Columns = (),
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        watch: ProgressCallback | None = None,
        start_time: float | None = None,
        **read_options: Unpack[SeriesKeywords],
    ) -> Self:
        """Backtest the candidate models, select an ensemble, and refit it on all of `data`.

        Args:
            data: A DataFrame, a Series, an array or a file path.
            past: Covariates that are known up to the present.
            future: Covariates that are also known over the horizon, from `future_data` or from last rows of
                `data` whose target is empty.
            categorical: Covariates whose numbers are category codes.
            static: Attributes that are constant within a series.
            availability: A column that is 0 during a stock-out. Those values are treated as missing.
            hierarchy: Grouping columns, from the top level down. Each group gets a reconciled total.
            start_time: The `time.perf_counter()` from which `max_time` counts. The default is now.
        """
        if out is not None:
            self._check_serializable()
        if ORDER_MASKS.keys() & self.config.candidates.keys():
            start_arima_compilation()
        options = _make_options(target, read_options)
        lists = {"past": past, "future": future, "categorical": categorical}
        lists |= {"static": static, "hierarchy": hierarchy, "availability": availability}
        columns = {role: list(dict.fromkeys(map(str, to_list(names)))) for role, names in lists.items()}
        roles = InputRoles.from_columns(columns, self.config.holidays)

        def read_input() -> FitInput[ForecastInput]:
            series = read_training_series(data, options, columns, roles)
            logger.info("%s", series.summary)
            dataset = ForecastInput.from_series(
                series, self.config.horizon, roles.resolve(data, series), future_data
            )
            dataset.warn_outside_bounds(self.config.lower_bound, self.config.upper_bound)
            fingerprint, step_count = dataset.compute_fingerprint(), int(series.lengths.sum())
            return FitInput(dataset, fingerprint, options.to_dict() | columns, step_count)

        output = OutputOptions(out, resume, overwrite, [data, future_data])
        return self._fit(read_input, output, watch, start_time)

    @refuse_unknown_keywords
    def predict(
        self,
        data: Any = None,
        *,
        future_data: Any = None,
        target: Columns = None,
        **read_options: Unpack[SeriesKeywords],
    ) -> pd.DataFrame:
        """Forecast from the end of the training data, or of the newer history `data`, without retraining.

        `future_data` alone is a what-if forecast from the end of the training data.

        Returns:
            The columns series, time, forecast, lo80, hi80, lo95, hi95 and mean; one for each of `quantiles`,
            such as q0.9; and the id and hierarchy columns.
        """
        prediction = self.compute_prediction(data, future_data, _make_options(target, read_options))
        return prediction.to_frame(self.config.quantiles, self.pipeline.roles.id_types)

    @refuse_unknown_keywords
    def predict_totals(
        self,
        data: Any = None,
        *,
        future_data: Any = None,
        target: Columns = None,
        **read_options: Unpack[SeriesKeywords],
    ) -> pd.DataFrame:
        """Like `predict`, for the sum over the first `total_steps` steps, or else over the horizon."""
        config, options = self.config, _make_options(target, read_options)
        return self.compute_prediction(data, future_data, options).get_totals(
            config.quantiles, config.total_steps or config.horizon, self.pipeline.roles.id_types
        )

    @refuse_unknown_keywords
    def sample_paths(
        self,
        path_count: int = 200,
        *,
        data: Any = None,
        future_data: Any = None,
        seed: int | None = None,
        target: Columns = None,
        **read_options: Unpack[SeriesKeywords],
    ) -> np.ndarray:
        """Return (path_count, series, horizon) samples, with the series in the order of `predict`.

        The steps of a path are dependent, and series are independent. `seed` defaults to the run's.
        """
        distribution = self.compute_prediction(
            data, future_data, _make_options(target, read_options)
        ).distribution
        max_count = max(_MAX_SAMPLED_VALUES // distribution.point.size, 1)
        path_count = validate_parameter("path_count", path_count, Integer(1, max_count))
        seed = self.config.seed if seed is None else validate_parameter("seed", seed, Integer(0, 2**63 - 1))
        return distribution.sample_paths(path_count, np.random.default_rng(seed))

    def get_backtest(self) -> pd.DataFrame:
        """Return every model's forecasts of the test windows, as in backtest.parquet."""
        if isinstance(outputs := self.pipeline.outputs, TrainingOutputs):
            return outputs.backtest.copy(deep=False)
        if not outputs or not (outputs / "backtest.parquet").is_file():
            raise DataError("This run has no backtest.parquet. Train again to create it.")
        with (outputs / "backtest.parquet").open("rb") as file:
            return pd.read_parquet(file)

    def compute_prediction(self, data: Any, future_data: Any, options: ReadOptions) -> Prediction:
        pipeline, series = self.pipeline, self.pipeline.history
        if data is None and future_data is None:
            return pipeline.prediction
        if data is not None:
            series = pipeline.read_series(data, options)
            logger.info("%s", series.summary)
        elif series is None:
            cause = "the history that it follows" if pipeline.roles.future else "a run with `future` columns"
            raise SettingError(f"`future_data` also requires {cause}.")
        else:
            series, future_data = pipeline.read_what_if(series, future_data, options)
        config = self.config
        dataset = ForecastInput.from_series(
            series, config.horizon, pipeline.roles, future_data, pipeline.schema
        )
        return Prediction.compute(pipeline.ensemble, pipeline.encoder, dataset, config.reconciliation)

    @refuse_unknown_keywords
    def evaluate(
        self, data: Any = None, *, target: Columns = None, **read_options: Unpack[SeriesKeywords]
    ) -> pd.DataFrame:
        """Return the backtest, one row per model; or the scores on the values of `data` after training."""
        scores = self.metrics["scores"]
        if data is not None:
            series = self.pipeline.read_series(data, _make_options(target, read_options))
            scores = self.pipeline.compute_scores(series, self.config.horizon, self.metrics["chosen"])
        table = pd.DataFrame(scores).set_index("model")
        return table.astype({name: float for name in table.columns if name != "note"})

    def build_export_spec(self) -> "ExportSpec":
        from gatework.tasks.forecasting.export import build_export_spec

        return build_export_spec(self.pipeline)

    def _train(
        self, context: FitContext[ForecasterConfig], dataset: ForecastInput
    ) -> FitResult[ForecasterPipeline, ForecasterMetrics]:
        if dataset.roles.hierarchy and not context.config.point:
            # Means add up to the total's mean; medians do not.
            context = replace(context, config=replace(context.config, point="mean"))
        return train_forecaster(context, dataset)

    def _load_pipeline(self, run: SavedRun) -> ForecasterPipeline:
        return ForecasterPipeline.from_run(run, self.device)

    def _build_report(self) -> "Page":
        from gatework.tasks.forecasting.report import build_forecast_page

        report = cast(TrainingOutputs, self.pipeline.outputs).report
        return build_forecast_page(self.metrics, report, self.is_arima_relevant)

    @property
    def is_arima_relevant(self) -> bool:
        """Whether an ARIMA model was chosen on its own, or asked for."""
        names = [self.metrics["chosen"], *self.config.models]
        return bool(self.config.order) or any(name in ORDER_MASKS for name in names if isinstance(name, str))

    def _get_output_files(self) -> Files:
        self._check_serializable()
        prediction, outputs, config = self.pipeline.prediction, self.pipeline.outputs, self.config
        files: dict[str, Any] = {"forecast.csv": partial(prediction.write_csv, levels=config.quantiles)}
        if step_count := config.total_steps:
            files["totals.csv"] = partial(
                prediction.write_totals, levels=config.quantiles, step_count=step_count
            )
        if isinstance(outputs, TrainingOutputs):
            files["series.csv"] = partial(write_csv, columns=outputs.series)
            # Arrow cannot open a path that is not UTF-8.
            files["backtest.parquet"] = lambda path: path.write_bytes(
                outputs.backtest.to_parquet(index=False)
            )
            return {**files, **super()._get_output_files()}
        # A loaded run cannot rebuild these files.
        paths = [outputs / name for name in ("series.csv", "backtest.parquet", "report.html") if outputs]
        return files | {path.name: partial(copyfile, path) for path in paths if path.is_file()}

    def _check_serializable(self) -> None:
        if names := self.config.unregistered_names:
            raise SettingError(
                f"A run with the model instance {names[0]!r} cannot be saved, because loading runs no "
                "saved code. Omit `out`, or add it to gatework.tasks.forecasting.MODELS and pass its name."
            )


def _make_options(target: Any, read_options: Any) -> ReadOptions:
    return ReadOptions(target, **read_options)
