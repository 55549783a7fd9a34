"""Batched beam search over any decoder. A beam size of 1 is greedy search."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from gatework.preprocessing.ragged import Ragged, make_sorted_batches
from gatework.preprocessing.text.seq2seq_tokenizer import BOS_EOS_ID, UNKNOWN_ID

FIRST_TOKEN_ID = UNKNOWN_ID + 1  # of the tokens that a text can contain
_MAX_TOKENS_PER_BATCH = 32_768  # over all the hypotheses of one search


class MaxLengthRule(NamedTuple):
    """The maximum output length is `offset + ratio * source_length` tokens."""

    ratio: float
    offset: float

    @classmethod
    def fit(cls, source_lengths: np.ndarray, target_lengths: np.ndarray) -> "MaxLengthRule":
        """Cover every training pair, with a margin of 50%."""
        ratio = target_lengths.sum() / source_lengths.sum()
        return cls(float(1.5 * ratio), float(1.5 * (target_lengths - ratio * source_lengths).max() + 2))

    def compute_max_lengths(self, source_lengths: np.ndarray) -> np.ndarray:
        return np.ceil(self.offset + self.ratio * source_lengths).astype(np.int64)


class Candidates(NamedTuple):
    """The (sources, beams, 1 + K) next tokens of each hypothesis.

    The first is `BOS_EOS_ID`. The others include the `beams` likeliest from `FIRST_TOKEN_ID` on.
    """

    log_probabilities: np.ndarray
    token_ids: np.ndarray


class StepDecoder(Protocol):
    """The encoded sources of one search, and the recurrent state of each hypothesis."""

    def run_step(self, token_ids: np.ndarray, parents: np.ndarray) -> Candidates:
        """Feed (sources, beams) `token_ids` to the states at the flat indices `parents` of the last step.

        Before the first step, there is one state per source.
        """

    def keep_sources(self, indices: np.ndarray) -> None:
        """Drop the other encoded sources. The states keep their indices."""


def search_in_batches(
    start_decoder: Callable[[Ragged], StepDecoder], sources: Ragged, max_lengths: np.ndarray, beam_size: int
) -> list[list[int]]:
    """Return, per source, the token ids with the highest log-probability per token."""
    outputs: dict[int, list[int]] = {}
    for rows in make_sorted_batches(max_lengths + sources.lengths, _MAX_TOKENS_PER_BATCH // beam_size):
        token_ids = _run_beam_search(start_decoder(sources.take(rows)), max_lengths[rows], beam_size)
        outputs.update(zip(rows.tolist(), token_ids, strict=True))
    return [outputs[row] for row in range(len(sources))]


def _run_beam_search(decoder: StepDecoder, max_lengths: np.ndarray, beam_size: int) -> list[list[int]]:
    """A finished hypothesis stays in its beam. A source leaves the batch when its whole beam has finished."""
    source_ids, results = np.arange(len(max_lengths)), dict[int, list[int]]()
    parents = source_ids.repeat(beam_size).reshape(-1, beam_size)
    hypotheses = np.full((*parents.shape, 1), BOS_EOS_ID, np.int64)
    scores, is_ended = np.full(parents.shape, -np.inf, np.float32), np.zeros(parents.shape, bool)
    scores[:, 0] = 0
    while len(source_ids):
        step, rows = hypotheses.shape[2] - 1, np.arange(len(source_ids))[:, None]
        log_probabilities, token_ids = decoder.run_step(hypotheses[..., -1].copy(), parents)
        log_probabilities[is_ended | (max_lengths <= step)[:, None], 1:] = -np.inf
        log_probabilities[is_ended, 0] = 0
        if step == 0:  # no target is empty
            log_probabilities[..., 0] = -np.inf
        totals = (log_probabilities + scores[..., None]).reshape(len(rows), -1)
        top_indices = np.argpartition(-totals, beam_size - 1)[:, :beam_size]
        beams, columns = np.divmod(top_indices, token_ids.shape[2])
        scores, tokens = totals[rows, top_indices], token_ids[rows, beams, columns]
        hypotheses = np.concatenate([hypotheses[rows, beams], tokens[..., None]], 2)
        parents, is_ended = beams + beam_size * rows, (tokens == BOS_EOS_ID) | np.isinf(scores)
        if (is_done := is_ended.all(1) | (max_lengths <= step)).any():
            best = _select_best(hypotheses[is_done], scores[is_done])
            results.update(zip(source_ids[is_done].tolist(), best, strict=True))
            decoder.keep_sources(active := np.flatnonzero(~is_done))
            source_ids, max_lengths, hypotheses = source_ids[active], max_lengths[active], hypotheses[active]
            scores, is_ended, parents = scores[active], is_ended[active], parents[active]
    return [results[source] for source in range(len(results))]


def _select_best(hypotheses: np.ndarray, scores: np.ndarray) -> list[list[int]]:
    best = (scores / ((hypotheses != BOS_EOS_ID).sum(2) + 1)).argmax(1)
    return [row[row != BOS_EOS_ID].tolist() for row in hypotheses[np.arange(len(best)), best]]
