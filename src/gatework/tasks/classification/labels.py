"""Converts labels between Python objects, normalized text and the JSON of a saved run."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gatework.data import Table
from gatework.data.io.dataframes import convert_dataframe
from gatework.errors import DataError
from gatework.preprocessing.text.tokenization import normalize_casefold

JSON_TYPES = (str, bool, int, float)
_PYTHON_SOURCE = "the given labels"  # `Table.source` of labels that were passed as Python objects
_TYPE_NAMES = {"integer": "int", "floating": "float", "mixed-integer-float": "float", "boolean": "bool"}


def is_missing(value: Any) -> bool:
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and value != value)


def unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy or PyTorch scalar to its Python type. Return any other value unchanged."""
    if isinstance(value, np.datetime64):
        return pd.Timestamp(value)
    return value.item() if getattr(value, "ndim", None) == 0 else value


def normalize_label(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def canonicalize_label(text: str, decimal: str | None = None) -> str:
    """Remove differences of case and number format: 1, 1.0 and 1,00 are equal, but 01 and 1,000 are not."""
    text = normalize_casefold(text.strip())
    if decimal == "," or not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        text = re.sub(r"^([-+]?\d+),(?=\d+$)", r"\1.", text)
    return re.sub(r"\.0*$|(\.\d*[1-9])0+$", r"\1", text)


def canonicalize_group(text: str) -> str:
    """Also strip leading zeros: merging two groups is harmless, but splitting one leaks into the test set."""
    return re.sub(r"^0+(?=\d+$)", "", canonicalize_label(text))


def make_label_table(values: list[Any]) -> Table:
    cells = [None if is_missing(v) else v if isinstance(v, str | Real) else str(v) for v in values]
    frame = pd.DataFrame({"label": pd.Series(cells, dtype=object)})
    return replace(convert_dataframe(frame), source=_PYTHON_SOURCE)


def get_label_texts(label_table: Table) -> list[str]:
    """Return each row's label, or "" if it has none."""
    texts = label_table.get_texts(label_table.names[0])
    # Unequal Python objects are separate classes, as they are in scikit-learn's metrics.
    is_exact = label_table.source == _PYTHON_SOURCE
    normalized = {text: text if is_exact and text.strip() else normalize_label(text) for text in set(texts)}
    return [normalized[text] for text in texts]


def infer_label_type(label_table: Table) -> str:
    sample = label_table.columns[label_table.names[0]].drop_null().slice(0, 100).to_pylist()
    return _TYPE_NAMES.get(pd.api.types.infer_dtype(sample), "str")


def select_label_values(labels: Sequence[str], texts: Sequence[str], values: Sequence[Any]) -> list[Any]:
    """For each of `labels`, return the most frequent of the `values` whose entry in `texts` is that label."""
    counts = Counter(pair for pair in zip(texts, values, strict=True) if pair[0])
    value_by_label = dict(pair for pair, _ in reversed(counts.most_common()))
    # The round trip rejects, before training, a type that cannot be saved.
    return [deserialize_label(serialize_label(unwrap_scalar(value_by_label[label]))) for label in labels]


def serialize_label(value: Any) -> Any:
    """Return a JSON scalar, or a list of a type tag and its arguments."""
    if isinstance(value, float) and math.isinf(value):
        return ["float", str(value)]
    if isinstance(value, JSON_TYPES):
        return value
    if isinstance(value, pd.Interval):
        bounds = (serialize_label(unwrap_scalar(bound)) for bound in (value.left, value.right))
        return ["interval", *bounds, value.closed]
    if isinstance(value, date):
        return ["datetime" if isinstance(value, datetime) else "date", value.isoformat()]
    if isinstance(value, Decimal):
        return ["decimal", str(value)]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    raise DataError(
        f"The label {value!r} has the type {type(value).__name__}, which a run cannot store. "
        "Convert the labels to str, int, float or bool."
    )


def deserialize_label(serialized: Any) -> Any:
    if not isinstance(serialized, list):
        return serialized
    parsers: dict[str, Any] = {
        "interval": pd.Interval,
        "date": date.fromisoformat,
        "datetime": pd.Timestamp,
        "decimal": Decimal,
        "bytes": bytes.fromhex,
        "float": float,
    }
    return parsers[serialized[0]](*map(deserialize_label, serialized[1:]))
