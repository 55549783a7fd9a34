"""The encoder and one decoder step as two ONNX graphs. A pretrained image encoder is a third."""

from typing import Any

import torch
from torch import Tensor

from gatework.export import ExportSpec, GraphSpec, TensorSpec
from gatework.tasks.common.export import describe_state, split_state, stack_states
from gatework.tasks.seq2seq.decoder import Decoder
from gatework.tasks.seq2seq.encoders import IMAGE_SIZE, EncoderOutput
from gatework.tasks.seq2seq.network import Seq2SeqNetwork
from gatework.tasks.seq2seq.pipeline import Seq2SeqPipeline
from gatework.tasks.seq2seq.pretrained import RegionFeatures
from gatework.tasks.seq2seq.step_decoder import run_decoder_step


class _EncoderGraph(torch.nn.Module):
    def __init__(self, network: Seq2SeqNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, sources: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
        encoded = self.network.encoder(sources, lengths)
        return (
            encoded.states,
            encoded.padding_mask,
            *stack_states(self.network.decoder.get_initial_states(encoded)),
        )


class _DecoderGraph(torch.nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens: Tensor, memory: Tensor, mask: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        states = split_state([tensor.flatten(1, 2) for tensor in state], len(self.decoder.layers))
        # Only the initial state depends on the summary.
        encoded = EncoderOutput(memory, memory[:, 0], mask)
        log_probabilities, states = run_decoder_step(self.decoder, tokens, states, encoded)
        return log_probabilities, *(tensor.unflatten(1, tokens.shape) for tensor in stack_states(states))


def build_export_spec(pipeline: Seq2SeqPipeline, task: str, beam_size: int) -> ExportSpec:
    network, source, kind = pipeline.network, pipeline.source_tokenizer, pipeline.input_spec.columns.kind
    hyperparameters, vocabulary_size = network.hyperparameters, len(pipeline.target_tokenizer)
    cell, layer_count, hidden = hyperparameters.cell, hyperparameters.layers, hyperparameters.hidden
    memory = [
        TensorSpec(
            "memory", ("batch", "positions", hidden), "The encoder states that the decoder attends to."
        ),
        TensorSpec("padding_mask", ("batch", 1, "positions"), "-inf on padding, and otherwise 0."),
    ]
    initial_state, _ = describe_state(cell, (layer_count, "batch", hidden))
    state, new_state = describe_state(cell, (layer_count, "batch", "beams", hidden))
    tokens = TensorSpec("tokens", ("batch", "beams"), "Each hypothesis' last token id.", vocabulary_size)
    output = TensorSpec("log_probabilities", ("batch", "beams", vocabulary_size), "Of the next token.")
    graphs = {
        "decoder": GraphSpec(_DecoderGraph(network.decoder), [tokens, *memory, *state], [output, *new_state])
    }
    parameters: dict[str, Any] = {
        "input": kind,
        "source": source and source.state_dict(),
        "target": pipeline.target_tokenizer.state_dict(),
        "beam": beam_size,
        "length_ratio": pipeline.length_rule.ratio,
        "length_offset": pipeline.length_rule.offset,
    }
    packages = ["pillow"] * (kind == "images")
    if kind == "vectors":
        parameters["features"] = pipeline.input_spec.columns.source
    if encoder := pipeline.image_encoder:
        pixels = TensorSpec(
            "pixel_values", ("batch", *encoder.get_input_shape()), "From the image processor."
        )
        features = TensorSpec("features", ("batch", *network.source_shape), "Global, and of each region.")
        graphs["pretrained"] = GraphSpec(RegionFeatures(encoder.model), [pixels], [features])
        state_dict = encoder.state_dict()
        parameters["encoder"] = {key: state_dict[key] for key in ("name", "processor", "letterbox_size")}
        packages.append("transformers")
    graph = GraphSpec(_EncoderGraph(network), _describe_sources(network), [*memory, *initial_state])
    return ExportSpec(task, graph, parameters, graphs, packages)


def _describe_sources(network: Seq2SeqNetwork) -> list[TensorSpec]:
    match network.source_shape:
        case [vocabulary_size]:
            return [
                TensorSpec("sources", ("batch", "positions"), "Token ids, padded.", vocabulary_size),
                TensorSpec("lengths", ("batch",), "Each source's tokens, with the final 0.", "positions", 1),
            ]
        case []:
            return [TensorSpec("sources", ("batch", 1, IMAGE_SIZE, IMAGE_SIZE, 3), "RGB, from 0 to 255.")]
    return [TensorSpec("sources", ("batch", 1, *network.source_shape), "Feature vectors.")]
