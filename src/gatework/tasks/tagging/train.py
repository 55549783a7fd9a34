"""Trains and scores a tagger on each evaluation split, and refits it on all sentences."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from gatework.data.splits import plan_evaluation
from gatework.data.tabular.table import format_count, format_list
from gatework.data.text.word_vectors import WordVectors
from gatework.errors import DataError
from gatework.metrics.classification import NOT_EVALUATED_MESSAGE
from gatework.metrics.formatting import qualify_verdict
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.pretokenizer import find_clitics
from gatework.preprocessing.text.subwords import infer_ngram_range
from gatework.preprocessing.text.tagger_features import TokenizedSentences
from gatework.preprocessing.text.tokenization import hash_sequences, hash_words, normalize_casefold
from gatework.tasks.base import FitResult
from gatework.tasks.common.embedding import FeatureVocabulary
from gatework.tasks.common.encoder import PretrainedTextEncoder
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.metrics import summarize_history
from gatework.tasks.common.train import NetworkTrainer
from gatework.tasks.common.warm_start import (
    NOT_EVALUATED_AFTER_UPDATE,
    ReplaySampler,
    TrainingRecord,
    extend_vocabulary,
    plan_update_evaluation,
)
from gatework.tasks.tagging import evaluation
from gatework.tasks.tagging.baselines import MostFrequentTagBaseline, fit_linear_baseline
from gatework.tasks.tagging.config import infer_hyperparameters
from gatework.tasks.tagging.dataset import TaggerDataset
from gatework.tasks.tagging.network import TaggerNetwork
from gatework.tasks.tagging.pipeline import TaggerPipeline, Tags
from gatework.tasks.tagging.scheme import TagScheme
from gatework.training import LossOutput, TrainingHistory, fork_seeded_rng

_MAX_STATES, _MAX_FEATURES = 2000, 300_000


class TaggerInput(NamedTuple):
    """`initial` is the pipeline of `init_from`, and `initial_tags` are its training tags."""

    dataset: TaggerDataset
    encoder: PretrainedTextEncoder | None
    initial: TaggerPipeline | None
    initial_tags: list[str]


@dataclass(frozen=True, eq=False)
class _PipelineTrainer:
    """Its rows are the sentences of the training data, followed by those of the validation file."""

    trainer: NetworkTrainer
    inputs: TaggerInput
    scheme: TagScheme
    sentences: TokenizedSentences
    tags: Tags
    vectors: WordVectors | None
    context: Ragged | None

    @cached_property
    def keys(self) -> np.ndarray:
        return hash_sequences(self.sentences.texts.tokens.with_values(self.sentences.token_keys))

    @cached_property
    def example_keys(self) -> np.ndarray:
        return self.keys + hash_words(map("\n".join, self.tags))

    @property
    def record(self) -> TrainingRecord:
        return self.inputs.initial.record if self.inputs.initial else TrainingRecord.make_empty()

    def infer_hyperparameters(self, rows: np.ndarray) -> Hyperparameters:
        lengths, config = self.sentences.texts.lengths[rows], self.trainer.context.config
        if (initial := self.inputs.initial) is None:
            return infer_hyperparameters(lengths, self.context is not None).apply_config(config)
        sampler = ReplaySampler.from_record(self.record, self.example_keys[rows], lengths)
        defaults = infer_hyperparameters(np.resize(lengths, sampler.total_count), self.context is not None)
        has_new_tags = self.scheme.state_count > initial.scheme.state_count
        return sampler.scale_schedule(initial.network.hyperparameters, defaults, config, has_new_tags)

    def fit(
        self, rows: np.ndarray, validation_rows: np.ndarray, hyperparameters: Hyperparameters
    ) -> tuple[TaggerPipeline, TrainingHistory]:
        tokens, initial = self.sentences.texts.tokens.take(rows), self.inputs.initial
        states = tokens.with_values(np.concatenate([self.scheme.encode(self.tags[row]) for row in rows]))
        sampler = initial and ReplaySampler.from_record(self.record, self.example_keys[rows], tokens.lengths)
        validation, y_true = self.sentences.take(validation_rows), [self.tags[row] for row in validation_rows]
        mean_batch_tokens = hyperparameters.batch_size * tokens.lengths.mean()

        def compute_loss(batch: np.ndarray) -> LossOutput:
            batch = sampler.sample_rows(batch) if sampler else batch
            inputs = bags, tokens.take(batch), self.take_context(rows[batch])
            return pipeline.network.compute_loss(*inputs, states.take(batch), mean_batch_tokens)

        def compute_validation_error() -> float:
            y_pred = pipeline.predict_tags(validation, bags, self.take_context(validation_rows))
            return 1 - evaluation.compute_primary_metric(y_true, y_pred, self.scheme).value

        with fork_seeded_rng(self.trainer.context.config.seed, self.trainer.context.device):
            pipeline = self._build_pipeline(rows, states.values, hyperparameters)
            bags, validate = (
                pipeline.encode_features(validation),
                compute_validation_error if y_true else None,
            )
            lengths = sampler.lengths if sampler else tokens.lengths
            history = self.trainer.train(pipeline.network, hyperparameters, lengths, compute_loss, validate)
        return pipeline, history

    def take_context(self, rows: np.ndarray) -> Ragged | None:
        return self.context and self.context.take(rows)

    def _build_pipeline(
        self, rows: np.ndarray, states: np.ndarray, hyperparameters: Hyperparameters
    ) -> TaggerPipeline:
        """Fit everything on `rows` except the network's weights."""
        (corpus, _), encoder, initial, _ = self.inputs
        sentences, scheme = self.sentences.take(rows), self.scheme
        ngram_range = initial.ngram_range if initial else infer_ngram_range(sentences.texts)
        features, word_counts = sentences.extract_features(ngram_range)[0], sentences.texts.count_words()
        keys = HashVocabulary.fit(features.values, np.repeat(word_counts, features.lengths), 2, _MAX_FEATURES)
        vocabulary, seen_states = FeatureVocabulary(keys, self.vectors), np.unique(states)
        baseline = MostFrequentTagBaseline.fit(sentences.token_keys, states, scheme)
        clitics, tag_values, linear = (
            find_clitics(sentences.surface_forms, word_counts),
            corpus.tag_values,
            None,
        )
        if initial:
            vocabulary = extend_vocabulary(initial.vocabulary, vocabulary)
            initial_states = np.flatnonzero(initial.network.crf.allowed[:, :-1].any(0).cpu())
            seen_states = np.union1d(seen_states, initial_states)
            clitics = sorted({*clitics, *initial.clitics}, key=lambda suffix: (-len(suffix), suffix))
            tag_values = initial.tag_values | tag_values
            # Baselines that were fitted on more data than `rows` are kept, so that they stay competitive.
            if len(initial.baseline.words) > len(baseline.words):
                baseline, linear = initial.baseline.extend(baseline), initial.linear_baseline
            else:
                baseline = baseline.extend(initial.baseline)
        if not linear and (context := self.take_context(rows)):
            linear = fit_linear_baseline(context.values, states, scheme)
        context_size = encoder.size if encoder else 0
        build_network = partial(TaggerNetwork, hyperparameters, vocabulary, scheme.state_count, context_size)
        self.trainer.check_memory(build_network, hyperparameters, sentences.texts.lengths)
        network = build_network()
        network.crf.allowed = torch.from_numpy(scheme.get_allowed_transitions(seen_states))
        if initial:
            network.initialize_from(initial.network)
        parts = scheme, vocabulary, ngram_range, network.to(self.trainer.context.device), baseline, clitics
        record = self.record.add_rows(self.keys[rows], self.example_keys[rows])
        return TaggerPipeline(*parts, corpus.format, corpus.schema, tag_values, record, encoder, linear)


def train_tagger(
    trainer: NetworkTrainer, inputs: TaggerInput
) -> FitResult[TaggerPipeline, evaluation.TaggerMetrics]:
    ((corpus, valid), encoder, initial, initial_tags), config = inputs, trainer.context.config
    training_tags = initial.scheme.convert(corpus.tags) if initial else corpus.tags
    scheme = initial.scheme.extend(training_tags) if initial else TagScheme.from_tags(training_tags)
    training_tags = scheme.respell(training_tags)
    sentences, tags, groups, notes = corpus.sentences, training_tags, corpus.groups, list(corpus.notes)
    if valid:
        sentences, tags, notes = (
            sentences + valid.sentences,
            tags + scheme.convert(valid.tags),
            notes + valid.notes,
        )
        groups = groups and valid.groups and groups._replace(ids=groups.ids + valid.groups.ids)
    tag_names = list(dict.fromkeys([*dict(Counter(chain(*training_tags)).most_common()), *initial_tags]))
    if len(tag_names) < 2 or scheme.state_count > _MAX_STATES:
        raise DataError(
            f"The data has {format_count(len(tag_names), 'tag')}: {format_list(tag_names)}. The limits "
            f"are 2 to {_MAX_STATES:,} tags, or {_MAX_STATES // 4 - 1} span types. Check the column in `tag`."
        )
    notes += _describe_tags(scheme, training_tags, tag_names)
    tokenized, context = TokenizedSentences.from_sentences(sentences), None
    vectors = trainer.read_vectors(set(map(normalize_casefold, tokenized.surface_forms)))
    if encoder:
        context = encoder.encode_sentences(sentences, trainer.context.progress_callback).words
        notes.append(f"tokens encoded by {encoder.name}, revision {encoder.revision}")
    fitter = _PipelineTrainer(trainer, inputs, scheme, tokenized, tags, vectors, context)

    # Stratifying by each sentence's rarest tag puts every tag in the training set.
    tag_ranks = {tag: rank for rank, tag in enumerate(tag_names)}
    strata = np.array([max(tag_ranks.get(tag, 0) for tag in sentence_tags) for sentence_tags in tags])
    group_ids = None if groups is None else pd.Series(groups.ids, dtype=object).to_numpy()
    arguments, start = (fitter.keys, strata, config.seed, group_ids), len(corpus.tags) if valid else None
    if initial:
        is_seen = initial.record.find_seen_rows(fitter.keys, start)
        plan = plan_update_evaluation(is_seen, *arguments, validation_start=start)
        notes.append(initial.record.describe_rows(is_seen, "sentences"))
    else:
        plan = plan_evaluation(
            *arguments, validation_start=start, is_time_limited=config.max_time is not None
        )
    hyperparameters = fitter.infer_hyperparameters(plan.splits[0].training)
    predictions = []
    for index, split in enumerate(trainer.iterate_splits(plan)):
        fold_pipeline, fold_history = fitter.fit(split.training, split.validation, hyperparameters)
        if index == 0:
            pipeline, history = fold_pipeline, fold_history
        if test_sentences := [sentences[row] for row in split.test]:
            test_context = fitter.take_context(split.test)
            predictions.append(evaluation.compute_predictions(fold_pipeline, test_sentences, test_context))

    comparison = evaluation.TaggerComparison(model="network", verdict=NOT_EVALUATED_MESSAGE, scores=[])
    if predictions:
        rows = plan.test_rows
        test_sentences, y_true = [sentences[row] for row in rows], [tags[row] for row in rows]
        comparison = evaluation.compare_models(predictions, test_sentences, y_true, scheme, plan.units[rows])
    elif initial:
        comparison["verdict"] = NOT_EVALUATED_AFTER_UPDATE
    if plan.needs_refit:
        # Updating the scored network with the held-out rows is as accurate as training again.
        rows, fitter = (
            np.arange(len(tags)),
            replace(fitter, inputs=inputs._replace(initial=initial or pipeline)),
        )
        pipeline, _ = fitter.fit(rows, rows[:0], fitter.infer_hyperparameters(rows))
    metrics: evaluation.TaggerMetrics = {
        **comparison,
        **plan.to_metrics(groups.name if groups else ""),
        "network": f"{hyperparameters}, CRF",
        "tags": sorted(tag_names),
        "counts": corpus.counts,
        "notes": notes,
        "learning": summarize_history(history, "error"),
    }
    metrics["verdict"] = qualify_verdict(metrics)
    return FitResult(pipeline, metrics)


def _describe_tags(scheme: TagScheme, sentences: Tags, tag_names: list[str]) -> list[str]:
    names = scheme.names if scheme.notation else tag_names
    if not scheme.notation:
        return [f"{format_count(len(names), 'tag')}: {format_list(names)}"]
    notes = [f"{scheme.notation} spans of {format_count(len(names), 'type')}: {format_list(names)}"]
    if count := sum(scheme.decode(np.array(scheme.encode(tags))) != tags for tags in sentences):
        notes.append(f"{format_count(count, 'sentence')} breaking the notation, read as conlleval does")
    return notes
