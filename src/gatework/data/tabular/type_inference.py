"""Infers the type of a cell or column from its text, to locate the header and assign column roles."""

import re
from collections import Counter
from collections.abc import Iterable
from enum import Enum

from gatework.preprocessing.missing import MISSING_MARKERS

# Missing, beside `MISSING_MARKERS`: a run of one symbol, a colon with a reason code, or a code such as [x].
MISSING_PATTERN = (
    r"(?i)\*{2,}|#{3,}|\.{2,}|-{2,}|—{2,}|/{2,}|\?{2,}|x{3,}|: ?[a-z]{1,3}|[(\[](?:[cdsuwxz]|n/?a)[)\]]"
)
# After a number: SDMX letter codes, a bracketed letter, or a footnote symbol.
STATUS_FLAG = (
    r"\s(?:[bcdefnprsuz]|b?d?e?p?[ep]|b[du]|[bde]{1,2}u)|\s?(?:\(?[a-zA-Z]\)|\[[a-zA-Z]\]|[*†‡ᵖʳᵉ]+)"
)
FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~"))}  # NFKC would make 5¹ into 51
_ENGLISH_MONTHS = "january february march april may june july august september october november december"
_OTHER_MONTHS = (
    "januar februar märz april mai juni juli august september oktober november dezember",
    "jänner feber mrz",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro",
    "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "januari februari maart april mei juni juli augustus september oktober november december",
    "jan feb mrt apr maj",
)


def _build_month_prefixes(*languages: str) -> dict[str, int]:
    return {
        name[:length]: number
        for names in languages
        for number, name in enumerate(names.split(), 1)
        for length in range(3, len(name) + 1)
        if name[:length] != "jui"  # juin or juillet
    }


MONTHS = _build_month_prefixes(*_OTHER_MONTHS, _ENGLISH_MONTHS)
CURRENCY = (
    r"(?:[A-Z]{0,2}\$|[€£¥₩￦₹₽₺₪฿₫₱₴¢원円元]|kr\.?|zł|Kč|Ft|Rs\.?|Rp|руб\.?|USD|EUR|GBP|JPY|KRW|CNY|CHF|CAD|AUD|"
    r"INR|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|RUB|TRY|ZAR|HKD|SGD|NZD|TWD|AED)"
)
UNIT = r"(?:°[CF]?|[℃℉명개건대톤]|[kMG]Wh?|k?g|[kcm]m|km/h|m/s|hPa|pp[mb]|pcs|units)"
WEEKDAY_PATTERN = (
    r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\b\.?|[월화수목금토일]요일|\([월화수목금토일月火水木金土日]\)"
    r"|^(?:[^\W\d]|-){2,13}\.?,(?=\s\d\d?\W+\w+\W.*\d\d)"  # in any language, before a whole date
)
# An annotation such as "provisional", or a code, after a time: 2023*, 2023.12 p), 2023 (e), 2023 [YR2023]
ANNOTATION_PATTERN = r"(\d)\s?(?:\*+|\(?[pPeErR]\)|\[\w+\]|\([A-Za-z ]+ Time\))$"
COMPACT_DATE_PATTERN = re.compile(r"(19|20)\d\d(\.(0[1-9]|1[0-2])|(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?)")

# A month of another language must be a separate word, or out1 and gen2 would be dates.
_MONTH = (
    r"(?=[a-z][^\W\d])"  # rejects numbers before the long alternation
    rf"(?:{'|'.join(_build_month_prefixes(_ENGLISH_MONTHS))}|(?:de\s)?\b(?:{'|'.join(MONTHS)})\b(?!\W\d$)(?:\sde)?)"
    r"(?![^\W\d])\.?"
)
_TIME_PATTERN = (
    r"(?:오[전후] ?)?\d{1,2}(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\.\d\d\.\d\d|시(?: ?\d+분)?| ?[ap]m)"
    r"(?: ?[ap]\.?m\.?)?"
)
_DATE = re.compile(
    rf"""['"]?(?:(?:{WEEKDAY_PATTERN}),?\s*)?(?:
        (?:\d{{1,4}}\s?[-/.]\s?\d{{1,2}}\s?[-/.]\s?\d{{1,4}} | \d{{2,4}}\s?[년年] | \d{{8}}[T\s]\d\d
         | (?:\d{{1,4}}(?:st|nd|rd|th)?[-/.\s]*)?{_MONTH}[-/.,\s']*\d{{1,4}} )
        (?>\W|[\d월일분기시오전후月日时時分秒第季度Tt]|[a-z]{{1,4}}\b|{WEEKDAY_PATTERN})*
      | \d{{1,4}}(?:[-/]\s?|\s?m)\d{{1,2}} | \d{{1,2}}[-/.]\d{{4}}(?<=[-/]\d{{4}}) | \d{{1,4}}[-/.\s]*{_MONTH}
      | \d{{4}}[-/.\s]*(?:[qwh]\d{{1,2}}|t[1-4]|[1-4]q|[1-4]분기) | \d{{4}}[.\s]+[1-4]/4
      | (?:q[1-4]|[1-4]q)[-/\s']*\d{{2,4}}
      | \d{{4}}\.\s\d{{1,2}}\.? | \d{{4}}\.\d{{1,2}}\.
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_NUMBER = re.compile(
    rf"[-+−–(?'\s]*{CURRENCY}?[-+−(\s]*[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?\s?"
    rf"(?:[kKMBT%천만억조]|bn)?\s?(?:{CURRENCY}|{UNIT})?(?:[-)]|{STATUS_FLAG})?"
)
_MISSING = re.compile(MISSING_PATTERN)
_TIME_OF_DAY = re.compile(rf"{_TIME_PATTERN}(?: ?[-–~] ?{_TIME_PATTERN})?", re.IGNORECASE)
_DOTTED_TIME = re.compile(r"\d\d?\.(00|3[2-9]|[45]\d)\.\d\d")  # no month or day has that number
DECIMAL_LITERAL = r"-?\d+\.\d+(?:[eE][-+]?\d+)?"  # how a typed number with a fraction is printed


class CellType(Enum):
    EMPTY = "empty"
    NUMBER = "number"
    DATE = "date"
    CLOCK = "time of day"
    TEXT = "text"


def infer_cell_type(cell: str) -> CellType:
    cell = cell.strip().translate(FULL_WIDTH)
    if len(cell) > 60:
        return CellType.TEXT
    if cell.lower() in MISSING_MARKERS or _MISSING.fullmatch(cell):
        return CellType.EMPTY
    if _DATE.fullmatch(cell) and not _DOTTED_TIME.fullmatch(cell):
        return CellType.DATE
    if _TIME_OF_DAY.fullmatch(cell):
        return CellType.CLOCK
    return CellType.NUMBER if _NUMBER.fullmatch(cell) else CellType.TEXT


def is_decimal_literal(cell: str) -> bool:
    return bool(re.fullmatch(DECIMAL_LITERAL, cell.strip()))


def strip_annotation(time: str) -> str:
    return re.sub(ANNOTATION_PATTERN, r"\1", time)


def infer_column_type(cells: Iterable[str]) -> CellType:
    cells = list(cells)
    counts = Counter(map(infer_cell_type, cells))
    is_time_of_day = (bool(_TIME_OF_DAY.fullmatch(cell.strip())) for cell in cells)
    if counts[CellType.CLOCK] and sum(is_time_of_day) > len(cells) / 2:
        return CellType.CLOCK  # 10.15.00 alone could be a date
    del counts[CellType.EMPTY]
    # A title or a header is text too, so text needs a clear majority.
    return max(counts, key=lambda key: counts[key] - (key is CellType.TEXT) / 2, default=CellType.EMPTY)
