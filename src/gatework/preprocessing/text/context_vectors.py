"""Word vectors from a pretrained subword encoder, for texts of any length."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from gatework.preprocessing.ragged import Ragged, make_sorted_batches
from gatework.preprocessing.text.tokenization import find_word_spans

_TOKENS_PER_BATCH, _CHARACTERS_PER_CHUNK = 1024, 100_000


class EncodedTexts(NamedTuple):
    """Attributes:
    words: For each text, (words, size) float16 contextual vectors with about unit variance.
    pooled: (texts, size) float32 mean of the last layer, as in sentence-transformers, before normalization.
    """

    words: Ragged
    pooled: np.ndarray

    def take(self, rows: np.ndarray) -> "EncodedTexts":
        return EncodedTexts(self.words.take(rows), self.pooled[rows])


def locate_words(texts: Sequence[str]) -> tuple[list[str], Ragged]:
    """Return the normalized texts, and the span of each token of `tokenize_texts(texts)`."""
    normalized = [unicodedata.normalize("NFKC", text) for text in texts]
    return normalized, find_word_spans(normalized)


def join_words(sentences: Sequence[Sequence[str]]) -> tuple[list[str], Ragged]:
    """Return each tokenized sentence as a text, and the span of each word."""
    lengths = np.array([len(word) for sentence in sentences for word in sentence], np.int64)
    words = Ragged.from_lengths(lengths, list(map(len, sentences)))
    starts = np.r_[0, np.cumsum(lengths + 1)]
    starts = starts[:-1] - np.repeat(starts[words.offsets[:-1]], words.lengths)
    spans = words.with_values(np.stack([starts, starts + lengths], 1))
    return [" ".join(sentence) for sentence in sentences], spans


@dataclass(frozen=True, eq=False)
class ContextEncoder:
    """Attributes:
    tokenizer: A `tokenizers.Tokenizer`, without padding or truncation.
    max_length: The tokens of one forward pass. A longer text is encoded in overlapping windows.
    run_model: Maps padded (B, T) token ids and their lengths to (B, T, size) vectors and (B, size) means.
    """

    tokenizer: Any
    max_length: int
    size: int
    run_model: Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]

    def encode(
        self, texts: list[str], spans: Ragged, report_progress: Callable[[int, int], None] | None = None
    ) -> EncodedTexts:
        """`spans` holds the start and end character of each word."""
        words = spans.with_values(np.zeros((len(spans.values), self.size), np.float16))
        pooled = np.zeros((len(texts), self.size), np.float32)
        rows_by_text: dict[str, list[int]] = {}
        for row, text in enumerate(texts):
            rows_by_text.setdefault(text, []).append(row)
        # Chunks of similar lengths need little padding, and bound the memory of the subword vectors.
        distinct, encoded_count = sorted(rows_by_text, key=len), 0
        ends = zip(distinct, accumulate(len(text) + 1 for text in distinct), strict=True)
        for _, pairs in groupby(ends, lambda pair: pair[1] // _CHARACTERS_PER_CHUNK):
            chunk = [text for text, _ in pairs]
            # The tokenizer rejects lone surrogates. Each becomes one "?", which keeps the offsets.
            valid_texts = [text.encode(errors="replace").decode() for text in chunk]
            encodings = self.tokenizer.encode_batch(valid_texts, add_special_tokens=False)
            subwords = self._encode_subwords([encoding.ids for encoding in encodings])
            for index, (text, encoding) in enumerate(zip(chunk, encodings, strict=True)):
                for row in rows_by_text[text]:
                    words[row][:] = _average_over_spans(subwords.words[index], encoding.offsets, spans[row])
                    pooled[row] = subwords.pooled[index]
            encoded_count += len(chunk)
            if report_progress:
                report_progress(encoded_count, len(distinct))
        return EncodedTexts(words, pooled)

    def _encode_subwords(self, texts: list[list[int]]) -> EncodedTexts:
        template = self.tokenizer.encode("a")
        content = np.flatnonzero(np.array(template.special_tokens_mask) == 0)
        prefix, suffix = template.ids[: content[0]], template.ids[content[-1] + 1 :]
        width = self.max_length - len(prefix) - len(suffix)
        windows = [
            (row, *window) for row, ids in enumerate(texts) for window in _plan_windows(len(ids), width)
        ]
        sequences = [prefix + texts[row][start : start + width] + suffix for row, start, _, _ in windows]
        inputs = Ragged.from_lengths(np.concatenate(sequences).astype(np.int64), list(map(len, sequences)))
        lengths = list(map(len, texts))
        vectors = Ragged.from_lengths(np.empty((sum(lengths), self.size), np.float32), lengths)
        pooled = np.zeros((len(texts), self.size), np.float32)
        for indices in make_sorted_batches(inputs.lengths, _TOKENS_PER_BATCH):
            batch = inputs.take(indices)
            states, means = self.run_model(batch.to_padded(), batch.lengths)
            for index, state, mean in zip(indices, states, means, strict=True):
                row, start, first, last = windows[index]
                vectors[row][first:last] = state[len(prefix) + first - start :][: last - first]
                pooled[row] += mean * ((last - first) / lengths[row] if lengths[row] else 1)
        return EncodedTexts(vectors, pooled)


def _plan_windows(length: int, width: int) -> list[tuple[int, int, int]]:
    """Return each window's start, and the range of tokens that take their vectors from it."""
    if length <= width:
        return [(0, 0, length)]
    margin = width // 8  # the context that every token has on both sides
    stride = width - 2 * margin
    return [
        (min(max(first - margin, 0), length - width), first, min(first + stride, length))
        for first in range(0, length, stride)
    ]


def _average_over_spans(vectors: np.ndarray, offsets: list[tuple[int, int]], spans: np.ndarray) -> np.ndarray:
    """Average the subwords that overlap each span. A span that the tokenizer drops gets zeros."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    first = np.searchsorted(ends, spans[:, 0], "right")
    last = np.maximum(np.searchsorted(starts, spans[:, 1]), first)
    totals = np.zeros((len(vectors) + 1, vectors.shape[1]))
    np.cumsum(vectors, 0, np.float64, totals[1:])
    return (totals[last] - totals[first]) / np.maximum(last - first, 1)[:, None]
