"""Code shared by the forward and backward loops: a work item's indexing, matmuls and fused stages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gatework.engine.ir.program import Stage, ValueId
from gatework.engine.ir.schedule import split_by_width

from ..saved_values import plan_saved_values
from . import gemm
from .builder import FunctionBuilder, Variable, WorkShard
from .gemm import RowView
from .kernel_args import KernelArguments, WeightBlock
from .microkernel import Matrix
from .stage import emit_fused_stage
from .team import run_with_team
from .values import Int, IntPointer, Mask


class WorkItem:
    """One direction over one partition of the batch.

    Its positions are numbered step by step, longest sequence first, like a packed sequence.

    Attributes:
        batch_indices: Each sequence's index in the batch.
        step_offsets: The first position of each step, and then the number of positions.
        input_rows: The input row of each position, and then the rows that are padding.
    """

    def __init__(self, args: KernelArguments, index: Int) -> None:
        self.args, self.f, self.index = args, args.f, index
        f, partition_count = args.f, args["partition_count"]
        self.direction, self.partition = index // partition_count, index % partition_count
        self.thread_count = args["intra_op_threads"]
        table = f.to_pointer(IntPointer, args["partition_table"])
        first_sequence = table[self.partition]
        self.sequence_count = table[self.partition + 1] - first_sequence
        self.batch_indices = table + (2 * partition_count + 2 + first_sequence)
        self.lengths = self.batch_indices + args["batch_size"]
        self.step_count = self.lengths[0]
        self.step_offsets = IntPointer(f.builder, self.get_array("step_offsets").start.raw)
        self.input_rows = IntPointer(f.builder, self.get_array("input_rows").start.raw)
        self._compute_positions(table + (2 * partition_count + 2 + 2 * args["batch_size"]))
        # Each work item has an extra row for each sequence, which holds the state after its last step.
        saved_row = self.direction * (args["position_count"] + args["batch_size"]) + first_sequence
        saved_row += table[partition_count + 1 + self.partition]
        self._first_row = (args["save_for_backward"] > 0).select(saved_row, index * args["chunk_rows"])

    def _compute_positions(self, step_rows: IntPointer) -> None:
        f, stride = self.f, self.args["sequence_stride"]
        active, position = Variable(self.sequence_count), Variable(f.make_int(0))
        with f.range(0, self.step_count) as step:
            with f.while_loop(lambda: self.lengths[active.value - 1] <= step):
                active.value -= 1
            self.step_offsets[step] = position.value
            with f.range(0, active.value) as row:
                time = self.direction.equals(0).select(step, self.lengths[row] - 1 - step)
                self.input_rows[position.value + row] = step_rows[time] + self.batch_indices[row] * stride
            position.value += active.value
        self.step_offsets[self.step_count] = self._position_count = position.value
        with (
            f.if_then(self.args["is_padded"] > 0),
            f.range(0, self.sequence_count) as row,
            f.range(self.lengths[row], self.args["step_count"]) as time,
        ):
            self.input_rows[position.value] = step_rows[time] + self.batch_indices[row] * stride
            position.value += 1
        self._padding_count = position.value - self._position_count

    def count_rows(self, step: Int) -> Int:
        """Return the number of sequences that are active in `step`, which may be one past the last."""
        return self.step_offsets[(step + 1).clamp_max(self.step_count)] - self.step_offsets[step]

    def get_array(self, name: str) -> Matrix:
        return self.args.get_array(name, self.index)

    def get_saved(self, name: str) -> Matrix:
        return self.args.get_array(name, buffer="saved").offset(self._first_row)

    def get_extra_view(self, value_id: ValueId, row: Int) -> RowView:
        """Return an "activation" or a "statistic" of `saved_values`, from `row`."""
        (kind, i), stride = value_id, self.args.hidden_size.ceil_div(self.f.lanes) * self.f.lanes
        first_statistic = stride * plan_saved_values(self.args.program).activation_count
        column = stride * i if kind == "activation" else first_statistic + i
        return RowView(self.get_saved("extra").offset(row, column))

    def get_state_view(self, name: str, width: Int, first: Int | int = 0) -> RowView:
        """Return this item's sequences, from `first`, in the caller's (layers D, B, width) tensor `name`."""
        index = self.args["layer_index"] * self.args["direction_count"] + self.direction
        start = self.args.get_tensor(name).offset_or_null(index * self.args["batch_size"] * width)
        return RowView(Matrix(start, width), self.batch_indices + first)

    def get_sequence_view(self, name: str, width: Int, position: Int) -> RowView:
        """Return this item's rows, from `position`, in the caller's (positions, D width) tensor `name`."""
        start = self.args.get_tensor(name).offset_or_null(self.direction * width)
        return RowView(Matrix(start, width * self.args["direction_count"]), self.input_rows + position)

    def clear_padding(self, tensor: RowView, width: Int) -> None:
        padding = RowView(tensor.matrix, self.input_rows + self._position_count)
        gemm.copy(self.f, self._padding_count, width, None, padding)

    def clear_reset_rows(self, step: Int, kind: str, get_view: Callable[[ValueId], RowView]) -> None:
        """Zero the states or their gradients (`kind`) of the sequences that start an episode in `step`."""
        f, args = self.f, self.args
        # The reverse direction crosses an episode's boundary one step after its flag.
        with f.if_then((args["resets_offset"] > 0) & (step >= self.direction)):
            flags = f.to_pointer(IntPointer, args["partition_table"]) + args["resets_offset"]
            input_rows = self.input_rows + self.step_offsets[step - self.direction]
            with f.range(0, self.count_rows(step)) as row, f.if_then(flags[input_rows[row]] > 0):
                for k in range(len(args.program.spec.cell.states)):
                    view = RowView(get_view((kind, k)).matrix.offset(row))
                    gemm.copy(f, 1, args.get_width((kind, k)), None, view)

    def get_raw_column(self) -> Int:
        """Return the first input column of `step.raw_input`."""
        return (self.args["input_size"] - self.args.hidden_size) * self.direction

    def gather_input(self, first: Int, rows: Int) -> Matrix:
        width, gathered = self.args["input_size"], self.get_array("x")
        source = RowView(Matrix(self.args.get_tensor("input"), width), self.input_rows + first)
        gemm.copy(self.f, rows, width, source, RowView(gathered))
        return gathered

    def multiply(self, block: WeightBlock, rows: Int, a: Matrix, out: Matrix, addend: Any, step: Any) -> None:
        """Odd steps traverse the weights in reverse, starting with the blocks that are still cached."""
        f, args = self.f, self.args
        size = args.get_gemm_size(block, rows, self.thread_count)._replace(reverse=step % 2)
        weights = args.get_weights(block, self.direction)
        with f.if_then(args["is_packed"] > 0):
            gemm.multiply(f, size, a, args.get_panels(block, self.direction), out, addend)
        with f.if_then(args["is_packed"].equals(0)):
            (gemm.multiply if args.backward else gemm.multiply_transposed)(f, size, a, weights, out, addend)

    def get_argument_view(self, value_id: ValueId, position: Int) -> RowView:
        args, (kind, i), width = self.args, value_id, self.args.get_width(value_id)
        if kind == "vector":
            return RowView(Matrix(args.get_by_direction("weight_ch", self.direction) + width * i, 0))
        if kind == "raw_input":
            start = args.get_tensor("input") + self.get_raw_column()
            return RowView(Matrix(start, args["input_size"]), self.input_rows + position)
        if kind == "mask":
            return self.get_state_view("mask", width)
        return self.get_sequence_view(f"{kind}{i}", width, position)

    def emit_stage(self, stage: Stage, rows: Int, get_view: Callable[[ValueId], RowView]) -> None:
        cache = self.get_array("row_cache") if "reductions" in self.args.program.features else None
        for results in split_by_width(self.args.program, stage):
            emit_fused_stage(self.args, results, get_view, rows, self.thread_count, cache)


def emit_scan(args: KernelArguments, body: Callable[[KernelArguments], None]) -> None:
    """Emit `body` as the leader of the planned thread team."""

    def run_leader(f: FunctionBuilder, arguments: IntPointer) -> None:
        body(KernelArguments(f, args.program, arguments, args.backward))

    run_with_team(args.f, args["team_size"], run_leader, args.arguments)


def emit_work_items(args: KernelArguments, body: Callable[[WorkItem], None]) -> None:
    def run_items(f: FunctionBuilder, shard: WorkShard, arguments: IntPointer) -> None:
        shard_args = KernelArguments(f, args.program, arguments, args.backward)
        item_count = shard_args["direction_count"] * shard_args["partition_count"]
        with f.range(*shard.get_range(item_count)) as index:
            body(WorkItem(shard_args, index))

    args.f.parallel_for(args["worker_count"], run_items, args.arguments)


@contextmanager
def loop_over_chunks(item: WorkItem) -> Iterator[tuple[Int, Int]]:
    """Loop, in the pass's order, over ranges of steps that fit in a chunk. There is at least one."""
    f, backward = item.f, item.args.backward
    stride, last = (-1, f.make_int(0)) if backward else (1, item.step_count)
    boundary, is_first = Variable(item.step_count if backward else f.make_int(0)), Variable(f.make_int(1))
    with f.while_loop(lambda: ~boundary.value.equals(last) | (is_first.value > 0)):
        begin = boundary.value

        def next_step_fits() -> Mask:
            candidate = boundary.value.equals(last).select(boundary.value, boundary.value + stride)
            rows = (item.step_offsets[candidate] - item.step_offsets[begin]) * stride
            return ~boundary.value.equals(last) & (rows <= item.args["chunk_rows"])

        with f.while_loop(next_step_fits):
            boundary.value += stride
        yield (boundary.value, begin) if backward else (begin, boundary.value)
        is_first.value = f.make_int(0)
