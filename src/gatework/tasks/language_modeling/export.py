"""The language model as an ONNX graph whose recurrent state is an input and an output."""

import torch
from torch import Tensor

from gatework.export import ExportSpec, GraphSpec, TensorSpec
from gatework.preprocessing.text.lm_tokens import EOS_ID, UNKNOWN_ID
from gatework.tasks.common.export import describe_state, split_state, stack_states
from gatework.tasks.language_modeling.network import LanguageModelNetwork
from gatework.tasks.language_modeling.pipeline import LanguageModelPipeline


class _ExportModule(torch.nn.Module):
    def __init__(self, network: LanguageModelNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        hidden, states = self.network(tokens.T, split_state(state, self.network.hyperparameters.layer_count))
        return self.network.compute_logits(hidden.transpose(0, 1)).log_softmax(2), *stack_states(states)


def build_export_spec(pipeline: LanguageModelPipeline) -> ExportSpec:
    hyperparameters, vocabulary = pipeline.network.hyperparameters, pipeline.vocabulary
    state_shape = (hyperparameters.layer_count, "batch", hyperparameters.hidden_size)
    inputs = [TensorSpec("tokens", ("batch", "steps"), "Token ids.", len(vocabulary))]
    outputs = [TensorSpec("log_probabilities", ("batch", "steps", len(vocabulary)), "Of the next token.")]
    state, new_state = describe_state(hyperparameters.cell, state_shape)
    parameters = {"unit": vocabulary.unit, "unknown": UNKNOWN_ID, "end": EOS_ID, "tokens": vocabulary.tokens}
    graph = GraphSpec(_ExportModule(pipeline.network), inputs + state, outputs + new_state)
    return ExportSpec("lm", graph, parameters)
