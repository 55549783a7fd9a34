"""The base class of every task's estimator: configuration, the `fit` template, saving and display."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from html import escape
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypedDict, TypeVar

import numpy as np
import pandas as pd
import torch

from gatework._validation import check_keywords
from gatework.errors import GateworkError, SettingError
from gatework.runs import Provenance, SavedRun, write_run
from gatework.runs.directory import Files
from gatework.runs.ownership import resolve_input_paths
from gatework.runs.provenance import VECTORS_DIGEST, compute_file_digest, strip_directories
from gatework.tasks.context import ConfigT, FitContext
from gatework.training import CheckpointManager, OutputOptions, ProgressCallback, RunSignature, resolve_device
from gatework.training.time_budget import TimeBudget

if TYPE_CHECKING:
    from gatework.export import ExportSpec
    from gatework.report import Page


class Metrics(TypedDict):
    """The keys of metrics.json that every task has. Each task extends it."""

    verdict: str
    scores: list[Any]


class Pipeline(Protocol):
    """Everything that a fitted task needs to predict."""

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON part, under literal keys: they are the saved format."""

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return the arrays of weights.safetensors."""


DatasetT = TypeVar("DatasetT")
PipelineT = TypeVar("PipelineT", bound=Pipeline)
MetricsT = TypeVar("MetricsT", bound=Metrics)


@dataclass(frozen=True)
class FitInput(Generic[DatasetT]):
    """The parsed training data, and what `resume=True` compares with the earlier run.

    Attributes:
        fingerprint: A hash of everything that was read.
        options: Every argument of `fit` that changes the result, as JSON values.
        position_count: The number of tokens or time steps, if that determines the cost of training.
    """

    dataset: DatasetT
    fingerprint: str
    options: Mapping[str, Any]
    position_count: int | None = None


@dataclass(frozen=True)
class FitResult(Generic[PipelineT, MetricsT]):
    pipeline: PipelineT
    metrics: MetricsT


class Estimator(ABC, Generic[ConfigT, DatasetT, PipelineT, MetricsT]):
    """A subclass lists the fields of `config_class`, and `device`, as its constructor's parameters.

    Attributes:
        task: The task's name in run.json and in the registry.
    """

    task: str
    config_class: type[ConfigT]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        # Python's own TypeError suggests no alternative.
        specification = inspect.getfullargspec(cls.__init__)
        if specification.varkw is None:
            check_keywords(cls.__name__, keywords, *specification.args[1:], *specification.kwonlyargs)
        return super().__new__(cls)

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` is the `locals()` of the subclass's constructor."""
        settings = {field.name: arguments[field.name] for field in fields(self.config_class)}
        self.config = self.config_class(**settings)
        self.device = resolve_device(arguments["device"])
        # sklearn.clone requires get_params to return the identical objects.
        self._parameters = settings | {"device": arguments["device"]}
        self._result: FitResult[PipelineT, MetricsT] | None = None
        self._data_fingerprint, self._provenance = "", Provenance()

    @abstractmethod
    def fit(self, data: Any, /) -> Self:
        """Declare the task's parameters, and pass them to `_fit`."""

    @abstractmethod
    def predict(self, data: Any, /) -> Any: ...

    @abstractmethod
    def evaluate(self, data: Any = None, /) -> Any:
        """Score on `data`, or return the held-out scores of training."""

    @abstractmethod
    def _train(self, context: FitContext[ConfigT], dataset: DatasetT) -> FitResult[PipelineT, MetricsT]: ...

    @abstractmethod
    def _load_pipeline(self, run: SavedRun) -> PipelineT: ...

    @abstractmethod
    def _build_report(self) -> "Page": ...

    def _get_state_dict(self, directory: Path) -> dict[str, Any]:
        """A task that saves paths overrides this, to make them relative to `directory`."""
        return self.pipeline.state_dict()

    def _get_output_files(self) -> Files:
        """Return the writer of each file that a run has beside its manifest, metrics and weights."""
        from gatework.report import write_page

        page = self._build_report()
        return {"report.html": lambda path: write_page(path, page)}

    def build_export_spec(self) -> "ExportSpec":
        raise SettingError(f"A {type(self).__name__} does not export to ONNX.")

    def _fit(
        self,
        read_input: Callable[[], FitInput[DatasetT]],
        output: OutputOptions,
        progress_callback: ProgressCallback | None,
        start_time: float | None = None,
    ) -> Self:
        """Read the data, train or resume with checkpoints in `output.out`, and save the run there.

        Args:
            start_time: The `perf_counter()` from which `max_time` counts. The default is now.
        """
        start_time = start_time or perf_counter()
        fit_input, settings = read_input(), self.config.to_dict()
        vectors = resolve_input_paths([settings.get("vectors")])
        options = strip_directories(fit_input.options)
        options[VECTORS_DIGEST] = compute_file_digest(vectors[0]) if vectors else None
        input_paths = (*resolve_input_paths(output.inputs), *vectors)
        signature = RunSignature(self.task, fit_input.fingerprint, strip_directories(settings) | options)
        # These options make the model's size independent of the data's.
        is_custom_model = any(signature.settings.get(name) for name in ("hidden", "encoder", "init_from"))
        position_count = None if is_custom_model else fit_input.position_count
        device = resolve_device(self._parameters["device"], position_count)
        with CheckpointManager.open(replace(output, inputs=input_paths), signature, device) as checkpoints:
            if checkpoints.finished_run:
                return self._restore(checkpoints.finished_run, input_paths)
            time_budget = TimeBudget(self.config.max_time, checkpoints.get_virtual_time, start_time)
            context = FitContext(self.config, device, progress_callback, checkpoints, time_budget)
            try:
                self._result = self._train(context, fit_input.dataset)
            except (MemoryError, torch.OutOfMemoryError) as error:
                raise SettingError(
                    "Training ran out of memory. Free memory, reduce `hidden`, or use less data."
                ) from error
            self._data_fingerprint, self._provenance = fit_input.fingerprint, Provenance(options, input_paths)
            if (directory := checkpoints.directory) is not None:
                checkpoints.distributed.run_on_main_and_broadcast(
                    lambda: self.save(directory, overwrite=True)
                )
        return self

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the run, with report.html, to the directory `folder`. `gatework.load` opens it."""
        state, weights = self._get_state_dict(Path(folder)), self.pipeline.get_weights()
        run = SavedRun(
            self.task, self.config.to_dict(), state, weights, dict(self.metrics), self._data_fingerprint
        )
        return write_run(folder, run, self._get_output_files(), overwrite, self._provenance)

    @classmethod
    def from_run(cls, run: SavedRun, device: str = "auto") -> Self:
        # The keys of `settings` are the constructor's public keywords, which never change.
        keywords: Any = run.settings | {"device": device}
        return cls(**keywords)._restore(run)

    def _restore(self, run: SavedRun, input_paths: tuple[Path, ...] = ()) -> Self:
        metrics: Any = run.metrics
        self.task, self._data_fingerprint = run.task, run.data_fingerprint
        self._provenance = Provenance(run.options, input_paths)
        self._result = FitResult(self._load_pipeline(run), metrics)
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return dict(self._parameters)

    def set_params(self, **parameters: Any) -> Self:
        """Change constructor parameters, and discard the fitted state."""
        check_keywords(type(self).__name__, parameters, *self._parameters)
        Estimator.__init__(self, self._parameters | parameters)
        return self

    @property
    def pipeline(self) -> PipelineT:
        return self._get_result().pipeline

    @property
    def metrics(self) -> MetricsT:
        """The contents of metrics.json."""
        return self._get_result().metrics

    @property
    def verdict(self) -> str:
        return self.metrics["verdict"]

    def _get_result(self) -> FitResult[PipelineT, MetricsT]:
        if self._result is None:
            raise GateworkError(f"This {type(self).__name__} has not been fitted. Call fit first.")
        return self._result

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {'not fitted' if self._result is None else self.verdict}>"

    def _repr_html_(self) -> str:
        """Show the verdict and every model's scores in a notebook."""
        heading = f"<p><b>{type(self).__name__}</b>: "
        if self._result is None:
            return f"{heading}not fitted</p>"
        scores = pd.DataFrame(self.metrics["scores"]).dropna(axis=1, how="all")
        table = scores.to_html(index=False, na_rep="", float_format="{:.4g}".format) if len(scores) else ""
        return f"{heading}{escape(self.verdict)}</p>{table}"
