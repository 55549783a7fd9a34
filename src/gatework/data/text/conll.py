"""Parses CoNLL-U and other files with one token per line, and writes them back with new tags."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

from gatework.data.io.markup import is_rule
from gatework.data.tabular.table import canonicalize_id
from gatework.errors import DataError, SettingError

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
HEAD_LINE_COUNT = 500  # the format is inferred from this many lines
MAX_SENTENCE_LENGTH = 1000  # a longer sentence is split
# A first column that is constant over this many rows holds an id, not tokens.
_MIN_CONSTANT_ID_ROWS = 10
_TOKEN_ID = re.compile(r"\d+([-.]\d+)?")
_SPAN_TAG = re.compile(r"O|[BIESLUM][-_].+|.+[-_][BIESLUM]")
_SPACES = re.compile(r"[ \t]+")
_COMMENT = re.compile(r"#+ ?[\w.:-]+( \w+)? = .*|# ?new(doc|par)\b.*")
_COLUMN_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")
_DOCUMENT_START = re.compile(r"-DOCSTART-|#\s*(newdoc(\b|_)|begin document\b)")
_METADATA = re.compile(r"#+\s*([^=]*?)\s*=\s*(.*?)\s*")
TOKEN_NAME = re.compile(r"(word|token|form)s?")
TAG_NAME = re.compile(r"\w*(tag|label|pos|ner|chunk)s?")
_FIELD_BY_SAVED_KEY = {
    "width": "column_count",
    "token": "token_index",
    "tag": "tag_index",
    "numbered": "has_token_ids",
    "tabbed": "has_tabs",
    "grouped": "has_sentence_ids",
    "composite_id": "has_document_ids",
    "names": "header",
    "is_conllu_plus": "is_conllu_plus",
}

Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class ConllFormat:
    column_count: int
    token_index: int
    tag_index: int  # `column_count` if the file has no tag column
    has_token_ids: bool = False  # in the first column, so any line that starts with # is a comment
    has_tabs: bool = True
    has_sentence_ids: bool = False  # in the first column, or in the second if `has_document_ids`
    has_document_ids: bool = False
    header: Sequence[str] = ()  # in lower case, from a header row or from "# global.columns"
    is_conllu_plus: bool = False

    @classmethod
    def from_head(cls, head: Sequence[str]) -> Self | None:
        """Infer the format from a file's first lines. Return None if their number of fields varies."""
        stripped = [line.strip(" \t\n") for line in head if line.strip()]
        lines = [line for line in stripped if not line.startswith(("#", "-DOCSTART-"))] or stripped
        has_tabs = 2 * sum("\t" in line for line in lines) > len(lines)
        if not (rows := [_split_fields(line, has_tabs) for line in lines]):
            return None
        if declaration := next(filter(None, map(_COLUMN_DECLARATION.fullmatch, stripped)), None):
            return cls._from_declaration(declaration[1].lower().split(), rows, has_tabs)
        column_count, row_count = Counter(map(len, rows)).most_common(1)[0]
        if not has_tabs and row_count < 0.8 * len(rows):
            return None
        if len(header := _parse_header(stripped[0])) != column_count:
            if lines[0] != stripped[0] or not is_span_header(rows[0][-1], [row[-1] for row in rows[1:]]):
                return cls._from_rows(rows, column_count, has_tabs)
            header = tuple(name.strip().lower() for name in rows[0]) if len(rows[0]) == column_count else ()
            return replace(cls._from_rows(rows[1:], column_count, has_tabs), header=header)
        inferred = cls._from_rows(rows[1:] or rows, column_count, has_tabs)
        token_index = next(index for index, name in enumerate(header) if TOKEN_NAME.fullmatch(name))
        tag_index = max(index for index, name in enumerate(header) if TAG_NAME.fullmatch(name))
        inferred = inferred.with_columns(token_index, inferred.tag_index if inferred.is_conllu else tag_index)
        has_sentence_ids = inferred.has_sentence_ids and token_index > 0
        return replace(inferred, header=header, has_sentence_ids=has_sentence_ids)

    @classmethod
    def _from_rows(cls, rows: Rows, column_count: int, has_tabs: bool) -> Self:
        ids, last_index = [row[0] for row in rows], column_count - 1
        keys = [tuple(map(canonicalize_id, row[:2])) for row in rows if len(row) == column_count] or [("",)]
        id_count, pair_count = (_count_ids([key[:size] for key in keys]) for size in (1, 2))
        # The documents may be interleaved, or the head may contain only one.
        has_document_ids = column_count > 3 and pair_count > max(id_count, 1)
        is_constant_id = id_count == 1 and (keys[0][0].isdecimal() or len(rows) >= _MIN_CONSTANT_ID_ROWS)
        if has_document_ids or (column_count > 2 and (id_count > 1 or is_constant_id)):
            index = 1 + has_document_ids
            # Skip a column of token ids.
            index += index + 1 < last_index and all("".join(row[index:][:1]).isdecimal() for row in rows[1:])
            return cls(column_count, index, last_index, False, has_tabs, True, has_document_ids)
        has_ids = column_count > 1 and sum(map(bool, map(_TOKEN_ID.fullmatch, ids))) >= 0.9 * len(rows)
        has_ids &= ("1" in ids[:3] or "0" in ids[:3]) and (column_count > 2 or ids[1:2] == ["2"])
        is_conllu = has_ids and column_count == len(CONLLU_COLUMNS)
        tag_index = CONLLU_COLUMNS.index("upos") if is_conllu else max(last_index, 1 + has_ids)
        return cls(column_count, int(has_ids), tag_index, has_ids, has_tabs)

    @classmethod
    def _from_declaration(cls, names: list[str], rows: Rows, has_tabs: bool) -> Self:
        """The tags are UPOS, else the last extension column, else the last standard one that has values."""
        indices = [index for index, name in enumerate(names) if name != "id"]
        if not indices:
            raise DataError(f"'# global.columns' declares no token column, such as FORM: {names}.")
        token_index = next((index for index in indices if TOKEN_NAME.fullmatch(names[index])), indices[0])

        def rank_column(index: int) -> tuple[bool, bool, bool, bool, int]:
            name, has_values = names[index], any(len(row) == len(names) and row[index] != "_" for row in rows)
            return has_values, name == "upos", name not in CONLLU_COLUMNS, name == "xpos", index

        tag_index = max(set(indices) - {token_index}, key=rank_column, default=len(names))
        inferred = cls(len(names), token_index, tag_index, names[0] == "id", has_tabs)
        return replace(inferred, header=tuple(names), is_conllu_plus=True)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _FIELD_BY_SAVED_KEY.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{name: state[key] for key, name in _FIELD_BY_SAVED_KEY.items()})

    @property
    def is_conllu(self) -> bool:
        return self.is_conllu_plus or (self.has_token_ids and self.column_count == len(CONLLU_COLUMNS))

    @property
    def has_tag_column(self) -> bool:
        return self.tag_index < self.column_count

    @cached_property
    def column_names(self) -> Sequence[str]:
        return CONLLU_COLUMNS if self.is_conllu and not self.is_conllu_plus else self.header

    def get_column_name(self, index: int) -> str:
        return self.column_names[index] if index < len(self.column_names) else ""

    @property
    def index_by_column(self) -> dict[str, int]:
        """The keys are the one-based column numbers and the column names."""
        numbers = {str(index + 1): index for index in range(self.column_count)}
        return numbers | {name: index for index, name in enumerate(self.column_names)}

    def with_columns(self, token_index: int, tag_index: int) -> Self:
        return replace(self, token_index=token_index, tag_index=tag_index)

    def select_columns(self, token: str | int | None, tag: str | int | None) -> Self:
        """Apply the `token` and `tag` options, each a key of `index_by_column` or None."""
        indices, choices = {"token": self.token_index, "tag": self.tag_index}, self.index_by_column
        for name, value in (("token", token), ("tag", tag)):
            if value is not None and str(value).lower() not in choices:
                raise SettingError(f"`{name}` is {value!r}, but the file's columns are {', '.join(choices)}.")
            indices[name] = indices[name] if value is None else choices[str(value).lower()]
        if (index := indices["token"]) == indices["tag"]:
            raise SettingError(f"Column {index + 1} cannot hold both tokens and tags. Set `token` and `tag`.")
        return self.with_columns(*indices.values())


def are_span_tags(cells: Sequence[str]) -> bool:
    """Whether `cells` are `O` and tags such as `B-PER`, with at least one of each. Some may be empty."""
    tags = {cell.strip().upper() for cell in cells} - {""}
    return "O" in tags and len(tags) > 1 and all(map(_SPAN_TAG.fullmatch, tags))


def is_span_header(name: str, cells: Sequence[str]) -> bool:
    """Whether `name` is the header of a column of span tags, whatever its language."""
    is_name = any(map(str.isalpha, name)) and not _SPAN_TAG.fullmatch(name.strip().upper())
    return is_name and are_span_tags(cells)


def _count_ids(keys: Sequence[object]) -> int:
    """Return the number of distinct keys if each fills one run of rows, as sentence ids do; otherwise 0."""
    runs = [key for key, _ in groupby(keys)]
    return len(runs) if len(runs) == len(set(runs)) <= len(keys) / 2 else 0


def _parse_header(line: str) -> tuple[str, ...]:
    """Return the column names if `line` names a token column and a tag column."""
    names = tuple(name.strip() for name in _split_fields(line.strip().lower(), "\t" in line.strip()))
    is_header = all(any(map(pattern.fullmatch, names)) for pattern in (TOKEN_NAME, TAG_NAME))
    return names if is_header and not line.startswith("#") else ()


@dataclass
class Sentence:
    format: ConllFormat
    lines: list[str] = field(default_factory=list)  # all lines since the previous sentence
    rows: dict[int, list[str]] = field(default_factory=dict)  # each token's fields, by index into `lines`

    def get_column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows.values()]

    def get_words(self) -> list[str]:
        return self.get_column(self.format.token_index)

    def get_tags(self) -> list[str]:
        """A missing tag is the empty string."""
        tags = [tag.strip() for tag in self.get_column(self.format.tag_index)]
        name = self.format.get_column_name(self.format.tag_index)
        if self.format.is_conllu and name in CONLLU_COLUMNS and name not in ("feats", "misc"):
            return ["" if tag == "_" else tag for tag in tags]
        return tags

    def get_comments(self) -> list[str]:
        return [line for index, line in enumerate(self.lines) if line and index not in self.rows]

    def starts_document(self) -> bool:
        return any(map(_DOCUMENT_START.match, self.get_comments()))

    def get_metadata(self) -> dict[str, str]:
        """Parse comments such as "# speaker = A". The keys are in lower case."""
        matches = filter(None, map(_METADATA.fullmatch, self.get_comments()))
        return {match[1].lower(): match[2] for match in matches}

    def format_with_tags(self, tags: Sequence[str]) -> str:
        lines, tag_index = list(self.lines), self.format.tag_index
        separator = "\t" if self.format.has_tabs or self.format.column_count == 1 else " "
        for (index, row), tag in zip(self.rows.items(), tags, strict=True):
            lines[index] = separator.join([*row[:tag_index], tag, *row[tag_index + 1 :]])
        if self.format.is_conllu_plus and not self.format.has_tag_column:
            declaration = f"# global.columns = {' '.join(self.format.header).upper()}"
            lines = [declaration if _COLUMN_DECLARATION.fullmatch(line) else line for line in lines]
        return "".join(f"{line}\n" for line in lines)


def iter_sentences(lines: Iterable[str], format: ConllFormat, source: str) -> Iterator[Sentence]:
    """Each line belongs to exactly one sentence. The last sentence may have no tokens."""
    sentence, id_width = Sentence(format), 1 + format.has_document_ids
    id_index = format.index_by_column.get("id") if format.is_conllu else None
    previous_ids = list[str]()
    for line_number, line in enumerate(lines, 1):
        line, is_blank = line.removesuffix("\n"), not line.strip()
        row = None if is_blank else _parse_row(line, format, line_number, source, bool(sentence.rows))
        # Ids and document markers start a sentence even without a blank line.
        if (previous_row := next(reversed(sentence.rows.values()), None)) is None:
            is_start = False
        elif row is None:
            is_start = bool(_DOCUMENT_START.match(line))
        elif format.has_sentence_ids:
            is_start = _has_new_id(row[:id_width], previous_ids)
        else:
            is_start = format.has_token_ids and row[0] == "1" and previous_row[0] not in ("", "0")
        if row and format.has_sentence_ids and row[id_width - 1].strip():
            previous_ids = row[:id_width]
        if is_start or len(sentence.rows) >= MAX_SENTENCE_LENGTH:
            yield sentence
            sentence = Sentence(format)
        if row and (id_index is None or row[id_index].isdecimal()):
            sentence.rows[len(sentence.lines)] = row
        sentence.lines.append(line)
        if is_blank and sentence.rows:
            yield sentence
            sentence = Sentence(format)
    if sentence.lines:
        yield sentence


def _has_new_id(ids: list[str], previous_ids: list[str]) -> bool:
    """An empty cell continues the id above it."""
    pairs = zip(ids, previous_ids, strict=False)
    return any(new != old and canonicalize_id(new) not in ("", canonicalize_id(old)) for new, old in pairs)


def parse_rows(head: Sequence[str], format: ConllFormat) -> Rows:
    """Return the fields of each valid token line. `iter_sentences` reports the invalid lines."""
    rows = []
    for line_number, line in enumerate(head, 1):
        with suppress(DataError):
            if line.strip() and (row := _parse_row(line.removesuffix("\n"), format, line_number, "", False)):
                rows.append(row)
    return rows


def _split_fields(line: str, has_tabs: bool) -> list[str]:
    return line.split("\t") if has_tabs else _SPACES.split(line.strip(" \t"))


def _parse_row(
    line: str, format: ConllFormat, line_number: int, source: str, in_sentence: bool
) -> list[str] | None:
    """Return None for a comment, a header, a rule or a document marker."""
    row, expected_count = line.split("\t" if format.has_tabs else " "), format.column_count
    if len(row) != expected_count or not row[0] or not row[-1]:
        candidates = _split_fields(line.strip(" \t"), format.has_tabs), _split_fields(line, False)
        row = next((candidate for candidate in candidates if len(candidate) == expected_count), row)
    is_valid = len(row) == expected_count
    is_comment = not in_sentence and line[0] == "#" and (not is_valid or _COMMENT.fullmatch(line))
    if is_comment or (line[0] == "#" and format.has_token_ids):
        return None
    if line.startswith("-DOCSTART-") or (line_number == 1 and _parse_header(line)):
        return None
    is_header = bool(format.header) and row[0].strip().lower() == format.header[0]
    if is_header and [name.strip().lower() for name in row] == list(format.header):
        return None
    if line[0] in "-=" and (is_valid or not in_sentence) and is_rule(row, expected_count):
        return None
    if not is_valid or (format.is_conllu and format.has_token_ids and not _TOKEN_ID.fullmatch(row[0])):
        actual_count = len(_split_fields(line.strip(" \t"), format.has_tabs))
        raise DataError(
            f"{source}, line {line_number} is not a token's line of {expected_count} columns: {line[:80]!r} "
            f"has {actual_count}. A token that contains a space requires tab-separated columns."
        )
    return row
