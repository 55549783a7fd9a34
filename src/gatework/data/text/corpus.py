"""Encodes plain text, one block at a time, as token ids in a memory-mapped file."""

import io
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, count
from typing import NamedTuple, TextIO

import numpy as np

from gatework.data.io.readers import open_text_file
from gatework.errors import DataError
from gatework.preprocessing.ragged import Ragged
from gatework.preprocessing.text.lm_tokens import EOS_ID, UNKNOWN_ID, Vocabulary, split_tokens
from gatework.preprocessing.text.tokenization import hash_sequences, hash_words

# The keys are the tokenization units.
EOS_TOKENS = {"words": "<eos>", "characters": "\n"}
_MAX_UNKNOWN_FRACTION = 0.5
_BLOCK_SIZE = 1 << 20
_MAX_HASHED_LINE_TOKENS = 1000  # a longer line is hashed in pieces
_MIN_BOILERPLATE_COUNT, _MIN_UNSEEN_TOKENS = 5, 20
_MAX_WORD_LENGTH = 1000  # a longer word is <unk>
_TRAILING_WORD_PATTERN = re.compile(rf"(?<!\S)\S{{1,{_MAX_WORD_LENGTH}}}\Z")

# A path, or an iterable of lines.
TextSource = str | os.PathLike[str] | Iterable[str]


@contextmanager
def open_text(
    source: TextSource, encoding: str | None, prior_encoding: str | None = None
) -> Iterator[TextIO]:
    if isinstance(source, str | os.PathLike):
        with open_text_file(source, encoding, prior_encoding) as (stream, _):
            yield stream
        return
    lines = list(source)
    for line_number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise DataError(f"Line {line_number} of the text is {line!r}, which is not a string.")
    yield io.StringIO("".join(line if line.endswith("\n") else line + "\n" for line in lines), newline=None)


def iter_token_blocks(stream: TextIO, unit: str) -> Iterator[Sequence[str]]:
    """Yield the tokens in blocks that split no word. A missing final newline is added."""
    remainder, last_character = "", "\n"
    while block := stream.read(_BLOCK_SIZE):
        if "\0" in block:
            raise DataError("The file contains NUL characters, so it is not plain text in this encoding.")
        block, last_character = remainder + block, block[-1]
        trailing_word = _TRAILING_WORD_PATTERN.search(block, max(len(block) - _MAX_WORD_LENGTH, 0))
        end = trailing_word.start() if trailing_word else len(block)
        remainder = block[end:]
        yield split_tokens(block[:end], unit)
    yield split_tokens(remainder + ("" if last_character == "\n" else "\n"), unit)


def encode_corpus(vocabulary: Vocabulary, stream: TextIO) -> np.ndarray:
    return _write_memmap(map(vocabulary.encode, iter_token_blocks(stream, vocabulary.unit)))


class Corpus(NamedTuple):
    vocabulary: Vocabulary
    training: np.ndarray
    held_out: np.ndarray
    token_counts: np.ndarray  # in `training`, by token id
    encoding: str | None = None
    has_validation_file: bool = False
    notes: tuple[str, ...] = ()
    line_keys: np.ndarray = np.empty(0, np.uint64)  # a hash of each line of `training`
    seen_count: int = 0  # the leading tokens of `training` that the initial model trained on
    is_held_out_unseen: bool = True


class InitialText(NamedTuple):
    """What an initial model knows. `find_seen_lines` masks line hashes, and is None if it is unknown."""

    vocabulary: Vocabulary
    find_seen_lines: Callable[[np.ndarray], np.ndarray] | None


def read_corpus(
    text: TextSource,
    valid: TextSource | None,
    unit: str | None,
    max_size: int,
    encoding: str | None = None,
    initial: InitialText | None = None,
) -> Corpus:
    """Fit a vocabulary of up to `max_size` tokens on the training text, and encode both texts.

    Without `valid`, the last tenth of `text`, up to 200,000 tokens, is held out.
    A `unit` of None selects words, or characters if most training or validation words would be <unk>.
    With `initial`, the new tokens are appended to its vocabulary, and only its unseen lines are held out.
    """
    with ExitStack() as stack:
        # Standard input and iterators can be opened only once, so the streams are rewound.
        streams = [stack.enter_context(open_text(text, encoding))]
        if valid is not None:
            streams.append(stack.enter_context(open_text(valid, encoding, streams[0].encoding)))
        offsets = [stream.tell() for stream in streams]
        corpus = _encode_corpus(unit or "words", max_size, initial, *streams)
        if unit:
            return corpus
        validation = corpus.held_out[: len(corpus.held_out) // 2]
        if not (fraction := detect_mostly_unknown(validation) or detect_mostly_unknown(corpus.training)):
            return corpus
        for stream, offset in zip(streams, offsets, strict=True):
            stream.seek(offset)
        note = f"Tokens are characters, because {fraction:.0%} of the words would be <unk> (see `unit`)."
        return _encode_corpus("characters", max_size, None, *streams)._replace(notes=(note,))


def count_token(token_ids: np.ndarray, token_id: int) -> int:
    return sum(int(np.count_nonzero(block == token_id)) for block in iter_blocks(token_ids))


def detect_mostly_unknown(token_ids: np.ndarray) -> float | None:
    """Return the fraction of <unk>, excluding line ends, if it is too high for a meaningful perplexity."""
    fraction = count_token(token_ids, UNKNOWN_ID) / max(len(token_ids) - count_token(token_ids, EOS_ID), 1)
    return fraction if fraction > _MAX_UNKNOWN_FRACTION else None


def _encode_corpus(
    unit: str, max_size: int, initial: InitialText | None, text: TextIO, valid: TextIO | None = None
) -> Corpus:
    # Provisional ids, in order of first occurrence.
    id_by_token = defaultdict(count(2).__next__, {"<unk>": UNKNOWN_ID, EOS_TOKENS[unit]: EOS_ID})

    def encode_stream(stream: TextIO) -> np.ndarray:
        blocks, get_id = iter_token_blocks(stream, unit), id_by_token.__getitem__
        return _write_memmap(np.fromiter(map(get_id, block), np.int32, len(block)) for block in blocks)

    ids, held_out = encode_stream(text), encode_stream(valid) if valid else None
    tokens, seen_count = list(id_by_token), 0
    batches = (tokens[start : start + _BLOCK_SIZE] for start in range(0, len(tokens), _BLOCK_SIZE))
    token_keys = np.concatenate(list(map(hash_words, batches)))
    is_unseen = initial is None or valid is not None
    if initial and initial.find_seen_lines:
        find_seen_tokens = partial(_find_seen_tokens, token_keys, initial.find_seen_lines)
        is_seen = find_seen_tokens(ids)
        ids, seen_count = _write_memmap(ids[mask] for mask in (is_seen, ~is_seen)), int(is_seen.sum())
        if held_out is not None:
            unseen = held_out[~find_seen_tokens(held_out)]
            is_unseen = len(unseen) >= _MIN_UNSEEN_TOKENS
            held_out = unseen if is_unseen else held_out
        elif not (is_unseen := _count_held_out_tokens(len(ids) - seen_count) >= _MIN_UNSEEN_TOKENS):
            # All the text is trained on, and its start only monitors the loss.
            held_out = ids[: _count_held_out_tokens(len(ids))].copy()
    end = len(ids) - (_count_held_out_tokens(len(ids) - seen_count) if held_out is None else 0)
    line_keys, line_lengths = _hash_lines(ids, token_keys)
    line_keys = line_keys[np.cumsum(line_lengths) - line_lengths < end]
    training, held_out = ids[:end], ids[end:] if held_out is None else held_out
    counts = np.zeros(len(tokens), np.int64)
    for block in iter_blocks(training):
        counts += np.bincount(block, minlength=len(counts))

    # Singletons become the training examples of <unk>, unless the text already contains <unk>.
    order = 2 + np.argsort(-counts[2:], kind="stable")[: max_size - 2]
    kept = [tokens[token_id] for token_id in order[counts[order] >= (1 if counts[UNKNOWN_ID] else 2)]]
    kept = [token for token in kept if len(token) <= _MAX_WORD_LENGTH]
    vocabulary = Vocabulary(
        list(dict.fromkeys((initial.vocabulary.tokens if initial else tokens[:2]) + kept)), unit
    )
    final_ids = vocabulary.encode(tokens)
    for block in chain(iter_blocks(training), iter_blocks(held_out)):
        block[:] = final_ids[block]
    token_counts = np.bincount(final_ids, counts, len(vocabulary))
    corpus = Corpus(vocabulary, training, held_out, token_counts, text.encoding, valid is not None)
    return corpus._replace(line_keys=line_keys, seen_count=seen_count, is_held_out_unseen=is_unseen)


def _count_held_out_tokens(token_count: int) -> int:
    return min(token_count // 10, 200_000)


def _hash_lines(token_ids: np.ndarray, token_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash and the token count of each line."""
    keys, lengths, start = [np.empty(0, np.uint64)], [np.empty(0, np.int64)], 0
    while start < len(token_ids):
        block = token_ids[start : start + _BLOCK_SIZE + _MAX_HASHED_LINE_TOKENS]
        offsets = np.r_[0, np.flatnonzero(block[:-1] == EOS_ID) + 1, len(block)]
        lines = Ragged(token_keys[block], offsets).split_rows(_MAX_HASHED_LINE_TOKENS)
        # The last line may continue in the next block.
        line_count = len(lines) - (start + len(block) < len(token_ids))
        keys.append(hash_sequences(lines)[:line_count])
        lengths.append(lines.lengths[:line_count])
        start += int(lines.offsets[line_count])
    return np.concatenate(keys), np.concatenate(lengths)


def _find_seen_tokens(
    token_keys: np.ndarray, find_seen_lines: Callable[[np.ndarray], np.ndarray], token_ids: np.ndarray
) -> np.ndarray:
    """A frequent line, such as a blank one, is part of new text if the next infrequent line is new."""
    keys, lengths = _hash_lines(token_ids, token_keys)
    is_seen, (_, indices, counts) = (
        find_seen_lines(keys),
        np.unique(keys, return_inverse=True, return_counts=True),
    )
    anchors = np.flatnonzero(counts[indices] < _MIN_BOILERPLATE_COUNT)
    is_seen &= np.r_[is_seen[anchors], True][np.searchsorted(anchors, np.arange(len(keys)))]
    return np.repeat(is_seen, lengths)


def iter_blocks(token_ids: np.ndarray) -> Iterator[np.ndarray]:
    return (token_ids[start : start + _BLOCK_SIZE] for start in range(0, len(token_ids), _BLOCK_SIZE))


def _write_memmap(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate `blocks` in a temporary file, whose storage is freed with the returned mapping."""
    with tempfile.TemporaryFile() as file:
        file.writelines(block.tobytes() for block in blocks)
        file.flush()
        return np.memmap(file, np.int32, "r+") if file.tell() else np.zeros(0, np.int32)
