"""The blocks of a matrix product's operands, as the microkernel reads them: in place, or encoded."""

from collections.abc import Callable

from .builder import FunctionBuilder
from .microkernel import Matrix, StridedMatrix
from .operand_formats import OperandFormat
from .values import FloatPointer, Int, Mask

# The stack space for an encoded block of the left-hand matrix.
_ENCODED_BLOCK_WORDS = 32 * 1024
_CACHE_LINE_WORDS = 16
# The depth of a block in which the right-hand matrix is encoded too.
_UNPACKED_DEPTH_BLOCK = 384
# A transposed left-hand matrix reads a cache line for each value of the depth, and those must stay in L1.
_TRANSPOSED_DEPTH_BLOCK = 128


class _InPlaceBlocks:
    def __init__(self, f: FunctionBuilder, operands: OperandFormat, a: StridedMatrix) -> None:
        self.f, self.operands, self.a = f, operands, a

    def choose_sizes(self, depth: Int) -> tuple[Int, Int | int]:
        """Return the values and the rows in a block of the left-hand matrix."""
        limit, tile_rows = self.operands.depth_block, self.operands.tile_rows
        row_block = max(self.f.target.l2_floats // (4 * limit * tile_rows), 1) * tile_rows
        is_transposed = self.f.make_int(self.a.column_stride) > 1
        return depth.ceil_div(depth.ceil_div(is_transposed.select(_TRANSPOSED_DEPTH_BLOCK, limit))), row_block

    def load_left(self, row: Int, k: Int, rows: Int, depth: Int) -> StridedMatrix:
        return self.a.offset(row, k)

    def load_right(self, panel: Matrix, k: Int, width: Int, depth: Int) -> Matrix:
        return panel.offset(k // self.operands.values_per_word)


class _EncodedBlocks(_InPlaceBlocks):
    """The left-hand matrix is row-major, and the right-hand one is packed."""

    def __init__(self, f: FunctionBuilder, operands: OperandFormat, a: StridedMatrix) -> None:
        super().__init__(f, operands, a)
        self.buffer = f.allocate(FloatPointer, _ENCODED_BLOCK_WORDS + _CACHE_LINE_WORDS) + _CACHE_LINE_WORDS

    def _round_to_odd_lines(self, word_count: Int) -> Int:
        """Leaves room for a header. An odd line count spreads the rows over the cache's sets."""
        return (word_count.ceil_div(2 * _CACHE_LINE_WORDS) * 2 + 1) * _CACHE_LINE_WORDS

    def _split_depth(self, depth: Int, limit: int) -> Int:
        unit = self.operands.values_per_word * self.f.lanes
        return depth.ceil_div(depth.ceil_div(limit) * unit) * unit

    def choose_sizes(self, depth: Int) -> tuple[Int, Int | int]:
        operands = self.operands
        depth_block = self._split_depth(depth, operands.depth_block * operands.values_per_word)
        return depth_block, _ENCODED_BLOCK_WORDS // self._round_to_odd_lines(
            operands.count_words(depth_block)
        )

    def load_left(self, row: Int, k: Int, rows: Int, depth: Int) -> StridedMatrix:
        block = Matrix(self.buffer, self._round_to_odd_lines(self.operands.count_words(depth)))
        with self.f.range(0, rows) as i:
            self.operands.encode_row(self.f, self.a.offset(row + i, k).start, depth, block.get_pointer(i))
        return StridedMatrix(*block, self.f.make_int(1))


class _TrainingBlocks(_EncodedBlocks):
    """Also takes a weight gradient's operands: a transposed left-hand matrix, and an unpacked one."""

    def __init__(self, f: FunctionBuilder, operands: OperandFormat, a: StridedMatrix) -> None:
        super().__init__(f, operands, a)
        self._is_transposed, width = f.make_int(a.row_stride).equals(1), f.target.panel_width
        word_count = _UNPACKED_DEPTH_BLOCK // operands.values_per_word
        self._panel = Matrix(f.allocate(FloatPointer, word_count * width), f.make_int(width))

    def choose_sizes(self, depth: Int) -> tuple[Int, Int | int]:
        depth_block = self._split_depth(depth, _UNPACKED_DEPTH_BLOCK)
        lines = _ENCODED_BLOCK_WORDS // _CACHE_LINE_WORDS // self.operands.count_words(depth_block)
        transposed = depth_block, (lines - 1) // 2 * 2 * _CACHE_LINE_WORDS
        return tuple(map(self._is_transposed.select, transposed, super().choose_sizes(depth)))

    def load_left(self, row: Int, k: Int, rows: Int, depth: Int) -> StridedMatrix:
        f, out = self.f, Matrix(self.buffer, self._round_to_odd_lines(rows))
        row_stride = self._round_to_odd_lines(self.operands.count_words(depth))
        with f.if_then(self._is_transposed):
            self._encode_block(Matrix(self.a.offset(row, k).start, self.a.column_stride), depth, rows, out)
        with f.if_then(~self._is_transposed):
            super().load_left(row, k, rows, depth)
        strides = map(self._is_transposed.select, (1, out.row_stride), (row_stride, 1))
        return StridedMatrix(self.buffer, *strides)

    def load_right(self, panel: Matrix, k: Int, width: Int, depth: Int) -> Matrix:
        with self.f.if_then(self._is_transposed):
            self._encode_block(panel.offset(k), depth, width, self._panel)
        return Matrix(
            *map(self._is_transposed.select, self._panel, super().load_right(panel, k, width, depth))
        )

    def _encode_block(self, source: Matrix, depth: Int, width: Int, out: Matrix) -> None:
        with self.f.range(0, self.operands.count_words(depth)) as word:
            encode_columns(
                self.f, self.operands, source, word, (depth, width), lambda j: out.get_pointer(word, j)
            )


def create_blocks(f: FunctionBuilder, operands: OperandFormat, a: StridedMatrix) -> _InPlaceBlocks:
    classes = {"float32": _InPlaceBlocks, "int8": _EncodedBlocks, "bfloat16": _TrainingBlocks}
    return classes[operands.name](f, operands, a)


def encode_columns(
    f: FunctionBuilder,
    operands: OperandFormat,
    source: Matrix,
    word: Int,
    shape: tuple[Int, Int],
    get_output: Callable[[Int], FloatPointer],
) -> None:
    """Encode one word of each column of `source`, which has `shape`. Whole vectors are stored."""
    depth, width = shape
    indices = operands.get_value_indices(f, word, depth)
    rows = [source.get_pointer(index.clamp_max(depth - 1)) for index in indices]

    def encode_vector(column: Int, mask: Mask | None) -> None:
        first, *others = ((row + column).load(f.lanes, mask) for row in rows)
        others = [(index < depth).select(x, 0) for index, x in zip(indices[1:], others, strict=True)]
        get_output(column).store(operands.encode_values([first, *others]))

    f.for_each_vector(width, encode_vector)
