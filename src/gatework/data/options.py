"""Options for reading a table. An option that is None is inferred."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self, TypedDict

from gatework.errors import SettingError

CHOICES = {
    "decimal": (".", ","),
    "date_order": ("dmy", "mdy", "ymd"),
    "aggregate": ("sum", "mean", "median", "min", "max", "first", "last"),
    "layout": ("long", "columns", "rows"),
}
_SAVED_KEYS: tuple[str, ...] = ("target", "time", "id", "missing", "keep", "encoding", "sheet")
_SAVED_KEYS += ("separator", "header", "decimal", "date_order", "step", "aggregate", "layout")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "none": "\0"}

Columns = str | int | Sequence[str | int] | None


class TableKeywords(TypedDict, total=False):
    """The `ReadOptions` fields that apply to any table, as keyword parameters."""

    encoding: str | None
    sheet: str | int | None
    separator: str | None
    header: bool | None


class SequenceKeywords(TableKeywords, total=False):
    time: Columns
    id: Columns
    missing: str | float | Sequence[str | float] | None
    keep: str | float | Sequence[str | float] | None
    decimal: str | None
    date_order: str | None
    date_format: str | None


class SeriesKeywords(SequenceKeywords, total=False):
    step: str | None
    aggregate: str | None
    event_log: bool | None
    layout: str | None


@dataclass(frozen=True)
class ReadOptions:
    """The options of `gatework inspect`, which `docs/files.md` and `docs/series-files.md` describe."""

    target: str | None = None
    time: str | None = None
    id: str | None = None
    missing: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    encoding: str | None = None
    sheet: str | None = None
    separator: str | None = None
    header: bool | None = None
    decimal: str | None = None
    date_order: str | None = None
    step: str | None = None
    aggregate: str | None = None
    layout: str | None = None
    event_log: bool | None = None
    date_format: str | None = None

    def __post_init__(self) -> None:
        for name in ("missing", "keep"):
            object.__setattr__(self, name, _to_strings(getattr(self, name)))
        for name in ("target", "time", "id", "sheet"):
            object.__setattr__(self, name, ",".join(_to_strings(getattr(self, name))) or None)
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise SettingError(f"`{name}` is {value!r}; it takes one of {', '.join(map(repr, choices))}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise SettingError(f"`encoding` {self.encoding!r} is not known. Try cp949 or cp1252.") from None
        if self.date_format is not None:
            _check_date_format(self.date_format)
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if len(separator.encode()) != 1 or separator in '"\r\n':
                raise SettingError(f"`separator` is {separator!r}; it takes one character, 'tab' or 'space'.")
            object.__setattr__(self, "separator", separator)

    def to_dict(self) -> dict[str, Any]:
        """The options as keyword arguments."""
        return asdict(self)

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _SAVED_KEYS}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        return cls(**{key: state[key] for key in _SAVED_KEYS})


def _check_date_format(date_format: str) -> None:
    codes = re.findall("%(.?)", str(date_format).replace("%%", "").replace("%q", "%m"))
    is_valid = set(codes) <= set("aAbBdfGHIjmMpSuUVwWyYzZ") and len(set(codes)) == len(codes)
    if not is_valid or not set(codes) & set("YyG"):
        raise SettingError(
            f"`date_format` is {date_format!r}; it takes strptime codes, each once and including the year, "
            "such as '%d.%m.%Y' or '%Y Q%q'."
        )


def _to_strings(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(map(str, value))
    return (str(value),)


DEFAULTS = ReadOptions()
