"""Reads tagged sentences from column files and from Python lists."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gatework.data.tabular.schema import TableSchema
from gatework.data.tabular.table import format_count, format_list
from gatework.data.tabular.type_inference import CellType, infer_cell_type, infer_column_type
from gatework.data.text.conll import (
    HEAD_LINE_COUNT,
    MAX_SENTENCE_LENGTH,
    ConllFormat,
    Sentence,
    iter_sentences,
    parse_rows,
)
from gatework.errors import DataError, SettingError
from gatework.preprocessing.text.tokenization import normalize_casefold
from gatework.runs import compute_fingerprint
from gatework.tasks.base import FitInput
from gatework.tasks.tagging.config import FileOptions
from gatework.tasks.tagging.file_format import FormatPrior, iter_prediction_sentences
from gatework.tasks.tagging.groups import Groups, TaggedSentence, exclude_group_column, read_grouped_sentences
from gatework.tasks.tagging.records import Record, RecordReader
from gatework.tasks.tagging.tables import open_lines, read_records

logger = logging.getLogger("gatework")

_MAX_DISTINCT_TAGS_PER_WORD = 2
_MIN_UNBROKEN_TOKENS = 50  # fewer may be one sentence


@dataclass(frozen=True)
class TaggedCorpus:
    """The sentences in which every token has a tag."""

    sentences: list[list[str]]
    tags: list[list[str]]
    counts: dict[str, int]
    notes: list[str]
    groups: Groups | None
    tag_values: dict[str, Any]  # by a tag's text, the original Python object where it differs
    format: ConllFormat | None
    schema: TableSchema = field(default_factory=TableSchema)


class TaggerDataset(NamedTuple):
    training: TaggedCorpus
    validation: TaggedCorpus | None


def read_fit_input(
    data: Any, tags: Any, group: Any, valid: Any, options: FileOptions
) -> FitInput[TaggerDataset]:
    corpus = read_corpus(data, tags, options, group=group)
    logger.info("%s", corpus.notes[0])
    validation = None if valid is None else _read_validation(valid, corpus, options, group)
    dataset = TaggerDataset(corpus, validation)
    contents = [(part.sentences, part.tags, part.groups and part.groups.ids) for part in dataset if part]
    # The fingerprint covers the contents of `group` and `valid`.
    group = None if group is None else str(group) if corpus.format else "given"
    arguments = options.to_dict() | {"group": group, "valid": None if valid is None else "given"}
    fingerprint = compute_fingerprint(map(ascii, chain(*contents)))
    return FitInput(dataset, fingerprint, arguments, sum(map(len, corpus.sentences)))


def read_corpus(
    data: Any, tags: Any, options: FileOptions, prior: FormatPrior | None = None, group: Any = None
) -> TaggedCorpus:
    """`group` is a column or a comment key for a file, and one value per sentence for lists."""
    if not isinstance(data, str | os.PathLike):
        tagged = list(_iter_tagged_sentences(data, tags))
        groups = None if group is None else Groups.from_values(group, len(tagged))
        return _build_corpus(tagged, "The data", groups)
    if tags is not None:
        raise SettingError("`tags` does not apply to a file. Select the file's tag column with `tag`.")
    if not isinstance(group, str | int | None):
        raise SettingError(f"For a file, `group` is a column's name or number, not a {type(group).__name__}.")
    group = None if group is None else str(group)
    is_inferred = not (prior or options.token or options.tag)
    with open_lines(data, options.encoding, prior.encoding if prior else None) as (lines, source):
        head = list(islice(lines, HEAD_LINE_COUNT))
        if records := read_records(RecordReader(source, options, prior), head, lines):
            corpus = _build_record_corpus(list(records), source, group, lines.encoding)
            if is_inferred:
                _check_contents(corpus, source)
            return corpus
        if format := ConllFormat.from_head(head):
            format = exclude_group_column(format, group)
            format = prior.align_columns(format, parse_rows(head, format)) if prior else format
            format = format.select_columns(options.token, options.tag)
        if format is None or not format.has_tag_column:
            raise DataError(
                f"{source} has no columns of tokens and tags. Each line requires a token and its tag, "
                "separated by a tab or a space, with a blank line after each sentence, as in CoNLL-U. "
                "CSV, JSON and lines of word|TAG are also read."
            )
        sentences = iter_sentences(chain(head, lines), format, source)
        tagged, groups = read_grouped_sentences(sentences, format, group, source)
        schema = TableSchema("delimited", lines.encoding, column_names=tuple(format.column_names))
    # In CoNLL-U Plus, _ is a missing annotation if the column has * or O for tokens outside spans.
    if format.is_conllu_plus and any("*" in tags or "O" in tags for _, tags in tagged):
        tagged = [(words, ["" if tag == "_" else tag for tag in tags]) for words, tags in tagged]
    corpus = _build_corpus(tagged, source, groups, format)
    if is_inferred:
        _check_contents(corpus, source)
        _check_column_order(corpus, format, source)
    return replace(corpus, schema=schema)


def iter_unlabelled_sentences(
    path: Any, options: FileOptions, prior: FormatPrior, tokenize: Callable[[str], list[str]]
) -> Iterator[Sentence | Record]:
    """Yield the sentences of a file for prediction, in constant memory unless it is one JSON document."""
    with open_lines(path, options.encoding, prior.encoding) as (lines, source):
        head = list(islice(lines, HEAD_LINE_COUNT))
        records = read_records(RecordReader(source, options, prior, tokenize), head, lines)
        yield from records or iter_prediction_sentences(head, lines, source, options, prior, tokenize)


def _build_record_corpus(
    records: list[Record], source: str, group: str | None, encoding: str
) -> TaggedCorpus:
    records = [record for record in records if record.words]
    groups = Groups.from_records(records, group, source)
    corpus = _build_corpus([(record.words, record.tags) for record in records], source, groups)
    names = records[0].names
    corpus.notes[0] += "; tokens in {!r}, tags in {!r}".format(*names)
    format, schema = (
        ConllFormat(2, 0, 1, header=names),
        TableSchema("delimited", encoding, column_names=names),
    )
    return replace(corpus, format=format, schema=schema)


def _read_validation(valid: Any, training: TaggedCorpus, options: FileOptions, group: Any) -> TaggedCorpus:
    data, tags = valid if isinstance(valid, tuple) and len(valid) == 2 else (valid, None)
    vocabulary = set(map(normalize_casefold, chain.from_iterable(training.sentences)))

    def is_known(words: Sequence[str]) -> np.ndarray:
        return np.array([normalize_casefold(word) in vocabulary for word in words], bool)

    prior = FormatPrior(training.format, training.schema.encoding, set(chain(*training.tags)), is_known)
    are_files = training.format and isinstance(data, str | os.PathLike)
    return read_corpus(data, tags, options, prior, group if are_files else None)


def _build_corpus(
    tagged: list[TaggedSentence], source: str, groups: Groups | None, format: ConllFormat | None = None
) -> TaggedCorpus:
    sentences, tags = [words for words, _ in tagged], [list(map(_format_tag, values)) for _, values in tagged]
    pairs = () if format else zip(chain(*tags), chain(*(values for _, values in tagged)), strict=True)
    tag_values = {text: value for text, value in dict(pairs).items() if text and value != text}
    is_complete = [bool(sentence_tags) and all(sentence_tags) for sentence_tags in tags]
    if not any(is_complete):
        raise DataError(f"{source} has no sentence with a tag on every token. See `tag`.")
    incomplete_count = sum(map(bool, sentences)) - sum(is_complete)
    sentences, tags = list(compress(sentences, is_complete)), list(compress(tags, is_complete))
    counts = {"examples": len(tags), "tokens": sum(map(len, tags)), "unlabelled": incomplete_count}
    notes = [f"{source}: {format_count(len(tags), 'sentence')}, {format_count(counts['tokens'], 'token')}"]
    if format:
        notes[0] += f"; tokens in column {format.token_index + 1}, tags in column {format.tag_index + 1}"
        notes[0] += f" ({name})" if (name := format.get_column_name(format.tag_index)) else ""
    if incomplete_count:
        notes.append(f"{format_count(incomplete_count, 'sentence')} with an untagged token, left out")
    groups = groups and Groups(list(compress(groups.ids, is_complete)), groups.name)
    return TaggedCorpus(sentences, tags, counts, notes, groups, tag_values, format)


def _format_tag(tag: Any) -> str:
    """Return the text that identifies `tag`, which is empty for a missing value."""
    if not isinstance(tag, str):
        if pd.isna(tag) is True:
            return ""
        # A missing value turns a column of integers into floats.
        tag = str(int(tag) if isinstance(tag, float) and tag.is_integer() else tag)
    return unicodedata.normalize("NFC", tag.strip())


def _check_contents(corpus: TaggedCorpus, source: str) -> None:
    """Raise for a table of other data, such as a time series, whose columns parse as tokens and tags."""
    words, tags = (list(islice(chain(*rows), HEAD_LINE_COUNT)) for rows in (corpus.sentences, corpus.tags))
    has_breaks = any(len(sentence) < MAX_SENTENCE_LENGTH for sentence in corpus.sentences[:-1])
    is_unbroken, word_type = not has_breaks and len(words) >= _MIN_UNBROKEN_TOKENS, infer_column_type(words)
    has_numeric_tags = set(map(infer_cell_type, set(tags[1:]))) == {CellType.NUMBER}
    if word_type is CellType.DATE or (is_unbroken and word_type is CellType.NUMBER):
        problem = "its tokens are dates or numbers"
    elif 2 * sum(len(word.split()) > 2 for word in words) > len(words):
        problem = "its tokens are whole texts"
    elif (
        infer_column_type(tags) is CellType.NUMBER and 2 * len(set(tags)) > len(tags) >= _MIN_UNBROKEN_TOKENS
    ):
        problem = "its tags are measurements"
    elif has_numeric_tags and infer_cell_type(tags[0]) is CellType.TEXT:
        problem = f"its tags are the numbers of a column {tags[0][:60]!r}"
    elif is_unbroken and len(set(words)) == len(words):
        problem = "it has no sentence breaks, and no token occurs twice"
    else:
        return
    raise DataError(
        f"{source} does not look like tagged sentences: {problem}, as in {words[-1][:60]!r} with the tag "
        f"{tags[-1][:60]!r}. If it has tokens and tags, select their columns with `token` and `tag`."
    )


def _check_column_order(corpus: TaggedCorpus, format: ConllFormat, source: str) -> None:
    """Some corpora have the tag first, and training on the swapped columns would not fail by itself."""
    words, tags = list(Counter(chain(*corpus.sentences))), list(Counter(chain(*corpus.tags)))
    if len(tags) > _MAX_DISTINCT_TAGS_PER_WORD * len(words):
        token, tag = format.token_index + 1, format.tag_index + 1
        raise DataError(
            f"Column {token} of {source} looks like tags ({format_list(words, 4)}) and column {tag} like "
            f"tokens ({format_list(tags, 4)}). Select them with `token={tag}` `tag={token}`."
        )


def to_nested_lists(data: Any, name: str) -> list[list[Any]]:
    if not hasattr(data, "__iter__") or hasattr(data, "columns"):
        raise DataError(f"The {name} are a {type(data).__name__}. Pass a path, or a list for each sentence.")
    for index, item in enumerate(items := list(data)):
        if isinstance(item, str) or not hasattr(item, "__iter__"):
            raise DataError(f"The {name} need a list for each sentence; item {index} is {str(item)[:60]!r}.")
    return [item.tolist() if hasattr(item, "tolist") else list(item) for item in items]


def _iter_tagged_sentences(data: Any, tags: Any) -> Iterator[TaggedSentence]:
    sentences = to_nested_lists(data, "sentences")
    if tags is None:
        if not all(isinstance(token, tuple | list) and len(token) == 2 for token in chain(*sentences)):
            raise DataError("There are no tags. Pass `tags`, or pass each token as (word, tag).")
        tags = [[tag for _, tag in sentence] for sentence in sentences]
        sentences = [[word for word, _ in sentence] for sentence in sentences]
    if len(tags := to_nested_lists(tags, "tags")) != len(sentences):
        raise DataError(f"There are {len(sentences):,} sentences but {len(tags):,} lists of tags.")
    for index, (words, sentence_tags) in enumerate(zip(sentences, tags, strict=True)):
        if len(words) != len(sentence_tags):
            raise DataError(f"Sentence {index} has {len(words)} tokens but {len(sentence_tags)} tags.")
        yield list(map(str, words)), sentence_tags
