"""Sentences that are stored as JSON records or as lines of `word|TAG`, and the selection of their fields."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from gatework.data.io.json_reader import blank_comment
from gatework.data.tabular.table import format_list
from gatework.data.text.conll import HEAD_LINE_COUNT, TAG_NAME, TOKEN_NAME, are_span_tags
from gatework.errors import DataError, SettingError
from gatework.tasks.tagging.config import FileOptions
from gatework.tasks.tagging.file_format import FormatPrior

TEXT_NAME = re.compile(r"(text|sentence|utterance)s?")
_TAG_NAMES = re.compile(r"ner(\b|_).*"), re.compile(r"(tag|label)s?"), TAG_NAME  # in order of preference
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*(\[\s*){2,3}"')


class Record(NamedTuple):
    """One sentence. `format_with_tags` returns its text in the file's own format.

    Attributes:
        tags: Empty strings where the file has none.
        fields: The values that `group` can select, by lower-case name.
        names: The lower-case names of the token field and the tag field.
    """

    words: list[str]
    tags: list[Any]
    fields: Mapping[str, Any]
    names: tuple[str, str]
    format_with_tags: Callable[[Sequence[str]], str]

    def get_words(self) -> list[str]:
        return self.words


@dataclass(frozen=True)
class RecordReader:
    """`tokenize` splits running text. It is set only for prediction, where tags may be absent."""

    source: str
    options: FileOptions
    prior: FormatPrior | None = None
    tokenize: Callable[[str], list[str]] | None = None

    def select_fields(self, names: Sequence[str], samples: Sequence[Sequence[Any]]) -> tuple[int, int]:
        """Return the token and tag index. `samples` has some values of each field that can hold either.

        The tag index is `len(names)` if predictions need a new field.
        """
        names = [name.strip().lower() for name in names]
        usable = [index for index, values in enumerate(samples) if values]
        token_name, tag_name = self.get_trained_names()
        token = self._find_option("token", names)
        if token is None:
            patterns = re.compile(re.escape(token_name)), TOKEN_NAME, TEXT_NAME
            matches = (index for pattern in patterns for index in usable if pattern.fullmatch(names[index]))
            token = next(matches, None)
        if token is None:
            raise DataError(f"{self.source} has {format_list(names)}. Select the tokens with `token`.")
        tag = self._find_option("tag", names)
        if tag == token:
            raise SettingError(f"{names[token]!r} cannot hold both tokens and tags. Set `token` and `tag`.")
        if tag is not None or (tag_name in names and self.prior):
            return token, names.index(tag_name) if tag is None else tag

        def rank_field(index: int) -> tuple[bool, list[bool], int]:
            values = list(map(str, samples[index]))
            matches = [bool(pattern.fullmatch(names[index])) for pattern in _TAG_NAMES]
            return bool(self.prior and self.prior.are_tags(values)), [*matches, are_span_tags(values)], index

        tag = max(set(usable) - {token}, key=rank_field, default=len(names))
        if self.tokenize:  # another field is never overwritten
            # Integers can be the classes of any annotation.
            is_known = tag < len(names) and rank_field(tag)[0] and not str(samples[tag][0]).isdecimal()
            return token, tag if is_known else len(names)
        if tag == len(names):
            raise DataError(
                f"{self.source} has no field with one tag for each token of {names[token]!r}: it has "
                f"{format_list(names)}. Spans of character offsets are not supported."
            )
        return token, tag

    def get_trained_names(self) -> tuple[str, str]:
        format = self.prior and self.prior.format
        if not format or not format.column_names:
            return "tokens", "tags"
        return format.get_column_name(format.token_index), format.get_column_name(format.tag_index)

    def _find_option(self, option: str, names: list[str]) -> int | None:
        if (value := getattr(self.options, option)) is None:
            return None
        indices = {str(index + 1): index for index in range(len(names))}
        indices |= {name: index for index, name in enumerate(names)}
        if str(value).lower() not in indices:
            raise SettingError(f"`{option}` is {value!r}, but {self.source} has {format_list(names, 30)}.")
        return indices[str(value).lower()]

    def iter_records(
        self, rows: Iterable[tuple[str, dict[str, Any]]], serialize: Callable[[dict[str, Any]], str]
    ) -> Iterator[Record]:
        """Convert (location, fields) pairs. Tokens and tags are lists or space-separated strings."""
        head = list(islice(rows := iter(rows), HEAD_LINE_COUNT))
        keys = list(dict.fromkeys(key for _, row in head for key in row))
        samples = [[item for _, row in head for item in _split_items(row.get(key))] for key in keys]
        token = self._select_token_field(keys, samples)
        # Tags have the length of the tokens in most rows.
        for index, key in enumerate(keys):
            pairs = [(_split_items(row.get(key)), _split_items(row.get(keys[token]))) for _, row in head]
            if 2 * sum(len(items) == len(words) for items, words in pairs if items) <= sum(
                bool(items) for items, _ in pairs
            ):
                samples[index] = []
        tag = self.select_fields(keys, samples)[1]
        token_key, tag_key = keys[token], [*keys, self.get_trained_names()[1]][tag]
        for location, row in chain(head, rows):
            if token_key not in row:
                raise DataError(f"{self.source}, {location} has no {token_key!r}.")
            words, tags = list(map(str, _split_items(row[token_key]))), _split_items(row.get(tag_key))
            if self.tokenize and isinstance(row[token_key], str) and len(tags) != len(words):
                words = self.tokenize(row[token_key])
                row = row | {"tokens": words}
            if not self.tokenize and tags and len(tags) != len(words):
                raise DataError(f"{self.source}, {location} has {len(words)} tokens but {len(tags)} tags.")
            fields = {key.strip().lower(): value for key, value in row.items()}
            names = token_key.strip().lower(), tag_key.strip().lower()
            format_row = partial(_format_row, serialize, row, tag_key)
            yield Record(words, tags or [""] * len(words), fields, names, format_row)

    def _select_token_field(self, keys: list[str], samples: list[list[Any]]) -> int:
        return RecordReader(self.source, self.options, self.prior, str.split).select_fields(keys, samples)[0]

    def read_json(self, head: list[str], lines: Iterable[str]) -> Iterator[Record] | None:
        """Read JSON Lines, or one JSON document. Predictions are written as JSON Lines."""
        head = list(map(blank_comment, head))
        if not _JSON_START.match("".join(line[:1000] for line in head[:10])):
            return None
        values = self._parse_json(head, map(blank_comment, lines))
        rows = ((location, self._to_fields(value, location)) for location, value in values)
        return self.iter_records(rows, lambda row: json.dumps(row, ensure_ascii=False) + "\n")

    def _parse_json(self, head: list[str], lines: Iterable[str]) -> Iterator[tuple[str, Any]]:
        first, *others = filter(str.strip, head)
        is_document = not others or not first.rstrip().endswith(("}", "]"))
        texts = ["".join(chain(head, lines))] if is_document else chain(head, lines)
        for line_number, text in enumerate(texts, 1):
            try:
                value = json.loads(text) if text.strip() else None
            except (ValueError, RecursionError) as error:
                location = self.source if is_document else f"{self.source}, line {line_number}"
                raise DataError(f"{location} is not valid JSON: {error}.") from None
            if is_document:
                yield from ((f"record {n}", item) for n, item in enumerate(_unwrap_document(value), 1))
            elif value is not None:
                yield f"line {line_number}", value

    def _to_fields(self, value: Any, location: str) -> dict[str, Any]:
        if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
            return {"tokens": [word for word, _ in value], "tags": [tag for _, tag in value]}
        if not isinstance(value, dict):
            raise DataError(
                f"{self.source}, {location} is neither an object nor a list of [token, tag] pairs."
            )
        return value

    def read_inline(self, head: list[str], lines: Iterable[str]) -> Iterator[Record] | None:
        """Read a sentence per line, of `word|TAG`, `word|POS|TAG`, `word/TAG` or `word_TAG`."""
        sentences = [line.split() for line in head if line.strip()]
        tokens = list(chain.from_iterable(sentences))
        separator = next(
            (mark for mark in "|/_" if sum(mark in t[1:] for t in tokens) > 0.9 * len(tokens)), ""
        )
        if not separator or 2 * len(tokens) < 3 * len(sentences):
            return None
        counts = sorted(token.count(separator) for token in tokens)
        tag_count = counts[len(counts) // 2] if separator == "|" else 1
        names = ["token", *map(str, range(2, tag_count + 1)), "tag"]
        rows = [token.rsplit(separator, tag_count) for token in tokens if token.count(separator) >= tag_count]
        token_index, tag_index = self.select_fields(names, list(zip(*rows, strict=True)))

        def format_line(rows: list[list[str]], tags: Sequence[str]) -> str:
            pairs = zip(rows, tags, strict=True)
            return " ".join(separator.join(replace_cell(row, tag_index, tag)) for row, tag in pairs) + "\n"

        def parse_line(line_number: int, line: str) -> Record:
            rows = [token.rsplit(separator, tag_count) for token in line.split()]
            if not self.tokenize and (invalid := [row for row in rows if len(row) <= tag_count]):
                raise DataError(
                    f"{self.source}, line {line_number}: {separator.join(invalid[0])[:60]!r} is not of the "
                    f"form {separator.join(['word', *['TAG'] * tag_count])}."
                )
            cells = [row + [""] * (len(names) + 1 - len(row)) for row in rows]
            words, tags = ([row[index] for row in cells] for index in (token_index, tag_index))
            field_names = names[token_index], [*names, "tag"][tag_index]
            return Record(words, tags, {}, field_names, partial(format_line, rows))

        return (parse_line(*pair) for pair in enumerate(chain(head, lines), 1))


def replace_cell(row: Sequence[str], index: int, value: str) -> list[str]:
    return [*row[:index], value, *row[index + 1 :]]


def _split_items(value: Any) -> list[Any]:
    """Return the items of a flat list or of a space-separated string. Any other value has none."""
    if isinstance(value, list):
        return [] if any(isinstance(item, list | dict) for item in value) else value
    return value.split() if isinstance(value, str) else []


def _format_row(
    serialize: Callable[[dict[str, Any]], str], row: dict[str, Any], tag_key: str, tags: Sequence[str]
) -> str:
    """The tags keep the type that the row has for them."""
    previous = row.get(tag_key)
    if isinstance(previous, str):
        return serialize(row | {tag_key: " ".join(tags)})
    has_strings = any(isinstance(tag, str) for tag in _split_items(previous))
    are_integers = not has_strings and all(re.fullmatch(r"0|-?[1-9]\d{0,8}", tag) for tag in tags)
    return serialize(row | {tag_key: list(map(int, tags)) if are_integers else list(tags)})


def _unwrap_document(value: Any) -> list[Any]:
    """Return the records of a list, of an envelope such as {"data": [...]}, or of an object of columns."""
    if isinstance(value, list):
        return value
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items}
    if len(lists) == 1 and isinstance((items := next(iter(lists.values())))[0], dict):
        return items
    is_rectangular = len(lists) == len(value) and len(set(map(len, lists.values()))) == 1
    if is_rectangular and all(isinstance(items[0], list) for items in lists.values()):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [value]
