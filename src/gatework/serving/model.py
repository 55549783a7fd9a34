"""`gatework.serving.Served`."""

import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gatework.errors import DataError, SettingError
from gatework.serving.files import Export

# Each module has `create_predictor(export)`. They are imported on demand, as some load Numba if it exists.
_MODULE_BY_TASK = {
    "caption": "seq2seq",
    "classify": "classification",
    "forecast": "forecasting",
    "lm": "language_modeling",
    "seq2seq": "seq2seq",
    "tag": "tagging",
}


class Served:
    """An exported model. Call it with a list of requests to get a list of responses. Threads can share it.

    Args:
        path: The ONNX file. The export's other files must be in its directory.
        threads: ONNX Runtime's intra-op threads. The default is one per physical core.

    Attributes:
        task, parameters: From the export's description.
    """

    def __init__(self, path: str | os.PathLike[str], threads: int | None = None) -> None:
        self._export = Export.load(Path(path, "model.onnx") if os.path.isdir(path) else Path(path), threads)
        self.task, self.parameters = self._export.task, self._export.parameters
        module = import_module(f"gatework.serving.{_MODULE_BY_TASK[self.task]}")
        self._predictor = module.create_predictor(self._export)

    def __call__(self, requests: Iterable[Any]) -> list[Any]:
        is_table = hasattr(requests, "columns")
        if is_table or isinstance(requests, str | bytes | Mapping) or not isinstance(requests, Iterable):
            raise DataError(f"`requests` must be a list of requests, not a {type(requests).__name__}.")
        requests = list(requests)
        return self._predictor.predict(requests) if requests else []

    def stream(self, request: Any, state: Any = None) -> tuple[Any, Any]:
        """Return the response to the next chunk of one sequence, and the `state` for the chunk after it.

        `state` is None for the first chunk. It is never modified.
        """
        self.check_streaming()
        return self._predictor.stream(request, state)

    def check_streaming(self) -> None:
        if not self._export.graph.state_names:
            raise SettingError(
                "This model is not causal, so it cannot stream. Only language models can, and numeric "
                "classifiers with a label per step that were trained with `bidirectional=False`."
            )

    def run(self, **arrays: Any) -> list[np.ndarray]:
        """Run the graph in `path` on its named inputs, with no preprocessing."""
        return self._export.graph.run(arrays)
