"""A fused stage: for each row, one vector loop for each pass of its schedule."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gatework.engine.ir.graph import Graph
from gatework.engine.ir.program import Stage, ValueId
from gatework.engine.ir.schedule import RowPass, schedule_stage

from . import gemm
from .builder import FunctionBuilder, WorkShard
from .elementwise import OPERATIONS
from .gemm import RowView
from .kernel_args import KernelArguments
from .microkernel import Matrix
from .target import FLOAT
from .values import FloatPointer, Int, Mask, Vector, concatenate, splat

_ROW_CACHE = ("row_cache", 0)
# These have one row for each thread, in place of one for each sequence. "d_vector" is accumulated.
_PER_THREAD_KINDS = ("d_vector", "row_cache")
# The rows of these are padded to whole vectors, so their stores need no mask.
_PADDED_KINDS = ("next", "operand", "activation", "d_state", "d_operand")
# The backward pass prefetches the preceding step of these: hardware prefetch misses so many short streams.
_SAVED_KINDS = ("slot", "activation", "state")
# An activation is a long dependency chain. In a vector of this many registers, the chains overlap.
_INTERLEAVED_REGISTERS = 2


def emit_fused_stage(
    args: KernelArguments,
    results: Stage,
    get_view: Callable[[ValueId], RowView],
    rows: Int,
    thread_count: Int,
    row_cache: Matrix | None,
) -> None:
    """Compute and store `results`, which all have the same width."""
    graph, width = args.graph, args.get_width(next(iter(results)))
    views = {name: get_view(name) for name in [*graph.find_leaves(results.values()), *results]}
    schedule = schedule_stage(graph, results)
    if row_cache is not None:
        views[_ROW_CACHE] = RowView(row_cache)

    def emit_shard(f: FunctionBuilder, shard: WorkShard, rows: Int, width: Int, *fields: Any) -> None:
        with f.range(*shard.get_range(rows)) as row:
            remaining, pointers, prefetches = iter(fields), {}, []
            for name, view in views.items():
                matrix, index = next(remaining), row if view.rows is None else next(remaining)[row]
                pointers[name] = matrix.get_pointer(
                    shard.shard_index if name[0] in _PER_THREAD_KINDS else index
                )
                if args.backward and name[0] in _SAVED_KINDS:
                    prefetches.append(matrix.get_pointer(row - rows))
            emitter = _RowEmitter(f, graph, schedule.cached, pointers, width)
            for i, row_pass in enumerate(schedule.passes):
                emitter.emit_pass(row_pass, prefetches[i :: len(schedule.passes)])

    work = rows * width.ceil_div(args.f.lanes) * (5 * len(graph.find_ancestors(results.values())))
    view_fields = [part for view in views.values() for part in view if part is not None]
    shard_count = gemm.limit_threads(thread_count, work).clamp_max(rows)
    args.f.parallel_for(shard_count, emit_shard, rows, width, *view_fields)


@dataclass
class _RowEmitter:
    f: FunctionBuilder
    graph: Graph
    cached: list[int]
    pointers: dict[ValueId, FloatPointer]
    width: Int
    scalars: dict[int, Vector] = field(default_factory=dict)

    def emit_pass(self, row_pass: RowPass, prefetches: list[FloatPointer]) -> None:
        f = self.f
        operations = OPERATIONS | {"constant": f.make_vector, "hidden_size": self._broadcast_width}
        operations["leaf"] = lambda name: self.pointers[name].broadcast(f.lanes)
        for index in row_pass.scalars:
            self.scalars[index] = self.graph.evaluate_node(index, self.scalars, operations)
        for name, index in row_pass.results.items():
            if name[0] == "statistic":
                self.pointers[name].store_first_lane(self.scalars[index])
        totals = dict(zip(row_pass.sums, f.make_accumulators(len(row_pass.sums)), strict=True))
        register_count = 1 if self.cached or totals else _INTERLEAVED_REGISTERS
        end = self.width - self.width % (register_count * f.lanes)

        def emit_columns(column: Int, masks: list[Mask | None]) -> None:
            for pointer in prefetches:
                (pointer + column).prefetch(2)
            self._emit_vector(row_pass, totals, column, masks)

        # The remainder is first: a masked load stalls if it spans the next slot's recently stored columns.
        for full_count in range(register_count):
            remainder = self.width - end - full_count * f.lanes
            with f.if_then((remainder > 0) & (remainder <= f.lanes)):
                emit_columns(end, [*[None] * full_count, remainder.to_lane_mask(f.lanes)])
        with f.range(0, end, register_count * f.lanes) as column:
            emit_columns(column, [None] * register_count)
        self.scalars |= {index: total.value.reduce_lanes(operator.add) for index, total in totals.items()}

    def _emit_vector(self, row_pass: RowPass, totals: dict[int, Any], column: Int, masks: list) -> None:
        """Emit a vector of one register for each of `masks`."""
        f, lanes = self.f, len(masks) * self.f.lanes

        def load(name: ValueId) -> Vector:
            start = self.pointers[name] + column
            return concatenate([(start + i * f.lanes).load(f.lanes, mask) for i, mask in enumerate(masks)])

        def store(name: ValueId, value: Vector) -> None:
            for i, register in enumerate(value.split(len(masks))):
                mask = None if name[0] in _PADDED_KINDS else masks[i]
                (self.pointers[name] + (column + i * f.lanes)).store(register, mask)

        values = {index: concatenate([scalar] * len(masks)) for index, scalar in self.scalars.items()}
        values |= {index: self._get_cache_pointer(index, column).load(lanes) for index in row_pass.loaded}
        operations = OPERATIONS | {"leaf": load}
        for index in row_pass.computed:
            values[index] = self.graph.evaluate_node(index, values, operations)
            if index in self.cached:
                self._get_cache_pointer(index, column).store(values[index])
        for index, total in totals.items():
            term = values[self.graph.nodes[index].args[0]]
            total.value += term if masks[0] is None else masks[0].select(term, 0)
        for name, index in row_pass.results.items():
            if name[0] != "statistic":
                store(name, values[index] + load(name) if name[0] == "d_vector" else values[index])

    def _get_cache_pointer(self, index: int, column: Int) -> FloatPointer:
        """The cached values are interleaved in whole vectors, so they share one pointer and need no mask."""
        return self.pointers[_ROW_CACHE] + (
            column * len(self.cached) + self.cached.index(index) * self.f.lanes
        )

    def _broadcast_width(self) -> Vector:
        builder = self.f.builder
        return Vector(builder, splat(builder, builder.sitofp(self.width.raw, FLOAT), self.f.lanes))
