"""The forward time loop, for any cell."""

from gatework.engine.ir.program import Program, ValueId

from . import gemm
from .builder import FunctionBuilder
from .gemm import RowView
from .kernel_args import KernelArguments
from .microkernel import Matrix
from .values import Int, IntPointer
from .work_item import WorkItem, emit_scan, emit_work_items, loop_over_chunks


def emit_forward(program: Program, f: FunctionBuilder, arguments: IntPointer) -> None:
    emit_scan(KernelArguments(f, program, arguments, backward=False), _emit_pass)


def _emit_pass(args: KernelArguments) -> None:
    f = args.f
    with f.if_then(args["pack_weights"] > 0), f.range(0, args["direction_count"]) as direction:
        for block in args.list_blocks():
            args.pack_block(block, direction)
        _merge_biases(args, direction)
    emit_work_items(args, _emit_time_loop)


def _merge_biases(args: KernelArguments, direction: Int) -> None:
    """Add `bias_hh` to `bias_ih` for each gate whose matmul accumulates into its input projection."""
    f, merged = args.f, args.get_array("bias", direction, "panels")
    input_bias = Matrix(args.get_by_direction("bias_ih", direction), 0)
    gemm.copy(f, 1, args.gate_rows, RowView(input_bias), RowView(merged))
    recurrent = args.get_by_direction("bias_hh", direction)
    with f.if_then(recurrent.is_non_null):
        for matmul in (m for m in args.program.matmuls if m.accumulates):
            block, one = args.get_block(matmul), f.make_int(1)
            total = merged.get_pointer(0, args.hidden_size * matmul.slot)
            gemm.sum_rows(f, one, (one, block.rows), Matrix(recurrent + block.first_row, 0), total, total)


def _emit_time_loop(item: WorkItem) -> None:
    f, args = item.f, item.args
    is_saving = args["save_for_backward"] > 0
    for k in range(len(args.program.spec.cell.states)):
        width = args.get_width(("state", k))
        initial = item.get_state_view(f"initial{k}", width)
        gemm.copy(f, item.sequence_count, width, initial, RowView(item.get_saved(f"state{k}")))
    _store_final_states(item, f.make_int(0), item.count_rows(f.make_int(0)), item.sequence_count)

    with loop_over_chunks(item) as (begin, end):
        first = item.step_offsets[begin]
        rows = item.step_offsets[end] - first
        slots = item.get_saved("slots").offset(is_saving.select(first, 0))
        if args.program.has_input_projection:
            bias = Matrix(args.get_array("bias", item.direction, "panels").start, 0)
            item.multiply(args.get_input_block(), rows, item.gather_input(first, rows), slots, bias, 0)
        with f.range(begin, end) as step:
            _emit_step(item, step, slots.offset(item.step_offsets[step] - first))

    for i in range(args.program.output_count):
        width = args.get_width(("output", i))
        item.clear_padding(item.get_sequence_view(f"output{i}", width, f.make_int(0)), width)


def _emit_step(item: WorkItem, step: Int, slots: Matrix) -> None:
    args, program = item.args, item.args.program
    position, rows = item.step_offsets[step], item.count_rows(step)
    # Unless values are saved for backward, each step overwrites the state in place.
    is_saving = args["save_for_backward"] > 0
    row, next_row = (is_saving.select(p, 0) for p in (position, position + rows))

    def get_view(value_id: ValueId) -> RowView:
        kind, i = value_id
        if kind == "slot":
            return RowView(slots.offset(0, args.hidden_size * i))
        if kind in ("state", "operand"):
            return RowView(item.get_saved(f"{kind}{i}").offset(row))
        if kind in ("activation", "statistic"):
            return item.get_extra_view(value_id, row)
        if kind == "next":
            return RowView(item.get_saved(f"state{i}").offset(next_row))
        return item.get_argument_view(value_id, position)

    # A zero initial state needs no matmul. A single step keeps it, so that a NaN weight reaches the output.
    is_state_zero = step.equals(0) & ~args.get_tensor("initial0").is_non_null & (item.step_count > 1)
    item.clear_reset_rows(step, "state", get_view)
    for level, (stage, saving_stage) in enumerate(zip(program.forward, args.stages, strict=True)):
        if stage == saving_stage:
            item.emit_stage(stage, rows, get_view)
        else:
            with item.f.if_then(is_saving):
                item.emit_stage(saving_stage, rows, get_view)
            with item.f.if_then(~is_saving):
                item.emit_stage(stage, rows, get_view)
        for matmul in (m for m in program.matmuls if m.level == level):
            with args.loop_over_heads(args.get_block(matmul)) as (block, slot_column, operand_column):
                out = get_view(("slot", matmul.slot)).matrix.offset(0, slot_column)
                bias = args.get_by_direction("bias_hh", item.direction).offset_or_null(block.first_row)
                addend = out if matmul.accumulates else None if matmul.is_projection else Matrix(bias, 0)
                operand = get_view(matmul.operand).matrix.offset(0, operand_column)
                if matmul.operand != ("state", 0) or matmul.is_projection:
                    item.multiply(block, rows, operand, out, addend, step)
                    continue
                with item.f.if_then(~is_state_zero):
                    item.multiply(block, rows, operand, out, addend, step)
                if not matmul.accumulates:
                    with item.f.if_then(is_state_zero):
                        gemm.copy(item.f, rows, block.rows, RowView(Matrix(bias, 0)), RowView(out))
    _store_final_states(item, next_row, item.count_rows(step + 1), rows)


def _store_final_states(item: WorkItem, row: Int, first: Int, end: Int) -> None:
    """Store the states of sequences `first` to `end`, which have no more steps."""
    with item.f.if_then(first < end):
        for k in range(len(item.args.program.spec.cell.states)):
            width = item.args.get_width(("state", k))
            state = RowView(item.get_saved(f"state{k}").offset(row + first))
            gemm.copy(item.f, end - first, width, state, item.get_state_view(f"final{k}", width, first))
