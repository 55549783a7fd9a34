"""`gatework.Classifier`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import pandas as pd

from gatework._validation import refuse_unknown_keywords
from gatework.data import ReadOptions, Table
from gatework.data.options import Columns, SequenceKeywords
from gatework.errors import SettingError
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.tokenization import tokenize_texts
from gatework.runs import SavedRun
from gatework.tasks.base import Estimator, FitInput, FitResult
from gatework.tasks.classification import evaluation
from gatework.tasks.classification.config import MODELS, ClassifierConfig
from gatework.tasks.classification.dataset import ClassifierDataset, build_dataset
from gatework.tasks.classification.evaluation import ClassifierEvaluation, ClassifierMetrics
from gatework.tasks.classification.examples import Examples
from gatework.tasks.classification.inputs import read_training_examples
from gatework.tasks.classification.pipeline import ClassifierPipeline
from gatework.tasks.classification.train import train_classifier
from gatework.tasks.classification.update import check_initial_config
from gatework.tasks.common.warm_start import compute_run_digest, get_protected_paths, read_initial_run
from gatework.tasks.context import FitContext
from gatework.training import OutputOptions, ProgressCallback
from gatework.training.device import limit_blas_threads

if TYPE_CHECKING:
    from gatework.export import ExportSpec
    from gatework.report import Page


class EvaluateKeywords(SequenceKeywords, total=False):
    text: Columns


class PredictKeywords(EvaluateKeywords, total=False):
    label: Any  # a column that is not an input


class Classifier(Estimator[ClassifierConfig, ClassifierDataset, ClassifierPipeline, ClassifierMetrics]):
    """Predicts a class or a number for each text or numeric sequence, or for each step of a sequence.

    The parameters are those of `gatework classify`. Each method takes a table (a DataFrame or a path) with
    column names, or a list of texts or of (steps, channels) arrays. It is also a scikit-learn estimator.
    """

    task, config_class = "classify", ClassifierConfig

    def __init__(
        self,
        *,
        cell: str = "lstm",
        hidden: int | None = None,
        layers: int | None = None,
        bidirectional: bool = True,
        dropout: float | None = None,
        epochs: int | None = None,
        vectors: str | os.PathLike[str] | None = None,
        encoder: str | os.PathLike[str] | None = None,
        models: str | Sequence[str] = MODELS,
        class_weight: str | Mapping[Any, float] = "mild",
        regression: bool | None = None,
        multi_label: bool | None = None,
        seed: int = 0,
        max_time: float | None = None,
        device: str = "auto",
    ) -> None:
        super().__init__(locals())

    @refuse_unknown_keywords
    def fit(
        self,
        data: Any,
        label: Any = None,
        *,
        y: Any = None,
        text: Columns = None,
        features: Columns = None,
        per_step: bool | None = None,
        group: Any = None,
        valid: Any = None,
        init_from: str | os.PathLike[str] | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        watch: ProgressCallback | None = None,
        **read_options: Unpack[SequenceKeywords],
    ) -> Self:
        """Train, score on held-out rows, and refit on all of `data`.

        Args:
            label: The label column, or an array of labels. `y` is scikit-learn's name for it. A list of
                labels per input, an indicator matrix or several 0/1 columns make the task multi-label.
            text: The text columns.
            features: The numeric columns of sequences.
            per_step: Whether a table with `id` has a label per step. The default is true if labels change.
            group: The column of each row's subject or document, or an array with one group per input. Whole
                groups are held out. The default is the first column of a composite `id`; "none" disables it.
            valid: Validation data, as a table or as (inputs, labels[, groups]). One half is used for model
                selection and the other is scored. It is never trained on.
            init_from: A saved run to continue from. `data` may add words and labels, and should include the
                old rows, which are never held out.
            out: The output directory for checkpoints and the run.
            resume: Whether to continue the run in `out`.
            overwrite: Whether to replace the run in `out`.
        """

        run = None if init_from is None else read_initial_run(init_from, self.task)

        def read_input() -> FitInput[ClassifierDataset]:
            options, labels = ReadOptions(**dict[str, Any](read_options)), _resolve_label(label, y)
            initial = ClassifierPipeline.from_run(run, self.device) if run else None
            columns, multi_label = (labels, text, features), self.config.multi_label
            if initial:
                check_initial_config(initial, self.config)
                columns, options = initial.input_spec.fill_arguments(data, *columns, options)
                multi_label = initial.target.multi_label or multi_label
            is_per_step = initial.input_spec.per_step if initial and per_step is None else per_step
            examples, spec = read_training_examples(data, *columns, group, is_per_step, options, multi_label)
            dataset, fingerprint = build_dataset(examples, spec, valid, self.config, initial)
            roles = spec.state_dict()["columns"]
            arguments = options.to_dict() | {
                key: roles[key] for key in ("label", "text", "features", "group")
            }
            arguments |= {"per_step": per_step, "valid": None if valid is None else "given"}
            arguments["init_from"] = compute_run_digest(run)
            return FitInput(dataset, fingerprint, arguments, dataset.rows.position_count)

        output = OutputOptions(out, resume, overwrite, inputs=[data, valid, *get_protected_paths(run)])
        return self._fit(read_input, output, watch)

    @refuse_unknown_keywords
    def predict(
        self, data: Any, *, probabilities: bool = False, **keywords: Unpack[PredictKeywords]
    ) -> pd.DataFrame | np.ndarray | list[np.ndarray]:
        """Return a DataFrame for a table. For a list, return an array, or with per-step labels one each."""
        spec = self.pipeline.input_spec
        if not spec.is_array_like(data, keywords):
            frames = [frame for _, frame in self.stream(data, probabilities=probabilities, **keywords)]
            return self._align_index(pd.concat(frames, ignore_index=True), data)
        ((_, examples),) = spec.iter_examples(data, None, keywords, needs_label=False)
        logits = self.pipeline.predict_logits(examples.inputs)
        if self.pipeline.target.is_indicator:
            return self.pipeline.target.decode(logits).astype(int)
        predictions = self._build_columns(logits)["prediction"]
        if isinstance(examples.inputs, Ragged) and spec.per_step:
            return np.split(predictions, examples.inputs.offsets[1:-1])
        return predictions

    @refuse_unknown_keywords
    def predict_proba(self, data: Any, **keywords: Unpack[PredictKeywords]) -> pd.DataFrame | np.ndarray:
        """Return calibrated probabilities: a DataFrame for a table, or an array in `classes_` order."""
        self._check_has_classes()
        logits = np.concatenate([logits for _, _, logits in self._iter_logits(data, keywords)])
        probabilities = self.pipeline.target.compute_probabilities(logits)
        if self.pipeline.input_spec.is_array_like(data, keywords):
            return probabilities[:, self.pipeline.target.get_class_order()]
        return self._align_index(pd.DataFrame(probabilities, columns=self.labels), data)

    @refuse_unknown_keywords
    def stream(
        self, data: Any, *, probabilities: bool = False, **keywords: Unpack[PredictKeywords]
    ) -> Iterator[tuple[Table | None, pd.DataFrame]]:
        """Yield predictions in chunks, each with its input rows. Texts need constant memory."""
        if probabilities:
            self._check_has_classes()
        for table, examples, logits in self._iter_logits(data, keywords):
            columns = self._build_columns(logits, probabilities)
            is_row_wise = table is not None and examples.source_rows is None
            if isinstance(examples.inputs, Ragged) and not (self.pipeline.input_spec.per_step or is_row_wise):
                table, columns = None, {"id": np.array(examples.names, object)} | columns
            yield table, pd.DataFrame(columns)

    @refuse_unknown_keywords
    def evaluate(
        self, data: Any = None, label: Any = None, *, y: Any = None, **keywords: Unpack[EvaluateKeywords]
    ) -> ClassifierEvaluation:
        """Score on `data`, or return the held-out scores of training."""
        if data is None:
            return self.metrics
        spec = self.pipeline.input_spec
        chunks = (chunk for _, chunk in spec.iter_examples(data, _resolve_label(label, y), keywords, True))
        return evaluation.evaluate_examples(self.pipeline, chunks, spec.resolve_options(keywords))

    def score(self, data: Any, label: Any = None, *, y: Any = None) -> float:
        """Return the accuracy, the micro F1 for multi-label data, or R² for regression."""
        scores = self.evaluate(data, label, y=y)
        if self.pipeline.target.multi_label:
            return scores["micro_f1"]
        return scores["accuracy"] if self.labels else scores["r2"]

    def explain(self, text: str) -> pd.DataFrame:
        """Return each word of `text`, and the drop in the prediction's log-odds or value without it."""
        effects = evaluation.compute_word_effects(self.pipeline, tokenize_texts([text]))
        return pd.DataFrame(effects, columns=["word", "effect"])

    def build_export_spec(self) -> "ExportSpec":
        from gatework.tasks.classification.export import build_export_spec

        return build_export_spec(self.pipeline)

    def _train(
        self, context: FitContext[ClassifierConfig], dataset: ClassifierDataset
    ) -> FitResult[ClassifierPipeline, ClassifierMetrics]:
        with limit_blas_threads():
            return train_classifier(context, dataset)

    def _load_pipeline(self, run: SavedRun) -> ClassifierPipeline:
        return ClassifierPipeline.from_run(run, self.device)

    def _build_report(self) -> "Page":
        from gatework.tasks.classification.report import build_classifier_page

        return build_classifier_page(self.pipeline.input_spec.roles.label, self.metrics)

    @property
    def labels(self) -> list[Any]:
        """The classes, in their original types. Empty for regression."""
        return self.pipeline.target.get_label_values().tolist()

    @property
    def classes_(self) -> np.ndarray:
        """`labels`, sorted as scikit-learn expects."""
        if self._result is None or not len(values := self.pipeline.target.get_label_values()):
            raise AttributeError("A Classifier has classes once it is fitted to labels.")
        return values[self.pipeline.target.get_class_order()]

    def __sklearn_is_fitted__(self) -> bool:
        return self._result is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        is_regression = bool(self.config.regression) if self._result is None else not self.labels
        return Tags(
            "regressor" if is_regression else "classifier",
            TargetTags(required=True),
            classifier_tags=None if is_regression else ClassifierTags(multi_label=True),
            regressor_tags=RegressorTags() if is_regression else None,
            input_tags=InputTags(one_d_array=True, three_d_array=True, string=True, allow_nan=True),
        )

    def _check_has_classes(self) -> None:
        if not self.pipeline.target.labels:
            raise SettingError("This run predicts a number, so it has no probabilities.")

    def _align_index(self, frame: pd.DataFrame, data: Any) -> pd.DataFrame:
        """Copy the index of `data`, by which pandas aligns an assignment."""
        if not isinstance(data, pd.DataFrame):
            return frame
        spec = self.pipeline.input_spec
        is_row_wise = spec.is_text or spec.per_step or (not spec.roles.id and len(frame) == len(data))
        return frame.set_axis(data.index) if is_row_wise else frame

    def _build_columns(self, logits: np.ndarray, per_class: bool = False) -> dict[str, np.ndarray]:
        target = self.pipeline.target
        y_pred = target.decode(logits)
        if not target.labels:
            return {"prediction": y_pred}
        probabilities, values = target.compute_probabilities(logits), target.get_label_values()
        if target.multi_label:
            columns = {
                "prediction": np.fromiter((values[row].tolist() for row in y_pred), object, len(y_pred))
            }
        else:
            columns = {
                "prediction": values[y_pred],
                "probability": probabilities[np.arange(len(y_pred)), y_pred],
            }
        if per_class:
            columns |= {f"p({label})": probabilities[:, index] for index, label in enumerate(target.labels)}
        return columns

    def _iter_logits(
        self, data: Any, keywords: PredictKeywords
    ) -> Iterator[tuple[Table | None, Examples, np.ndarray]]:
        spec = self.pipeline.input_spec
        for table, examples in spec.iter_examples(data, keywords.get("label"), keywords, needs_label=False):
            logits = self.pipeline.predict_logits(examples.inputs)
            if spec.per_step and examples.source_rows is not None:
                logits = logits[np.argsort(examples.source_rows)]
            yield table, examples, logits


def _resolve_label(label: Any, y: Any) -> Any:
    if label is not None and y is not None:
        raise SettingError("label and y are two names for one parameter. Pass only one of them.")
    return y if label is None else label
