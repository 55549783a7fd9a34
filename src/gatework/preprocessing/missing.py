"""Detects a missing scalar without importing pandas."""

from typing import Any

MISSING_MARKERS = frozenset(
    {"", ".", "..", "...", "…", "-", "--", "---", "–", "—", "−", "?", ":", "*", "\\n"}
    | {"na", "n/a", "n.a.", "n.a", "<na>", "nan", "-nan", "nat", "null", "(null)", "none", "nil", "nd", "n/d"}
    | {"missing", "no data", "not available", "결측", "없음"}
    | {"#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#null!", "#name?"}
)


def is_null(cell: Any) -> bool:
    # The comparison gives True for NaN and NaT, and NA for pandas' NA.
    return cell is None or str(cell != cell) != "False"
