"""The tagger's network as an ONNX graph. Viterbi decoding follows it."""

import torch
from torch import Tensor

from gatework.export import ExportSpec, GraphSpec, TensorSpec
from gatework.tasks.common import export
from gatework.tasks.common.layers import add_projected
from gatework.tasks.tagging.pipeline import TaggerPipeline


class _ExportModule(torch.nn.Module):
    def __init__(self, pipeline: TaggerPipeline) -> None:
        super().__init__()
        self.network = pipeline.network
        self.embedding = export.PaddedWordEmbedding(pipeline.network.embedding, pipeline.vocabulary)

    def forward(
        self, rows: Tensor, weights: Tensor, tokens: Tensor, lengths: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor]:
        inputs = self.embedding(rows, weights, tokens)
        if projection := self.network.context_projection:
            inputs = add_projected(inputs, projection(context))
        return (self.network.compute_padded_emissions(inputs, lengths).mean(0),)


def build_export_spec(pipeline: TaggerPipeline) -> ExportSpec:
    module, scheme, encoder = _ExportModule(pipeline), pipeline.scheme, pipeline.encoder
    parameters = {
        "tags": scheme.tags,
        "tag_values": pipeline.state_dict()["tag_values"],
        "boundary_tags": scheme.boundary_tags,
        "notation": scheme.notation,
        "transitions": pipeline.network.crf.mask_transitions().detach().numpy(),
        "clitics": pipeline.pretokenizer.clitics,
        "known_words": pipeline.pretokenizer.vocabulary.to_hex(),
        **export.get_embedding_parameters(pipeline.vocabulary, pipeline.ngram_range),
    }
    inputs = module.embedding.get_input_specs() + ([export.describe_context(encoder)] if encoder else [])
    output = TensorSpec("scores", ("batch", "steps", scheme.state_count), "Emissions; undefined on padding.")
    return export.add_text_encoder(
        ExportSpec("tag", GraphSpec(module, inputs, [output]), parameters), encoder
    )
