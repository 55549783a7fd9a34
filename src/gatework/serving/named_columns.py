"""Orders the named channels or features of a request as in training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gatework.errors import DataError


def select_named_columns(request: Any, names: Sequence[str], column_count: int) -> Any:
    """Stack the entries `names` of a mapping, DataFrame or Series along the last axis.

    The request is returned unchanged unless it has string keys, and training named all `column_count` inputs.
    """
    keys = list(request.keys()) if hasattr(request, "keys") else []
    if len(names) != column_count or not any(isinstance(key, str) for key in keys):
        return request
    if missing_names := [name for name in names if name not in keys]:
        raise DataError(f"The request has no column {missing_names[0]!r}. Its columns are {keys[:20]}.")
    try:
        return np.stack([np.asarray(request[name], float) for name in names], axis=-1)
    except (TypeError, ValueError) as error:
        raise DataError(f"The columns of a request must be numbers of equal count: {error}.") from error
