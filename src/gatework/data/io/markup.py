"""Removes the markup of pasted data: a Markdown code fence, and the borders of a Markdown or SQL table."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

MAX_MARKUP_BYTES = 1 << 24
RULE_START = r"^\s*[:+]?[-=_]{3}"
REMARK_START = r"(?i)^[\s(\[#]*(\.\.\.|…|⋮|total|총|\d[\d,]* [a-z])"
_HEAD_CHARACTERS = 1 << 16
_MAX_PROSE_LINES = 10  # around the data; with more, the markup is part of a document's text
_FENCE = re.compile(r" {0,3}(?:`{3,}+|~{3,}+) ?[\w+-]*+\s*+")
_RULE_CELL = re.compile(rf"{RULE_START}[-=_+:\s]*+")
_RULE_LINE = re.compile(rf"{_FENCE.pattern}|(?:[-*] ?){{3,}}+|\(\d+ rows?(?: affected)?\)")
_ELLIPSIS = re.compile(r"\[?(?:\.{3,}+|[…⋮]++)\]?")
_ROW_NOUN = r"(?:rows?|records?|lines?|entries|examples?|samples?|pairs?|sentences?)"
_ROW_COUNT = re.compile(
    rf"(?:{_ELLIPSIS.pattern} ?)?[(\[#]? ?(?:(?:total:? |and )?\d[\d, ]*+(?:more |total )?{_ROW_NOUN}"
    rf"(?: (?:in )?total| omitted| in set.*| [x\xd7] \d+ columns)?|total(?: {_ROW_NOUN})?: ?\d[\d, ]*+|"
    rf"총 ?\d[\d,]*+ ?[건개행])[)\].]?(?: ?{_ELLIPSIS.pattern})?",
    re.IGNORECASE,
)
_BORDER = re.compile(r"(?=[-=:|+\s]++$)(?=\s*\||.*---)(?=.*[|+]).*[-=].*")
_CELL_SEPARATOR = re.compile(r"(?<!\\)\|")


class PlainText(NamedTuple):
    """Blank lines replace the markup in `text`, which keeps the line numbers. `first_line` follows it."""

    text: str
    first_line: int
    notes: list[str]


def is_rule(cells: Sequence[str], width: int) -> bool:
    """Whether a row of a table with `width` columns is a rule such as `---,---`, a fence or a row count."""
    if width < 2 or not cells:
        return False
    return all(map(_RULE_CELL.fullmatch, cells)) or (len(cells) == 1 and bool(_RULE_LINE.fullmatch(cells[0])))


def is_remark(cells: Sequence[str], width: int) -> bool:
    """Whether a row of a table with `width` columns holds only ellipses or a row count."""
    if width < 2 or not cells or not re.match(REMARK_START, cells[0]):
        return False
    filled = [cell.strip() for cell in cells if cell.strip()]
    # A separator may split `Total: 1,200 rows`.
    is_one_text = len(filled) == 1 or filled[0].lower().startswith("total:")
    is_count = is_one_text and bool(_ROW_COUNT.fullmatch(" ".join(filled)))
    return is_count or all(map(_ELLIPSIS.fullmatch, filled))


def strip_markup(stream: io.TextIOWrapper) -> PlainText | None:
    """Return None if the text has no markup, or exceeds `MAX_MARKUP_BYTES`."""
    head = [line for line in stream.read(_HEAD_CHARACTERS).split("\n") if line.strip()]
    if not any(_FENCE.fullmatch(line) or _BORDER.fullmatch(line) for line in head[: _MAX_PROSE_LINES + 3]):
        return None
    if stream.seek(0, io.SEEK_END) > MAX_MARKUP_BYTES:
        return None
    stream.seek(0)
    lines, start, notes = stream.read().removeprefix("\ufeff").removesuffix("\n").split("\n"), 0, []
    if block := _find_fenced_block(lines := _join_fenced_blocks(lines)):
        notes.append(f"read the code block at lines {block.start + 1} to {block.stop}")
        lines, start = lines[block.start : block.stop], block.start
    if table := _find_bordered_table(lines):
        notes.append(f"read the bordered table at lines {start + table.start + 1} to {start + table.stop}")
        header, _, *rows = _convert_bordered_rows(lines[table.start : table.stop])
        header = header.replace("**", "")
        # The header takes the line of its border, because a blank line in a single column would be a row.
        lines, start = [header, *rows], start + table.start + 1
    return PlainText("\n" * start + "\n".join(lines) + "\n", start + 1, notes) if notes else None


def _join_fenced_blocks(lines: list[str]) -> list[str]:
    """Blank the fences and the prose between blocks that repeat a header, so that they become one."""
    fences, lines = [index for index, line in enumerate(lines[:-1]) if _FENCE.fullmatch(line)], list(lines)
    for end, start in zip(fences[1::2], fences[2::2], strict=False):
        if start - end <= _MAX_PROSE_LINES and lines[start + 1] == lines[fences[0] + 1]:
            lines[end : start + 1] = [""] * (start + 1 - end)
    return lines


def _find_fenced_block(lines: list[str]) -> range | None:
    fences = [index for index, line in enumerate(lines) if _FENCE.fullmatch(line)]
    if not fences:
        return None
    block = range(fences[0] + 1, fences[-1] if len(fences) > 1 else len(lines))
    before, after = lines[: fences[0]], lines[block.stop + 1 :]
    if not "".join(before + after).strip():
        return block
    if len(fences) == 1:  # the closing fence of a partial copy
        return None if "".join(lines[block.start :]).strip() else range(fences[0])
    return block if len(fences) == 2 and _is_prose(before, after, len(block)) else None


def _find_bordered_table(lines: list[str]) -> range | None:
    """Return the lines from the header to the last row."""
    borders = {index for index, line in enumerate(lines) if _BORDER.fullmatch(line)}
    rows = [index for index, line in enumerate(lines) if "|" in line and index not in borders]
    start = next((index for index in rows if index + 1 in borders), None)
    if start is None or not re.search(r"^\s*\|| \| ", lines[start]):
        return None
    table = range(start, max(rows[-1] + 1, start + 2))
    return table if _is_prose(lines[:start], lines[table.stop :], len(table)) else None


def _is_prose(before: list[str], after: list[str], data_count: int) -> bool:
    """Whether the lines around `data_count` lines of data are few, and are not the rest of a quoted cell."""
    prose_count = sum(bool(line.strip()) for line in before + after)
    return prose_count <= min(_MAX_PROSE_LINES, data_count) and "".join(before).count('"') % 2 == 0


def _convert_bordered_rows(lines: list[str]) -> list[str]:
    """Return each line as CSV, with `|` as its separator."""
    has_outer_borders, converted = lines[0].lstrip().startswith("|"), list[str]()
    for line in lines:
        if _BORDER.fullmatch(line) and (len(converted) == 1 or "---" in line):
            converted.append("")
            continue
        line = re.sub(r"^\||(?<!\\)\|$", "", line.strip()) if has_outer_borders else line
        cells = [cell.strip().replace("\\|", "|") for cell in _CELL_SEPARATOR.split(line)]
        # Quotes show that the commas in a single column are text.
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter="|", quoting=csv.QUOTE_MINIMAL if cells[1:] else csv.QUOTE_ALL)
        writer.writerow(cells if line else [])
        converted.append(buffer.getvalue().removesuffix("\r\n"))
    return converted
