"""Span tagging schemes such as BIO, and the mapping between tags and CRF states."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from gatework.data.tabular.table import format_list
from gatework.errors import DataError
from gatework.preprocessing.text.tag_decoding import FIRST, INNER, LAST, SINGLE, convert_states

logger = logging.getLogger("gatework")

Span = tuple[int, int, str]  # start index, exclusive end index and type

# Each notation's prefixes for a span's first, inner and last token, and for a single-token span. IOB1 uses B
# only between adjacent spans of one type, IOE1 uses E only there, and IO cannot separate them.
_PREFIXES_BY_NOTATION = {
    "BIO": "BIIB",
    "IOB1": "IIII",
    "IOE1": "IIII",
    "IOE2": "IIEE",
    "IO": "IIII",
    "BIOE": "BIEB",
    "BIOES": "BIES",
    "BILOU": "BILU",
    "BMES": "BMES",
}
_MARKERS = frozenset("BIESLUMbieslum")


def _split_tag(tag: str) -> tuple[str, str]:
    """Return the prefix, in upper case, and the span type. Both are empty for a tag outside spans."""
    return (tag[0].upper(), tag[2:]) if tag[:1] in _MARKERS and tag[1:2] in ("", "-", "_") else ("", "")


def _move_suffix(tag: str) -> str:
    """Rewrite PER-B as B-PER."""
    return tag[-1] + tag[-2] + tag[:-2] if tag[-2:-1] in ("-", "_") and tag[-1] in _MARKERS else tag


def _select_spellings(counts: Counter[str]) -> dict[str, str]:
    """Map each case-folded name to its most frequent spelling."""
    return {name.casefold(): name for name, _ in reversed(counts.most_common())}


def _unify_case(sentences: Sequence[Sequence[str]]) -> list[list[str]]:
    """Write prefixes in upper case, and each span type and outside tag in its most frequent spelling."""
    counts, spellings = Counter(chain(*sentences)), Counter[str]()
    heads = {tag: tag[:2] if _split_tag(tag)[0] else "" for tag in counts}
    for tag, count in counts.items():
        spellings[tag.removeprefix(heads[tag])] += count
    by_key = _select_spellings(spellings)
    unified = {tag: head.upper() + by_key[tag.removeprefix(head).casefold()] for tag, head in heads.items()}
    if "o" in by_key and "0" in unified:  # a zero typed for the letter
        unified["0"] = by_key["o"]
    return [[unified[tag] for tag in tags] for tags in sentences]


def find_spans(tags: Sequence[str]) -> list[Span]:
    """Apply conlleval's rules, under which an I that continues no span of its type starts one."""
    spans, start, span_type = [], None, ""
    for index, tag in enumerate([*tags, "O"]):
        prefix, name = _split_tag(tag)
        if start is not None and (prefix not in ("I", "M", "E", "L") or name != span_type):
            spans.append((start, index, span_type))
            start = None
        if prefix and start is None:
            start, span_type = index, name
        if start is not None and prefix in ("E", "L", "S", "U"):
            spans.append((start, index + 1, span_type))
            start = None
    return spans


def _infer_notation(sentences: Sequence[Sequence[str]], prefixes: set[str]) -> str:
    """Use the set of tag prefixes, and the prefixes at the span boundaries."""
    if prefixes - {"B", "I", "E"}:
        return "BILOU" if prefixes & {"L", "U"} else "BMES" if "M" in prefixes else "BIOES"
    edges = [(tags[start][0], tags[end - 1][0]) for tags in sentences for start, end, _ in find_spans(tags)]
    starts, ends = (Counter(column) for column in zip(*edges, strict=True))
    if "E" not in prefixes:
        return "BIO" if starts["B"] >= starts["I"] else "IOB1" if "B" in prefixes else "IO"
    if "B" not in prefixes:
        return "IOE2" if ends["E"] >= ends["I"] else "IOE1"
    return "BIOE" if ends["B"] else "BIOES"


@dataclass(frozen=True)
class TagScheme:
    """Without a `notation`, each of `names` is a tag and a state. With one they are types of span: state 0
    is outside, and each type has four more, for a span's first, inner, last or only token.
    """

    names: list[str]
    notation: str = ""
    separator: str = "-"
    outside: str = "O"
    has_suffixes: bool = False  # as in PER-B
    is_lowercase: bool = False  # as in b-per

    @classmethod
    def from_tags(cls, sentences: Sequence[Sequence[str]]) -> Self:
        distinct = {tag for sentence in sentences for tag in sentence}
        suffix_count = sum(tag[-2:].upper() in ("-B", "_B", "-I", "_I") for tag in distinct)
        has_suffixes = suffix_count > sum(tag[:2].upper() in ("B-", "B_", "I-", "I_") for tag in distinct)
        prefixed = [list(map(_move_suffix, tags)) for tags in sentences] if has_suffixes else sentences
        if not (scheme := cls._from_prefixed_tags(_unify_case(prefixed))).notation:
            # Short tags can differ only in case, as Vc and VC do, but NOUN and Noun are one tag.
            words = [tag.casefold() for tag in distinct if len(tag) > 2 and tag.isalpha()]
            has_variants = len(set(words)) < len(words)
            return cls(
                sorted(_select_spellings(Counter(chain(*sentences))).values() if has_variants else distinct)
            )
        cases = Counter(tag[0].islower() for tag in chain(*prefixed) if _split_tag(tag)[0])
        return replace(scheme, has_suffixes=has_suffixes, is_lowercase=cases[True] > cases[False])

    @classmethod
    def _from_prefixed_tags(cls, sentences: Sequence[Sequence[str]]) -> Self:
        tags = Counter(tag for sentence in sentences for tag in sentence)
        has_types = any(_split_tag(tag)[1] for tag in tags)
        unprefixed = [tag for tag in tags if not _split_tag(tag)[0]]
        inner_suffixes = [tag[1:] for tag in tags if tag[:1] == "I" and _split_tag(tag)[1]]
        has_spans = any(f"B{suffix}" in tags or f"E{suffix}" in tags for suffix in inner_suffixes)
        # The outside tag may be written as 0 or o.
        outside = unprefixed[0] if has_spans and len(unprefixed) == 1 else "O"
        if has_spans and len(unprefixed) > 1:
            logger.warning(
                "The tags look like spans, but %s are outside spans, and only one outside tag is allowed. "
                "They are trained and scored per token.",
                format_list(unprefixed),
            )
        prefixes = {_split_tag(tag)[0] for tag in tags if tag != outside}
        # Untyped I and E may be two plain classes, unless E ends every span.
        last_tags = (sentence[end - 1] for sentence in sentences for _, end, _ in find_spans(sentence))
        is_ioe = prefixes == {"I", "E"} and all(tag == "E" for tag in last_tags)
        is_notation = has_types or is_ioe or prefixes in map(set, ("BI", "BIES", "BMES"))
        if "" in prefixes or not prefixes or not is_notation:
            return cls(sorted(tags))
        separator = max("-_", key=lambda value: sum(tags[tag] for tag in tags if tag[1:2] == value))
        types = sorted({_split_tag(tag)[1] for tag in tags if tag != outside})
        return cls(types, _infer_notation(sentences, prefixes), separator, outside)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "names": self.names,
            "notation": self.notation.lower() if self.is_lowercase else self.notation,
        }
        return state | {"joint": self.separator, "outside": self.outside, "suffixes": self.has_suffixes}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        notation, style = state["notation"], (state["joint"], state["outside"], state["suffixes"])
        return cls(state["names"], notation.upper(), *style, notation.islower())

    @property
    def state_count(self) -> int:
        return 1 + 4 * len(self.names) if self.notation else len(self.names)

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def tags(self) -> np.ndarray:
        """The tag of each state."""
        if not self.notation:
            return np.array(self.names, object)
        prefixes = _PREFIXES_BY_NOTATION[self.notation]
        span_tags = [self._format_tag(prefix, name) for name in self.names for prefix in prefixes]
        return np.array([self.outside, *span_tags], object)

    @cached_property
    def boundary_tags(self) -> list[str]:
        """For IOB1 and IOE1, the tag of each type that separates adjacent spans."""
        prefix = {"IOB1": "B", "IOE1": "E"}.get(self.notation)
        return [self._format_tag(prefix, name) for name in self.names] if prefix else []

    def _format_tag(self, prefix: str, name: str) -> str:
        prefix = prefix.lower() if self.is_lowercase else prefix
        return (
            self.separator.join((name, prefix) if self.has_suffixes else (prefix, name)) if name else prefix
        )

    def find_spans(self, tags: Sequence[str]) -> list[Span]:
        return find_spans(list(map(_move_suffix, tags)) if self.has_suffixes else tags)

    def encode(self, tags: Sequence[str]) -> list[int]:
        if not self.notation:
            return [self._index_by_name[tag] for tag in tags]
        states = [0] * len(tags)
        for start, end, name in self.find_spans(tags):
            positions = [SINGLE] if end - start == 1 else [FIRST, *[INNER] * (end - start - 2), LAST]
            states[start:end] = [1 + 4 * self._index_by_name[name] + position for position in positions]
        return states

    def decode(self, states: np.ndarray) -> list[str]:
        return convert_states(states, self.tags, self.notation, self.boundary_tags)

    def respell(self, sentences: list[list[str]]) -> list[list[str]]:
        """Rewrite each tag that differs from one of this scheme's only in case, or in its separator."""
        by_key = {name.casefold(): name for name in self.names}

        def find_name(name: str) -> str:
            return name if name in self._index_by_name else by_key.get(name.casefold(), name)

        @cache
        def respell_tag(tag: str) -> str:
            if not self.notation:
                return find_name(tag)
            if tag.casefold().replace("0", "o") == self.outside.casefold().replace("0", "o"):
                return self.outside
            prefix, name = _split_tag(_move_suffix(tag) if self.has_suffixes else tag)
            return self._format_tag(prefix, find_name(name)) if prefix else tag

        return [list(map(respell_tag, tags)) for tags in sentences]

    def convert(self, sentences: list[list[str]]) -> list[list[str]]:
        """Respell tags, and rewrite those of another notation in this one, unless that would merge spans."""
        source = self.from_tags(sentences) if self.notation else self
        if source.notation and (target := replace(self, names=source.names)) != source:
            pairs = ((target.decode(np.array(source.encode(old))), old) for old in source.respell(sentences))
            sentences = [
                new if target.find_spans(new) == source.find_spans(old) else old for new, old in pairs
            ]
        elif source.notation:
            sentences = source.respell(sentences)
        return self.respell(sentences)

    def extend(self, sentences: Sequence[Sequence[str]]) -> Self:
        """Append the tags or span types that only `sentences` have. Existing states keep their indices."""
        tags = {tag for sentence in sentences for tag in sentence}
        names = tags
        if self.notation:
            spans = {tag: self.find_spans([tag]) for tag in tags - {self.outside}}
            if invalid := sorted(tag for tag in spans if not spans[tag]):
                raise DataError(
                    f"The run of `init_from` tags {self.notation} spans, but the data has the tags "
                    f"{format_list(invalid)}. Check `tag`, or train without `init_from`."
                )
            names = {span[0][2] for span in spans.values()}
        elif self.from_tags(sentences).notation and not tags <= set(self.names):
            raise DataError(
                f"The data has span tags, but the run of `init_from` has the tags {format_list(self.names)}. "
                "Check `tag`, or train without `init_from`."
            )
        return replace(self, names=self.names + sorted(names - set(self.names)))

    def get_allowed_transitions(self, seen_states: np.ndarray) -> np.ndarray:
        """Return the mask of `Crf.transitions`. A tag that none of `seen_states` has is forbidden."""
        allowed = np.ones((self.state_count + 1, self.state_count + 1), bool)
        if self.notation:
            types, positions = np.divmod(np.r_[np.arange(self.state_count), 0] - 1, 4)
            is_open, is_continuation = positions <= INNER, (positions == INNER) | (positions == LAST)
            is_same_type = types[:, None] == types
            allowed = np.where(is_open[:, None], is_continuation & is_same_type, ~is_continuation)
            # Any sentence can be tagged as long as some span, or the outside, can be one token long.
            is_usable = np.isin(self.tags, self.tags[seen_states])
            is_usable[0] |= not is_usable[1 + SINGLE :: 4].any()
            allowed[:, :-1] &= is_usable
        return allowed
