"""A task's specification of its ONNX export."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch


class TensorSpec(NamedTuple):
    """An input or an output of a graph.

    Attributes:
        shape: A string names a dynamic dimension.
        upper_bound: If set, the dtype is int64, with values below this number or dimension.
        lower_bound: The least value of an int64 tensor.
        float_type: The dtype without `upper_bound`. Only an output can be float64.
    """

    name: str
    shape: Sequence[int | str]
    description: str
    upper_bound: int | str | None = None
    lower_bound: int = 0
    float_type: str = "float32"

    def state_dict(self) -> dict[str, Any]:
        dtype = self.float_type if self.upper_bound is None else "int64"
        return {"name": self.name, "type": dtype, "shape": self.shape, "meaning": self.description}


class GraphSpec(NamedTuple):
    """`module` takes a tensor for each of `inputs`, and returns one for each of `outputs`."""

    module: torch.nn.Module
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]

    def state_dict(self) -> dict[str, Any]:
        return {
            "inputs": [tensor_spec.state_dict() for tensor_spec in self.inputs],
            "outputs": [tensor_spec.state_dict() for tensor_spec in self.outputs],
        }


class ExportSpec(NamedTuple):
    """Attributes:
    parameters: The fitted values that `gatework.serving` needs besides the graphs.
    other_graphs: By name. Each is written to a file of its own.
    packages: What `gatework.serving` needs besides NumPy and ONNX Runtime.
    left_out: The ensemble members that the graph omits.
    caveat: The effect of that omission on predictions.
    """

    task: str
    graph: GraphSpec
    parameters: Mapping[str, Any]
    other_graphs: Mapping[str, GraphSpec] = MappingProxyType({})
    packages: Sequence[str] = ()
    left_out: Sequence[str] = ()
    caveat: str = ""
