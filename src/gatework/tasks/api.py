"""`gatework.load` and `gatework.export_onnx`, which take a run of any task."""

import os
from typing import TYPE_CHECKING, Any

from gatework.errors import DataError, GateworkError, SettingError
from gatework.runs import CorruptRunError, read_run
from gatework.tasks.base import Estimator
from gatework.tasks.registry import TASKS

if TYPE_CHECKING:
    from gatework.export import ExportResult


def load(folder: str | os.PathLike[str], device: str = "auto") -> Any:
    """Open the run in the directory `folder` as the estimator that saved it, ready to predict."""
    run = read_run(folder)
    if run.task not in TASKS:
        raise DataError(f"{folder} holds a {run.task!r} run, which this Gatework does not know. Upgrade it.")
    estimator_class = TASKS[run.task].import_estimator_class()
    if not {"verdict", "scores"} <= run.metrics.keys():
        raise CorruptRunError(folder, "metrics.json has no verdict or no scores")
    try:
        keywords: Any = run.settings | {"device": "cpu"}
        estimator_class(**keywords)
    except (TypeError, ValueError) as error:
        raise CorruptRunError(folder, f"run.json has a setting that cannot be used ({error})") from error
    try:
        return estimator_class.from_run(run, device)
    except GateworkError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CorruptRunError(folder, f"its state and weights are inconsistent ({error!r})") from error


def export_onnx(model: Any, path: str | os.PathLike[str], overwrite: bool = False) -> "ExportResult":
    """Write a model to `path` as ONNX, and the description that `gatework.serving` reads to `path`.json.

    Args:
        model: A fitted estimator, or its run directory.
    """
    from gatework.export import check_export_path, write_onnx

    path = check_export_path(path, overwrite)
    if isinstance(model, str | os.PathLike):
        model = load(model, "cpu")
    if not isinstance(model, Estimator):
        raise SettingError(
            f"The model must be an estimator or a run directory, not a {type(model).__name__}."
        )
    return write_onnx(model.build_export_spec(), path, overwrite)
