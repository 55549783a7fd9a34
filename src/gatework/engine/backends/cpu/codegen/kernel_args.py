"""A scan kernel's view of its arguments: sizes, the caller's tensors and the planned arrays, by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from gatework.engine.ir.program import MatmulOp, Program, ValueId
from gatework.engine.ir.shapes import ScanSizes
from gatework.engine.types import Weights

from ..memory_plan import ARRAY_FIELDS, ThreadPartition, plan_memory
from ..saved_values import plan_saved_values
from . import gemm
from .builder import FunctionBuilder
from .microkernel import Matrix
from .values import FloatPointer, Int, IntPointer

# The fields of a `PartitionTable`, after its values.
TABLE_ARGUMENTS = ("partition_table", "sequence_stride", "is_padded", "resets_offset")
STATIC_ARGUMENTS = (*TABLE_ARGUMENTS, "layer_index")
WEIGHT_ARGUMENTS = (*Weights._fields, *(f"{name}_reverse" for name in Weights._fields))


@cache
def get_argument_names(program: Program, backward: bool) -> list[str]:
    """Return the names of a kernel's int64 arguments, in order."""
    sizes = ScanSizes(*[1] * len(ScanSizes._fields))
    plan = plan_memory(program, sizes, ThreadPartition(1, 1, 1), True, backward, False)
    arrays = [f"{name}.{field}" for name in plan.array_names for field in ARRAY_FIELDS]
    return [*plan.size_names, *arrays, *get_call_argument_names(program, backward)]


@cache
def get_call_argument_names(program: Program, backward: bool) -> list[str]:
    """Return the names that follow those of the memory plan. A missing tensor's address is 0."""
    states = range(len(program.spec.cell.states))
    outputs = [f"output{i}" for i in range(program.output_count)]
    finals = [f"final{k}" for k in states]
    inputs = ["input", "mask", *(f"initial{k}" for k in states)]
    inputs += [f"probe{k}" for k in states if program.spec.traced]
    inputs += [f"noise{k}" for k in range(program.spec.get_noise_count())]
    inputs += WEIGHT_ARGUMENTS
    results = [f"d_{name}" for name in (*outputs, *finals, *inputs, "input_reverse")]
    call = [*STATIC_ARGUMENTS, "saved", "scratch", "panels", "pack_weights"]
    return [*call, *inputs, *(results if backward else outputs + finals)]


class WeightBlock(NamedTuple):
    """A row range of a weight matrix: the right-hand side of one matmul."""

    name: str
    parameter: str
    first_row: Int
    rows: Int
    columns: Int
    diagonal_count: int = 1  # With heads, the number of square blocks that are stacked in these rows.
    diagonal_index: Int | int = 0


class KernelArguments:
    def __init__(self, f: FunctionBuilder, program: Program, arguments: IntPointer, backward: bool) -> None:
        self.f, self.program, self.arguments, self.backward = f, program, arguments, backward
        self.graph, self.stages, _ = plan_saved_values(program).get_pass(backward)
        self._names = get_argument_names(program, backward)
        self.hidden_size = self["hidden_size"]
        self.gate_rows = self.hidden_size * len(program.spec.cell.gates)

    def __getitem__(self, name: str) -> Int:
        return self.arguments[self._names.index(name)]

    def get_width(self, value_id: ValueId) -> Int:
        return self["output_size"] if self.program.is_projected(value_id) else self.hidden_size

    def get_tensor(self, name: str) -> FloatPointer:
        return self.f.to_pointer(FloatPointer, self[name])

    def get_by_direction(self, name: str, direction: Int) -> FloatPointer:
        """Return the tensor `name`, or `name_reverse` for direction 1."""
        return direction.equals(0).select(self.get_tensor(name), self.get_tensor(f"{name}_reverse"))

    def get_array(self, name: str, copy: Int | int = 0, buffer: str = "scratch") -> Matrix:
        start = self.get_tensor(buffer) + (self[f"{name}.offset"] + self[f"{name}.copy_stride"] * copy)
        return Matrix(start, self[f"{name}.row_stride"])

    def get_input_block(self) -> WeightBlock:
        return WeightBlock("ih", "weight_ih", self.f.make_int(0), self.gate_rows, self["input_size"])

    def get_block(self, matmul: MatmulOp) -> WeightBlock:
        name = str(self.program.matmuls.index(matmul))
        if matmul.is_projection:
            return WeightBlock(name, "weight_hr", self.f.make_int(0), self["output_size"], self.hidden_size)
        first_row, rows = self.hidden_size * matmul.gate, self.hidden_size * matmul.gate_count
        columns = self["output_size"] // self.program.spec.cell.head_count
        return WeightBlock(
            name, "weight_hh", first_row, rows, columns, self.program.count_diagonal_blocks(matmul)
        )

    @contextmanager
    def loop_over_heads(self, block: WeightBlock) -> Iterator[tuple[WeightBlock, Int | int, Int | int]]:
        """Yield each diagonal block, and its first column in the slots and in the operand."""
        if block.diagonal_count == 1:
            yield block, 0, 0
            return
        size = block.columns
        with self.f.range(0, block.diagonal_count) as index:
            head = block._replace(first_row=block.first_row + index * size, rows=size, diagonal_index=index)
            yield head, index * size, index % self.program.spec.cell.head_count * size

    def list_blocks(self) -> list[WeightBlock]:
        return [self.get_input_block(), *map(self.get_block, self.program.matmuls)]

    def get_weights(self, block: WeightBlock, direction: Int, prefix: str = "") -> Matrix:
        start = self.get_by_direction(prefix + block.parameter, direction)
        return Matrix(start.offset_or_null(block.first_row * block.columns), block.columns)

    def get_gemm_size(self, block: WeightBlock, rows: Int, thread_count: Int) -> gemm.GemmSize:
        """The forward pass multiplies by the block's transpose, and the backward pass by the block."""
        if self.backward:
            return gemm.GemmSize(rows, block.columns, block.rows, thread_count)
        return gemm.GemmSize(rows, block.rows, block.columns, thread_count)

    def get_thread_count(self) -> Int:
        return self["worker_count"] * self["intra_op_threads"]

    def get_panels(self, block: WeightBlock, direction: Int) -> FloatPointer:
        copy = direction * block.diagonal_count + block.diagonal_index
        return self.get_array(f"panels{block.name}", copy, "panels").start

    def pack_block(self, block: WeightBlock, direction: Int) -> None:
        with self.f.if_then(self["is_packed"] > 0), self.loop_over_heads(block) as (block, _, _):
            size = self.get_gemm_size(block, self["position_count"], self.get_thread_count())
            panels = self.get_panels(block, direction)
            gemm.pack(self.f, size, self.get_weights(block, direction), panels, transpose=not self.backward)
