"""`gatework.Tagger`."""

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from gatework._validation import refuse_unknown_keywords
from gatework.data.text.conll import Sentence
from gatework.errors import SettingError
from gatework.preprocessing.text.tagger_features import TokenizedSentences
from gatework.runs import SavedRun
from gatework.tasks.base import Estimator, FitInput, FitResult
from gatework.tasks.common import warm_start
from gatework.tasks.common.encoder import PretrainedTextEncoder
from gatework.tasks.common.train import NetworkTrainer
from gatework.tasks.context import FitContext
from gatework.tasks.tagging.config import FileKeywords, FileOptions, TaggerConfig
from gatework.tasks.tagging.dataset import (
    iter_unlabelled_sentences,
    read_corpus,
    read_fit_input,
    to_nested_lists,
)
from gatework.tasks.tagging.evaluation import TaggerEvaluation, TaggerMetrics, evaluate_corpus
from gatework.tasks.tagging.file_format import FormatPrior
from gatework.tasks.tagging.pipeline import TaggerPipeline, Tags
from gatework.tasks.tagging.records import Record
from gatework.tasks.tagging.train import TaggerInput, train_tagger
from gatework.training import OutputOptions, ProgressCallback

if TYPE_CHECKING:
    from gatework.export import ExportSpec
    from gatework.report import Page

_TOKENS_PER_CHUNK = 20_000


class Tagger(Estimator[TaggerConfig, TaggerInput, TaggerPipeline, TaggerMetrics]):
    """Predicts a tag for each token. The parameters are the options of `gatework tag`."""

    task, config_class = "tag", TaggerConfig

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
        seed: int = 0,
        max_time: float | None = None,
        device: str = "auto",
    ) -> None:
        super().__init__(locals())

    @refuse_unknown_keywords
    def fit(
        self,
        data: Any,
        tags: Any = None,
        *,
        y: Any = None,
        group: Any = None,
        valid: Any = None,
        init_from: str | os.PathLike[str] | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        watch: ProgressCallback | None = None,
        **options: Unpack[FileKeywords],
    ) -> Self:
        """Train, score on held-out sentences, and refit on all sentences.

        Args:
            data: The path of a CoNLL-U or column file; or sentences as lists of (word, tag); or sentences
                as lists of words, with `tags` (or scikit-learn's `y`) in lists of the same lengths.
            group: Sentences that share it stay on one side of every split. For a file, a column or the key
                of a "# key = value" comment; for lists, one value per sentence.
            valid: Validation data that is never trained on: like `data`, or a tuple (sentences, tags).
            init_from: A saved run to continue training. Its architecture and encoder are kept.
            out: The output directory, for checkpoints and the saved run.
        """
        run = None if init_from is None else warm_start.read_initial_run(init_from, "tag")
        output = OutputOptions(out, resume, overwrite, [data, valid, *warm_start.get_protected_paths(run)])
        read_input = partial(
            self._read_input, run, data, _select_tags(tags, y), group, valid, FileOptions(**options)
        )
        return self._fit(read_input, output, watch)

    @refuse_unknown_keywords
    def predict(self, data: Any, **options: Unpack[FileKeywords]) -> list[list[Any]]:
        """Return lists of tags for lists of words, and lists of (word, tag) for texts or a file path."""
        if isinstance(data, str | os.PathLike):
            pairs = [(sentence.get_words(), tags) for sentence, tags in self._tag_file(data, options) if tags]
            return [list(zip(words, self._get_tag_values(tags), strict=True)) for words, tags in pairs]
        data = data if hasattr(data, "columns") or not hasattr(data, "__iter__") else list(data)
        if isinstance(data, list) and all(isinstance(text, str) for text in data):
            sentences = list(map(self.pipeline.pretokenizer.split_text, data))
            values = map(self._get_tag_values, self._tag_sentences(sentences))
            return [list(zip(*pair, strict=True)) for pair in zip(sentences, values, strict=True)]
        # A token may be a (word, tag) pair, as in `fit`.
        sentences = [
            [str(token[0] if isinstance(token, tuple | list) and token else token) for token in sentence]
            for sentence in to_nested_lists(data, "sentences")
        ]
        return list(map(self._get_tag_values, self._tag_sentences(sentences)))

    @refuse_unknown_keywords
    def stream(self, path: str | os.PathLike[str], **options: Unpack[FileKeywords]) -> Iterator[str]:
        """Yield the file's text with predicted tags, one sentence at a time, in constant memory."""
        return (sentence.format_with_tags(tags) for sentence, tags in self._tag_file(path, options))

    @refuse_unknown_keywords
    def evaluate(
        self, data: Any = None, tags: Any = None, *, y: Any = None, **options: Unpack[FileKeywords]
    ) -> TaggerEvaluation:
        """Score on `data`, or return the held-out scores of training."""
        if data is None:
            return self.metrics
        corpus = read_corpus(data, _select_tags(tags, y), FileOptions(**options), prior := self._make_prior())
        return evaluate_corpus(self.pipeline, corpus, prior.tags)

    @property
    def tags(self) -> list[Any]:
        """The tags of the training data."""
        return self._get_tag_values(self.metrics["tags"])

    def build_export_spec(self) -> "ExportSpec":
        from gatework.tasks.tagging.export import build_export_spec

        return build_export_spec(self.pipeline)

    def _read_input(self, run: SavedRun | None, *arguments: Any) -> FitInput[TaggerInput]:
        """`arguments` are those of `read_fit_input`."""
        fit_input, initial = (
            read_fit_input(*arguments),
            TaggerPipeline.from_run(run, self.device) if run else None,
        )
        name, encoder = self.config.encoder, initial.encoder if initial else None
        if initial:
            warm_start.check_encoder(name, encoder.name if encoder else None)
        elif name is not None:
            encoder = PretrainedTextEncoder.from_pretrained(name, self.device)
        inputs = TaggerInput(fit_input.dataset, encoder, initial, run.metrics["tags"] if run else [])
        digests = {
            "init_from": warm_start.compute_run_digest(run),
            "encoder_revision": encoder and encoder.revision,
        }
        return FitInput(
            inputs, fit_input.fingerprint, {**fit_input.options, **digests}, fit_input.position_count
        )

    def _train(
        self, context: FitContext[TaggerConfig], dataset: TaggerInput
    ) -> FitResult[TaggerPipeline, TaggerMetrics]:
        return train_tagger(NetworkTrainer(context), dataset)

    def _load_pipeline(self, run: SavedRun) -> TaggerPipeline:
        return TaggerPipeline.from_run(run, self.device)

    def _build_report(self) -> "Page":
        from gatework.tasks.tagging.report import build_report

        return build_report(self.metrics)

    def _get_tag_values(self, tags: list[str]) -> list[Any]:
        values = self.pipeline.tag_values
        return [values.get(tag, tag) for tag in tags] if values else tags

    def _make_prior(self) -> FormatPrior:
        pipeline, tags = self.pipeline, set(self.metrics["tags"])
        return FormatPrior(pipeline.format, pipeline.schema.encoding, tags, pipeline.pretokenizer.is_known)

    def _tag_sentences(self, sentences: list[list[str]]) -> Tags:
        context = self.pipeline.encode_context(sentences)
        return self.pipeline.predict_tags(TokenizedSentences.from_sentences(sentences), context=context)

    def _tag_file(self, path: Any, options: FileKeywords) -> Iterator[tuple[Sentence | Record, list[str]]]:
        tokenize = self.pipeline.pretokenizer.split_text
        sentences = iter_unlabelled_sentences(path, FileOptions(**options), self._make_prior(), tokenize)
        for first in sentences:
            chunk, words = [first], [first.get_words()]
            token_count = len(words[0])
            while token_count + len(chunk) < _TOKENS_PER_CHUNK and (sentence := next(sentences, None)):
                chunk.append(sentence)
                words.append(sentence.get_words())
                token_count += len(words[-1])
            yield from zip(chunk, self._tag_sentences(words), strict=True)


def _select_tags(tags: Any, y: Any) -> Any:
    if tags is not None and y is not None:
        raise SettingError("`tags` and `y` are two names for one argument. Pass only one of them.")
    return y if tags is None else tags
