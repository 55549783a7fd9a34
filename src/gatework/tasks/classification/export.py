"""Exports the selected model of a classifier: its network, its linear model or their blend."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gatework.export import ExportSpec, GraphSpec, TensorSpec
from gatework.preprocessing.sequences import STEP_CONTEXT, Standardizer
from gatework.preprocessing.text.classifier_features import FIRST_WORDS, LAST_WORDS
from gatework.tasks.classification.config import MODELS
from gatework.tasks.classification.encoders import SequenceEncoder, TextEncoder
from gatework.tasks.classification.labels import JSON_TYPES
from gatework.tasks.classification.pipeline import ClassifierPipeline
from gatework.tasks.common import export
from gatework.tasks.common.layers import add_projected, get_cell

NamedTensors = Mapping[str, Tensor]


class _SelectedModel(torch.nn.Module):
    """The calibrated sum of the network's and the linear model's logits. A subclass computes those."""

    offsets: Tensor
    target_mean: Tensor
    linear_weights: Tensor

    def __init__(self, pipeline: ClassifierPipeline, feature_scales: np.ndarray) -> None:
        """`feature_scales` multiply the linear features, and so can multiply their weights instead."""
        super().__init__()
        weights, target = pipeline.logit_weights[pipeline.selected_model], pipeline.target
        self.network, self.target, self.has_linear = pipeline.network, target, "linear" in weights
        self.network_scale, linear_scale = (weights.get(name, 0) * target.std for name in MODELS)
        offsets = sum(weights.get(name, 0) * row[0] for name, row in target.constant_logits.items())
        offsets = offsets + linear_scale * pipeline.linear.bias.astype(np.float64)
        # The last row is for padding, which needs one even if there are no features.
        matrix = np.pad(linear_scale * pipeline.linear.weights * feature_scales[:, None], [(0, 1), (0, 0)])
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.float32))
        # In float32, a large mean such as a timestamp's would round away the variation around it.
        self.register_buffer("target_mean", torch.tensor([target.mean], dtype=torch.float64))
        self.register_buffer("linear_weights", torch.tensor(matrix, dtype=torch.float32))
        # A subclass fills these. `preprocessing` is its part of the description's parameters.
        self.inputs: list[TensorSpec] = []
        self.state_outputs: list[TensorSpec] = []
        self.preprocessing: dict[str, Any] = {}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = {spec.name: tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        logits, *state = self.run_network(inputs)
        logits = logits.mean(0) * self.network_scale + self.offsets
        if self.has_linear:
            logits = logits + self.run_linear(inputs)
        if self.target.multi_label:
            return logits.sigmoid(), *state
        if self.target.labels:
            return logits.softmax(-1), *state
        return logits.squeeze(-1).double() + self.target_mean, *state

    def run_network(self, inputs: NamedTensors) -> Sequence[Tensor]:
        """Return each member's logits, followed by the tensors of `state_outputs`."""
        raise NotImplementedError

    def run_linear(self, inputs: NamedTensors) -> Tensor:
        raise NotImplementedError


class _TextModel(_SelectedModel):
    def __init__(self, pipeline: ClassifierPipeline, encoder: TextEncoder) -> None:
        tfidf, shape = encoder.tfidf, ("batch", "entries")
        pooled_size = len(pipeline.linear.weights) - len(tfidf.idf)
        super().__init__(pipeline, np.r_[tfidf.relevance, np.ones(pooled_size)])
        assert pipeline.network.embedding
        self.embedding = export.PaddedWordEmbedding(pipeline.network.embedding, encoder.vocabulary)
        self.inputs, self.tfidf_size = self.embedding.get_input_specs(), len(tfidf.idf)
        self.preprocessing = {"input": "text", "first_words": FIRST_WORDS, "last_words": LAST_WORDS}
        self.preprocessing |= export.get_embedding_parameters(encoder.vocabulary, tfidf.ngram_range)
        if pipeline.pretrained:
            self.inputs.append(export.describe_context(pipeline.pretrained))
            self.preprocessing["pooled_mean"] = encoder.pooled_mean
        if self.has_linear:
            self.inputs += [
                TensorSpec("linear_columns", shape, "Each text's TF-IDF columns.", self.tfidf_size + 1),
                TensorSpec("linear_values", shape, "Their values; 0 on padding."),
            ]
            self.preprocessing |= {"linear_terms": tfidf.words.to_hex(), "linear_grams": tfidf.grams.to_hex()}
            self.preprocessing["idf"] = tfidf.idf
        if self.has_linear and pooled_size:
            self.inputs.append(TensorSpec("pooled", ("batch", pooled_size), "The encoder's text vectors."))

    def run_network(self, inputs: NamedTensors) -> Sequence[Tensor]:
        member_inputs = self.embedding(inputs["rows"], inputs["weights"], inputs["tokens"])
        if self.network.projection:
            member_inputs = add_projected(member_inputs, self.network.projection(inputs["context"]))
        return [self.network(member_inputs, inputs["lengths"])]

    def run_linear(self, inputs: NamedTensors) -> Tensor:
        weights = functional.embedding(inputs["linear_columns"], self.linear_weights)
        logits = (inputs["linear_values"][:, None] @ weights)[:, 0]
        if "pooled" in inputs:
            return logits + inputs["pooled"] @ self.linear_weights[self.tfidf_size : -1]
        return logits


class _SequenceModel(_SelectedModel):
    def __init__(self, pipeline: ClassifierPipeline, encoder: SequenceEncoder) -> None:
        feature_scales, summary_size = np.ones(len(pipeline.linear.weights)), len(encoder.feature_scaler.mean)
        feature_scales[:summary_size] = summary_size**-0.5
        super().__init__(pipeline, feature_scales)
        self.convolutions, self.stride = encoder.convolutions, encoder.stride
        values = TensorSpec("values", ("batch", "steps", encoder.input_size), "The patches, padded.")
        self.inputs, roles = [values, export.LENGTHS], pipeline.input_spec.roles
        self.preprocessing = {
            "input": "sequences",
            "channels": roles.features,
            # A table with a row per sequence pads the shorter sequences with empty cells.
            "drops_trailing_steps": bool(roles.features and not roles.id and not encoder.per_step),
            "stride": encoder.stride,
            "levels": _describe_scaler(encoder.value_scaler),
            "changes": _describe_scaler(encoder.difference_scaler),
        }
        if self.has_linear:
            axes = ("batch", "steps") if encoder.per_step else ("batch",)
            self.inputs.append(TensorSpec("summary", (*axes, summary_size), "The linear model's features."))
            self.preprocessing["summaries"] = _describe_scaler(encoder.feature_scaler)
        if self.has_linear and encoder.per_step:
            offsets = range(-STEP_CONTEXT, 1 + STEP_CONTEXT * encoder.bidirectional)
            self.preprocessing["window_offsets"] = list(offsets)
        if self.has_linear and encoder.convolutions:
            self.inputs.append(TensorSpec("step_counts", ("batch",), "The steps before patching.", "steps"))
        if encoder.per_step and not encoder.bidirectional:
            sizes = self.network.hyperparameters
            shape = (sizes.ensemble_size * sizes.layers, "batch", sizes.hidden)
            state_inputs, self.state_outputs = export.describe_state(sizes.cell, shape)
            self.inputs += state_inputs

    def run_network(self, inputs: NamedTensors) -> Sequence[Tensor]:
        network, values, lengths = self.network, inputs["values"], inputs["lengths"]
        if not self.state_outputs:
            return [network([values] * len(network.stacks), lengths)]
        state = [inputs[name] for name in get_cell(network.hyperparameters.cell).states]
        initial_states, logits, final_states = export.split_state(state, len(network.stacks)), [], []
        for stack, head, initial_state in zip(network.stacks, network.heads, initial_states, strict=True):
            hidden, final_state = stack(values, initial_state, lengths=lengths)
            logits.append(head(hidden))
            final_states.append(final_state)
        return [torch.stack(logits), *export.stack_states(final_states)]

    def run_linear(self, inputs: NamedTensors) -> Tensor:
        features = inputs["summary"]
        if self.convolutions:
            steps = inputs["values"].unflatten(2, (self.stride, 2, -1))[:, :, :, 0].flatten(1, 2)
            features = torch.cat([features, self.convolutions(steps, inputs["step_counts"])], dim=1)
        return features @ self.linear_weights[:-1]


def build_export_spec(pipeline: ClassifierPipeline) -> ExportSpec:
    encoder, target = pipeline.encoder, pipeline.target
    module = (
        _TextModel(pipeline, encoder)
        if isinstance(encoder, TextEncoder)
        else _SequenceModel(pipeline, encoder)
    )
    labels = [v if isinstance(v, JSON_TYPES) else str(v) for v in target.get_label_values().tolist()]
    parameters: dict[str, Any] = {"labels": labels, "label_weights": target.class_weights}
    parameters |= {"multi_label": target.multi_label, "requires_label": target.requires_label}
    axes = ("batch", "steps") if pipeline.input_spec.per_step else ("batch",)
    output = TensorSpec("prediction", axes, "In the units of the training data.", float_type="float64")
    if target.labels:
        output = TensorSpec("probabilities", (*axes, len(labels)), "Calibrated, in the order of `labels`.")
    graph = GraphSpec(module, module.inputs, [output, *module.state_outputs])
    spec = ExportSpec("classify", graph, parameters | module.preprocessing)
    return export.add_text_encoder(spec, pipeline.pretrained)


def _describe_scaler(scaler: Standardizer) -> dict[str, np.ndarray]:
    return {"centre": scaler.mean, "factor": 1 / scaler.std.astype(np.float64)}
