"""`gatework.LanguageModel`."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Self, Unpack, overload

import pandas as pd

from gatework._validation import refuse_unknown_keywords
from gatework.data.text.corpus import TextSource, encode_corpus, open_text
from gatework.runs import SavedRun
from gatework.tasks.base import Estimator, FitResult
from gatework.tasks.common import warm_start
from gatework.tasks.context import FitContext
from gatework.tasks.language_modeling.config import LanguageModelConfig
from gatework.tasks.language_modeling.dataset import LanguageModelDataset, read_fit_input
from gatework.tasks.language_modeling.evaluation import LanguageModelMetrics, TextEvaluation, evaluate_text
from gatework.tasks.language_modeling.generation import SamplingConfig, SamplingKeywords, generate_text
from gatework.tasks.language_modeling.pipeline import LanguageModelPipeline
from gatework.tasks.language_modeling.train import train_language_model
from gatework.training import OutputOptions, ProgressCallback

if TYPE_CHECKING:
    from gatework.export import ExportSpec
    from gatework.report import Page

_LINES_PER_CHUNK = 5000


class LanguageModel(
    Estimator[LanguageModelConfig, LanguageModelDataset, LanguageModelPipeline, LanguageModelMetrics]
):
    """Predicts the next word or character. Each `text` is a file path or a list of lines.

    The parameters are the options of `gatework lm`. Those left as None are inferred from the corpus.
    """

    task, config_class = "lm", LanguageModelConfig

    def __init__(
        self,
        *,
        unit: str | None = None,
        vocabulary: int = 20_000,
        cell: str = "lstm",
        hidden: int | None = None,
        layers: int = 2,
        dropout: float | None = None,
        recurrent_dropout: float | None = None,
        tied: bool = True,
        epochs: int | None = None,
        seed: int = 0,
        max_time: float | None = None,
        device: str = "auto",
    ) -> None:
        super().__init__(locals())

    @refuse_unknown_keywords
    def fit(
        self,
        text: TextSource,
        valid: TextSource | None = None,
        *,
        encoding: str | None = None,
        init_from: str | os.PathLike[str] | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        watch: ProgressCallback | None = None,
        start_time: float | None = None,
    ) -> Self:
        """Train on `text`. Without `valid`, the end of `text` is held out.

        Args:
            init_from: A saved run to continue training. Its architecture and `unit` are kept.
            out: The output directory, for checkpoints and the saved run.
            start_time: The `time.perf_counter()` from which `max_time` counts. The default is now.
        """
        run = None if init_from is None else warm_start.read_initial_run(init_from, "lm")
        output = OutputOptions(out, resume, overwrite, [text, valid, *warm_start.get_protected_paths(run)])
        read_input = partial(read_fit_input, text, valid, encoding, self.config, run, self.device)
        return self._fit(read_input, output, watch, start_time)

    @overload
    def evaluate(self, text: None = None) -> LanguageModelMetrics: ...
    @overload
    def evaluate(self, text: TextSource, *, encoding: str | None = None) -> TextEvaluation: ...
    @refuse_unknown_keywords
    def evaluate(
        self, text: TextSource | None = None, *, encoding: str | None = None
    ) -> LanguageModelMetrics | TextEvaluation:
        """Return the exact perplexity of `text` as one sequence, or without it the held-out scores."""
        if text is None:
            return self.metrics
        with open_text(text, encoding, self.pipeline.schema.encoding) as stream:
            return evaluate_text(self.pipeline, encode_corpus(self.pipeline.vocabulary, stream))

    @refuse_unknown_keywords
    def predict(self, text: TextSource, *, encoding: str | None = None) -> pd.DataFrame:
        """Return a row per line. `prediction` is its natural log-probability, line end included."""
        return pd.concat(self.stream(text, encoding=encoding), ignore_index=True)

    @refuse_unknown_keywords
    def stream(self, text: TextSource, *, encoding: str | None = None) -> Iterator[pd.DataFrame]:
        """Yield the rows of `predict` in chunks."""
        with open_text(text, encoding, self.pipeline.schema.encoding) as stream:
            while True:
                yield (chunk := self.pipeline.score_lines(islice(stream, _LINES_PER_CHUNK)))
                if len(chunk) < _LINES_PER_CHUNK:
                    return

    @refuse_unknown_keywords
    def generate(self, prompt: str = "", **sampling: Unpack[SamplingKeywords]) -> str:
        """Return `prompt` followed by `length` sampled tokens."""
        return "".join(self.pieces(prompt, **sampling))

    @refuse_unknown_keywords
    def pieces(self, prompt: str = "", **sampling: Unpack[SamplingKeywords]) -> Iterator[str]:
        """Yield the text of `generate`: the prompt, and then one token at a time."""
        return generate_text(self.pipeline, prompt, SamplingConfig(**sampling))

    def build_export_spec(self) -> "ExportSpec":
        from gatework.tasks.language_modeling.export import build_export_spec

        return build_export_spec(self.pipeline)

    def _train(
        self, context: FitContext[LanguageModelConfig], dataset: LanguageModelDataset
    ) -> FitResult[LanguageModelPipeline, LanguageModelMetrics]:
        return train_language_model(context, dataset)

    def _load_pipeline(self, run: SavedRun) -> LanguageModelPipeline:
        return LanguageModelPipeline.from_run(run, self.device)

    def _build_report(self) -> "Page":
        from gatework.tasks.language_modeling.report import build_report

        unit = self.pipeline.vocabulary.unit
        sample = self.generate(length=100 if unit == "words" else 400, temperature=0.8)
        return build_report(self.metrics, unit, sample)
