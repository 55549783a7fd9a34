"""Decides whether a row is a header where cell types cannot show it: among text, or among numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from gatework.data.io.context import ReadContext
from gatework.data.tabular.type_inference import COMPACT_DATE_PATTERN, strip_annotation

_COMMON_NAME = re.compile(
    r"(?<![^\W_])(source|src|input|target|tgt|trg|output|text|word|sentence|image|file|filename|path|question"
    r"|answer|prompt|response|translation|phoneme|pronunciation|caption|id|label|review|comment|message|tweet"
    r"|content|body|query|utterance|title|document|description|english|korean|french|german|spanish|chinese|japanese"
    r"|영어|한국어|원문|번역|리뷰|내용|문장|텍스트)s?(?![^\W\d_])"
    r"|^(en|ko|fr|de|es|zh|ja|eng|kor|x|y)$",
    re.IGNORECASE,
)
_INPUT_NAME = re.compile(r"(source|src|input)([_ ]text)?", re.IGNORECASE)
_IDENTIFIER = re.compile(r"[^\W\d][\w\-/():#]*( [\w\-/():#]+){0,2}|")
_MAX_COMPARED_COLUMNS = 24


def is_common_name(cell: str) -> bool:
    """Whether every word of `cell` is common in column names, as in `text` or `source_text`."""
    return bool(cell.strip()) and all(map(_COMMON_NAME.fullmatch, re.split(r"[\s_]+", cell.strip())))


def is_list_header(cell: str, row_count: int, context: ReadContext) -> bool:
    """Whether the first cell of a single column names it. Outside CSV, `text` may be a word to translate."""
    cell = cell.strip()
    if context.count_known_names([cell]):
        return row_count > 1 or context.is_csv
    if not context.hints.free_text:
        is_word = context.is_csv and context.prior.header is not False and " " not in cell
        return is_common_name(cell) or (is_word and bool(_IDENTIFIER.fullmatch(cell)))
    return is_common_name(cell) if context.is_csv else bool(_INPUT_NAME.fullmatch(cell)) and row_count > 1


def is_text_header(row: list[str], body: list[list[str]], is_inferred: bool, context: ReadContext) -> bool:
    """Whether `row` is the header of a free-text table. `is_inferred` is the type-based result."""
    row = [cell.strip() for cell in row]
    are_identifiers = all(map(_IDENTIFIER.fullmatch, row))
    common_count = sum(bool(_COMMON_NAME.search(cell)) for cell in row)
    if are_identifiers and context.has_prior and body and _has_header_evidence(row, body):
        return True
    if not is_inferred or context.prior.header is False:
        has_index_name = row[0].lower() in ("", "no", "no.", "#", "index")
        return (has_index_name and any(map(is_common_name, row))) or (are_identifiers and common_count >= 2)
    for index, cell in enumerate(row[:_MAX_COMPARED_COLUMNS]):
        column = [cells[index].strip() for cells in body if index < len(cells) and cells[index].strip()]
        if not cell or _differs_from_column(cell, column):
            return are_identifiers or bool(cell)
    # Without evidence, a training file has a header unless it is TSV, as corpora of sentence pairs are.
    is_conventional = not context.has_prior and context.state.schema.separator != "\t"
    return are_identifiers and (common_count > 0 or is_conventional)


def _has_header_evidence(row: list[str], body: list[list[str]]) -> bool:
    """Whether `row` names the input, has a name above ids, or has a common name above longer texts."""
    for cell, column in zip(row[:_MAX_COMPARED_COLUMNS], zip(*body, strict=False), strict=False):
        names_ids = bool(cell) and not re.search(r"\d", cell) and len(column) > 1 and are_codes(column)
        names_texts = is_common_name(cell) and all(len(text.split()) > len(cell.split()) for text in column)
        if _INPUT_NAME.fullmatch(cell) or names_ids or names_texts:
            return True
    return False


def are_codes(cells: Iterable[str]) -> bool:
    """Whether each cell is one word with a digit, such as `17` or `x17`."""
    return all(" " not in cell.strip() and any(map(str.isdecimal, cell)) for cell in cells)


def is_numeric_header(cells: list[str], data_row: list[str]) -> bool:
    """Whether a row of numbers is a header such as `country,2019,2020,2021` or `0,1,2`."""

    def is_sequential(row: list[str]) -> bool:
        tail = [strip_annotation(cell.strip()) for cell in row if cell.strip()][-_MAX_COMPARED_COLUMNS:]
        periods = [cell for cell in tail if COMPACT_DATE_PATTERN.fullmatch(cell)]
        if len(periods) >= max(3, len(tail) / 2):
            return periods in (sorted(set(periods)), sorted(set(periods), reverse=True))
        if tail and tail[-1].isidentifier():  # such as a label column after numbered steps
            del tail[-1]
        while tail and not tail[0].isdecimal():
            del tail[0]
        if len(tail) < 3 or not all(cell.isdecimal() and len(cell) < 9 for cell in tail):
            return False
        return {int(b) - int(a) for a, b in pairwise(tail)} in ({1}, {-1})

    return is_sequential(cells) and not is_sequential(data_row)


def is_text_row(first: list[str], other_rows: list[list[str]]) -> bool:
    """In an all-text table, whether `first` is a sentence or has a label that recurs."""
    other_rows = [cells for cells in other_rows if cells != first]
    for column, cell in enumerate(first):
        is_question = len(first) > 1 and cell.rstrip().endswith("?")  # surveys use questions as column names
        is_long = len(cell.split()) > (5 if len(first) > 1 else 3) and not is_question
        if is_long or cell.rstrip().endswith((".", "!", "。")) or (cell.count('"') % 2 and len(first) == 1):
            return True
        if cell.strip() and any(cells[column : column + 1] == [cell] for cells in other_rows):
            return True
    return False


def _differs_from_column(first_cell: str, cells: list[str]) -> bool:
    """Whether `first_cell` has a script or case that its column hardly uses, or is one word above phrases."""
    if len(cells) < 5:
        return False
    ((character_class, _),) = Counter(map(_classify_character, first_cell)).most_common(1)
    similar_count = sum(character_class in map(_classify_character, cell[:200]) for cell in cells)
    word_count = len(cells) if " " in first_cell else sum(" " not in cell for cell in cells)
    return similar_count < 0.1 * len(cells) or (word_count == 0 and len(cells) >= 50)


def _classify_character(character: str) -> tuple[str, str]:
    category = unicodedata.category(character)
    return category, unicodedata.name(character, "").partition(" ")[0] if category[0] == "L" else ""
