"""Helpers for every task's export tests."""

import json
import subprocess
import sys

import numpy as np
import onnx

import gatework as gw
from gatework.serving import Served

_TEXT_FRAGMENTS = [
    *"aZß1 \t.!!'’_-é한ひカ漢字😀ＡİǅⅣ\u0301\u200b\u200d\ufe0f\u0e31\u0915\u093f",
    "film",
    "splendid",
    "x" * 31,
]


def make_unicode_texts(count):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(_TEXT_FRAGMENTS, rng.integers(1, 12))) for _ in range(count)]


def export_and_serve(model, directory):
    export = gw.export_onnx(model, directory)
    for path in (export.model, *export.other_files):
        graph = onnx.load(path).graph
        assert {node.domain for node in graph.node} == {""}
        assert not any(node.metadata_props for node in graph.node)
    return export, Served(export.model)


# Runs `python -m gatework.serving`, and fails any import outside the standard library and argv[1].
_ISOLATED_MAIN = """
import runpy, sys

allowed = {"gatework", "numpy", "onnxruntime", *sys.argv.pop(1).split(), *sys.stdlib_module_names}

class ImportBlocker:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in allowed and not name.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, ImportBlocker())
runpy.run_module("gatework.serving", run_name="__main__")
"""


def serve_in_isolation(path, requests, *options, packages=""):
    """Return the responses of a process that can import only NumPy, ONNX Runtime and `packages`."""
    process = subprocess.run(
        [sys.executable, "-c", _ISOLATED_MAIN, packages, path, *options],
        input="\n".join(map(json.dumps, requests)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr + process.stdout
    return list(map(json.loads, process.stdout.splitlines()))


def get_predictions(responses):
    return [response["prediction"] for response in responses]
