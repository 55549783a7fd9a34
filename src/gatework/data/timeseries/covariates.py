"""Parses covariate columns as numbers or categories, and checks them against the training data."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gatework.data.options import ReadOptions
from gatework.data.tabular.column_roles import get_column_type
from gatework.data.tabular.number_parsing import check_sentinels, parse_numeric_columns
from gatework.data.tabular.table import Table, dictionary_encode, is_text, normalize_column_name
from gatework.data.tabular.type_inference import CellType, infer_cell_type
from gatework.data.timeseries.dataset import Covariate
from gatework.data.timeseries.schema import CovariateSchema
from gatework.errors import DataError
from gatework.preprocessing.categories import match_categories
from gatework.preprocessing.missing import MISSING_MARKERS

_MAX_CASE_SENSITIVE_LENGTH = 2  # codes such as "a" and "A" can be different categories
_MAX_NUMERIC_CODES = 3  # beside fewer text codes; more numbers indicate a quantity with a mistyped cell


def read_covariate(
    table: Table, name: str, options: ReadOptions, notes: list[str], schema: CovariateSchema | None = None
) -> Covariate:
    """Parse column `name` as `schema` specifies, or else as its type and cells indicate."""
    is_inferred = schema is None
    if not (schema.is_categorical if schema else _infer_categorical(table, name, options)):
        try:
            values = parse_numeric_columns(table, [name], options, notes)
        except DataError as error:
            if not is_inferred:
                raise
            raise DataError(f"{error} If {name!r} holds category codes, list it in `categorical`.") from None
        check_sentinels(values, table, [name], options)
        return Covariate(values[0])
    texts, codes = dictionary_encode(table.columns[name])
    labels = texts.to_pylist()
    missing_markers = {"", *table.prior.merge_markers(options).missing}
    if is_inferred:
        labels = _merge_label_variants(
            ["" if label in missing_markers else label for label in labels], np.bincount(codes)
        )
    # Among labels, "NA" or "none" can be one; only an empty cell and declared codes are missing.
    categories = tuple(sorted(set(labels) - missing_markers))
    covariate = Covariate(Covariate(codes.astype(np.float64), tuple(labels)).recode(categories), categories)
    if schema and schema.categories is not None:
        return bind_categories(covariate, schema.categories, f"{table.source}, column {name!r},")
    return covariate


def _merge_label_variants(labels: list[str], counts: np.ndarray) -> list[str]:
    """Replace labels that differ only in case, spacing or Unicode form by their most frequent variant."""
    keys = [
        label if len(label) <= _MAX_CASE_SENSITIVE_LENGTH else normalize_column_name(label)
        for label in labels
    ]
    variants = {keys[index]: labels[index] for index in np.argsort(counts, kind="stable")}
    return [variants[key] for key in keys]


def _infer_categorical(table: Table, name: str, options: ReadOptions) -> bool:
    if name in table.categorical:
        return True
    is_numeric = get_column_type(table, name) in (CellType.NUMBER, CellType.EMPTY)
    if not is_text(table.columns[name]):
        return not is_numeric and table.columns[name].type != "bool"
    ignored = {*MISSING_MARKERS, *(marker.lower() for marker in table.prior.merge_markers(options).missing)}
    texts = dictionary_encode(table.columns[name])[0][:1000].to_pylist()
    texts = [text for text in texts if text.lower() not in ignored]
    if {text.lower() for text in texts} <= {"true", "false"}:
        return False
    if not is_numeric:
        return True
    # Codes such as 0,a,b,c, where the numbers fill most rows.
    numbers = [text for text in texts if infer_cell_type(text) is CellType.NUMBER]
    label_count = len(texts) - len(numbers)
    are_integers = all(re.fullmatch(r"-?\d+(\.0+)?", text) for text in numbers)
    return are_integers and label_count > 0 and len(numbers) <= max(_MAX_NUMERIC_CODES, label_count)


def infer_covariate_schema(covariate: Covariate) -> CovariateSchema:
    """The schema of a covariate whose values cover the training history only."""
    is_empty = np.isnan(covariate.values)
    # A single marker, such as "x" on promotion days, leaves empty as the only way to say "no".
    is_marker = is_empty.any() and not np.fmin.reduce(covariate.values) < np.fmax.reduce(covariate.values)
    if covariate.categories is None:
        return CovariateSchema(
            False, None, covariate.is_zero_filled or bool(is_marker or is_empty.mean() >= 0.5)
        )
    values, counts = np.unique(covariate.values[~is_empty], return_counts=True)
    categories = tuple(covariate.categories[int(code)] for code in values)
    return CovariateSchema(True, categories, bool(is_marker or is_empty.sum() >= counts.max(initial=0)))


def aggregate_covariate(
    covariate: Covariate, step_ids: np.ndarray, is_sparse: bool, description: str | None
) -> Covariate:
    """Give each row the value of its step: the mean of numbers, or the category that its rows share.

    Args:
        step_ids: Equal for the rows of one series and step.
        is_sparse: Empty is the column's usual value, so it counts as 0.
        description: Names the column in the error for a step with mixed categories. None takes the last.
    """
    import pandas as pd

    if covariate.categories is None:
        values = pd.Series(np.nan_to_num(covariate.values) if is_sparse else covariate.values)
        return Covariate(values.groupby(step_ids).transform("mean").to_numpy(), None, is_sparse)
    steps = pd.Series(covariate.values).groupby(step_ids)
    # One labelled row, such as a holiday in a week, describes its step; several need a fraction.
    is_partial = is_sparse & (steps.count() > 1) & (steps.count() < steps.size())
    if description and (is_partial | (steps.nunique() > 1)).any():
        raise DataError(
            f"{description} changes category among the rows that `aggregate` combines into one step. "
            "Replace it with a column of 0 and 1 for each category, which is averaged over the step."
        )
    return replace(covariate, values=steps.transform("last").to_numpy())


def bind_categories(covariate: Covariate, categories: Sequence[str], description: str) -> Covariate:
    """Recode to the training `categories`. `description` names the file and column for an error."""
    labels = covariate.categories or ()
    old_codes = np.nan_to_num(covariate.values, nan=-1).astype(np.int64)
    used_codes, new_codes = np.unique(old_codes[old_codes >= 0]), np.full(len(labels) + 1, np.nan)
    matches = match_categories([labels[code] for code in used_codes], categories, description)
    new_codes[used_codes] = np.array(matches, float)
    return replace(covariate, values=new_codes[old_codes], categories=tuple(categories))
