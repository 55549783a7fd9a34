"""Matrix products and copies, compiled once and called by every kernel.

`multiply` is fastest on a right-hand matrix that `pack` has split into panels one tile wide.
`multiply_transposed` needs no packing, and is used when there are too few rows to amortize it.
Each operand format has its own library; a kernel calls that of its target's `matmul_dtype`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ..memory_plan import GRAIN_SIZE, TRANSPOSED_ROWS
from . import jit
from .builder import TEAM_LOOP, FunctionBuilder, Variable, WorkShard, define, get_argument_types
from .microkernel import Matrix, StridedMatrix, TileColumn, emit_tile_column
from .operand_blocks import create_blocks, encode_columns
from .operand_formats import ENCODED_DEPTHS, OperandFormat, ValueLoader, select_format
from .team import emit_team_loop
from .transpose import add_pairs, emit_transpose, get_lane_rows, transpose_vectors
from .values import FloatPointer, Int, IntPointer, Mask, Vector

# With fewer rows, encoding an unpacked right-hand matrix costs more than it saves.
_MIN_ENCODED_ROWS = 64


class PanelMatrix(NamedTuple):
    """A right-hand matrix, whose panels start `stride` floats apart."""

    start: FloatPointer
    row_stride: Int
    stride: Int

    @staticmethod
    def create(
        f: FunctionBuilder, source: Matrix | FloatPointer, depth: Int, operands: OperandFormat
    ) -> "PanelMatrix":
        """View an unpacked matrix, or the address of a packed one, as panels."""
        width = f.make_int(f.target.panel_width)
        if isinstance(source, Matrix):
            return PanelMatrix(source.start, f.make_int(source.row_stride), width)
        header_size = width * operands.header_size
        return PanelMatrix(source + header_size, width, operands.count_words(depth) * width + header_size)

    def offset_columns(self, f: FunctionBuilder, column: Int) -> Matrix:
        """Return the rest of the panel that holds this column."""
        panel = f.target.panel_width
        return Matrix(self.start + (column // panel * self.stride + column % panel), self.row_stride)


class RowView(NamedTuple):
    """The rows of a matrix; with `rows`, row r is `matrix[rows[r]]`."""

    matrix: Matrix
    rows: IntPointer | None = None


class GemmSize(NamedTuple):
    """A (rows, depth) matrix times a (depth, columns) one, on at most `threads` threads.

    With `reverse` set to 1, the blocks of the second matrix are traversed in reverse order.
    """

    rows: Int
    columns: Int
    depth: Int
    threads: Int
    reverse: Int | int = 0


def load_library(matmul_dtype: str = "float32") -> None:
    jit.compile_library("matrix products", emit_library)
    if matmul_dtype != "float32":
        jit.compile_library(f"{matmul_dtype} matrix products", partial(emit_encoded_library, matmul_dtype))


def emit_library(module: Any, target: Any) -> None:
    define(module, target, TEAM_LOOP, get_argument_types(emit_team_loop), emit_team_loop)
    shards = [_multiply_shard, _multiply_transposed_shard, _pack_shard, _pack_transposed_shard]
    _define_parallel_functions(module, target, shards)
    define(module, target, "gatework_copy", [Int, Int, Matrix, IntPointer, Matrix, IntPointer], _copy)
    define(module, target, "gatework_transpose", get_argument_types(emit_transpose), emit_transpose)


def emit_encoded_library(matmul_dtype: str, module: Any, target: Any) -> None:
    """int8 has only the functions of the forward pass."""
    target, shards = target._replace(matmul_dtype=matmul_dtype), [_multiply_shard, _pack_transposed_shard]
    _define_parallel_functions(module, target, shards if matmul_dtype == "int8" else [*shards, _pack_shard])


def _define_parallel_functions(module: Any, target: Any, shards: list[Any]) -> None:
    for shard in shards:
        name, types = _get_symbol(shard, select_format(target)), get_argument_types(shard)[1:]
        define(module, target, name, types, partial(_emit_parallel_call, shard))


def _get_symbol(shard: Any, operands: OperandFormat) -> str:
    return f"gatework{shard.__name__.removesuffix('shard')}{operands.name}"


def _branch_on_format(
    f: FunctionBuilder, depth: Int, is_allowed: Mask | None = None
) -> Iterator[OperandFormat]:
    """Yield each format inside the run-time branch that uses it."""
    operands = select_format(f.target)
    if operands.name == "float32":
        yield operands
        return
    is_encoded = (depth >= ENCODED_DEPTHS.start) & (depth < ENCODED_DEPTHS.stop)
    is_encoded = is_encoded if is_allowed is None else is_encoded & is_allowed
    with f.if_then(is_encoded):
        yield operands
    with f.if_then(~is_encoded):
        yield OperandFormat(f.target)


def multiply(f: FunctionBuilder, size: GemmSize, a: Any, b: Any, out: Matrix, addend: Matrix | None) -> None:
    """out = a @ b + addend. `b` is the address of packed panels, or a matrix; then `a` may be strided."""
    formats: Iterable[OperandFormat] = [OperandFormat(f.target)]
    if not isinstance(b, Matrix):
        formats = _branch_on_format(f, size.depth)
    elif isinstance(a, StridedMatrix) and f.target.matmul_dtype == "bfloat16":
        is_transposed = f.make_int(a.row_stride).equals(1)
        formats = _branch_on_format(f, size.depth, is_transposed & (size.rows >= _MIN_ENCODED_ROWS))
    a = StridedMatrix(a.start, a.row_stride, 1) if isinstance(a, Matrix) else a
    for operands in formats:
        panels = PanelMatrix.create(f, b, size.depth, operands)
        f.call(_get_symbol(_multiply_shard, operands), size, a, panels, out, addend or (None, 0))


def multiply_transposed(
    f: FunctionBuilder, size: GemmSize, a: Matrix, b: Matrix, out: Matrix, addend: Matrix | None
) -> None:
    """out = a @ b.T + addend."""
    f.call(
        _get_symbol(_multiply_transposed_shard, OperandFormat(f.target)), size, a, b, out, addend or (None, 0)
    )


def multiply_left_transposed(
    f: FunctionBuilder,
    size: GemmSize,
    a: Matrix,
    b: FloatPointer,
    out: Matrix,
    addend: Matrix,
    buffer: Matrix,
) -> None:
    """out = a.T @ b + addend, for packed panels `b`. `buffer` has TRANSPOSED_ROWS rows for each thread."""

    def multiply_blocks(f: FunctionBuilder, shard: WorkShard, size: GemmSize, *operands: Any) -> None:
        a, b, out, addend, buffer = operands
        block = buffer.offset(shard.shard_index * TRANSPOSED_ROWS)
        first, end = shard.get_range(size.rows, f.lanes)
        with f.range(first, end, TRANSPOSED_ROWS) as row:
            rows = (end - row).clamp_max(TRANSPOSED_ROWS)
            f.call("gatework_transpose", size.depth, rows, a.offset(0, row), block)
            sums = addend._replace(start=addend.start.offset_or_null(row * addend.row_stride))
            multiply(f, size._replace(rows=rows, threads=f.make_int(1)), block, b, out.offset(row), sums)

    threads = limit_threads(size.threads, size.rows * size.columns.ceil_div(f.lanes) * size.depth)
    f.parallel_for(threads, multiply_blocks, size, a, b, out, addend, buffer)


def sum_rows(f: FunctionBuilder, threads: Int, shape: tuple, a: Matrix, out: Any, addend: Any) -> None:
    """out = a.sum(0) + addend, for `a` of `shape`. `out` and `addend` are pointers."""
    ones, size = f.allocate(FloatPointer, f.lanes), GemmSize(f.make_int(1), shape[1], shape[0], threads)
    ones.store(f.make_vector(1))
    multiply(f, size, StridedMatrix(ones, 0, 0), a, Matrix(out, 0), Matrix(addend, 0))


def pack(f: FunctionBuilder, size: GemmSize, b: Matrix, out: FloatPointer, transpose: bool) -> None:
    """Pack the right-hand matrix `b`, or its transpose, into panels."""
    shard = _pack_transposed_shard if transpose else _pack_shard
    for operands in _branch_on_format(f, size.depth):
        f.call(_get_symbol(shard, operands), size, b, out)


def copy(f: FunctionBuilder, rows: Int | int, columns: Int, source: RowView | None, out: RowView) -> None:
    """A `source` that is None or null is zero."""
    matrix, indices = source or ((None, 0), None)
    f.call("gatework_copy", rows, columns, matrix, indices, *out)


def limit_threads(threads: Int, vector_operations: Int) -> Int:
    return threads.clamp_max(vector_operations // GRAIN_SIZE)


def _emit_parallel_call(shard: Any, f: FunctionBuilder, size: GemmSize, *args: Any) -> None:
    # Packing costs as much as 10 rows. Up to 6 rows, the cost is that of loading the right-hand matrix.
    rows = 10 if shard in (_pack_shard, _pack_transposed_shard) else size.rows.clamp_min(6)
    work = rows * size.columns.ceil_div(f.lanes) * select_format(f.target).count_words(size.depth)
    f.parallel_for(limit_threads(size.threads, work), shard, size, *args)


@contextmanager
def _loop_over_blocks(f: FunctionBuilder, size: GemmSize, first: Int, end: Int) -> Iterator[tuple[Int, Mask]]:
    """Loop over a range in the order of `size.reverse`. Yields the index, and whether it is the first."""
    with f.range(first, end) as counter:
        is_forward = f.make_int(size.reverse).equals(0)
        yield is_forward.select(counter, first + end - 1 - counter), counter.equals(first)


def _multiply_shard(
    f: FunctionBuilder,
    shard: WorkShard,
    size: GemmSize,
    a: StridedMatrix,
    b: PanelMatrix,
    out: Matrix,
    addend: Matrix,
) -> None:
    target, operands, types = f.target, select_format(f.target), get_argument_types(emit_tile_column)
    microkernels = [
        f.define("microkernel", types, partial(emit_tile_column, height=h, vectors=v, is_partial=r))
        for v in range(1, target.tile_vectors + 1)
        for r in (False, True)
        for h in range(1, operands.tile_rows + 1)
    ]
    top, bottom, left, right = (Variable(f.make_int(edge)) for edge in (0, size.rows, 0, size.columns))
    # Splitting the longer side minimizes each thread's memory traffic.
    with f.if_then((shard.shard_count > 1) & (size.rows > size.columns)):
        top.value, bottom.value = shard.get_range(size.rows, operands.tile_rows)
    with f.if_then((shard.shard_count > 1) & (size.rows <= size.columns)):
        left.value, right.value = shard.get_range(size.columns, f.lanes)

    # A block of `a` stays in L2 while the panels are streamed. Zero depth still writes `addend`.
    nonzero_depth, blocks = size.depth.clamp_min(1), create_blocks(f, operands, a)
    depth_block, row_block = blocks.choose_sizes(nonzero_depth)
    first_panel, end_panel = left.value // target.panel_width, right.value.ceil_div(target.panel_width)
    panel_step = f.make_int(size.reverse).equals(0).select(b.stride, 0 - b.stride)
    # Prefetching the next panel pays only for a packed matrix that does not fit in L2.
    is_large = operands.count_words(size.depth) * (right.value - left.value) > target.l2_floats
    is_prefetched = is_large & b.row_stride.equals(target.panel_width)
    with (
        f.range(top.value, bottom.value, row_block) as row,
        _loop_over_blocks(f, size, f.make_int(0), nonzero_depth.ceil_div(depth_block)) as (block, is_first),
    ):
        k = block * depth_block
        rows, depth = (bottom.value - row).clamp_max(row_block), (size.depth - k).clamp_max(depth_block)
        left_block = blocks.load_left(row, k, rows, depth)
        # Tiles of two heights cover the rows exactly, without a short remainder tile.
        tiles = rows.ceil_div(operands.tile_rows)
        height = rows // tiles
        tall_count = rows - height * tiles
        sums = Matrix(*map(is_first.select, addend, out))
        panels = _loop_over_blocks(f, size, first_panel, end_panel)
        with f.if_then(left.value < right.value), panels as (index, _):
            column = (index * target.panel_width).clamp_min(left.value)
            width = ((index + 1) * target.panel_width).clamp_max(right.value) - column
            variant = (width - 1) // f.lanes * 2 + (width % f.lanes > 0).select(1, 0)
            panel = blocks.load_right(b.offset_columns(f, column), k, width, depth)
            with f.range(0, 2) as is_short:
                count = is_short.equals(0).select(tall_count, tiles - tall_count)
                offset = is_short * tall_count * (height + 1)
                with f.if_then(count > 0):
                    word_count, first = operands.count_words(depth), row + offset
                    next_panel = is_prefetched.select(panel.start + panel_step, None)
                    batch = TileColumn(count, is_short * tall_count, width, word_count, next_panel)
                    start = sums.start.offset_or_null(first * sums.row_stride + column)
                    results = out.offset(first, column), Matrix(start, sums[1])
                    kernel_index = variant * operands.tile_rows + height - is_short
                    f.call_indexed(
                        microkernels, kernel_index, batch, left_block.offset(offset, 0), panel, *results
                    )


def _multiply_transposed_shard(
    f: FunctionBuilder, shard: WorkShard, size: GemmSize, a: Matrix, b: Matrix, out: Matrix, addend: Matrix
) -> None:
    with _loop_over_blocks(f, size, *shard.get_range(size.columns.ceil_div(f.lanes))) as (block, _):
        column = block * f.lanes
        weights = get_lane_rows(f, b, column, size.columns)
        column_mask = (size.columns - column).to_lane_mask(f.lanes)

        def multiply_rows(first: Int, count: int) -> None:
            """The weights are in `count` groups, so the accumulators always fill `lanes` registers."""
            rows, group_size = [a.get_pointer(first + i) for i in range(count)], f.lanes // count
            groups = [weights[start : start + group_size] for start in range(0, f.lanes, group_size)]
            partial_sums = [_compute_partial_sums(f, rows, group, size.depth) for group in groups]
            for i, sums in enumerate(zip(*partial_sums, strict=True)):
                result = Variable(add_pairs(sums, group_size.bit_length() - 1))
                with f.if_then(addend.start.is_non_null):
                    result.value += addend.get_pointer(first + i, column).load(f.lanes, column_mask)
                out.get_pointer(first + i, column).store(result.value, column_mask)

        # One row needs a load for each multiply-add. Two rows share the loads of the weights.
        with f.range(0, size.rows - 1, 2) as row:
            multiply_rows(row, 2)
        with f.if_then(size.rows % 2 > 0):
            multiply_rows(size.rows - 1, 1)


def _compute_partial_sums(
    f: FunctionBuilder, rows: list[FloatPointer], weights: list[FloatPointer], depth: Int
) -> list[Vector]:
    """Return each row's dot products with `weights`, reduced to one vector by `add_pairs`."""
    sums = [f.make_accumulators(len(weights)) for _ in rows]

    def accumulate(k: Int, mask: Mask | None) -> None:
        values = [(row + k).load(f.lanes, mask) for row in rows]
        for j, weight in enumerate(weights):
            factor = (weight + k).load(f.lanes, mask)
            for totals, value in zip(sums, values, strict=True):
                totals[j].value = value.fma(factor, totals[j].value)

    f.for_each_vector(depth, accumulate)
    return [add_pairs([total.value for total in totals], 0) for totals in sums]


def _pack_shard(f: FunctionBuilder, shard: WorkShard, size: GemmSize, b: Matrix, out: FloatPointer) -> None:
    operands = select_format(f.target)
    panels = PanelMatrix.create(f, out, size.depth, operands)
    with f.range(*shard.get_range(operands.count_words(size.depth))) as word:

        def get_output(column: Int) -> FloatPointer:
            return panels.offset_columns(f, column).get_pointer(word)

        encode_columns(f, operands, b, word, (size.depth, size.columns), get_output)


def _pack_transposed_shard(
    f: FunctionBuilder, shard: WorkShard, size: GemmSize, b: Matrix, out: FloatPointer
) -> None:
    operands = select_format(f.target)
    last_word = operands.count_words(size.depth) - 1
    with f.range(*shard.get_range(size.columns, f.lanes), f.lanes) as column:
        sources = get_lane_rows(f, b, column, size.columns)
        panel = PanelMatrix.create(f, out, size.depth, operands).offset_columns(f, column)
        header = panel.offset(-operands.header_size)
        with f.range(0, f.lanes) as lane:
            source = b.get_pointer((column + lane).clamp_max(size.columns - 1))
            for index, value in enumerate(operands.compute_weight_header(f, source, size.depth)):
                header.get_pointer(index, lane).store_first_lane(value)

        def transpose_block(word: Int, load: ValueLoader, mask: Mask | None) -> None:
            block = [operands.encode_values(load(row), header.start + i) for i, row in enumerate(sources)]
            block = transpose_vectors(block)
            # Out-of-range rows are clamped to the last row, whose correct value is stored last.
            for offset in reversed(range(f.lanes)):
                row = word + offset if mask is None else (word + offset).clamp_max(last_word)
                panel.get_pointer(row).store(block[offset])

        operands.for_each_word_vector(f, size.depth, transpose_block)


def _copy(f: FunctionBuilder, rows: Int, columns: Int, *views: Any) -> None:
    source, source_rows, out, out_rows = views

    def get_row_pointer(matrix: Matrix, indices: IntPointer, row: Int) -> FloatPointer:
        index = Variable(row)
        with f.if_then(indices.is_non_null):
            index.value = indices[row]
        return matrix.get_pointer(index.value)

    with f.range(0, rows) as row:
        dst = get_row_pointer(out, out_rows, row)
        with f.if_then(source.start.is_non_null):
            src = get_row_pointer(source, source_rows, row)
            f.for_each_vector(columns, lambda j, mask: (dst + j).store((src + j).load(f.lanes, mask), mask))
        with f.if_then(~source.start.is_non_null):
            f.for_each_vector(columns, lambda j, mask: (dst + j).store(f.make_vector(0), mask))
