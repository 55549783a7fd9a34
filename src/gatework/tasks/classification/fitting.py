"""Fits the encoder, the linear model and the network of one pipeline, from scratch or from `init_from`."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from gatework.classical.linear import LinearModel
from gatework.data.text.word_vectors import WordVectors
from gatework.tasks.classification import network as networks
from gatework.tasks.classification import update
from gatework.tasks.classification.calibration import calibrate_model
from gatework.tasks.classification.config import ClassifierConfig
from gatework.tasks.classification.dataset import ClassifierDataset, LabelledRows
from gatework.tasks.classification.encoders import NetworkInputs, SequenceEncoder, TextEncoder
from gatework.tasks.classification.pipeline import ClassifierPipeline
from gatework.tasks.classification.target import TargetEncoder
from gatework.tasks.common.encoder import PretrainedTextEncoder
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.train import NetworkTrainer
from gatework.tasks.common.warm_start import ReplaySampler, copy_weights, extend_vocabulary
from gatework.training import LossOutput, TrainingHistory, fork_seeded_rng

Encoder = TextEncoder | SequenceEncoder

# Values of the linear model's inverse regularization C, default first. Dense features need less penalty.
_C_GRIDS = {TextEncoder: (0.3, 1.0, 0.1), SequenceEncoder: (10.0, 100.0, 1.0)}
_MAX_GRID_SEARCH_ROWS = 50_000  # with more, C matters little and each fit is slow
_BPTT_LENGTH = 200  # for per-step labels


@dataclass(frozen=True, eq=False)
class PipelineFitter:
    trainer: NetworkTrainer
    config: ClassifierConfig
    dataset: ClassifierDataset
    vectors: WordVectors | None
    pretrained: PretrainedTextEncoder | None
    initial: ClassifierPipeline | None

    def fit(
        self,
        indices: np.ndarray | None,
        validation: LabelledRows | None,
        hyperparameters: Hyperparameters | None = None,
        linear_c: float | None = None,
        is_single_member: bool = False,
        scored: tuple[ClassifierPipeline, np.ndarray] | None = None,
    ) -> tuple[ClassifierPipeline, TrainingHistory, Hyperparameters, float]:
        """Return an uncalibrated pipeline, its history, the hyperparameters for a refit, and its C.

        Args:
            indices: The training rows, or None for the refit on all rows.
            validation: Selects the epoch and C.
            is_single_member: Train one network of the ensemble, which is enough for a fold.
            scored: A pipeline of texts whose network the refit continues, and the rows that it trained on.
        """
        spec, context, initial = self.dataset.input_spec, self.trainer.context, self.initial
        rows = self.dataset.refit_rows if indices is None else self.dataset.get_rows(indices)
        target = self.dataset.fit_target(rows, self.config)
        encoder, features, initial_linear = self._fit_encoder(rows, target)
        start, is_new = initial, np.ones(len(rows.inputs), bool)
        if initial and not spec.per_step:
            is_new = self._is_new if indices is None else self._is_new[indices]
        elif scored and (extended := _extend_embedding_vocabulary(scored[0].encoder, encoder)):
            start, encoder, is_new[scored[1]] = scored[0], extended, False
        inputs = encoder.encode_network_inputs(rows.inputs)
        targets = rows.targets.with_values(target.standardize(rows.targets.values))
        if spec.per_step:
            inputs = NetworkInputs(inputs.sequences.split_rows(_BPTT_LENGTH))
            targets = targets.split_rows(_BPTT_LENGTH)
        lengths, sampler = inputs.sequences.lengths, None
        if initial:
            is_new = np.resize(is_new, len(lengths))
            sampler = update.build_replay_sampler(initial.record, rows.hash_inputs(), is_new, lengths)
        elif start:
            sampler = ReplaySampler(is_new, lengths, len(lengths), is_new.mean())
        if start or not hyperparameters:
            hyperparameters = self._infer_hyperparameters(encoder, lengths, target, start, sampler)
        refit = hyperparameters
        if is_single_member and not initial:
            hyperparameters = replace(hyperparameters, ensemble_size=1)
        build_network = partial(networks.ClassifierNetwork, hyperparameters, encoder, target.output_size)
        self.trainer.check_memory(build_network, hyperparameters, lengths)

        def fit_linear() -> tuple[float, list[torch.Tensor]]:
            grid, y_true = [linear_c] if linear_c else list(_C_GRIDS[type(encoder)]), rows.get_y_true(target)
            if initial and initial_linear and sampler:
                with fork_seeded_rng(self.config.seed, context.device):
                    sample = (
                        slice(None) if spec.per_step else sampler.sample_rows(np.arange(len(sampler.lengths)))
                    )
                outputs = _make_linear_targets(y_true[sample], target)
                # The penalty on a change stands for the old rows, so it grows with their fraction.
                has_new_labels = target.output_size > initial.target.output_size
                c = grid[0] * (1 if has_new_labels else sampler.new_fraction**0.5)
                model = initial_linear.update(features[sample], outputs, bool(target.labels), c)
            elif isinstance(encoder, SequenceEncoder) and encoder.convolutions:
                outputs = _make_linear_targets(y_true, target)
                model = LinearModel.fit_ridge(features, outputs, len(encoder.feature_scaler.mean))
            else:
                can_search = self.config.max_time is None and features.shape[0] <= _MAX_GRID_SEARCH_ROWS
                grid = grid if validation and can_search else grid[:1]
                models = {c: _fit_svm_or_ridge(features, y_true, target, c) for c in grid}
                if validation and len(grid) > 1:
                    held_out = encoder.encode_linear_features(validation.inputs)
                    logits = {c: model.predict_scores(held_out) for c, model in models.items()}
                    grid.sort(key=lambda c: _compute_loss("linear", logits[c], validation, target))
                model = models[grid[0]]
            return grid[0], list(map(torch.from_numpy, model))

        selected_c, linear_tensors = context.checkpoints.run_cached_stage("linear", fit_linear)
        with fork_seeded_rng(self.config.seed, context.device):
            network, validate = build_network(), None
            for head in network.heads:
                head.bias.data = torch.tensor(target.prior_logits, dtype=torch.float32)
            if start:
                if network.embedding:
                    network.embedding.table.zero_()
                copy_weights(start.network, network)
            if validation:
                held_out = encoder.encode_network_inputs(validation.inputs)

                def validate() -> float:
                    return _compute_loss("network", network.predict_logits(held_out), validation, target)

            def compute_loss(batch: np.ndarray) -> LossOutput:
                return network.compute_loss(inputs, targets, sampler.sample_rows(batch) if sampler else batch)

            network, lengths = network.to(context.device), sampler.lengths if sampler else lengths
            history = self.trainer.train(network, hyperparameters, lengths, compute_loss, validate)
        linear = LinearModel(*(tensor.numpy() for tensor in linear_tensors))
        pipeline = ClassifierPipeline(
            spec, target, encoder, network, linear, {}, self.pretrained, self.dataset.record
        )
        return pipeline, history, refit, selected_c

    @cached_property
    def _is_new(self) -> np.ndarray:
        """Masks the rows that the initial model has not learned."""
        assert self.initial
        return ~self.dataset.is_seen | update.find_misfit_rows(self.initial, self.dataset.rows)

    def _fit_encoder(
        self, rows: LabelledRows, target: TargetEncoder
    ) -> tuple[Encoder, Any, LinearModel | None]:
        """Return the encoder, the linear features of `rows`, and any initial model for those features."""
        spec, initial = self.dataset.input_spec, self.initial
        classes = rows.targets.values.astype(int) if target.labels and spec.is_text else None
        encoder: Encoder
        if initial:
            encoder, columns = initial.encoder, np.arange(len(initial.linear.weights))
            if isinstance(encoder, TextEncoder):
                encoder, columns = encoder.extend(rows.inputs, classes, self.vectors)
            features = encoder.encode_linear_features(rows.inputs)[rows.is_labelled]
            return encoder, features, initial.linear.extend(columns, features.shape[1], target.output_size)
        if spec.is_text:
            return *TextEncoder.fit_transform(rows.inputs, classes, self.vectors), None
        encoder, features = SequenceEncoder.fit_transform(
            rows.inputs, spec.per_step, self.config.bidirectional, self.config.seed
        )
        return encoder, features[rows.is_labelled], None

    def _infer_hyperparameters(
        self,
        encoder: Encoder,
        lengths: np.ndarray,
        target: TargetEncoder,
        start: ClassifierPipeline | None,
        sampler: ReplaySampler | None,
    ) -> Hyperparameters:
        lengths = np.resize(lengths, sampler.total_count) if sampler else lengths
        if isinstance(encoder, TextEncoder):
            defaults = networks.infer_text_hyperparameters(lengths, target, encoder.pretrained_size > 0)
        else:
            defaults = networks.infer_sequence_hyperparameters(lengths, encoder)
        if start and sampler:
            has_new_labels = target.output_size > start.target.output_size
            return sampler.scale_schedule(
                start.network.hyperparameters, defaults, self.config, has_new_labels
            )
        return defaults.apply_config(self.config)


def _extend_embedding_vocabulary(scored: Encoder, refitted: Encoder) -> TextEncoder | None:
    """Return `refitted` with the embedding indices of `scored`, or None if their features are not alike."""
    if not (isinstance(scored, TextEncoder) and isinstance(refitted, TextEncoder)):
        return None
    if scored.tfidf.ngram_range != refitted.tfidf.ngram_range:
        return None
    return replace(refitted, vocabulary=extend_vocabulary(scored.vocabulary, refitted.vocabulary))


def _make_linear_targets(y_true: np.ndarray, target: TargetEncoder) -> np.ndarray:
    """Return (rows, outputs) numbers, or for labels 1 and -1."""
    if not target.labels:
        return y_true[:, None]
    return 2.0 * (y_true if target.multi_label else y_true[:, None] == np.arange(target.output_size)) - 1


def _fit_svm_or_ridge(
    features: Any, y_true: np.ndarray, target: TargetEncoder, linear_c: float
) -> LinearModel:
    if target.labels:
        return LinearModel.fit_classifier(features, y_true.astype(int), target.output_size, linear_c)
    return LinearModel.fit_regressor(features, y_true, linear_c)


def _compute_loss(model: str, logits: np.ndarray, rows: LabelledRows, target: TargetEncoder) -> float:
    """Return the loss after calibration, so that overconfidence is not penalized."""
    terms = {model: logits[rows.is_labelled]} | target.constant_logits
    return calibrate_model(model, terms, rows.get_y_true(target))[1]
