"""Matches text as users type it with the names and categories of training."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gatework.errors import DataError
from gatework.preprocessing.missing import MISSING_MARKERS

_MAX_LISTED_CATEGORIES = 30


def fold_text(text: str) -> str:
    """Remove the differences of case, spacing and Unicode form."""
    return re.sub(r"[\s\u200b\ufeff]", "", unicodedata.normalize("NFKC", text)).casefold()


def match_categories(labels: Iterable[str], categories: Sequence[str], description: str) -> list[int | None]:
    """Return each label's index in `categories`, or None for a missing marker. Refuse any other label.

    A label matches exactly, or else regardless of case, spacing and number format if that is unambiguous.
    `description` names the column in the error message.
    """
    exact_codes = {category: code for code, category in enumerate(categories)}
    codes_by_key = defaultdict(list)
    for code, category in enumerate(categories):
        codes_by_key[_normalize_label(category)].append(code)

    def match_label(label: str) -> int | None:
        candidates = [exact_codes[label]] if label in exact_codes else codes_by_key[_normalize_label(label)]
        if len(candidates) == 1:
            return candidates[0]
        if label.lower() in MISSING_MARKERS:
            return None
        listed = ", ".join(repr(category[:80]) for category in categories[:_MAX_LISTED_CATEGORIES])
        listed += ", ..." * (len(categories) > _MAX_LISTED_CATEGORIES)
        raise DataError(
            f"{description} has the category {label!r}, which the training history lacks, so its effect "
            f"is unknown. The known categories are {listed or 'none'}. "
            "Replace it with one of them, or train on data that includes it."
        )

    return list(map(match_label, labels))


def _normalize_label(label: str) -> str:
    is_number = re.fullmatch(r"-?\d{1,15}(\.\d+)?", label)
    return f"{float(label):.15g}" if is_number else fold_text(label)
