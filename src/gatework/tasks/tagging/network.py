"""The tagger's network."""

import numpy as np
import torch
from torch import Tensor

from gatework.preprocessing.ragged import Ragged, make_sorted_batches
from gatework.tasks.common.embedding import FeatureBags, FeatureVocabulary, WordEmbedding
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.layers import add_projected, apply_dropout, apply_variational_dropout
from gatework.tasks.common.warm_start import copy_weights
from gatework.tasks.tagging.crf import Crf
from gatework.training import LossOutput, copy_to_device

_TOKENS_PER_BATCH = 4096
_CONTEXT_DROPOUT = 0.3


class TaggerNetwork(torch.nn.Module):
    """An ensemble of recurrent networks that share one CRF.

    `context` holds each token's vector from a pretrained encoder, whose size is `context_size`.
    """

    def __init__(
        self,
        hyperparameters: Hyperparameters,
        vocabulary: FeatureVocabulary,
        state_count: int,
        context_size: int = 0,
    ) -> None:
        super().__init__()
        self.hyperparameters, members = hyperparameters, range(hyperparameters.ensemble_size)
        self.embedding = WordEmbedding(vocabulary, hyperparameters)
        self.stacks = torch.nn.ModuleList(hyperparameters.build_recurrent_layer() for _ in members)
        output_size = hyperparameters.output_size
        self.heads = torch.nn.ModuleList(torch.nn.Linear(output_size, state_count) for _ in members)
        self.crf = Crf(state_count)
        width = hyperparameters.ensemble_size * hyperparameters.input_size
        self.context_projection = torch.nn.Linear(context_size, width, bias=False) if context_size else None

    @torch.no_grad()
    def initialize_from(self, initial: "TaggerNetwork") -> None:
        """Copy the weights of a network that has a prefix of this one's features and states."""
        transitions, allowed = torch.zeros_like(self.crf.transitions), self.crf.allowed.clone()
        states = torch.tensor([*range(len(initial.crf.transitions) - 1), -1])  # the boundary is last
        transitions[states[:, None], states] = initial.crf.transitions.to(transitions.device)
        self.embedding.table.zero_()
        copy_weights(initial, self)
        self.crf.load_state_dict({"transitions": transitions, "allowed": allowed})

    def forward(self, inputs: list[Tensor], batch: Ragged, context: Ragged | None = None) -> Tensor:
        """Map each member's (B, T, input size) to emissions (members, tokens, states), without padding."""
        if self.context_projection and context:
            x = copy_to_device(context.to_padded(), inputs[0].device).float()
            x = apply_variational_dropout(x, _CONTEXT_DROPOUT, self.training, time_axis=1)
            inputs = add_projected(inputs, self.context_projection(x))
        indices = copy_to_device(np.flatnonzero(batch.get_valid_mask()), inputs[0].device)
        emissions = self.compute_padded_emissions(inputs, torch.from_numpy(batch.lengths))
        return emissions.flatten(1, 2).index_select(1, indices)

    def compute_padded_emissions(self, inputs: list[Tensor], lengths: Tensor) -> Tensor:
        """Return (members, B, T, states)."""
        emissions, rate = [], self.hyperparameters.dropout
        for x, stack, head in zip(inputs, self.stacks, self.heads, strict=True):
            hidden, _ = stack(apply_dropout(x, rate, self.training), lengths=lengths)
            emissions.append(head(apply_dropout(hidden, rate, self.training)))
        return torch.stack(emissions)

    def compute_loss(
        self, bags: FeatureBags, batch: Ragged, context: Ragged | None, states: Ragged, divisor: float
    ) -> LossOutput:
        """A constant `divisor` gives a token the same weight in a batch of any size."""
        emissions = self(self.embedding.embed_with_dropout(bags, batch), batch, context)
        member_count, token_count, _ = emissions.shape
        offsets = np.r_[0, np.tile(batch.lengths, member_count).cumsum()]
        loss = self.crf(emissions.flatten(0, 1), np.tile(states.values, member_count), offsets) / member_count
        return LossOutput(loss / divisor, token_count, loss.detach(), is_sum=True)

    @torch.no_grad()
    def predict_states(self, bags: FeatureBags, tokens: Ragged, context: Ragged | None = None) -> Ragged:
        embeddings, states = self.embedding(bags), np.empty(len(tokens.values), np.int64)
        for rows in make_sorted_batches(tokens.lengths, _TOKENS_PER_BATCH):
            batch = tokens.take(rows)
            inputs = self.embedding.gather_padded(embeddings, batch)
            emissions = self(inputs, batch, context and context.take(rows)).mean(0)
            states[tokens.get_flat_indices(rows)] = self.crf.decode(emissions, batch.offsets)
        return tokens.with_values(states)
