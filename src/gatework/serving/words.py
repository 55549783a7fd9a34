"""The word inputs that a text classifier's graph and a tagger's have in common."""

from typing import Any

import numpy as np

from gatework.errors import GateworkError
from gatework.preprocessing.hash_table import HashVocabulary, factorize
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.context_vectors import ContextEncoder
from gatework.preprocessing.text.subwords import make_singleton_bags
from gatework.serving.files import Export, import_package

# Of one graph run, which gathers an embedding row for every feature of every distinct word.
MAX_BATCH_WORDS = 2048
# Version 1 has another API than the version that transformers installs for training.
TOKENIZERS_REQUIREMENT = "tokenizers<1"


class WordInputs:
    """Attributes:
    context_encoder: The pretrained encoder, if the run has one.
    """

    def __init__(self, export: Export) -> None:
        parameters, self.context_encoder = export.parameters, None
        self.ngram_range: Any = tuple(parameters["ngram_sizes"])
        self._features = HashVocabulary.from_hex(parameters["features"])
        self._vector_words = HashVocabulary.from_hex(parameters["pretrained"])
        if graph := export.other_graphs.get("pretrained"):
            self.context_encoder = ContextEncoder(
                _load_tokenizer(parameters["encoder"]["tokenizer"]),
                parameters["encoder"]["max_length"],
                graph.outputs["pooled"]["shape"][1],
                lambda token_ids, lengths: graph.run({"token_ids": token_ids, "lengths": lengths}),
            )

    def build_arrays(
        self, tokens: Ragged, word_keys: np.ndarray, features: Ragged, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """`tokens` indexes the distinct words, which have the hashes `word_keys` and weighted `features`."""
        rows = features.with_values(self._features.get_indices(features.values))
        known_weights = features.with_values(weights).filter_values(rows.values >= 0)
        # A pretrained word vector is one more row of the table, with weight 1.
        vectors = self._vector_words.encode_bags(make_singleton_bags(word_keys))
        bags = {
            "rows": rows.filter_values(rows.values >= 0).concat_rows(
                vectors.with_values(vectors.values + len(self._features))
            ),
            "weights": known_weights.concat_rows(vectors.with_values(np.ones(len(vectors.values)))),
        }
        indices, used_words = factorize(tokens.values)
        # Padding indexes word 0, which must exist even if every text is empty.
        arrays = {
            name: bag.take(used_words).to_padded() if len(used_words) else np.zeros((1, 1))
            for name, bag in bags.items()
        }
        return arrays | {"tokens": tokens.with_values(indices).to_padded(), "lengths": tokens.lengths}


def _load_tokenizer(serialized: str) -> Any:
    tokenizers = import_package("tokenizers", TOKENIZERS_REQUIREMENT)
    if not (version := tokenizers.__version__).startswith("0."):
        raise GateworkError(
            f'Serving cannot use tokenizers {version}. Run: pip install "{TOKENIZERS_REQUIREMENT}"'
        )
    return tokenizers.Tokenizer.from_str(serialized)
