"""Integers, pointers and vectors whose operators emit LLVM instructions instead of computing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from llvmlite import ir

from .target import FLOAT, INT32, INT64, POINTER, VOID


def call_intrinsic(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call a function by name, declaring it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(INT32, lanes), None))


class Value:
    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    def __bool__(self) -> bool:
        raise TypeError("This value exists only at run time: branch with `if_then` or `select`.")

    def to_llvm(self, other: Any) -> Any:
        """Return the LLVM value of `other`, which may be a Python constant."""
        return other.raw if isinstance(other, Value) else ir.Constant(self.raw.type, other)

    def wrap(self, raw: Any) -> Self:
        return type(self)(self.builder, raw)


V = TypeVar("V", bound=Value)


def _make_operator(instruction: str, swap: bool = False, **options: Any) -> Any:
    def apply(self: V, other: Any) -> V:
        operands = (self.to_llvm(other), self.raw) if swap else (self.raw, self.to_llvm(other))
        return self.wrap(getattr(self.builder, instruction)(*operands, **options))

    return apply


def _make_comparison(instruction: str, relation: str) -> Any:
    def apply(self: Value, other: Any) -> Mask:
        return Mask(self.builder, getattr(self.builder, instruction)(relation, self.raw, self.to_llvm(other)))

    return apply


class Mask(Value):
    """A boolean, or one for each vector lane."""

    __and__, __or__ = _make_operator("and_"), _make_operator("or_")

    def __invert__(self) -> Mask:
        return self.wrap(self.builder.not_(self.raw))

    def select(self, if_true: Any, if_false: Any) -> Any:
        operands = (if_true, if_false, Int(self.builder, INT64(0)))
        typed = next(operand for operand in operands if isinstance(operand, Value))
        return typed.wrap(self.builder.select(self.raw, typed.to_llvm(if_true), typed.to_llvm(if_false)))


class LaneMask(Mask):
    """A mask of the leading `count` lanes. `count` is at most the number of lanes."""

    count: Int


class Int(Value):
    """A 64-bit integer. Division is unsigned."""

    __add__ = __radd__ = _make_operator("add")
    __mul__ = __rmul__ = _make_operator("mul")
    __sub__, __rsub__ = _make_operator("sub"), _make_operator("sub", swap=True)
    __floordiv__, __rfloordiv__ = _make_operator("udiv"), _make_operator("udiv", swap=True)
    __mod__ = _make_operator("urem")
    __lt__, __le__ = _make_comparison("icmp_signed", "<"), _make_comparison("icmp_signed", "<=")
    __gt__, __ge__ = _make_comparison("icmp_signed", ">"), _make_comparison("icmp_signed", ">=")
    equals = _make_comparison("icmp_signed", "==")

    def clamp_max(self, limit: Int | int) -> Int:
        return (self < limit).select(self, limit)

    def clamp_min(self, limit: Int | int) -> Int:
        return (self > limit).select(self, limit)

    def ceil_div(self, divisor: Int | int) -> Int:
        return (self + divisor - 1) // divisor

    def to_lane_mask(self, lanes: int) -> LaneMask:
        """Return a mask of this many leading lanes."""
        count = splat(self.builder, self.builder.trunc(self.clamp_max(lanes).raw, INT32), lanes)
        indices = ir.Constant(count.type, list(range(lanes)))
        mask = LaneMask(self.builder, self.builder.icmp_signed("<", indices, count))
        mask.count = self.clamp_max(lanes).clamp_min(0)
        return mask


class Vector(Value):
    """A vector of float32. Comparisons with NaN are false, as in PyTorch."""

    __add__ = __radd__ = _make_operator("fadd", flags=["contract"])
    __mul__ = __rmul__ = _make_operator("fmul", flags=["contract"])
    __sub__, __rsub__ = (
        _make_operator("fsub", flags=["contract"]),
        _make_operator("fsub", True, flags=["contract"]),
    )
    __truediv__, __rtruediv__ = _make_operator("fdiv"), _make_operator("fdiv", swap=True)
    __lt__, __le__ = _make_comparison("fcmp_ordered", "<"), _make_comparison("fcmp_ordered", "<=")
    __gt__, __ge__ = _make_comparison("fcmp_ordered", ">"), _make_comparison("fcmp_ordered", ">=")
    equals = _make_comparison("fcmp_ordered", "==")

    @property
    def lanes(self) -> int:
        return self.raw.type.count

    def __neg__(self) -> Vector:
        return self.wrap(self.builder.fneg(self.raw))

    def __abs__(self) -> Vector:
        return self.apply("fabs")

    def to_llvm(self, other: Any) -> Any:
        return super().to_llvm(other if isinstance(other, Value) else [float(other)] * self.lanes)

    def full_like(self, value: Vector | float) -> Vector:
        return self.wrap(self.to_llvm(value))

    def apply(self, name: str, *others: Vector | float) -> Vector:
        operands = [self.raw, *map(self.to_llvm, others)]
        return self.wrap(
            call_intrinsic(self.builder, f"llvm.{name}.v{self.lanes}f32", self.raw.type, *operands)
        )

    def fma(self, factor: Vector | float, term: Vector | float) -> Vector:
        return self.apply("fmuladd", factor, term)

    def clamp_max(self, limit: Vector | float) -> Vector:
        """NaN in this vector propagates."""
        return (self > limit).select(limit, self)

    def clamp_min(self, limit: Vector | float) -> Vector:
        """NaN in this vector propagates."""
        return (self < limit).select(limit, self)

    def shuffle(self, other: Vector, indices: Sequence[int]) -> Vector:
        order = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
        return self.wrap(self.builder.shuffle_vector(self.raw, other.raw, order))

    def split(self, count: int) -> list[Vector]:
        size = self.lanes // count
        return [self.shuffle(self, range(start, start + size)) for start in range(0, self.lanes, size)]

    def reduce_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Return the reduction of all lanes, in every lane."""
        x = self
        for bit in reversed(range(self.lanes.bit_length() - 1)):
            x = combine(x, x.shuffle(x, [lane ^ (1 << bit) for lane in range(self.lanes)]))
        return x

    def apply_bitwise(self, instruction: str, constant: int) -> Vector:
        """Apply an integer instruction to each lane's bits."""
        bits = self.builder.bitcast(self.raw, ir.VectorType(INT32, self.lanes))
        result = getattr(self.builder, instruction)(bits, ir.Constant(bits.type, [constant] * self.lanes))
        return self.wrap(self.builder.bitcast(result, self.raw.type))


def concatenate(vectors: Sequence[Vector]) -> Vector:
    """Join a power of two of equally wide vectors."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return low.shuffle(high, range(2 * low.lanes))


class Pointer(Value):
    element: Any

    def __add__(self, count: Int | int) -> Self:
        offset = count.raw if isinstance(count, Int) else INT64(count)
        return self.wrap(self.builder.gep(self.raw, [offset], source_etype=self.element))

    @property
    def is_non_null(self) -> Mask:
        return Mask(self.builder, self.builder.icmp_unsigned("!=", self.raw, POINTER(None)))

    def freeze(self) -> Self:
        """Hide how the address was computed, so that a loop keeps it in a register."""
        instruction = ir.Instruction(self.builder.block, self.raw.type, "freeze", [self.raw])
        self.builder._insert(instruction)
        return self.wrap(instruction)

    def offset_or_null(self, count: Int | int) -> Self:
        """Like `+`, but null stays null."""
        return self.is_non_null.select(self + count, None)


class IntPointer(Pointer):
    """The address of 64-bit integers."""

    element = INT64

    def __getitem__(self, index: Int | int) -> Int:
        return Int(self.builder, self.builder.load((self + index).raw, typ=INT64))

    def __setitem__(self, index: Int | int, value: Int) -> None:
        self.builder.store(value.raw, (self + index).raw)


class FloatPointer(Pointer):
    """The address of float32 values, at any alignment. Lanes outside a mask are never accessed."""

    element = FLOAT

    def load(self, lanes: int, mask: Mask | None = None) -> Vector:
        vector = ir.VectorType(FLOAT, lanes)
        if mask is None:
            return Vector(self.builder, self.builder.load(self.raw, typ=vector, align=4))
        operands = (self.raw, INT32(4), mask.raw, vector(None))
        return Vector(
            self.builder, call_intrinsic(self.builder, f"llvm.masked.load.v{lanes}f32.p0", vector, *operands)
        )

    def store(self, value: Vector, mask: Mask | None = None) -> None:
        if mask is None:
            self.builder.store(value.raw, self.raw, align=4)
        elif isinstance(mask, LaneMask) and self.builder.target.has_slow_masked_stores:
            self._store_leading_lanes(value, mask.count)
        else:
            operands = (value.raw, self.raw, INT32(4), mask.raw)
            call_intrinsic(self.builder, f"llvm.masked.store.v{value.lanes}f32.p0", VOID, *operands)

    def _store_leading_lanes(self, value: Vector, count: Int) -> None:
        """Store `count` lanes with a binary search of unmasked stores."""
        with self.builder.if_else((count >= value.lanes).raw) as (is_full, is_partial):
            with is_full:
                self.store(value)
            with is_partial:
                self._store_pieces(value, count)

    def _store_pieces(self, value: Vector, count: Int) -> None:
        builder, half = self.builder, value.lanes // 2
        if half == 0:
            return
        low, high = value.split(2)
        has_half = count >= half
        with builder.if_then(has_half.raw):
            self.store(low)
        offset = has_half.select(half, 0)
        (self + offset)._store_pieces(has_half.select(high, low), count - offset)

    def store_first_lane(self, value: Vector) -> None:
        self.builder.store(self.builder.extract_element(value.raw, INT32(0)), self.raw)

    def broadcast(self, lanes: int) -> Vector:
        return Vector(self.builder, splat(self.builder, self.builder.load(self.raw, typ=FLOAT), lanes))

    def prefetch(self, level: int) -> None:
        """Prefetch this cache line into L1 or L2. Any address is safe."""
        call_intrinsic(self.builder, "llvm.prefetch.p0", VOID, self.raw, INT32(0), INT32(4 - level), INT32(1))
