"""A trained tagger, with its baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from gatework.classical.linear import LinearModel
from gatework.data.tabular.schema import TableSchema
from gatework.data.text.conll import ConllFormat
from gatework.preprocessing.hash_table import HashVocabulary
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.pretokenizer import PreTokenizer
from gatework.preprocessing.text.tagger_features import TokenizedSentences
from gatework.runs import SavedRun
from gatework.tasks.common.embedding import FeatureBags, FeatureVocabulary
from gatework.tasks.common.encoder import PretrainedTextEncoder
from gatework.tasks.common.hyperparameters import Hyperparameters
from gatework.tasks.common.warm_start import TrainingRecord
from gatework.tasks.tagging.baselines import MostFrequentTagBaseline
from gatework.tasks.tagging.network import TaggerNetwork
from gatework.tasks.tagging.scheme import TagScheme
from gatework.training.weights import add_key_prefix, load_module, strip_key_prefix

Tags = list[list[str]]
_JSON_TYPES = str | int | float | np.number | np.bool_


@dataclass(frozen=True, eq=False)
class TaggerPipeline:
    scheme: TagScheme
    vocabulary: FeatureVocabulary
    ngram_range: tuple[int, int]
    network: TaggerNetwork
    baseline: MostFrequentTagBaseline
    clitics: list[str]  # suffixes such as 's that are tokens in the training data
    format: ConllFormat | None
    schema: TableSchema
    tag_values: dict[str, Any]  # by a tag's text, the original Python object where it differs
    record: TrainingRecord
    encoder: PretrainedTextEncoder | None = None
    linear_baseline: LinearModel | None = None  # on the vectors of `encoder`

    @property
    def pretokenizer(self) -> PreTokenizer:
        return PreTokenizer(self.baseline.words, self.clitics)

    def encode_features(self, sentences: TokenizedSentences) -> FeatureBags:
        features, weights = sentences.extract_features(self.ngram_range)
        return self.vocabulary.encode_bags(features, weights, sentences.texts.keys)

    def encode_context(self, sentences: Sequence[Sequence[str]]) -> Ragged | None:
        return self.encoder.encode_sentences(sentences).words if self.encoder else None

    def predict_tags(
        self, sentences: TokenizedSentences, bags: FeatureBags | None = None, context: Ragged | None = None
    ) -> Tags:
        """`context` is the result of `encode_context`."""
        bags = bags or self.encode_features(sentences)
        states = self.network.predict_states(bags, sentences.texts.tokens, context)
        return [self.scheme.decode(states[row]) for row in range(len(states))]

    def state_dict(self) -> dict[str, Any]:
        # JSON cannot hold other objects, so a loaded run returns their text.
        tag_values = {tag: value for tag, value in self.tag_values.items() if isinstance(value, _JSON_TYPES)}
        return {
            "scheme": self.scheme.state_dict(),
            "design": self.network.hyperparameters.state_dict(),
            "sizes": self.ngram_range,
            "clitics": self.clitics,
            "layout": self.format and self.format.state_dict(),
            "schema": self.schema.state_dict(),
            "tag_values": tag_values,
            "encoder": self.encoder and self.encoder.state_dict(),
        }

    def get_weights(self) -> dict[str, np.ndarray]:
        weights = {"frequent.words": self.baseline.words.keys, "frequent.states": self.baseline.states}
        weights |= add_key_prefix("lexicon", self.vocabulary.state_dict())
        if self.encoder and self.linear_baseline:
            weights |= add_key_prefix("encoder", self.encoder.get_weights())
            weights |= {
                "linear.weights": self.linear_baseline.weights,
                "linear.bias": self.linear_baseline.bias,
            }
        return weights | self.record.get_weights() | add_key_prefix("network", self.network.state_dict())

    @classmethod
    def from_run(cls, run: SavedRun, device: torch.device) -> Self:
        state, weights = run.state, run.weights
        scheme = TagScheme.from_state_dict(state["scheme"])
        vocabulary = FeatureVocabulary.from_state_dict(strip_key_prefix("lexicon", weights))
        hyperparameters = Hyperparameters.from_state_dict(state["design"])
        encoder, linear = state["encoder"], None
        if encoder:
            encoder = PretrainedTextEncoder.from_state_dict(
                encoder, strip_key_prefix("encoder", weights), device
            )
            linear = LinearModel(weights["linear.weights"], weights["linear.bias"])
        build = partial(
            TaggerNetwork, hyperparameters, vocabulary, scheme.state_count, encoder.size if encoder else 0
        )
        network = load_module(build, strip_key_prefix("network", weights), device)
        words, ngram_range = HashVocabulary(weights["frequent.words"]), tuple(state["sizes"])
        baseline = MostFrequentTagBaseline(words, weights["frequent.states"])
        format = state["layout"] and ConllFormat.from_state_dict(state["layout"])
        metadata = format, TableSchema.from_state_dict(state["schema"]), state["tag_values"]
        parts = scheme, vocabulary, ngram_range, network, baseline, state["clitics"], *metadata
        return cls(*parts, TrainingRecord.from_run(run), encoder, linear)
