"""Trains a network and scores it on held-out examples. On small datasets, refits it on all examples."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from gatework.data.splits import DatasetSplit, split_dataset
from gatework.data.tabular.table import format_count
from gatework.metrics.classification import NOT_EVALUATED_MESSAGE
from gatework.preprocessing.seq2seq_sources import encode_sources
from gatework.preprocessing.text.beam_search import MaxLengthRule
from gatework.preprocessing.text.seq2seq_tokenizer import Tokenizer
from gatework.preprocessing.text.tokenization import hash_words
from gatework.tasks.base import FitResult
from gatework.tasks.common import warm_start
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.metrics import summarize_history
from gatework.tasks.common.train import NetworkTrainer
from gatework.tasks.common.warm_start import TrainingRecord
from gatework.tasks.context import FitContext
from gatework.tasks.seq2seq import evaluation
from gatework.tasks.seq2seq.baselines import Baselines
from gatework.tasks.seq2seq.config import Seq2SeqConfig
from gatework.tasks.seq2seq.dataset import Examples, InputSpec
from gatework.tasks.seq2seq.encoders import VectorEncoder
from gatework.tasks.seq2seq.network import Seq2SeqNetwork, infer_hyperparameters
from gatework.tasks.seq2seq.pipeline import Seq2SeqPipeline
from gatework.tasks.seq2seq.pretrained import PretrainedEncoder
from gatework.training import LossOutput, TrainingHistory, fork_seeded_rng

_MAX_VALIDATION_SIZE, _MAX_TEST_SIZE = 1000, 2000
_MIN_SHORTENED_EPOCHS = 10
_MIN_HELD_OUT_FRACTION_FOR_REFIT = 0.1


class Seq2SeqDataset(NamedTuple):
    examples: Examples
    input_spec: InputSpec
    image_encoder: PretrainedEncoder | None
    initial: Seq2SeqPipeline | None  # of `init_from`


class TokenizedPairs:
    """Examples as token ids, with one pair per target. Target i belongs to source `source_ids[i]`."""

    def __init__(
        self,
        examples: Examples,
        source_units: str | None,
        target_units: str | None,
        initial: Seq2SeqPipeline | None = None,
    ) -> None:
        self.examples, values, texts = examples, examples.values, list(chain.from_iterable(examples.targets))
        self.source_tokenizer, is_caption = None, not isinstance(values, list)
        if isinstance(values, list):
            source = initial and initial.source_tokenizer
            self.source_tokenizer = source.extend(values) if source else Tokenizer.fit(values, source_units)
        if initial:
            self.target_tokenizer = initial.target_tokenizer.extend(texts, is_caption)
        else:
            self.target_tokenizer = Tokenizer.fit(texts, target_units, is_caption)
        self.sources = encode_sources(values, self.source_tokenizer)
        self.targets = self.target_tokenizer.encode(texts)
        self.source_ids = np.repeat(np.arange(len(examples)), list(map(len, examples.targets)))
        self.source_lengths = self.sources.lengths[self.source_ids]
        self.lengths = self.source_lengths + self.targets.lengths
        keys, self.initial = examples.keys[self.source_ids] + hash_words(texts), initial
        self.record = (initial.record if initial else TrainingRecord.make_empty()).add_rows(
            examples.keys, keys
        )
        self.sampler = initial and warm_start.ReplaySampler.from_record(initial.record, keys, self.lengths)

    def infer_hyperparameters(self, config: Seq2SeqConfig) -> Hyperparameters:
        lengths, has_text_sources = self.targets.lengths, self.source_tokenizer is not None
        if not (self.initial and self.sampler):
            return infer_hyperparameters(lengths, has_text_sources).apply_config(config)
        defaults = infer_hyperparameters(np.resize(lengths, self.sampler.total_count), has_text_sources)
        return self.sampler.scale_schedule(self.initial.network.hyperparameters, defaults, config)

    def build_network(self, hyperparameters: Hyperparameters) -> Seq2SeqNetwork:
        values, tokenizer = self.sources.values, self.source_tokenizer
        shape = [len(tokenizer)] if tokenizer else [] if values.dtype == np.uint8 else values.shape[1:]
        return Seq2SeqNetwork(hyperparameters, shape, len(self.target_tokenizer))

    def compute_loss(self, network: Seq2SeqNetwork, rows: np.ndarray) -> LossOutput:
        mean_batch_tokens = network.hyperparameters.batch_size * len(self.targets.values) / len(self.targets)
        rows = self.sampler.sample_rows(rows) if self.sampler else rows
        sources = self.sources.take(self.source_ids[rows])
        return network.compute_loss(sources, self.targets.take(rows), mean_batch_tokens)


def train_seq2seq(
    context: FitContext[Seq2SeqConfig], dataset: Seq2SeqDataset
) -> FitResult[Seq2SeqPipeline, evaluation.Seq2SeqMetrics]:
    config, examples = context.config, dataset.examples
    if encoder := dataset.image_encoder:
        # The encoder is frozen, so each image is encoded once, and the features are checkpointed.
        extract = partial(encoder.extract_features, examples.sources.items, context.progress_callback)
        values = context.checkpoints.run_cached_stage("image_features", extract, torch.from_numpy, np.asarray)
        notes = [*examples.notes, f"images encoded by {encoder.name}"]
        examples = replace(examples, values=values, notes=notes)
    is_seen = np.zeros(len(examples), bool)
    if initial := dataset.initial:
        is_seen = initial.record.find_seen_rows(examples.keys)
        examples = replace(
            examples, notes=[*examples.notes, initial.record.describe_rows(is_seen, "sources")]
        )
    new_rows = np.flatnonzero(~warm_start.add_seen_groups(is_seen, examples.groups))
    split = _split_examples(examples.groups, new_rows, config.seed)
    training, validation, test = map(examples.take, split)
    needs_refit = len(test) + len(validation) > _MIN_HELD_OUT_FRACTION_FOR_REFIT * len(new_rows)
    pairs = TokenizedPairs(training, config.source_units, config.target_units, initial)
    hyperparameters = pairs.infer_hyperparameters(config)
    train_pipeline = partial(_train_pipeline, NetworkTrainer(context), dataset)
    pipeline, history = train_pipeline(pairs, hyperparameters, validation, not needs_refit)

    verdict = warm_start.NOT_EVALUATED_AFTER_UPDATE if initial else NOT_EVALUATED_MESSAGE
    metrics: Any = {"model": "network", "verdict": verdict, "scores": [], "samples": []}
    report_arrays: dict[str, np.ndarray] = {}
    if len(test):
        outputs = pipeline.generate_with_baselines(test.values, config.beam)
        samples, report_arrays = evaluation.collect_samples(pipeline, test, outputs, config.seed)
        metrics = {
            **evaluation.compute_metrics(outputs, test, pairs.target_tokenizer.units),
            "samples": samples,
        }
    if needs_refit:
        # Updating the scored network with the held-out examples is about as accurate as training again.
        pairs = TokenizedPairs(examples, None, None, initial or pipeline)
        refit = pairs.infer_hyperparameters(config)
        if pairs.source_tokenizer and not initial:
            refit = _shorten_schedule(refit)
        pipeline, _ = train_pipeline(pairs, refit, None, True)
    units = [
        f"{role} as {tokenizer.units} ({format_count(len(tokenizer), 'token')})"
        for role, tokenizer in (("sources", pairs.source_tokenizer), ("targets", pairs.target_tokenizer))
        if tokenizer
    ]
    metrics |= {
        "network": str(replace(hyperparameters, bidirectional=False)),  # describes the decoder
        "split": split.get_sizes(),
        "refitted": needs_refit,
        "counts": examples.counts,
        "notes": [*examples.notes, " and ".join(units)],
        "learning": summarize_history(history, "dissimilarity"),
    }
    return FitResult(replace(pipeline, report_arrays=report_arrays), metrics)


def _shorten_schedule(update: Hyperparameters) -> Hyperparameters:
    """Halve a long refit. At a higher learning rate that is as accurate for texts, but not for images."""
    epochs = min(max(update.epochs // 2, _MIN_SHORTENED_EPOCHS), update.epochs)
    return replace(
        update, epochs=epochs, learning_rate=update.learning_rate * (update.epochs / epochs) ** 0.5
    )


def _split_examples(groups: np.ndarray, new_rows: np.ndarray, seed: int) -> DatasetSplit:
    """Hold out only `new_rows`, and a capped number of whole groups, because generation is slow."""
    rng, held_out = np.random.default_rng(seed), [new_rows[:0]] * 2
    if len(new_rows):
        split = split_dataset(groups[new_rows], np.zeros(len(new_rows), np.int64), seed)
        ranks, held_out = rng.permutation(groups.max() + 1)[groups[new_rows]], []
        for rows, max_size in ((split.validation, _MAX_VALIDATION_SIZE), (split.test, _MAX_TEST_SIZE)):
            held_out.append(new_rows[rows[ranks[rows] <= np.sort(ranks[rows])[:max_size].max(initial=0)]])
    return DatasetSplit(np.setdiff1d(np.arange(len(groups)), np.concatenate(held_out)), *held_out)


def _train_pipeline(
    trainer: NetworkTrainer,
    dataset: Seq2SeqDataset,
    pairs: TokenizedPairs,
    hyperparameters: Hyperparameters,
    validation: Examples | None,
    is_final: bool,
) -> tuple[Seq2SeqPipeline, TrainingHistory]:
    trainer.check_memory(lambda: pairs.build_network(hyperparameters), hyperparameters, pairs.lengths)
    with fork_seeded_rng(trainer.context.config.seed, trainer.context.device):
        network = pairs.build_network(hyperparameters)
        if isinstance(network.encoder, VectorEncoder):
            network.encoder.fit_standardization(torch.from_numpy(pairs.sources.values))
        length_rule = MaxLengthRule.fit(pairs.source_lengths, pairs.targets.lengths)
        baselines = Baselines.fit(pairs.examples.values, pairs.examples.targets)
        if initial := pairs.initial:
            network.initialize_from(initial.network)
            length_rule = MaxLengthRule(*map(max, length_rule, initial.length_rule))
            baselines = baselines.extend(initial.baselines)
        pipeline = Seq2SeqPipeline(
            pairs.source_tokenizer,
            pairs.target_tokenizer,
            network.to(trainer.context.device),
            length_rule,
            baselines,
            dataset.input_spec,
            dataset.image_encoder,
            pairs.record,
        )
        validate = partial(_validate_pipeline, pipeline, validation) if validation else None
        compute_loss = partial(pairs.compute_loss, network)
        lengths = (pairs.sampler or pairs).lengths
        history = trainer.train(network, hyperparameters, lengths, compute_loss, validate, is_final)
    return pipeline, history


def _validate_pipeline(pipeline: Seq2SeqPipeline, examples: Examples) -> float:
    return evaluation.compute_dissimilarity(pipeline.generate(examples.values, beam_size=1), examples.targets)
