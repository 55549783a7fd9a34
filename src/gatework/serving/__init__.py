"""Runs a model from `gatework export` with NumPy and ONNX Runtime, and the preprocessing code of training."""

from gatework.serving.model import Served

__all__ = ["Served"]
