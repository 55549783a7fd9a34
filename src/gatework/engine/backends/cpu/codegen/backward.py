"""The backward time loop, for any cell.

Steps do only the work that must be sequential. The gradients of the weights and the input are larger
matmuls, computed after each chunk of steps while its rows are still in cache.
"""

from typing import Any

from gatework.engine.ir.graph import Node
from gatework.engine.ir.program import MatmulOp, Program, ValueId

from ..memory_plan import MIN_TRANSPOSED_COLUMNS, TRANSPOSED_ROWS
from . import gemm
from .builder import FunctionBuilder
from .gemm import RowView
from .kernel_args import KernelArguments, WeightBlock
from .microkernel import Matrix
from .values import FloatPointer, Int, IntPointer, Mask
from .work_item import WorkItem, emit_scan, emit_work_items, loop_over_chunks


def emit_backward(program: Program, f: FunctionBuilder, arguments: IntPointer) -> None:
    emit_scan(KernelArguments(f, program, arguments, backward=True), _emit_pass)


def _emit_pass(args: KernelArguments) -> None:
    f = args.f
    gemm.copy(f, 1, args.hidden_size, None, RowView(args.get_array("zeros")))
    with f.range(0, args["direction_count"]) as direction:
        with f.if_then(args.get_tensor("d_input").is_non_null):
            args.pack_block(args.get_input_block(), direction)
        for matmul in args.program.matmuls:
            args.pack_block(args.get_block(matmul), direction)
    emit_work_items(args, _emit_time_loop)
    with f.range(0, args["direction_count"]) as direction:
        _reduce_partitions(args, direction)
    total, reverse = args.get_tensor("d_input"), args.get_tensor("d_input_reverse")
    with f.if_then(total.is_non_null & (args["direction_count"] > 1)):
        shape = f.make_int(1), args["position_count"] * args["input_size"]
        gemm.sum_rows(f, args.get_thread_count(), shape, Matrix(reverse, 0), total, total)


def _emit_time_loop(item: WorkItem) -> None:
    f, args = item.f, item.args
    states = range(len(args.program.spec.cell.states))
    # Both buffers get the final state's gradient, because a sequence's last step may read either.
    for k in states:
        width = args.get_width(("state", k))
        final = item.get_state_view(f"d_final{k}", width)
        with f.range(0, 2) as buffer_index:
            gemm.copy(f, item.sequence_count, width, final, _get_d_state(item, k, buffer_index))

    vector_columns = args.hidden_size * len(args.program.spec.cell.vectors)
    if args.program.spec.cell.vectors:
        gemm.copy(f, item.thread_count, vector_columns, None, RowView(item.get_array("d_vectors")))

    with loop_over_chunks(item) as (begin, end):
        first = item.step_offsets[begin]
        with f.range(begin, end) as counter:
            step = end - 1 - (counter - begin)
            _emit_step(item, step, item.get_array("d_slots").offset(item.step_offsets[step] - first))
        _emit_chunk_gradients(item, first, item.step_offsets[end] - first, end.equals(item.step_count))

    if args.program.spec.cell.vectors:
        shape, total = (
            (item.thread_count, vector_columns),
            item.get_array("sums").start + args["slot_columns"],
        )
        gemm.sum_rows(f, f.make_int(1), shape, item.get_array("d_vectors"), total, None)
    for k in states:
        width = args.get_width(("state", k))
        initial = item.get_state_view(f"d_initial{k}", width)
        with f.if_then(initial.matrix.start.is_non_null):
            gemm.copy(f, item.sequence_count, width, _get_d_state(item, k, f.make_int(0)), initial)
        if args.program.spec.traced:
            item.clear_padding(item.get_sequence_view(f"d_probe{k}", width, f.make_int(0)), width)
    with f.if_then(_get_d_input(item).start.is_non_null):
        item.clear_padding(RowView(_get_d_input(item)), args["input_size"])


def _get_d_state(item: WorkItem, k: int, step: Int) -> RowView:
    """Return the gradient of the input state of `step`, which is double-buffered."""
    return RowView(item.get_array(f"d_state{k}").offset(step % 2 * item.sequence_count))


def _get_d_input(item: WorkItem) -> Matrix:
    start = item.args.get_by_direction("d_input", item.direction)
    return Matrix(item.args.get_tensor("d_input").is_non_null.select(start, None), item.args["input_size"])


def _emit_step(item: WorkItem, step: Int, d_slots: Matrix) -> None:
    f, args, program = item.f, item.args, item.args.program
    position, rows = item.step_offsets[step], item.count_rows(step)

    def get_view(value_id: ValueId) -> RowView:
        kind, i = value_id
        if kind == "slot":
            return RowView(item.get_saved("slots").offset(position, args.hidden_size * i))
        if kind == "state":
            return RowView(item.get_saved(f"state{i}").offset(position))
        if kind in ("activation", "statistic"):
            return item.get_extra_view(value_id, position)
        if kind == "d_vector":
            return RowView(item.get_array("d_vectors").offset(0, args.hidden_size * i))
        if kind in ("d_slot", "d_raw_input"):
            first_column = args["slot_columns"] if kind == "d_raw_input" else 0
            return RowView(d_slots.offset(0, args.hidden_size * i + first_column))
        if kind in ("d_state", "d_next"):
            return _get_d_state(item, i, step + int(kind == "d_next"))
        if kind == "d_operand":
            return RowView(item.get_array(f"d_operand{i}"))
        view = item.get_argument_view(value_id, position)
        if kind == "d_output":
            zeros = args.get_array("zeros").start, 0  # A missing gradient is one broadcast row of zeros.
            return RowView(Matrix(*map(view.matrix.start.is_non_null.select, view.matrix, zeros)), view.rows)
        return view

    written: set[ValueId] = set()

    def backpropagate(matmul: MatmulOp) -> None:
        name = (f"d_{matmul.operand[0]}", matmul.operand[1])
        with args.loop_over_heads(args.get_block(matmul)) as (block, slot_column, operand_column):
            out = get_view(name).matrix.offset(0, operand_column)
            d_slot = get_view(("d_slot", matmul.slot)).matrix.offset(0, slot_column)
            # The heads of later gates add to those of the first.
            is_written = f.make_int(block.diagonal_index) >= program.spec.cell.head_count
            addend = out if name in written else out._replace(start=is_written.select(out.start, None))
            item.multiply(block, rows, d_slot, out, addend, step)
        written.add(name)

    state_matmuls = [matmul for matmul in program.matmuls if matmul.operand == ("state", 0)]
    for level in reversed(range(len(program.backward))):
        for matmul in program.matmuls:
            if matmul.level == level and matmul not in state_matmuls:
                backpropagate(matmul)
        stage = dict(program.backward[level])
        d_h = stage.get(("d_state", 0))
        if state_matmuls and d_h is not None and program.graph.nodes[d_h] == Node("constant", (0.0,)):
            del stage["d_state", 0]
        item.emit_stage(stage, rows, get_view)
        written.update(stage)
    with f.if_then((step > 0) | args.get_tensor("d_initial0").is_non_null):
        for matmul in state_matmuls:
            backpropagate(matmul)
    item.clear_reset_rows(step, "d_state", get_view)


def _emit_chunk_gradients(item: WorkItem, first: Int, rows: Int, is_first: Mask) -> None:
    f, args = item.f, item.args
    d_slots = item.get_array("d_slots")

    def add_weight_gradient(block: WeightBlock, d_slot: Matrix, operand: Matrix) -> None:
        result = args.get_weights(block, item.direction, "d_").start
        partial_sum = args.get_array(f"d_weight{block.name}", item.index - item.direction - 1).start
        partial_sum += block.rows * block.columns * block.diagonal_index
        out = Matrix(item.partition.equals(0).select(result, partial_sum), block.columns)
        size = gemm.GemmSize(block.rows, block.columns, rows, item.thread_count)
        addend = out._replace(start=is_first.select(f.make_null(FloatPointer), out.start))
        is_large = (block.columns >= MIN_TRANSPOSED_COLUMNS) & (rows >= TRANSPOSED_ROWS)
        with f.if_then(is_large):
            panels = item.get_array("operand_panels").start
            gemm.pack(f, size, operand, panels, transpose=False)
            gemm.multiply_left_transposed(f, size, d_slot, panels, out, addend, item.get_array("transposed"))
        with f.if_then(~is_large):
            gemm.multiply(f, size, d_slot.transpose(), operand, out, addend)

    for matmul in args.program.matmuls:
        block = args.get_block(matmul)
        is_needed = args.get_weights(block, item.direction, "d_").start.is_non_null
        with f.if_then(is_needed), args.loop_over_heads(block) as (head, slot_column, operand_column):
            operand = item.get_saved("{}{}".format(*matmul.operand)).offset(first, operand_column)
            add_weight_gradient(
                head, d_slots.offset(0, args.hidden_size * matmul.slot + slot_column), operand
            )
    with f.if_then(args.get_by_direction("d_weight_ih", item.direction).is_non_null):
        add_weight_gradient(args.get_input_block(), d_slots, item.gather_input(first, rows))
    sums = item.get_array("sums")
    previous = is_first.select(f.make_null(FloatPointer), sums.start)
    gemm.sum_rows(f, item.thread_count, (rows, args["slot_columns"]), d_slots, sums.start, previous)
    with f.if_then(_get_d_input(item).start.is_non_null):
        addend = None
        if "raw_input" in args.program.features:
            addend, d_raw_input = item.get_array("x"), RowView(d_slots.offset(0, args["slot_columns"]))
            gemm.copy(f, rows, args["input_size"], None, RowView(addend))
            gemm.copy(
                f, rows, args.hidden_size, d_raw_input, RowView(addend.offset(0, item.get_raw_column()))
            )
        if addend is None or args.program.has_input_projection:
            item.multiply(args.get_input_block(), rows, d_slots, item.get_array("x"), addend, 0)
        d_input = RowView(_get_d_input(item), item.input_rows + first)
        gemm.copy(f, rows, args["input_size"], RowView(item.get_array("x")), d_input)


def _reduce_partitions(args: KernelArguments, direction: Int) -> None:
    """Sum the gradients of the partitions, in a fixed order."""
    f, count = args.f, args["partition_count"]

    def sum_copies(name: str, shape: tuple, column: Int | int, out: FloatPointer, addend: Any) -> None:
        start = args.get_array(name, direction * shape[0]).get_pointer(0, column)
        source = Matrix(start, args[f"{name}.copy_stride"])
        with f.if_then(out.is_non_null & (shape[0] > 0)):
            gemm.sum_rows(f, args.get_thread_count(), shape, source, out, addend)

    def sum_vector(column: Int | int, width: Int, tensor: str, offset: Int | int = 0) -> None:
        out = args.get_by_direction(tensor, direction).offset_or_null(offset)
        sum_copies("sums", (count, width), column, out, None)

    for block in args.list_blocks():
        out = args.get_weights(block, direction, "d_").start
        sum_copies(f"d_weight{block.name}", (count - 1, block.rows * block.columns), 0, out, out)
    sum_vector(0, args.gate_rows, "d_bias_ih")
    for matmul in args.program.matmuls:
        if not matmul.is_projection:
            block = args.get_block(matmul)
            sum_vector(args.hidden_size * matmul.slot, block.rows, "d_bias_hh", block.first_row)
    sum_vector(args["slot_columns"], args.hidden_size * len(args.program.spec.cell.vectors), "d_weight_ch")
