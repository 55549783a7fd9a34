"""The document or other group of each sentence. Evaluation keeps a group on one side of a split."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from gatework.data.tabular.table import canonicalize_id, format_list
from gatework.data.text.conll import ConllFormat, Sentence
from gatework.errors import DataError, SettingError
from gatework.runs import compute_fingerprint
from gatework.tasks.tagging.records import Record
from gatework.tasks.tagging.tables import DOCUMENT_NAME

TaggedSentence = tuple[list[str], list[Any]]  # words and tags


class Groups(NamedTuple):
    ids: list[Hashable]  # one per sentence
    name: str  # the source of the ids, for messages

    @classmethod
    def from_values(cls, group: Any, count: int) -> Self:
        """Convert the `group` argument that accompanies a list of `count` sentences."""
        is_sequence = hasattr(group, "__iter__") and not isinstance(group, str)
        ids = [value if isinstance(value, Hashable) else str(value) for value in group] if is_sequence else []
        if len(ids) != count:
            actual = f"has {len(ids):,} values" if is_sequence else f"is {group!r}"
            raise SettingError(f"`group` {actual}; it takes one value for each of the {count:,} sentences.")
        return cls(ids, "`group`")

    @classmethod
    def from_records(cls, records: Sequence[Record], group: str | None, source: str) -> Self | None:
        """Without `group`, a field such as `doc_id` defines the groups."""
        names = list(dict.fromkeys(name for record in records for name in record.fields))
        key = group.lower() if group else next(filter(DOCUMENT_NAME.fullmatch, names), None)
        if key is None:
            return None
        if key not in names or key in records[0].names:
            choices = [name for name in names if name not in records[0].names]
            raise SettingError(f"`group` is {group!r}, but the other fields of {source} are {choices}.")
        return cls([canonicalize_id(str(record.fields.get(key))) for record in records], f"field {key!r}")


def exclude_group_column(format: ConllFormat, group: str | None) -> ConllFormat:
    """Move the default token and tag columns off the column `group`."""
    index = format.index_by_column.get(group.lower()) if group else None
    if format.is_conllu or format.column_count < 3 or index is None:
        return format
    if index == format.token_index:
        return replace(format, token_index=index + 1, has_token_ids=False)
    return replace(format, tag_index=index - 1) if index == format.tag_index else format


def read_grouped_sentences(
    sentences: Iterable[Sentence], format: ConllFormat, group: str | None, source: str
) -> tuple[list[TaggedSentence], Groups | None]:
    """`group` is a column, or the key of a "# key = value" comment. Empty sentences are skipped."""
    key, metadata = (group or "").lower(), dict[str, str]()
    index = format.index_by_column.get(key) if key else 0 if format.has_sentence_ids else None
    if key and index in (format.token_index, format.tag_index):
        raise SettingError(f"`group` is {group!r}, which is the token column or the tag column.")
    tagged: list[TaggedSentence] = []
    ids: list[Hashable] = []
    documents: list[tuple[str | None, list[list[str]]]] = [(None, [])]  # each one's id and sentences
    for sentence in sentences:
        if sentence.starts_document():
            comments = sentence.get_metadata()
            documents.append((comments.get("newdoc id") or comments.get("newdoc_id"), []))
        if key and index is None:
            metadata |= sentence.get_metadata()  # a value applies until its key occurs again
        if sentence.rows:
            tagged.append((sentence.get_words(), sentence.get_tags()))
            documents[-1][1].append(tagged[-1][0])
            location = f"{source}, sentence {len(tagged):,}"
            ids.append(metadata.get(key) if index is None else _read_group_id(sentence, index, location))
    if key and index is None and key not in metadata:
        raise SettingError(
            f"`group` is {group!r}, but {source} has no such column and no comment '# {group} = ...'. "
            f"It has {format_list([*format.index_by_column, *metadata], 30)}."
        )
    if key:
        return tagged, Groups(ids, f"{'comment' if index is None else 'column'} {group!r}")
    if len(documents) > 1:
        # A document without an id is identified by its words, so that another file's copy matches it.
        named = [(name or compute_fingerprint([ascii(words)]), words) for name, words in documents]
        return tagged, Groups([name for name, words in named for _ in words], "documents")
    # An id that is unique to each sentence is not a group.
    return tagged, Groups(ids, "column 1") if format.has_sentence_ids and len(set(ids)) < len(ids) else None


def _read_group_id(sentence: Sentence, index: int, location: str) -> str:
    values = sorted({canonicalize_id(cell) for cell in set(sentence.get_column(index))} - {""})
    if len(values) > 1:
        raise DataError(f"{location}: column {index + 1} (`group`) varies: {format_list(values, 3)}.")
    return "".join(values)
