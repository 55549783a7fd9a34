"""Transposes of vectors in registers, and of matrices."""

from collections.abc import Sequence

from .builder import FunctionBuilder
from .microkernel import Matrix
from .values import FloatPointer, Int, Mask, Vector


def _deinterleave(vectors: Sequence[Vector], round_index: int) -> tuple[list[Vector], list[Vector]]:
    """Return the even and the odd parts of each pair, for one of the log2(lanes) rounds of a transpose.

    Two rounds move floats within 128-bit blocks, and the rest move whole blocks: one instruction each.
    """
    lanes, pairs = vectors[0].lanes, list(zip(vectors[::2], vectors[1::2], strict=True))
    if round_index < 2:
        indices, step = [block + i for block in range(0, lanes, 4) for i in (0, 2, lanes, lanes + 2)], 1
    else:
        indices, step = [block + i for block in range(0, 2 * lanes, 8) for i in range(4)], 4
    even, odd = ([x.shuffle(y, [i + first for i in indices]) for x, y in pairs] for first in (0, step))
    return even, odd


def transpose_vectors(vectors: list[Vector]) -> list[Vector]:
    for index in range(len(vectors).bit_length() - 1):
        even, odd = _deinterleave(vectors, index)
        vectors = even + odd
    return vectors


def add_pairs(vectors: Sequence[Vector], round_index: int) -> Vector:
    """After log2(lanes) rounds in total, lane i is the sum of the lanes of vector i."""
    if len(vectors) == 1:
        return vectors[0]
    pairs = zip(*_deinterleave(vectors, round_index), strict=True)
    return add_pairs([even + odd for even, odd in pairs], round_index + 1)


def get_lane_rows(f: FunctionBuilder, matrix: Matrix, first: Int, end: Int) -> list[FloatPointer]:
    """Row indices are clamped to `end - 1`."""
    return [matrix.get_pointer((first + lane).clamp_max(end - 1)) for lane in range(f.lanes)]


def emit_transpose(f: FunctionBuilder, rows: Int, columns: Int, source: Matrix, out: Matrix) -> None:
    """Both dimensions of `out` must have room for whole vectors."""
    with f.range(0, rows, f.lanes) as row:
        sources = get_lane_rows(f, source, row, rows)

        def transpose_block(column: Int, mask: Mask | None) -> None:
            vectors = [(start + column).load(f.lanes, mask) for start in sources]
            for offset, vector in enumerate(transpose_vectors(vectors)):
                out.get_pointer(column + offset, row).store(vector)

        f.for_each_vector(columns, transpose_block)
