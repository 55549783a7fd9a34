"""Writes a model as ONNX graphs, with the JSON description that `gatework.serving` reads."""

# ruff: noqa: F401

from gatework.export.onnx import ExportResult, check_export_path, write_onnx
from gatework.export.spec import ExportSpec, GraphSpec, TensorSpec
