"""The GEMM microkernel: the register-tiled innermost loop of every packed matrix product."""

from functools import reduce
from typing import NamedTuple

from .builder import FunctionBuilder, Variable
from .operand_formats import select_format
from .values import FloatPointer, Int, Vector

# Independent accumulators needed to hide the latency of a fused multiply-add.
_MIN_ACCUMULATORS = 8
_CACHE_LINE_FLOATS = 16  # for prefetching only


class Matrix(NamedTuple):
    """A row-major matrix. `row_stride` is in floats; 0 broadcasts one row."""

    start: FloatPointer
    row_stride: Int | int

    def offset(self, row: Int | int, column: Int | int = 0) -> "Matrix":
        return Matrix(self.get_pointer(row, column), self.row_stride)

    def get_pointer(self, row: Int | int, column: Int | int = 0) -> FloatPointer:
        return self.start + (self.row_stride * row + column)

    def transpose(self) -> "StridedMatrix":
        return StridedMatrix(self.start, 1, self.row_stride)


class StridedMatrix(NamedTuple):
    """A matrix that is read one element at a time, and so may be transposed."""

    start: FloatPointer
    row_stride: Int | int
    column_stride: Int | int

    def offset(self, row: Int | int, column: Int | int) -> "StridedMatrix":
        return self._replace(start=self.start + (row * self.row_stride + column * self.column_stride))


class TileColumn(NamedTuple):
    """Vertically adjacent tiles of equal height."""

    tile_count: Int
    first_index: Int
    width: Int
    depth: Int
    next_panel: FloatPointer


def emit_tile_column(
    f: FunctionBuilder,
    tiles: TileColumn,
    a: StridedMatrix,
    b: Matrix,
    out: Matrix,
    addend: Matrix,
    *,
    height: int,
    vectors: int,
    is_partial: bool,
) -> None:
    """out = a @ b + addend, in tiles of `height` by `vectors`. `is_partial` masks the last vector.

    `a` and `b` hold encoded words, and `tiles.depth` counts words.
    """
    lanes, operands = f.lanes, select_format(f.target)
    masks = [None] * (vectors - 1) + [(tiles.width % lanes).to_lane_mask(lanes) if is_partial else None]
    positions = [(i, j) for i in range(height) for j in range(vectors)]
    max_chains = min(operands.tile_rows * f.target.tile_vectors // len(positions), 4)
    # A tall tile of one vector is limited by its loads, not by latency.
    chains = 1 if height > 5 else min(-(-_MIN_ACCUMULATORS // len(positions)), max_chains)
    # A prefetch takes a load slot, which a small tile cannot spare.
    can_prefetch = height + vectors + 2 < len(positions)
    prefetch_size = min(_CACHE_LINE_FLOATS, f.target.panel_width)

    with f.range(0, tiles.tile_count) as tile:
        top = tile * height
        sums = [dict(zip(positions, f.make_accumulators(len(positions)), strict=True)) for _ in range(chains)]
        for i, j in positions:
            if j * lanes % _CACHE_LINE_FLOATS == 0:
                out.get_pointer(top + i, j * lanes).prefetch(1)
        rows = [a.offset(top + i, 0).start.freeze() for i in range(height)]

        def accumulate(k: Int, chain: dict[tuple[int, int], Variable[Vector]]) -> None:
            weights = [b.get_pointer(k, j * lanes).load(lanes, masks[j]) for j in range(vectors)]
            for i in range(height):
                value = (rows[i] + k * a.column_stride).broadcast(lanes)
                for j in range(vectors):
                    chain[i, j].value = operands.accumulate(chain[i, j].value, weights[j], value)

        start = f.make_int(0)
        if can_prefetch:
            # The first few tiles on a panel each prefetch a part of the next panel.
            index = tiles.first_index + tile
            is_prefetching = tiles.next_panel.is_non_null & (index < f.target.panel_width // prefetch_size)
            start = is_prefetching.select(tiles.depth, 0)
            with f.range(0, start) as k:
                (tiles.next_panel + (index * tiles.depth + k) * prefetch_size).prefetch(2)
                accumulate(k, sums[0])
        unrolled_depth = tiles.depth - tiles.depth % chains
        with f.range(start, unrolled_depth, chains) as k:
            for offset, chain in enumerate(sums):
                accumulate(k + offset, chain)
        totals, *others = sums
        if others:
            with f.range(unrolled_depth, tiles.depth) as k:
                accumulate(k, totals)
            for i, j in positions:
                totals[i, j].value = reduce(operands.add_totals, (chain[i, j].value for chain in sums))
        for i, j in positions:
            headers = [b.get_pointer(k, j * lanes).load(lanes) for k in range(-operands.header_size, 0)]
            totals[i, j].value = operands.decode_total(
                totals[i, j].value, a.offset(top + i, 0).start, headers
            )
        # Added last, which reduces the rounding error of a sum that spans several calls.
        with f.if_then(addend.start.is_non_null):
            for i, j in positions:
                totals[i, j].value += addend.get_pointer(top + i, j * lanes).load(lanes, masks[j])
        for i, j in positions:
            out.get_pointer(top + i, j * lanes).store(totals[i, j].value, masks[j])
