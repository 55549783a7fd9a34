"""Finds the column of a table that numbers each sentence's tokens, and sorts the tokens by it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from gatework.data.tabular.table import canonicalize_id, format_list
from gatework.errors import DataError

# Not `token_id` or `word_id`, which may index a vocabulary.
_POSITION_NAME = re.compile(
    r"((token|word)[ _-]?)?(position|order)|(token|word)[ _-]?(pos|no\.?|num(ber)?|#)"
)
_MIN_NUMBERED_SENTENCES, _MIN_NUMBERED_FRACTION = 3, 0.9


def find_position_column(
    names: Sequence[str], columns: Sequence[Sequence[str]], id_indices: list[int], candidates: list[int]
) -> int | None:
    """Return the one of `candidates` with a position's name, or with consecutive numbers in each sentence.

    A column that agrees with the row order takes precedence: another permutation may be an annotation.
    """
    keys = zip(*(map(canonicalize_id, columns[index]) for index in id_indices), strict=True)
    sentences = [[row for row, _ in group] for _, group in groupby(enumerate(keys), lambda item: item[1])]
    sentences = [rows for rows in sentences if len(rows) > 2]
    unsorted_counts = {}
    for index in candidates:
        positions = _parse_positions(columns[index])
        if len(positions) < _MIN_NUMBERED_FRACTION * len(columns[index]):
            continue
        runs = [
            run for rows in sentences if (run := _parse_positions(columns[index][rows[0] : rows[-1] + 1]))
        ]
        numbered_count = sum(sorted(run) == [*range(min(run), min(run) + len(run))] for run in runs)
        is_numbered = numbered_count >= max(_MIN_NUMBERED_SENTENCES, _MIN_NUMBERED_FRACTION * len(runs))
        # A number for each row of the file may have been added after the rows were reordered.
        is_row_number = positions == sorted(set(positions))
        if _POSITION_NAME.fullmatch(names[index]) or (is_numbered and not is_row_number):
            unsorted_counts[index] = sum(run != sorted(run) for run in runs)
    return min(unsorted_counts, key=unsorted_counts.__getitem__, default=None)


def argsort_positions(cells: Sequence[str], name: str, source: str) -> list[int]:
    """Return the indices of one sentence's rows in token order. `cells` is its part of column `name`."""
    positions = _parse_positions(cells)
    if positions == sorted(positions):
        return [*range(len(cells))]
    if len(set(positions)) < len(cells):
        raise DataError(
            f"The token order in {source} is ambiguous: column {name!r} has the unsorted positions "
            f"{format_list(cells)} in one sentence, and some are repeated or missing. Give each row a "
            "`sentence_id` and a position, or sort the rows."
        )
    return sorted(range(len(cells)), key=positions.__getitem__)


def _parse_positions(cells: Sequence[str]) -> list[int]:
    """Return the integers among `cells`."""
    positions = []
    for cell in cells:
        with suppress(ValueError):
            positions += [int(value)] if (value := float(cell)).is_integer() else []
    return positions
