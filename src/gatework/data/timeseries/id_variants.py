"""Joins the rows of a series whose id is spelled in several ways, such as North and north, or 1 and 1.0."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from gatework.data.tabular.table import canonicalize_id, format_list

_MAX_CASE_SENSITIVE_LENGTH = 2  # codes such as "a" and "A" can be different series


def merge_id_variants(
    ids: list[str], codes: np.ndarray, ticks: np.ndarray | None, known_ids: Iterable[str], notes: list[str]
) -> tuple[list[str], np.ndarray]:
    """Return `ids` and `codes` with one spelling for each series: that of `known_ids`, or the most frequent.

    Variants stay separate series if two of them are in `known_ids`, or have rows at the same time.

    Args:
        ticks: Each row's time. None if rows can share a time, or have none.
    """
    if (known_ids := set(known_ids)).issuperset(ids):
        return ids, codes
    spellings_by_key = defaultdict(list)
    for name in dict.fromkeys([*ids, *known_ids]):
        spellings_by_key[tuple(map(_canonicalize_part, name.split("/")))].append(name)
    groups = [g for g in spellings_by_key.values() if len(g) > 1 and len(known_ids.intersection(g)) < 2]
    if not groups:
        return ids, codes

    code_by_id, counts = {name: code for code, name in enumerate(ids)}, np.bincount(codes)
    ticks_by_code = [] if ticks is None else np.split(ticks[np.argsort(codes)], np.cumsum(counts)[:-1])
    replacements: dict[str, str] = {}
    for group in groups:
        variants = {name: code_by_id[name] for name in group if name in code_by_id}
        if ticks is not None and _have_common_time([ticks_by_code[code] for code in variants.values()]):
            continue
        (spelling,) = known_ids.intersection(group) or [max(variants, key=lambda x: counts[variants[x]])]
        replacements |= {name: spelling for name in variants if name != spelling}
    if not replacements:
        return ids, codes
    notes.append(
        f"read the ids {format_list([*replacements], 4)} as {format_list([*replacements.values()], 4)}"
    )
    names = [replacements.get(name, name) for name in ids]
    new_codes = {name: code for code, name in enumerate(dict.fromkeys(names))}
    return list(new_codes), np.array([new_codes[name] for name in names], codes.dtype)[codes]


def _canonicalize_part(text: str) -> str:
    return text if len(text) <= _MAX_CASE_SENSITIVE_LENGTH and text.isalpha() else canonicalize_id(text)


def _have_common_time(ticks_by_variant: Sequence[np.ndarray]) -> bool:
    ticks = np.concatenate(list(map(np.unique, ticks_by_variant)))
    return len(np.unique(ticks)) < len(ticks)
