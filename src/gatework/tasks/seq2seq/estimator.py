"""`gatework.Seq2Seq`."""

import logging
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import pandas as pd

from gatework._validation import refuse_unknown_keywords, validate_parameter
from gatework.data.io.readers import is_table
from gatework.data.options import Columns, SequenceKeywords
from gatework.errors import SettingError
from gatework.runs import SavedRun, compute_fingerprint
from gatework.tasks.base import Estimator, FitInput, FitResult
from gatework.tasks.common import warm_start
from gatework.tasks.context import FitContext
from gatework.tasks.seq2seq.columns import InputKeywords, InputOptions
from gatework.tasks.seq2seq.config import BEAM_SIZE, Seq2SeqConfig
from gatework.tasks.seq2seq.dataset import iter_source_chunks, read_examples
from gatework.tasks.seq2seq.evaluation import Seq2SeqEvaluation, Seq2SeqMetrics, compute_metrics
from gatework.tasks.seq2seq.pipeline import Seq2SeqPipeline
from gatework.tasks.seq2seq.pretrained import PretrainedEncoder
from gatework.tasks.seq2seq.sources import Sources, is_image_input, read_python_sources
from gatework.tasks.seq2seq.train import Seq2SeqDataset, train_seq2seq
from gatework.training import OutputOptions, ProgressCallback

if TYPE_CHECKING:
    from gatework.export import ExportSpec
    from gatework.report import Page

logger = logging.getLogger("gatework")

_TableLike = str | os.PathLike[str] | pd.DataFrame | dict[str, Any]


class Seq2Seq(Estimator[Seq2SeqConfig, Seq2SeqDataset, Seq2SeqPipeline, Seq2SeqMetrics]):
    """Generates a text from a text, a feature vector or an image. Sizes that are None are inferred.

    Args:
        source_units: The source tokens: "words" or "characters".
        target_units: The target tokens: "words" or "characters".
        encoder: A pretrained image model: its name on the Hugging Face Hub, or its directory.
    """

    task, config_class = "seq2seq", Seq2SeqConfig

    def __init__(
        self,
        *,
        cell: str = "lstm",
        hidden: int | None = None,
        layers: int | None = None,
        bidirectional: bool = True,
        dropout: float | None = None,
        epochs: int | None = None,
        vectors: None = None,
        source_units: str | None = None,
        target_units: str | None = None,
        beam: int = 4,
        encoder: str | os.PathLike[str] | None = None,
        seed: int = 0,
        max_time: float | None = None,
        device: str = "auto",
    ) -> None:
        super().__init__(locals())

    @refuse_unknown_keywords
    def fit(
        self,
        data: Any,
        targets: Any = None,
        *,
        source: str | int | None = None,
        target: Columns = None,
        features: Columns = None,
        group: Any = None,
        images: str | os.PathLike[str] | None = None,
        init_from: str | os.PathLike[str] | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        watch: ProgressCallback | None = None,
        **read_options: Unpack[SequenceKeywords],
    ) -> Self:
        """Train, and score on held-out sources.

        Args:
            data: A table or its path; or (source, target) pairs; or, with `targets`, a list of texts, an
                (N, features) array, or a list of image paths or Pillow images.
            targets: A text for each source. A vector or an image may have a list of several.
            source: The source column.
            target: The target column.
            features: The numeric columns of a source vector.
            group: A column, or one value per source. A group is never divided between splits.
            images: The directory or zip of the images that the sources name.
            init_from: A saved run to continue training. Its architecture and encoder are kept.
            out: The directory for checkpoints and the finished run.
        """
        roles = {"source": source, "target": target, "features": features, "group": group, "images": images}
        options = InputOptions.from_keywords({**read_options, **roles})
        run = None if init_from is None else warm_start.read_initial_run(init_from, "seq2seq", "caption")
        output = OutputOptions(out, resume, overwrite, [data, images, *warm_start.get_protected_paths(run)])
        return self._fit(lambda: self._read_input(data, targets, options, run), output, watch)

    @overload
    def predict(
        self, data: _TableLike, *, beam: int | None = None, **options: Unpack[InputKeywords]
    ) -> pd.DataFrame: ...
    @overload
    def predict(
        self, data: Any, *, beam: int | None = None, **options: Unpack[InputKeywords]
    ) -> list[str]: ...
    @refuse_unknown_keywords
    def predict(
        self, data: Any, *, beam: int | None = None, **options: Unpack[InputKeywords]
    ) -> pd.DataFrame | list[str]:
        """Return a DataFrame with a `prediction` column for a table, and otherwise a list of texts.

        A caption model also takes the path of an image, a directory or a zip, and adds an `image` column.
        """
        frame = pd.concat(self.stream(data, beam=beam, **options), ignore_index=True)
        return frame.drop(columns="source", errors="ignore") if is_table(data) else list(frame["prediction"])

    @refuse_unknown_keywords
    def stream(
        self, data: Any, *, beam: int | None = None, **options: Unpack[InputKeywords]
    ) -> Iterator[pd.DataFrame]:
        """Yield the predictions in chunks, in constant memory, with each `source` text or `image` name."""
        spec, beam_size = self.pipeline.input_spec, self._resolve_beam_size(beam)
        kind, input_options = spec.columns.kind, InputOptions.from_keywords(options)
        data = [data] if kind == "images" and is_image_input(data) else data
        if is_table(data):
            chunks: Iterable[Sources] = iter_source_chunks(data, input_options, spec)
        else:
            chunks = [read_python_sources(data, kind, input_options.images)]
        for sources in chunks:
            columns = {"text": {"source": sources.names}, "images": {"image": sources.names}}.get(kind, {})
            yield pd.DataFrame(columns | {"prediction": self.pipeline.predict(sources, beam_size)}, dtype=str)

    @refuse_unknown_keywords
    def evaluate(
        self,
        data: Any = None,
        targets: Any = None,
        *,
        beam: int | None = None,
        **options: Unpack[InputKeywords],
    ) -> Seq2SeqEvaluation:
        """Score on `data`, or return the held-out scores of training."""
        if data is None:
            return self.metrics
        pipeline, beam_size = self.pipeline, self._resolve_beam_size(beam)
        examples, _ = read_examples(data, targets, InputOptions.from_keywords(options), pipeline.input_spec)
        encoder = pipeline.image_encoder
        values = encoder.extract_features(examples.sources.items) if encoder else examples.values
        outputs = pipeline.generate_with_baselines(values, beam_size)
        return compute_metrics(outputs, examples, pipeline.target_tokenizer.units)

    def build_export_spec(self) -> "ExportSpec":
        from gatework.tasks.seq2seq.export import build_export_spec

        return build_export_spec(self.pipeline, self.task, self.config.beam)

    def _read_input(
        self, data: Any, targets: Any, options: InputOptions, run: SavedRun | None
    ) -> FitInput[Seq2SeqDataset]:
        initial = Seq2SeqPipeline.from_run(run, self.device) if run else None
        examples, spec = read_examples(data, targets, options, initial.input_spec if initial else None)
        for note in examples.notes[:1]:
            logger.info("%s", note)
        self.task = "caption" if spec.columns.kind == "images" else "seq2seq"
        saved_options = options.read_options.to_dict()
        saved_options |= {"source": options.source, "target": options.target, "features": options.features}
        # A list of groups is covered by the data fingerprint.
        saved_options["group"] = options.group if isinstance(options.group, str) else None
        saved_options["init_from"], encoder = warm_start.compute_run_digest(run), None
        if initial:
            encoder, source = initial.image_encoder, initial.source_tokenizer
            warm_start.check_encoder(self.config.encoder, encoder.name if encoder else None)
            units = {"source_units": source and source.units, "target_units": initial.target_tokenizer.units}
            warm_start.check_architecture(self.config, units)
            if spec.columns.kind == "vectors":
                initial.check_feature_count(examples.values)
        elif self.config.encoder is not None:
            if spec.columns.kind != "images":
                raise SettingError(f"`encoder` is for images, but these sources are {spec.columns.kind}.")
            encoder = PretrainedEncoder.from_pretrained(self.config.encoder, self.device)
            saved_options["encoder_digest"] = encoder.compute_fingerprint()
        values = ascii(examples.values) if isinstance(examples.values, list) else examples.values
        fingerprint = compute_fingerprint([values, ascii(examples.targets), examples.groups])
        dataset, position_count = Seq2SeqDataset(examples, spec, encoder, initial), None
        if isinstance(examples.values, list):  # Characters are an upper bound on tokens.
            position_count = sum(map(len, chain(examples.values, *examples.targets)))
        return FitInput(dataset, fingerprint, saved_options, position_count)

    def _train(
        self, context: FitContext[Seq2SeqConfig], dataset: Seq2SeqDataset
    ) -> FitResult[Seq2SeqPipeline, Seq2SeqMetrics]:
        return train_seq2seq(context, dataset)

    def _get_state_dict(self, directory: Path) -> dict[str, Any]:
        images = self.pipeline.input_spec.images
        return self.pipeline.state_dict() | {"images": images and make_relative_path(images, directory)}

    def _load_pipeline(self, run: SavedRun) -> Seq2SeqPipeline:
        return Seq2SeqPipeline.from_run(run, self.device)

    def _build_report(self) -> "Page":
        from gatework.tasks.seq2seq.report import build_seq2seq_page

        return build_seq2seq_page(self.metrics, self.pipeline.report_arrays)

    def _resolve_beam_size(self, beam: int | None) -> int:
        return self.config.beam if beam is None else validate_parameter("beam", beam, BEAM_SIZE)


def make_relative_path(path: Path, run_directory: str | os.PathLike[str]) -> str:
    """Return `path` relative to `run_directory`, or its last component if they share only the root."""
    resolved_path, resolved_directory = path.resolve(), Path(run_directory).resolve()
    # From the root, a relative path would contain the whole absolute one.
    if resolved_path.parts[:2] != resolved_directory.parts[:2]:
        return path.name
    return Path(os.path.relpath(resolved_path, resolved_directory)).as_posix()
