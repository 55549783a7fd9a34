"""Opens the files of an export: its JSON description and its ONNX graphs."""

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from gatework.errors import DataError, GateworkError

FORMAT_VERSION = 2
# The key of the ONNX metadata entry that has the description's `fingerprint`.
FINGERPRINT_KEY = "gatework_fingerprint"

Arrays = Mapping[str, Any]


def import_package(module: str, requirement: str | None = None) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        name = requirement or module
        raise GateworkError(f'Serving this model requires {name}. Run: pip install "{name}"') from error


def get_description_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def create_session(path: Path, threads: int | None) -> Any:
    onnxruntime = import_package("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, threads or 0
    # An idle session's threads would otherwise spin, and slow down preprocessing and the other graphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # ONNX Runtime refuses a path that is not UTF-8, and needs a path only to find external weights.
    source = path if path.with_name(f"{path.name}.data").exists() else path.read_bytes()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


class Graph(NamedTuple):
    """An ONNX Runtime session, and the description of each of its inputs and outputs, by name."""

    session: Any
    inputs: dict[str, Any]
    outputs: dict[str, Any]

    @classmethod
    def load(cls, path: Path, tensors: Mapping[str, Any], fingerprint: Any, threads: int | None) -> Self:
        try:
            session = create_session(path, threads)
        except GateworkError:
            raise
        except Exception as error:  # ONNX Runtime's exception types have no common base class.
            raise DataError(f"Cannot load {path}: {getattr(error, 'strerror', None) or error}") from error
        # Format 1 has no fingerprint, in the graph or in the description.
        if session.get_modelmeta().custom_metadata_map.get(FINGERPRINT_KEY) != fingerprint:
            raise DataError(f"{path} and the JSON description are from different exports. Export again.")
        return cls(session, *({spec["name"]: spec for spec in tensors[key]} for key in ("inputs", "outputs")))

    @property
    def state_names(self) -> list[str]:
        """The inputs that carry the recurrent state. The output `new_h` is the next value of `h`."""
        return [name for name in self.inputs if f"new_{name}" in self.outputs]

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        feed = {name: np.asarray(arrays[name], spec["type"]) for name, spec in self.inputs.items()}
        return self.session.run(None, feed)

    def run_with_state(self, arrays: Arrays, state: Arrays) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the first output and the new state."""
        output, *new_state = self.run({**arrays, **state})
        return output, dict(zip(self.state_names, new_state, strict=True))

    def make_zero_state(self, batch_size: int) -> dict[str, np.ndarray]:
        shapes = {name: self.inputs[name]["shape"] for name in self.state_names}
        return {
            name: np.zeros((shape[0], batch_size, shape[2]), np.float32) for name, shape in shapes.items()
        }


class Export(NamedTuple):
    task: str
    parameters: dict[str, Any]
    graph: Graph
    other_graphs: dict[str, Graph]

    @classmethod
    def load(cls, path: Path, threads: int | None) -> Self:
        description = _read_description(get_description_path(path))
        fingerprint = description["fingerprint"]
        other_graphs = {
            name: Graph.load(path.with_name(tensors["file"]), tensors, fingerprint, threads)
            for name, tensors in description["graphs"].items()
        }
        graph = Graph.load(path, description, fingerprint, threads)
        return cls(description["task"], description["parameters"], graph, other_graphs)


def _read_description(path: Path) -> dict[str, Any]:
    try:
        description = json.loads(path.read_bytes())
        is_current = description["format_version"] == FORMAT_VERSION
    except OSError as error:
        raise DataError(f"Cannot read the model's description, {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(f"{path} is not a description from `gatework export`: {error!r}.") from error
    return description if is_current else _upgrade_description(description, path)


def _upgrade_description(description: dict[str, Any], path: Path) -> dict[str, Any]:
    if (version := description["format_version"]) != 1:
        raise DataError(f"{path} has format {version}, and this Gatework reads {FORMAT_VERSION}. Upgrade it.")
    if description["task"] == "forecast":
        raise DataError(
            f"{path} is a forecast export of format 1, whose preprocessing this Gatework does not have. "
            "Export the run again, or serve it with the examples/serving of the version that wrote it."
        )
    defaults: dict[str, Any] = {"multi_label": False, "requires_label": False, "drops_trailing_steps": False}
    defaults |= {"tag_values": {}, "boundary_tags": []}
    if description["parameters"].get("notation") == "IOB1":
        defaults["boundary_tags"] = [f"B{tag[1:]}" for tag in description["parameters"]["tags"][1::4]]
    parameters = defaults | description["parameters"]
    return description | {"fingerprint": None, "graphs": {}, "parameters": parameters}
