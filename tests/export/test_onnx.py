import sys
from pathlib import Path

import pytest
import torch

import gatework as gw
from gatework.export import ExportSpec, GraphSpec, TensorSpec, write_onnx
from tests.cli.conftest import command  # noqa: F401

TASKS_DIRECTORY = Path(__file__).parents[1] / "tasks"


def test_export_errors_name_the_cause(command, monkeypatch, tmp_path):  # noqa: F811
    with pytest.raises(gw.GateworkError, match="not been fitted"):
        gw.export_onnx(gw.Tagger(), "a.onnx")

    Path("existing.onnx.json").write_text("mine")
    for path, message in [("existing.onnx", "--overwrite"), ("existing.onnx.json/a.onnx", "Cannot write")]:
        status, _, stderr = command("export", TASKS_DIRECTORY / "saved_labellers" / "tagger", "--onnx", path)
        assert status == 2 and message in stderr
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, stderr = command("export", TASKS_DIRECTORY / "saved_labellers" / "tagger", "--onnx", "a.onnx")
    assert status == 2 and "pip install onnxscript" in stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("existing.onnx.json", "mine")]


def test_graph_that_differs_in_onnx_runtime_is_not_written(tmp_path):
    class ExportDependentModule(torch.nn.Module):
        def forward(self, x):
            return (x + 1 if torch.onnx.is_in_onnx_export() else x,)

    tensor_specs = [[TensorSpec(name, ("batch",), "")] for name in "xy"]
    with pytest.raises(gw.GateworkError, match="disagree on the output 'y'"):
        write_onnx(
            ExportSpec("test", GraphSpec(ExportDependentModule(), *tensor_specs), {}), tmp_path / "a.onnx"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that accepts any bytes in a name")
def test_an_export_path_need_not_be_utf8(tmp_path):
    class Increment(torch.nn.Module):
        def forward(self, x):
            return (x + 1,)

    tensor_specs = [[TensorSpec(name, ("batch",), "")] for name in "xy"]
    write_onnx(ExportSpec("test", GraphSpec(Increment(), *tensor_specs), {}), tmp_path / "caf\udce9.onnx")
    assert {path.name for path in tmp_path.iterdir()} == {"caf\udce9.onnx", "caf\udce9.onnx.json"}
