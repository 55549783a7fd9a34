"""Autoregressive sampling with temperature, top-k and nucleus filtering."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Annotated, TypedDict

import numpy as np
import torch

from gatework._validation import Config, Integer, Number
from gatework.preprocessing.text.lm_tokens import EOS_ID, UNKNOWN_ID, split_tokens
from gatework.tasks.context import Seed
from gatework.tasks.language_modeling.network import LanguageModelNetwork
from gatework.tasks.language_modeling.pipeline import LanguageModelPipeline

logger = logging.getLogger("gatework")


class SamplingKeywords(TypedDict, total=False):
    length: int
    temperature: float  # 0 is greedy decoding
    top_k: int | None
    top_p: float
    seed: int


@dataclass(frozen=True)
class SamplingConfig(Config):
    length: Annotated[int, Integer(0, 10**9)] = 100
    temperature: Annotated[float, Number(0, 1000)] = 1.0
    top_k: Annotated[int | None, Integer(1, 10**9)] = None
    top_p: Annotated[float, Number(1e-6, 1)] = 1.0
    seed: Seed = 0

    def select_candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids that can be sampled, in increasing order, and their relative probabilities."""
        ids = np.arange(UNKNOWN_ID + 1, len(logits))  # <unk> is the first token
        if self.top_k is not None and self.top_k < len(ids):
            ids = ids[np.sort(np.argpartition(logits[ids[0] :], -self.top_k)[-self.top_k :])]
        weights = logits.take(ids).astype(np.float64)
        weights -= weights.max()
        np.exp(weights / max(self.temperature, 1e-12), out=weights)
        if self.top_p == 1:
            return ids, weights
        # The tokens below this bound have under 1 - top_p together, so they need no sorting.
        total = weights.sum()
        order = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
        order = order[np.argsort(-weights[order])]
        nucleus = np.sort(order[: weights[order].cumsum().searchsorted(self.top_p * total) + 1])
        return ids[nucleus], weights[nucleus]


@torch.inference_mode()
def generate_token_ids(
    network: LanguageModelNetwork, prompt: np.ndarray, sampling: SamplingConfig
) -> Iterator[int]:
    rng, step = np.random.default_rng(sampling.seed), network.make_step_function()
    token_id, state = EOS_ID, None
    for next_id in prompt.tolist():
        token_id, (_, state) = next_id, step(token_id, state)
    for _ in range(sampling.length):
        hidden, state = step(token_id, state)
        ids, weights = sampling.select_candidates(network.compute_logits(hidden).cpu().numpy())
        cumulative = weights.cumsum()
        yield (token_id := int(ids[cumulative.searchsorted(rng.random() * cumulative[-1], side="right")]))


def generate_text(pipeline: LanguageModelPipeline, prompt: str, sampling: SamplingConfig) -> Iterator[str]:
    vocabulary = pipeline.vocabulary
    tokens = split_tokens(prompt, vocabulary.unit)
    prompt_ids = vocabulary.encode(tokens)
    if unknown_tokens := dict.fromkeys(compress(tokens, prompt_ids == UNKNOWN_ID)):
        logger.info("Not in the vocabulary: %s", " ".join(unknown_tokens))
    yield (text := prompt)
    for token_id in generate_token_ids(pipeline.network, prompt_ids, sampling):
        separator = " " if vocabulary.unit == "words" and text[-1:].strip() else ""
        yield (text := "\n" if token_id == EOS_ID else separator + vocabulary.tokens[token_id])
