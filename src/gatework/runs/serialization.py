"""Writes and reads a run directory. Reading executes no code from it."""

import hashlib
import json
import math
import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gatework.errors import DataError
from gatework.runs.directory import Files, list_checkpoints, write_files
from gatework.runs.migrations import RunContents, upgrade_run
from gatework.runs.ownership import MANIFEST, METRICS, WEIGHTS
from gatework.runs.provenance import Provenance, strip_directories

FORMAT_VERSION = 3


class CorruptRunError(DataError):
    """Its arguments are the run's directory and the cause."""

    def __str__(self) -> str:
        directory, cause = self.args
        return f"The run in {directory} is corrupt: {cause}. Restore it from a copy, or train again."


@dataclass(frozen=True)
class SavedRun:
    """Attributes:
    settings: The estimator's constructor arguments.
    state: The fitted state, apart from the weights.
    directory: The path that the run was read from.
    options: The saved `Provenance.options`.
    """

    task: str
    settings: dict[str, Any]
    state: dict[str, Any]
    weights: dict[str, np.ndarray]
    metrics: dict[str, Any]
    data_fingerprint: str
    directory: Path | None = None
    options: dict[str, Any] | None = None


def compute_fingerprint(parts: Iterable[np.ndarray | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        content = part.encode(errors="surrogatepass") if isinstance(part, str) else part.tobytes()
        digest.update(len(content).to_bytes(8, "little") + content)
    return f"sha256:{digest.hexdigest()}"


def write_run(
    directory: str | os.PathLike[str],
    run: SavedRun,
    extra_files: Files | None = None,
    overwrite: bool = False,
    provenance: Provenance | None = None,
) -> Path:
    """Save `run`, and `extra_files`, which maps each file name to its writer."""
    provenance, extra_files = provenance or Provenance(run.options), extra_files or {}
    arrays = {name: np.asarray(array, order="C") for name, array in run.weights.items()}
    weights = safetensors.numpy.save(arrays)
    manifest = {
        "format_version": FORMAT_VERSION,
        "task": run.task,
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("gatework", "torch", "numpy")},
        "data": run.data_fingerprint,
        "weights": _compute_checksum(weights),
        "metrics": _compute_metrics_checksum(metrics := to_json(run.metrics)),
        "files": sorted([MANIFEST, METRICS, WEIGHTS, *extra_files]),
        "settings": strip_directories(run.settings),
        "options": provenance.options,
        "state": run.state,
    }
    manifest["checksum"] = _compute_manifest_checksum(json.loads(to_json(manifest)))
    files: Files = {
        WEIGHTS: lambda path: path.write_bytes(weights),
        METRICS: lambda path: path.write_text(metrics, encoding="utf-8"),
        MANIFEST: lambda path: path.write_text(to_json(manifest), encoding="utf-8"),
    }
    return write_files(directory, {**files, **extra_files}, overwrite, provenance.input_paths)


def read_run(directory: str | os.PathLike[str]) -> SavedRun:
    directory = Path(directory)
    if not (directory / MANIFEST).is_file():
        if list_checkpoints(directory):
            raise DataError(f"The run in {directory} is unfinished. Train again with `resume=True`.")
        cause = f"it has no {MANIFEST}" if directory.is_dir() else "there is no such directory"
        raise DataError(f"{directory} is not a saved run: {cause}. Pass the output of training.")
    manifest = _read_json(directory, MANIFEST)
    format_version = manifest.get("format_version")
    if isinstance(format_version, int) and format_version > FORMAT_VERSION:
        raise DataError(
            f"{directory} was saved by a newer Gatework, in format {format_version}; this one reads format "
            f"{FORMAT_VERSION}. Upgrade Gatework to open it."
        )
    types = {"format_version": int, "task": str, "data": str, "weights": str, "settings": dict, "state": dict}
    for key, expected_type in types.items():
        if not isinstance(manifest.get(key), expected_type):
            raise CorruptRunError(directory, f"{MANIFEST} has no valid {key!r}")
    weights = _read_bytes(directory, WEIGHTS)
    if _compute_checksum(weights) != manifest["weights"]:
        raise CorruptRunError(directory, f"{WEIGHTS} does not match its checksum")
    try:
        arrays = safetensors.numpy.load(weights)
    except safetensors.SafetensorError as error:
        raise CorruptRunError(directory, f"{WEIGHTS} is not a safetensors file") from error
    metrics = _read_json(directory, METRICS)
    if format_version != 1 or "checksum" in manifest:
        if manifest.get("checksum") != _compute_manifest_checksum(manifest):
            raise CorruptRunError(directory, f"{MANIFEST} does not match its checksum")
        if manifest.get("metrics") != _compute_metrics_checksum(json.dumps(metrics)):
            raise CorruptRunError(directory, f"{METRICS} does not match its checksum")
    task, contents = manifest["task"], RunContents(manifest["settings"], manifest["state"], metrics, arrays)
    try:
        settings, state, metrics, arrays = upgrade_run(task, manifest["format_version"], contents)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CorruptRunError(directory, f"it does not match format {format_version} ({error!r})") from error
    options = manifest.get("options")
    return SavedRun(task, settings, state, arrays, metrics, manifest["data"], directory.absolute(), options)


def to_json(content: Any) -> str:
    """Serialize to strict JSON. NumPy values are converted, and non-finite numbers become null."""
    text = json.dumps(_to_json_value(content), indent=1, ensure_ascii=False, allow_nan=False) + "\n"
    # A file name that is not UTF-8 holds lone surrogates, which this turns into JSON escapes.
    return text.encode(errors="backslashreplace").decode()


def _to_json_value(content: Any) -> Any:
    if isinstance(content, np.ndarray | np.generic):
        content = content.tolist()
    if isinstance(content, Mapping):
        return {key: _to_json_value(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_to_json_value(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content


def _compute_checksum(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _compute_manifest_checksum(manifest: Mapping[str, Any]) -> str:
    """Hash the parsed values, so that a change of line endings or indentation is no corruption."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return _compute_checksum(json.dumps(content).encode())


def _compute_metrics_checksum(text: str) -> str:
    """Timings are excluded, so that runs with the same results have the same manifest."""
    metrics = json.loads(text, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k != "seconds"})
    return _compute_checksum(json.dumps(metrics).encode())


def _read_bytes(directory: Path, name: str) -> bytes:
    try:
        return (directory / name).read_bytes()
    except OSError as error:
        raise CorruptRunError(directory, f"{name} cannot be read ({error.strerror})") from error


def _read_json(directory: Path, name: str) -> dict[str, Any]:
    text = _read_bytes(directory, name)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorruptRunError(directory, f"{name} is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise CorruptRunError(directory, f"{name} holds no JSON object")
    return content
