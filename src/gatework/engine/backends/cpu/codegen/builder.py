"""Functions, control flow and threads for generated code.

Python loops run during code generation, and so unroll; `with f.range(...)` emits a run-time loop.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, get_args, get_type_hints

from llvmlite import ir

from gatework._torch_compat import PARALLEL_FOR

from .target import FLOAT, INT32, INT64, POINTER, VOID, Target
from .values import FloatPointer, Int, IntPointer, Mask, V, Value, Vector, call_intrinsic

TEAM_LOOP = "gatework_team_loop"  # the symbol of `team.emit_team_loop`
_X86_FLUSH_BITS = 0x8040
_ARM_FLUSH_BITS = 1 << 24


def _get_field_types(value_type: Any) -> list[Any]:
    """Return the field types of a named tuple. `Int | int` counts as `Int`."""
    return [(get_args(hint) or [hint])[0] for hint in get_type_hints(value_type).values()]


def _flatten_types(types: Sequence[Any]) -> list[type[Value]]:
    return [leaf for t in types for leaf in ([t] if issubclass(t, Value) else _get_field_types(t))]


def _unflatten(types: Sequence[Any], leaves: Iterator[Value]) -> list[Any]:
    return [
        next(leaves) if issubclass(t, Value) else t(*_unflatten(_flatten_types([t]), leaves)) for t in types
    ]


def _flatten_values(args: Sequence[Any]) -> list[Any]:
    """None is a null pointer."""
    leaves = [leaf for arg in args for leaf in (arg if isinstance(arg, tuple) else [arg])]
    return [a.raw if isinstance(a, Value) else POINTER(None) if a is None else INT64(a) for a in leaves]


class WorkShard(NamedTuple):
    """One of `shard_count` equal shards of a parallel loop."""

    shard_index: Int
    shard_count: Int

    def get_range(self, total: Int, unit: int = 1) -> tuple[Int, Int]:
        """Return this shard's start and end within `total`, aligned to multiples of `unit`."""
        units = total.ceil_div(unit)
        end = units * (self.shard_index + 1) // self.shard_count * unit
        return units * self.shard_index // self.shard_count * unit, end.clamp_max(total)


class Variable(Generic[V]):
    """A mutable value, stored in a stack slot."""

    def __init__(self, initial: V) -> None:
        self._prototype = initial
        with initial.builder.goto_entry_block():
            self._slot = initial.builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> V:
        return self._prototype.wrap(self._prototype.builder.load(self._slot))

    @value.setter
    def value(self, new: V) -> None:
        self._prototype.builder.store(self._prototype.to_llvm(new), self._slot)


class FunctionBuilder:
    """Builds a void function whose arguments are integers, pointers and named tuples of them.

    Attributes:
        team: The slots of the thread team that the caller leads, or null. It is an implicit last argument,
            except of a function that `is_callback`, which Python or PyTorch calls.
    """

    def __init__(
        self, module: Any, target: Target, name: str, types: Sequence[Any], is_callback: bool
    ) -> None:
        types = types if is_callback else [*types, IntPointer]
        self.target, self.lanes, leaves = target, target.lanes, _flatten_types(types)
        signature = ir.FunctionType(VOID, [INT64 if leaf is Int else POINTER for leaf in leaves])
        self.raw = ir.Function(module, signature, module.get_unique_name(name))
        self.raw.attributes.add("nounwind")
        self.raw.attributes.add("noinline")
        self.builder = ir.IRBuilder(self.raw.append_basic_block())
        self.builder.target = target  # for the values, which know only their builder
        values = (leaf(self.builder, raw) for leaf, raw in zip(leaves, self.raw.args, strict=True))
        self.args = _unflatten(types, values)
        self.team: IntPointer = self.make_null(IntPointer) if is_callback else self.args.pop()
        # The entry block holds only stack allocations.
        body = self.raw.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def make_int(self, value: Int | int) -> Int:
        return value if isinstance(value, Int) else Int(self.builder, INT64(value))

    def make_accumulators(self, count: int) -> list[Variable[Vector]]:
        return [Variable(self.make_vector(0)) for _ in range(count)]

    def make_vector(self, value: float) -> Vector:
        return Vector(self.builder, ir.VectorType(FLOAT, self.lanes)([float(value)] * self.lanes))

    def make_null(self, value_type: type[V]) -> V:
        return value_type(self.builder, POINTER(None))

    def to_pointer(self, value_type: type[V], address: Int) -> V:
        return value_type(self.builder, self.builder.inttoptr(address.raw, POINTER))

    def unpack(self, array: IntPointer, *types: Any) -> list[Any]:
        """Read integers, pointers and named tuples of them from consecutive int64 values."""
        leaves = enumerate(_flatten_types(types))
        return _unflatten(types, (array[i] if t is Int else self.to_pointer(t, array[i]) for i, t in leaves))

    def allocate(self, value_type: type[IntPointer] | type[FloatPointer], count: int) -> Any:
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(value_type.element, count)
        slot.type = POINTER
        return value_type(self.builder, slot)

    def if_then(self, condition: Mask) -> Any:
        return self.builder.if_then(condition.raw)

    @contextmanager
    def while_loop(self, condition: Callable[[], Mask]) -> Iterator[None]:
        test, body, end = (self.raw.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextmanager
    def range(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        counter = Variable(self.make_int(start))
        with self.while_loop(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def for_each_vector(self, width: Int, body: Callable[[Int, Mask | None], None]) -> None:
        """Emit `body(column, mask)` for the full vectors of a row, then masked for the remainder."""
        vector_end = width - width % self.lanes
        with self.range(0, vector_end, self.lanes) as column:
            body(column, None)
        with self.if_then(vector_end < width):
            body(vector_end, (width - vector_end).to_lane_mask(self.lanes))

    def define(
        self, name: str, types: Sequence[Any], body: Callable[..., None], is_callback: bool = False
    ) -> Any:
        """Emit another function, with internal linkage."""
        function = define(self.raw.module, self.target, name, types, body, is_callback)
        function.linkage = "internal"
        return function

    def call_indexed(self, functions: Sequence[Any], index: Int, *args: Any) -> None:
        end = self.raw.append_basic_block()
        switch = self.builder.switch(index.raw, end)
        for case, function in enumerate(functions):
            block = self.raw.append_basic_block()
            switch.add_case(INT64(case), block)
            self.builder.position_at_end(block)
            self.call(function, *args)
            self.builder.branch(end)
        self.builder.position_at_end(end)

    def call(self, function: Any, *args: Any, team: IntPointer | None = None) -> None:
        """Call a function of this module, or by name one from a library. `team` replaces `self.team`."""
        values = _flatten_values([*args, self.team if team is None else team])
        if isinstance(function, str):
            call_intrinsic(self.builder, function, VOID, *values)
        else:
            self.builder.call(function, values)

    def parallel_for(self, count: Int, body: Callable[..., None], *args: Any) -> None:
        """Run `body(f, shard, *args)` for each of `count` shards, on the team or else on PyTorch's threads.

        Shards never synchronize, so the result does not depend on the actual thread count.
        """
        types = [type(arg) for arg in args]
        function = self.define(body.__name__, [WorkShard, *types], body)

        def run_shards(f: FunctionBuilder, begin: Int, end: Int, context: IntPointer) -> None:
            loaded = f.unpack(context, Int, *types)
            with f.flush_denormals(), f.range(begin, end) as index:
                f.call(function, index, *loaded)

        with self.if_then(count <= 1):
            self.call(function, 0, 1, *args)
        with self.if_then(count > 1):
            context = self.allocate(IntPointer, 1 + len(_flatten_types(types)))
            for index, raw in enumerate(_flatten_values([count, *args])):
                self.builder.store(raw, (context + index).raw)
            worker = self.define("worker", [Int, Int, IntPointer], run_shards, is_callback=True)
            entry = Value(self.builder, worker.bitcast(POINTER))
            with self.if_then(self.team.is_non_null):
                self.call(TEAM_LOOP, count, entry, context)
            # A thread that starts here would inherit the flag, and keep it in PyTorch's operators.
            with self.if_then(~self.team.is_non_null), self.flush_denormals(False):
                values = _flatten_values([0, count, 1, entry, context])
                call_intrinsic(self.builder, PARALLEL_FOR, VOID, *values)

    @contextmanager
    def flush_denormals(self, flush: bool = True) -> Iterator[None]:
        """Vanishing gradients are denormal, and slow. The thread's previous setting is restored."""
        builder = self.builder

        def update_bits(flags: Any, bits: int) -> Any:
            return builder.or_(flags, flags.type(bits)) if flush else builder.and_(flags, flags.type(~bits))

        if self.target.triple.startswith("x86_64"):
            slot = self.allocate(IntPointer, 1).raw
            call_intrinsic(builder, "llvm.x86.sse.stmxcsr", VOID, slot)
            previous = builder.load(slot, typ=INT32)
            builder.store(update_bits(previous, _X86_FLUSH_BITS), slot)
            call_intrinsic(builder, "llvm.x86.sse.ldmxcsr", VOID, slot)
            yield
            builder.store(previous, slot)
            call_intrinsic(builder, "llvm.x86.sse.ldmxcsr", VOID, slot)
        elif self.target.triple.startswith(("aarch64", "arm64")):
            previous = call_intrinsic(builder, "llvm.aarch64.get.fpcr", INT64)
            call_intrinsic(builder, "llvm.aarch64.set.fpcr", VOID, update_bits(previous, _ARM_FLUSH_BITS))
            yield
            call_intrinsic(builder, "llvm.aarch64.set.fpcr", VOID, previous)
        else:
            yield


def define(
    module: Any,
    target: Target,
    name: str,
    types: Sequence[Any],
    body: Callable[..., None],
    is_callback: bool = False,
) -> Any:
    function = FunctionBuilder(module, target, name, types, is_callback)
    body(function, *function.args)
    function.builder.ret_void()
    return function.raw


def get_argument_types(body: Callable[..., None]) -> list[Any]:
    """Return the annotations of `body`'s positional arguments, after the builder."""
    parameters = list(inspect.signature(body, eval_str=True).parameters.values())[1:]
    return [p.annotation for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
