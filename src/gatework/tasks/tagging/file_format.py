"""Resolves the format of a file from its first lines and from the format of the training data."""

import csv
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, compress
from operator import attrgetter

import numpy as np

from gatework.data.text.conll import HEAD_LINE_COUNT, ConllFormat, Rows, Sentence, iter_sentences, parse_rows
from gatework.errors import DataError
from gatework.tasks.tagging.config import FileOptions

logger = logging.getLogger("gatework")

_TAG_PLACEHOLDERS = {"", "_", "-", "?", "O", "X"}
# Fewer lines of text than this often have equally many words by chance.
_MIN_COLUMN_ROWS = 10
_MIN_WORDS_PER_TEXT_FIELD = 1.5
_MAX_WORDS_PER_TOKEN = 3
_MIN_TAG_FRACTION = 0.8

_get_structure = attrgetter("column_count", "has_token_ids", "has_sentence_ids", "has_document_ids")


@dataclass(frozen=True)
class FormatPrior:
    """Properties of the training data. `is_known` maps words to a mask of those seen in training."""

    format: ConllFormat | None
    encoding: str | None
    tags: Collection[str]
    is_known: Callable[[Sequence[str]], np.ndarray]

    def align_columns(self, format: ConllFormat, rows: Rows) -> ConllFormat:
        """Use the training file's token and tag columns if the new file has the same columns."""
        if (trained := self.format) is None:
            return format
        if trained.column_names and format.column_names:
            return _align_by_name(format, trained)
        if _get_structure(format) == _get_structure(trained):
            return format.with_columns(trained.token_index, trained.tag_index)
        # Id columns are inferred from repetition, which a short file or one without tags may not show.
        lacks_tags = format.column_count == trained.column_count - 1 == trained.tag_index
        is_compatible = lacks_tags or format.column_count == trained.column_count
        if not is_compatible or format.column_names or trained.is_conllu:
            return format
        aligned = replace(trained, column_count=format.column_count, has_tabs=format.has_tabs, header=())
        # Running text can have the same number of fields, and an unknown first word.
        has_ids = all(any(map(str.isdecimal, row[0])) for row in rows)
        is_table = format.has_tabs or has_ids or self.has_tags(aligned, rows)
        is_better = self._count_known_words(aligned, rows) > self._count_known_words(format, rows)
        # Numeric tokens resemble token ids, and the tags then resemble tokens.
        is_better |= format.token_index == trained.tag_index and self.has_tags(aligned, rows)
        return aligned if is_table and is_better else format

    def has_tags(self, format: ConllFormat, rows: Rows) -> bool:
        """Return whether most values in the tag column are known tags or placeholders."""
        return self.are_tags([row[format.tag_index] for row in rows if format.has_tag_column])

    def are_tags(self, values: Sequence[str]) -> bool:
        known = {tag.casefold() for tag in (*self.tags, *_TAG_PLACEHOLDERS)}
        return 2 * sum(value.strip().casefold() in known for value in values) > len(values)

    def find_text_column(self, format: ConllFormat, rows: Rows, head: Sequence[str]) -> int | None:
        """Return the index of a column of whole sentences, as in "id<TAB>sentence", if there is one."""
        if not rows or not format.has_tabs or format.is_conllu:
            return None
        columns = list(zip(*rows, strict=True))
        mean_lengths = [sum(len(value.split()) for value in column) / len(rows) for column in columns]
        index = int(np.argmax(mean_lengths))
        tokens = [value for value in columns[format.token_index] if not value.isdecimal()]
        if mean_lengths[index] <= _MIN_WORDS_PER_TEXT_FIELD or 2 * self.is_known(tokens).sum() > len(rows):
            return None
        # A token may contain a few spaces, and a gloss in another column any number.
        is_short = mean_lengths[format.token_index] <= _MAX_WORDS_PER_TOKEN
        is_gloss = index != format.token_index and _has_sentence_breaks(head)
        return None if is_short and (is_gloss or self.has_tags(format, rows)) else index

    def is_running_text(self, format: ConllFormat, rows: Rows, head: Sequence[str], source: str) -> bool:
        """Return whether untagged lines with equally many space-separated fields are sentences."""
        fields = [value for row in rows for value in row[format.token_index + 1 :]]
        fields = [value for value in fields if any(map(str.isalpha, value))]
        is_known = self.is_known(fields)
        unknown = list(compress(fields, ~is_known))
        are_words = 2 * (is_known.sum() + sum(map(str.islower, unknown))) > len(fields)
        are_labels = 2 * sum(map(str.isupper, unknown)) > len(fields)
        has_breaks, is_long = _has_sentence_breaks(head), len(rows) >= _MIN_COLUMN_ROWS
        matches_training = self.format is not None and format.column_count == self.format.column_count - 1
        if has_breaks and (are_labels or (is_long and matches_training)):
            return False
        if len(rows) < 2 or (not are_labels and (not is_long or (are_words and not has_breaks))):
            return True
        raise DataError(
            f"The lines of {source} have {format.column_count} fields each and no known tags, such as "
            f'{" ".join(rows[0])[:60]!r}. Pass `format="text"` if each line is a sentence, or '
            '`format="columns"` if each line is a token with its features.'
        )

    def _count_known_words(self, format: ConllFormat, rows: Rows) -> int:
        words = {row[format.token_index] for row in rows}
        return int(self.is_known([word for word in words if not word.isdecimal()]).sum())


def _has_sentence_breaks(head: Sequence[str]) -> bool:
    """Return whether a blank line follows two consecutive non-blank lines, unlike in double-spaced text."""
    return "110" in "".join("1" if line.strip() else "0" for line in head)


def _is_csv(head: Sequence[str]) -> bool:
    """Return whether all lines have equally many delimiters which, unlike in prose, no space follows."""
    lines = [line[:10_000] for line in head if line.strip()]
    if len(lines) < 2 or "\t" in lines[0]:
        return False
    for delimiter in ",;|":
        with suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=delimiter))
            is_table = len(set(map(len, rows))) == 1 and len(rows[0]) > 1
            has_key = any(value.strip().isidentifier() or value.isdecimal() for value in rows[0])
            if is_table and has_key and not any(value.startswith(" ") for value in rows[0]):
                return True
    return False


def _align_by_name(format: ConllFormat, trained: ConllFormat) -> ConllFormat:
    indices, tag_name = format.index_by_column, trained.get_column_name(trained.tag_index)
    token_index = indices.get(trained.get_column_name(trained.token_index), format.token_index)
    if tag_name in indices or not (format.is_conllu and trained.is_conllu):
        return format.with_columns(token_index, indices.get(tag_name, format.tag_index))
    # Each other CoNLL-U column has its own meaning, so the tags are appended as a new one.
    header = (*format.header, tag_name) if format.is_conllu_plus else format.header
    return replace(format, token_index=token_index, tag_index=format.column_count, header=header)


def iter_prediction_sentences(
    head: list[str],
    lines: Iterable[str],
    source: str,
    options: FileOptions,
    prior: FormatPrior,
    tokenize: Callable[[str], list[str]],
) -> Iterator[Sentence]:
    """Yield the sentences of a file of columns. Running text is converted to one token per line."""
    format, text_index = _resolve_prediction_format(head, options, prior, source)
    if format and text_index is None:
        yield from iter_sentences(chain(head, lines), format, source)
        return
    if not options.format:
        subject = source if text_index is None else f"column {text_index + 1} of {source}"
        logger.info("Reading %s as running text, one sentence per line.", subject)
    count, index = format.column_count if format else 1, text_index or 0
    format = ConllFormat(count, index, count)
    for line in chain(head, lines):
        fields = line.removesuffix("\n").split("\t", count - 1)
        # A line with too few fields is all text, so that none of it is dropped.
        fields = fields if len(fields) == count else [*[""] * index, line, *[""] * (count - index - 1)]
        if words := tokenize(fields[index]):
            rows = [[*fields[:index], word, *fields[index + 1 :]] for word in words]
            yield Sentence(format, [*words, ""], dict(enumerate(rows)))


def _resolve_prediction_format(
    head: list[str], options: FileOptions, prior: FormatPrior, source: str
) -> tuple[ConllFormat | None, int | None]:
    """Return the format, which is None for plain text, and the index of a column of whole sentences."""
    is_explicit = options.format == "columns" or options.token or options.tag
    if not options.format and _is_csv(head):
        raise DataError(
            f"{source} looks like a CSV file: {head[0].strip()[:60]!r}. Select its tokens with `token`, "
            'or pass `format="text"` if each whole line is a sentence.'
        )
    if (format := ConllFormat.from_head(head)) is None:
        if is_explicit and options.format != "text":
            raise DataError(f'The lines of {source} differ in column count. For text, pass `format="text"`.')
        return None, None
    rows = parse_rows(head, format)
    index = None if options.format == "columns" else prior.find_text_column(format, rows, head)
    if index is not None and format.index_by_column.get(str(options.token).lower(), index) == index:
        return format, index
    if options.format == "text":
        return None, None
    format = prior.align_columns(format, rows).select_columns(options.token, options.tag)
    if format.is_conllu or not format.has_tag_column or options.tag:
        return format, None
    may_be_text = not (is_explicit or format.has_tabs)
    if may_be_text and len(head) < HEAD_LINE_COUNT:
        try:
            list(iter_sentences(head, format, source))
        except DataError:
            return None, None
    if prior.has_tags(format, rows):
        return format, None
    tag_count = sum(row[format.token_index] in prior.tags for row in rows)
    if not is_explicit and tag_count > _MIN_TAG_FRACTION * len(rows):
        raise DataError(
            f"Column {format.token_index + 1} of {source} looks like tags. Select the columns with `token` "
            'and `tag`, or pass `format="text"` if each line is a sentence.'
        )
    if may_be_text and prior.is_running_text(format, rows, head, source):
        return None, None
    return replace(format, tag_index=format.column_count), None
