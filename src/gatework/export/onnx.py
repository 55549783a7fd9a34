"""Converts a module to ONNX, and verifies it in ONNX Runtime before moving the files into place."""

import copy
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatework.errors import GateworkError, SettingError
from gatework.export.spec import ExportSpec, GraphSpec, TensorSpec
from gatework.runs import compute_fingerprint, to_json
from gatework.runs.ownership import read_json_or_none
from gatework.serving.files import FINGERPRINT_KEY, FORMAT_VERSION, create_session, get_description_path

_OPSET = 18
# PyTorch 2.10 cannot trace a convolution whose size may exceed int32. The ONNX graph has no such limit.
_MAX_TRACED_SIZE = 2**16
_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_COMPLETE_STATEMENT = "The export is the complete model, with the same predictions as `gatework predict`."


class ExportResult(NamedTuple):
    """Attributes:
    left_out: The ensemble members that the export omits. `statement` explains it.
    other_files: The graphs that `model` needs: a decoder or a pretrained encoder.
    packages: The packages that `gatework.serving` needs for this model.
    """

    model: Path
    description: Path
    left_out: list[str]
    statement: str
    other_files: list[Path]
    packages: list[str]


def check_export_path(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Check the dependencies and `path` before exporting. In a directory, the file name is model.onnx."""
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise GateworkError(f"Exporting requires the onnx extra. Run: pip install {' '.join(missing)}")
    is_directory = os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep))
    path = Path(path, "model.onnx") if is_directory or not Path(path).name else Path(path)
    description = read_json_or_none(get_description_path(path))
    is_export = isinstance(description, dict) and {"gatework", "statement"} <= description.keys()
    for target in (path, get_description_path(path)):
        if target.exists() and not is_export and target.suffix != ".onnx":
            raise SettingError(
                f"{target} already exists and is not part of an earlier export, so it is never replaced, "
                "even with `overwrite=True`. Choose another path."
            )
        if target.exists() and not overwrite:
            raise SettingError(f"{target} already exists. Use `overwrite=True`, or another path.")
    return path


def write_onnx(spec: ExportSpec, path: Path, overwrite: bool = False) -> ExportResult:
    """`path` is from `check_export_path`. `overwrite` applies to the files of `spec.other_graphs`."""
    stem, statement = path.name.removesuffix(".onnx"), spec.caveat or _COMPLETE_STATEMENT
    other_paths = {name: path.with_name(f"{stem}.{name}.onnx") for name in spec.other_graphs}
    for other_path in other_paths.values():
        check_export_path(other_path, overwrite)
    packages, fingerprint = ["numpy", "onnxruntime", *spec.packages], _compute_export_fingerprint(spec)
    description = {
        "format_version": FORMAT_VERSION,
        "gatework": version("gatework"),
        "task": spec.task,
        "statement": statement,
        "left_out": spec.left_out,
        "packages": packages,
        "fingerprint": fingerprint,
        **spec.graph.state_dict(),
        "graphs": {
            name: {"file": other_paths[name].name, **graph.state_dict()}
            for name, graph in spec.other_graphs.items()
        },
        "parameters": spec.parameters,
    }
    graphs = {path: spec.graph} | {other_paths[name]: graph for name, graph in spec.other_graphs.items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".gatework-export-", dir=path.parent) as staging_directory:
            for graph_path, graph in graphs.items():
                _write_graph(graph, Path(staging_directory, graph_path.name), fingerprint)
            staged_description = get_description_path(Path(staging_directory, path.name))
            staged_description.write_text(to_json(description), encoding="utf-8")
            # Past 2 GB, a graph's weights are in a further file.
            for file in list(Path(staging_directory).iterdir()):
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise SettingError(f"Cannot write {path}: {error.strerror or error}.") from error
    other_files = list(other_paths.values())
    return ExportResult(
        path, get_description_path(path), list(spec.left_out), statement, other_files, packages
    )


def _compute_export_fingerprint(spec: ExportSpec) -> str:
    """With it, serving detects files that are from different exports."""
    return compute_fingerprint(tensor.cpu().numpy() for tensor in spec.graph.module.state_dict().values())


def _write_graph(spec: GraphSpec, path: Path, fingerprint: str) -> None:
    module = copy.deepcopy(spec.module).cpu().eval()
    program = _convert_graph(module, spec)
    program.model.metadata_props[FINGERPRINT_KEY] = fingerprint
    program.save(path)
    _verify_export(module, spec, path)


def _convert_graph(graph: torch.nn.Module, spec: GraphSpec) -> Any:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    inputs = spec.inputs
    dims = {name: torch.export.Dim(name, max=_MAX_TRACED_SIZE) for name in _list_dynamic_dimensions(inputs)}
    shapes = [{axis: dims[size] for axis, size in enumerate(x.shape) if size in dims} for x in inputs]
    with _silence_exporter():
        program: Any = torch.onnx.export(
            _TupleInputModule(graph).eval(),
            (_make_random_inputs(inputs, min_size=2),),
            input_names=[tensor_spec.name for tensor_spec in inputs],
            output_names=[tensor_spec.name for tensor_spec in spec.outputs],
            dynamic_shapes=(tuple(shapes),),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    # Each node carries a stack trace, with this machine's paths.
    ClearMetadataAndDocStringPass()(program.model)
    return program


class _TupleInputModule(torch.nn.Module):
    """Gives every graph one signature, which `dynamic_shapes` must mirror."""

    def __init__(self, graph: torch.nn.Module) -> None:
        super().__init__()
        self.inner = graph

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        return self.inner(*inputs)


def _verify_export(graph: torch.nn.Module, spec: GraphSpec, path: Path) -> None:
    """Use other sizes than the traced ones, because the exporter can silently specialize a dimension."""
    session = create_session(path, threads=1)
    inputs = _make_random_inputs(spec.inputs, min_size=5)
    feed = {tensor_spec.name: tensor.numpy() for tensor_spec, tensor in zip(spec.inputs, inputs, strict=True)}
    with torch.no_grad():
        outputs = zip(spec.outputs, session.run(None, feed), map(Tensor.numpy, graph(*inputs)), strict=True)
    for tensor_spec, actual, expected in outputs:
        tolerance = 1e-3 * (1 + np.abs(expected[np.isfinite(expected)]).max(initial=0))
        if actual.shape != expected.shape or not np.allclose(actual, expected, 0, tolerance):
            raise GateworkError(
                f"ONNX Runtime and Gatework disagree on the output {tensor_spec.name!r}, so nothing was "
                "written. Upgrade torch, onnxscript and onnxruntime, and try again."
            )


def _list_dynamic_dimensions(tensor_specs: Sequence[TensorSpec]) -> list[str]:
    sizes = (size for tensor_spec in tensor_specs for size in tensor_spec.shape)
    return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))


def _make_random_inputs(tensor_specs: Sequence[TensorSpec], min_size: int) -> tuple[Tensor, ...]:
    """Dynamic dimensions get distinct sizes, because the exporter unifies equal ones."""
    sizes: dict[Any, Any] = {
        name: size for size, name in enumerate(_list_dynamic_dimensions(tensor_specs), min_size)
    }
    generator = torch.Generator().manual_seed(0)

    def make_tensor(tensor_spec: TensorSpec) -> Tensor:
        shape: list[Any] = [sizes.get(size, size) for size in tensor_spec.shape]
        if tensor_spec.upper_bound is None:
            return torch.rand(shape, generator=generator, dtype=torch.float32) - 0.5
        upper_bound: Any = sizes.get(tensor_spec.upper_bound, tensor_spec.upper_bound)
        return torch.randint(tensor_spec.lower_bound, upper_bound, shape, generator=generator)

    return tuple(map(make_tensor, tensor_specs))


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter warns about packages and internals that are unrelated to the user's model."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
