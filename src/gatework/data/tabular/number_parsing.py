"""Parses numeric columns with decimal marks, grouping, signs, units and missing-value markers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gatework.data.options import DEFAULTS, ReadOptions
from gatework.data.tabular.decimal_mark import WELL_FORMED, infer_decimal_mark, record_decimal_mark
from gatework.data.tabular.status_flags import strip_status_flags
from gatework.data.tabular.table import (
    Table,
    cast_to_numpy,
    cast_to_text,
    dictionary_encode,
    format_count,
    format_list,
    is_text,
    match_regex,
    to_boolean_mask,
)
from gatework.data.tabular.type_inference import (
    CURRENCY,
    DECIMAL_LITERAL,
    FULL_WIDTH,
    MISSING_PATTERN,
    UNIT,
)
from gatework.data.tabular.units import check_units
from gatework.errors import DataError
from gatework.preprocessing.missing import MISSING_MARKERS

_Masks = dict[str, np.ndarray]
_Values = tuple[np.ndarray, np.ndarray | None]  # the numbers, and their units if any cell has one

_EXPONENTS = {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9, "T": 12, "천": 3, "만": 4, "억": 8, "조": 12}
_CASED_MARKERS = [cased for text in MISSING_MARKERS for cased in (text, text.upper(), text.title())]
_SPACE = "[ \u00a0\u202f\u2009]"
_NUMBER_PATTERN = (
    rf"^(?P<mark>[?']?)(?P<sign>[-+−–(]?){_SPACE}*(?P<before>{CURRENCY}?){_SPACE}*(?P<inner>[-+−–(]?){_SPACE}*"
    rf"(?P<digits>[.,]?\d(?:[\d.,]|(?:{_SPACE}|['’])\d\d\d)*)(?P<power>(?:[eE][-+]?\d+)?){_SPACE}*"
    rf"(?P<scale>(?:{'|'.join(_EXPONENTS)})??){_SPACE}*(?P<after>(?:{CURRENCY}|{UNIT}|%)?)(?P<end>[-)]?)$"
)
_AMBIGUOUS_POINT = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"
_NOTE_COLUMN = re.compile(r"(?i)^(note|comment|remark|memo|description|비고|메모)s?$")
_MAX_SPLIT_CHECK_COLUMNS = 50
_NUMERIC_TYPE = re.compile(r"u?int\d|(half)?float|double|decimal|bool|null")  # Arrow type names
_NINES = re.compile(r"-?9{2,}(\.9*)?|-?9\.9+e\+\d+|1e\+(20|3\d)|-?3276[78]|65535|-?214748364[78]")


@dataclass(frozen=True)
class _StackedColumns:
    """Concatenated columns with a flat cell index, so that thousands of columns are parsed in one pass."""

    table: Table
    names: Sequence[str]
    options: ReadOptions
    notes: list[str]
    # If some cells were typed numbers: the string cells that are spelled like one. Otherwise None.
    numeric_strings: set[str] | None = None

    def format_location(self, index: int) -> str:
        column, row = divmod(int(index), len(self.table))
        return self.table.format_location(row, self.names[column])

    def get_text(self, index: int) -> str:
        column, row = divmod(int(index), len(self.table))
        return self.table.get_cell(row, self.names[column]).strip()

    def add_note(self, text: str) -> None:
        self.notes.append(f"{format_list(self.names, 3)}: {text}")

    def note_missing_markers(self, texts: pa.Array) -> None:
        if markers := list(filter(None, texts.to_pylist())):
            self.add_note(f"{format_list(markers)} means missing")


def parse_numeric_column(table: Table, name: str, options: ReadOptions = DEFAULTS) -> np.ndarray:
    """One column as float64, NaN where missing. A cell that is neither is an error."""
    return parse_numeric_columns(table, [name], options, [])[0]


def parse_numeric_columns(
    table: Table,
    names: Sequence[str],
    options: ReadOptions,
    notes: list[str],
    row_names: Sequence[str] | None = None,
) -> np.ndarray:
    """Columns as a (columns, rows) array. Conversions are reported in `notes`.

    Each column must have one unit, the same as in training; with `row_names`, each row must instead.
    """
    cells = _StackedColumns(table, names, table.prior.merge_markers(options), notes)
    groups: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        is_typed = _NUMERIC_TYPE.match(str(table.columns[name].type))
        is_mixed = name in table.state.numeric_strings or table.state.schema.format in ("workbook", "json")
        group = "typed" if is_typed else "mixed" if is_mixed else "text"
        groups.setdefault(group, []).append(index)
    values, units = np.empty((len(names), len(table))), None
    for group, indexes in groups.items():
        group_values, group_units = _parse_group(replace(cells, names=[names[i] for i in indexes]), group)
        if len(groups) == 1:  # avoids a copy
            values = group_values
        else:
            values[indexes] = group_values
        if group_units is not None:
            units = np.full(values.shape, "", object) if units is None else units
            units[indexes] = group_units
    for marker in _parse_numeric_markers(cells.options.missing):
        if (is_marker := values == marker).any():
            values = np.where(is_marker, np.nan, values)
            cells.add_note(f"{marker:g} means missing ({format_count(is_marker.sum(), 'cell')})")
    _check_unparsed_cells(np.isinf(values).ravel(), cells)
    check_units(table, names, values, units, row_names)
    if table.separator == "," and len(names) <= _MAX_SPLIT_CHECK_COLUMNS:
        for name, column_values in zip(names, values, strict=True):
            _check_split_numbers(table, name, column_values)
    return values


def _parse_group(cells: _StackedColumns, group: str) -> _Values:
    """The (columns, rows) values of columns of one storage group."""
    columns, shape = [cells.table.columns[name] for name in cells.names], (len(cells.names), len(cells.table))
    if group == "typed":
        if any(pa.types.is_floating(column.type) for column in columns):
            record_decimal_mark(cells.table, ".")  # a delimited file's column that was read as `compact`
        arrays = [column.cast(pa.float64(), safe=False).to_numpy() for column in columns]
        return np.stack(arrays) if arrays[1:] else np.require(arrays[0][None], requirements="W"), None
    if group == "mixed":
        by_name = cells.table.state.numeric_strings  # an unknown name is a column unpivoted from the others
        sources = cells.names if all(name in by_name for name in cells.names) else by_name
        cells = replace(cells, numeric_strings={text for name in sources for text in by_name[name]})
    texts = [cast_to_text(column) for column in columns]
    text_type = pa.string() if all(text.type == pa.string() for text in texts) else pa.large_string()
    column = pa.chunked_array([chunk for text in texts for chunk in text.cast(text_type).chunks], text_type)
    if (values := _parse_plain_numbers(column, cells)) is not None:
        return values.reshape(shape), None
    values, units = _parse_text_column(column, cells)
    return values.reshape(shape), None if units is None else units.reshape(shape)


def _check_split_numbers(table: Table, name: str, values: np.ndarray) -> None:
    """An unquoted 1,200 leaves a small value, and puts 200 in a column that holds no other numbers."""
    next_name = next(iter(table.names[table.names.index(name) + 1 :]), None)
    if not next_name or not is_text(next_column := table.columns[next_name]):
        return

    def find_groups(column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        is_group = match_regex(column, r"^\d{3}(\.\d+)?$")
        return is_group, match_regex(column, r"^\s*-?[\d.]+$") & ~is_group

    if find_groups(next_column.slice(0, 200))[1].any():
        return
    is_group, is_other_number = find_groups(next_column)
    split, intact = np.abs(values[is_group]), np.abs(values[~is_group & ~np.isnan(values)])
    if is_other_number.any() or not split.size or not np.isin(split, np.arange(1, 1000)).all():
        return
    # If every row is split, only the next column's name shows that it should hold no numbers.
    if np.median(intact) >= 30 * np.median(split) if intact.size else _NOTE_COLUMN.search(next_name):
        row = int(np.argmax(is_group))
        first, second = table.get_cell(row, name), table.get_cell(row, next_name)
        if "." not in first:
            raise DataError(
                f"{table.format_location(row, name)}: {first},{second} looks like one number split at its "
                f"thousands separator. Put quotes around it, or write {first}.0 if they are separate values."
            )


def _parse_numeric_markers(texts: Sequence[str]) -> list[float]:
    texts = [text.strip().replace(",", ".").replace("−", "-") for text in texts]
    pattern = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-?inf"
    return [float(text) for text in texts if re.fullmatch(pattern, text)]


def _find_point_evidence(column: pa.ChunkedArray) -> bool | None:
    """For plain numbers: True if a point must be decimal, False if all may be thousands, None if none."""
    # A byte search skips columns of integers much faster than Arrow's search of each cell.
    buffers = (chunk.buffers()[2] for chunk in column.chunks)
    if not any(buffer and b"." in buffer.to_pybytes() for buffer in buffers):
        return None
    for sample in (column.slice(0, 200), column):
        dotted = sample.filter(pc.match_substring_regex(sample, r"\d\.|\.\d"))
        if len(dotted) and not pc.all(pc.match_substring_regex(dotted, _AMBIGUOUS_POINT)).as_py():
            return True
    return False if len(dotted) else None


def _parse_plain_numbers(column: pa.ChunkedArray, cells: _StackedColumns) -> np.ndarray | None:
    """Arrow's cast, for a column in which a point can only be a decimal point; otherwise None."""
    values, is_missing = None, None
    with suppress(pa.ArrowInvalid):
        values = cast_to_numpy(column, pa.float64(), np.nan)
    if values is None:  # retry without the common missing-value markers
        is_missing = pc.is_in(column, pa.array(_CASED_MARKERS, column.type))
        with suppress(pa.ArrowInvalid):
            values = cast_to_numpy(pc.if_else(is_missing, None, column), pa.float64(), np.nan)
    if values is not None and cells.numeric_strings != set():
        evidence = cells.options.decimal == "." or _find_point_evidence(column)
        may_conflict = cells.options.decimal == "," or (cells.numeric_strings and not cells.options.decimal)
        if evidence is False or (evidence and may_conflict):
            return None
        if evidence:
            record_decimal_mark(cells.table, ".")
    if values is not None and is_missing is not None:
        cells.note_missing_markers(pc.unique(column.filter(is_missing)))
    return values


def _parse_text_column(column: pa.ChunkedArray, cells: _StackedColumns) -> _Values:
    texts, codes = dictionary_encode(column)
    if match_regex(texts, "[０-９]").any():
        texts = pa.array([text.translate(FULL_WIDTH) for text in texts.to_pylist()])
    lowered = pc.utf8_lower(texts)
    markers = [*MISSING_MARKERS, *(text.strip().lower() for text in cells.options.missing)]
    is_missing = to_boolean_mask(pc.is_in(lowered, pa.array(markers, texts.type)))
    is_missing |= match_regex(texts, f"^(?:{MISSING_PATTERN})$")
    texts, is_flagged = strip_status_flags(texts)
    matched = pc.extract_regex(texts, _NUMBER_PATTERN)
    fields = {field.name: matched.field(field.name).cast(pa.string()) for field in matched.type}
    is_typed = np.zeros(len(texts), bool)
    if cells.numeric_strings is not None:
        is_typed = match_regex(texts, f"^{DECIMAL_LITERAL}$")
        is_typed &= ~is_flagged & ~to_boolean_mask(
            pc.is_in(texts, pa.array(cells.numeric_strings, texts.type))
        )
    is_valid = to_boolean_mask(matched.is_valid()) & ~is_missing & ~is_typed

    def match_field(name: str, pattern: str = ".") -> np.ndarray:
        return is_valid & match_regex(fields[name], pattern)

    fields["digits"] = pc.replace_substring_regex(fields["digits"], r"[^\d.,]", "")
    well_formed = {mark: match_field("digits", pattern) for mark, pattern in WELL_FORMED.items()}
    mark = cells.options.decimal or _resolve_decimal_mark(cells, texts, codes, well_formed, is_typed)
    if match_field("digits", "[.,]").any():
        record_decimal_mark(cells.table, mark)
    grouping = "," if mark == "." else "."
    has_parenthesis = match_field("sign", r"\(") | match_field("inner", r"\(")
    sign_counts = sum(match_field(name, "[-−–(]").astype(int) for name in ("sign", "inner", "end"))
    has_valid_sign = (has_parenthesis == match_field("end", r"\)")) & (sign_counts <= 1)
    is_valid = well_formed[mark] & has_valid_sign & ~(match_field("power") & match_field("scale"))

    digits = pc.replace_substring(pc.replace_substring(fields["digits"], grouping, ""), ",", ".")
    # The scale is appended to the text, because 289.39 * 1e6 is not the double nearest to 289.39e6.
    exponents = pa.array([f"e{exponent}" for exponent in _EXPONENTS.values()])
    scale = exponents.take(pc.index_in(fields["scale"], pa.array(_EXPONENTS)))
    joined = pc.binary_join_element_wise(digits, fields["power"], scale.fill_null(""), "")
    values = pc.if_else(pa.array(is_valid), joined, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
    values = np.where(sign_counts == 1, -values, values)
    values[is_typed] = texts.filter(pa.array(is_typed)).cast(pa.float64()).to_numpy(zero_copy_only=False)
    for word, value in (("true", 1), ("false", 0)):
        values[to_boolean_mask(pc.equal(lowered, word))] = value
    # Google Trends scores in whole numbers up to 100, and writes "<1" for what lies between 0 and 1.
    is_below_one = to_boolean_mask(pc.equal(texts, "<1")) & ~is_missing
    is_below_one &= is_valid.any() and np.isin(values[is_valid], np.arange(101)).all()
    values[is_below_one] = 0.5
    _check_unparsed_cells((np.isnan(values) & ~is_missing)[codes], cells)

    units = None
    if (match_field("before") | match_field("after")).any():
        unit_texts = pc.binary_join_element_wise(fields["before"], fields["after"], "")
        units = np.where(is_valid, unit_texts.to_numpy(zero_copy_only=False), "")[codes]
    conversions = {
        "decimal commas": match_field("digits", ",") & (mark == ","),
        "thousands separators": match_field("digits", re.escape(grouping)),
        "currency or unit dropped": match_field("before") | match_field("after", "[^%]"),
        "percent signs dropped": match_field("after", "%"),
        "scale suffixes applied": match_field("scale"),
        "brackets mean negative": has_parenthesis,
        "status flags dropped": is_flagged & is_valid,
        "scores between 0 and 1": is_below_one,
    }
    for description, mask in conversions.items():
        if mask.any():
            first = int(np.argmax(mask[codes]))
            cells.add_note(f"{description} ({cells.get_text(first)!r} is {values[codes[first]]:.15g})")
    if (indices := np.flatnonzero(match_field("mark", r"\?")[codes])).size:
        examples = format_list([cells.get_text(index) for index in indices[:3]])
        location = cells.table.format_rows(indices % len(cells.table))
        cells.add_note(f"ignored the '?' in {examples} on {location}")
    cells.note_missing_markers(texts.filter(pa.array(is_missing)))
    return values[codes], units


def _check_unparsed_cells(is_unparsed: np.ndarray, cells: _StackedColumns) -> None:
    if is_unparsed.any():
        first = int(np.argmax(is_unparsed))
        text, other_count = cells.get_text(first)[:80], int(is_unparsed.sum()) - 1
        suffix = f" ({format_count(other_count, 'more such cell')})" if other_count else ""
        # Declaring a misspelled number missing would discard a real value.
        remedy = f"Correct it, or pass `missing={text!r}` if it means missing"
        remedy = "Write it like the other numbers" if any(map(str.isdecimal, text)) else remedy
        raise DataError(f"{cells.format_location(first)}: {text!r} is not a number{suffix}. {remedy}.")


def _resolve_decimal_mark(
    cells: _StackedColumns, texts: pa.Array, codes: np.ndarray, well_formed: _Masks, is_typed: np.ndarray
) -> str:
    """The mark that the column proves, or else the one on which the table and the run agree."""
    point_count = (well_formed["."] & ~well_formed[","])[codes].sum()
    comma_count = (well_formed[","] & ~well_formed["."])[codes].sum()
    if point_count or comma_count:
        return "." if point_count >= comma_count else ","
    is_ambiguous = well_formed["."] & match_regex(texts, r"\d[.,]\d")
    if not is_ambiguous.any():
        return "."
    table, ambiguous_texts = cells.table, texts.filter(pa.array(is_ambiguous)).to_pylist()
    if table.state.schema.decimal and cells.names[0] in table.state.units:  # resolved in an earlier chunk
        return table.state.schema.decimal
    symbol, other_symbol = ",." if re.search(r"\d,\d", ambiguous_texts[0]) else ".,"
    # Values in the hundreds make the symbol a thousands separator; only small typed values, a decimal mark.
    large_pattern = r"^\D*\d{3}\D*$" if cells.numeric_strings is None else r"^\D*\d{3,}(\.\d+)?\D*$"
    has_hundreds = ((well_formed["."] | is_typed) & ~is_ambiguous & match_regex(texts, large_pattern)).any()
    magnitude_mark = other_symbol if has_hundreds else symbol if is_typed.any() else ""
    if mark := infer_decimal_mark(table, ambiguous_texts, magnitude_mark):
        return mark
    index = int(np.argmax(is_ambiguous[codes]))
    raise DataError(
        f"{cells.format_location(index)}: the {symbol!r} in {cells.get_text(index)!r} could mark decimals or "
        'thousands, and no consistent evidence decides. Pass `decimal="."` or `decimal=","` to choose.'
    )


def check_sentinels(values: np.ndarray, table: Table, names: Sequence[str], options: ReadOptions) -> None:
    """Raise if an extreme of the (columns, rows) `values` resembles a missing-value sentinel."""
    flat, options = values.ravel(), table.prior.merge_markers(options)
    if not flat.size:
        return
    for marker in (np.fmin.reduce(flat), np.fmax.reduce(flat)):
        is_nines = bool(_NINES.fullmatch(f"{marker:.12g}"))
        is_round = marker < 0 and bool(re.fullmatch(r"-\d0{2,}|-[19]|-9\.9+|-([78])\1{2,}", f"{marker:.12g}"))
        if not (is_nines or is_round) or marker in _parse_numeric_markers(options.keep):
            continue
        is_marker = flat == marker
        other_values = flat[~is_marker & ~np.isnan(flat)]
        if len(np.unique(other_values[:: len(other_values) // 10_000 + 1])) < 4:
            continue
        low, lower_quartile, upper_quartile, high = np.quantile(other_values, [0, 0.25, 0.75, 1])
        gap = low - marker if marker < low else marker - high
        is_likely = is_nines or is_marker.sum() > 1
        if marker < 0 <= low and is_likely:  # a quantity that is otherwise never negative
            is_sentinel = marker <= -99 or gap > max(upper_quartile - lower_quartile, 2)
        else:
            is_sentinel = gap > (high - low) * (1 if is_likely else 3) and abs(marker) >= 99
        if is_sentinel:
            location = _StackedColumns(table, names, options, []).format_location(int(np.argmax(is_marker)))
            raise DataError(
                f"{location}: {marker:.12g} looks like a code for a missing value. It fills "
                f"{format_count(is_marker.sum(), 'cell')}, and all others lie between {low:g} and {high:g}. "
                f"Pass `missing={marker:.12g}` to treat it as missing, or `keep={marker:.12g}` if it is real."
            )
