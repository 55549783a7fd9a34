"""A team of threads that runs all parallel loops of a kernel call inside one OpenMP parallel region.

A region for each loop would end in a barrier, which stalls every time step while one thread is descheduled.
Here the leader publishes each shard in a slot, and runs any shard that its helper has not claimed. It never
waits for a thread that has not started, so the team is also correct when the region runs serially.
"""

from collections.abc import Callable

from llvmlite import ir

from .builder import FunctionBuilder, Variable, WorkShard
from .target import INT32, INT64, POINTER, VOID
from .values import Int, IntPointer, Mask, Value, call_intrinsic

# A slot is a state, these int64 fields, and padding that prevents false sharing. Slot 0 is the leader's.
_ENTRY, _CONTEXT, _IS_OWNED, _SLOT_SIZE = 1, 2, 3, 16
_IDLE, _READY, _RUNNING, _STOPPED = range(4)
_SPINS_BEFORE_YIELD = 2048
# With more threads than cores, the first threads to start have cores of their own, and take the slots.
_CANDIDATES_PER_SLOT = 4


def run_with_team(f: FunctionBuilder, size: Int, body: Callable[..., None], arguments: IntPointer) -> None:
    """Run `body(f, arguments)` once. Its parallel loops have at most `size` shards, unless `size` is 1."""
    function = f.define("leader", [IntPointer], body)

    def run_member(f: FunctionBuilder, shard: WorkShard, team: IntPointer, arguments: IntPointer) -> None:
        size = shard.shard_count // _CANDIDATES_PER_SLOT
        index = _claim_slot(f, team, size, shard.shard_index // _CANDIDATES_PER_SLOT)
        with f.if_then(index.equals(0)):
            f.call(function, arguments, team=team)
            with f.range(1, size) as helper:
                _store_atomic(team + helper * _SLOT_SIZE, _STOPPED)
        slot = team + index * _SLOT_SIZE
        with f.if_then(index > 0), f.while_loop(lambda: ~_load_atomic(slot).equals(_STOPPED)):
            _try_run_shard(f, slot, index)
            _wait_until(f, lambda: ~_load_atomic(slot).equals(_IDLE) & ~_load_atomic(slot).equals(_RUNNING))

    with f.if_then(size <= 1):
        f.call(function, arguments)
    with f.if_then(size > 1):
        team = IntPointer(f.builder, f.builder.alloca(INT64, (size * _SLOT_SIZE).raw))
        team.raw.type = POINTER
        with f.range(0, size * _SLOT_SIZE, _SLOT_SIZE) as offset:
            team[offset], team[offset + _IS_OWNED] = f.make_int(_IDLE), f.make_int(0)
        f.parallel_for(size * _CANDIDATES_PER_SLOT, run_member, team, arguments)


def _claim_slot(f: FunctionBuilder, team: IntPointer, size: Int, preferred: Int) -> Int:
    """Return the claimed index, or -1. The `preferred` slot reads weights that this thread has cached."""
    claimed = Variable(f.make_int(-1))
    with f.range(0, size + 1) as attempt, f.if_then(claimed.value < 0):
        index = attempt.equals(0).select(0, (preferred + attempt - 1) % size)
        is_claimed = _try_replace(f, team + (index * _SLOT_SIZE + _IS_OWNED), 0, 1)
        claimed.value = is_claimed.select(index, -1)
    return claimed.value


def emit_team_loop(f: FunctionBuilder, count: Int, entry: Value, context: IntPointer) -> None:
    """As the leader of `f.team`, run `entry(index, index + 1, context)` for each of `count` shards."""
    with f.range(1, count) as index:
        slot = f.team + index * _SLOT_SIZE
        f.builder.store(entry.raw, (slot + _ENTRY).raw)
        f.builder.store(context.raw, (slot + _CONTEXT).raw)
        _store_atomic(slot, _READY)
    _call_entry(f, entry, f.make_int(0), context)
    with f.range(1, count) as index:
        _try_run_shard(f, f.team + index * _SLOT_SIZE, index)
    with f.range(1, count) as index:
        _wait_until(f, lambda: _load_atomic(f.team + index * _SLOT_SIZE).equals(_IDLE))


def _try_run_shard(f: FunctionBuilder, slot: IntPointer, index: Int) -> None:
    with f.if_then(_try_replace(f, slot, _READY, _RUNNING)):
        _call_entry(f, f.to_pointer(Value, slot[_ENTRY]), index, f.to_pointer(Value, slot[_CONTEXT]))
        _store_atomic(slot, _IDLE)


def _call_entry(f: FunctionBuilder, entry: Value, index: Int, context: Value) -> None:
    address = f.builder.ptrtoint(entry.raw, INT64)
    function = f.builder.inttoptr(address, ir.FunctionType(VOID, [INT64, INT64, POINTER]).as_pointer())
    f.builder.call(function, [index.raw, (index + 1).raw, context.raw])


def _wait_until(f: FunctionBuilder, condition: Callable[[], Mask]) -> None:
    """Spin, and after some microseconds yield the core, which the awaited thread may need."""
    spin_count, triple = Variable(f.make_int(0)), f.target.triple
    with f.while_loop(lambda: ~condition()):
        spin_count.value += 1
        if triple.startswith("x86_64"):
            call_intrinsic(f.builder, "llvm.x86.sse2.pause", VOID)
        with f.if_then(spin_count.value > _SPINS_BEFORE_YIELD):
            call_intrinsic(f.builder, "SwitchToThread" if "windows" in triple else "sched_yield", INT32)


def _load_atomic(slot: IntPointer) -> Int:
    return Int(slot.builder, slot.builder.load_atomic(slot.raw, "acquire", 8, typ=INT64))


def _store_atomic(slot: IntPointer, state: int) -> None:
    slot.builder.store_atomic(INT64(state), _as_typed_pointer(slot), "release", 8)


def _try_replace(f: FunctionBuilder, field: IntPointer, expected: int, new: int) -> Mask:
    """Compare and swap. The load comes first, because even a failed swap takes the cache line."""
    previous = Variable(_load_atomic(field))
    with f.if_then(previous.value.equals(expected)):
        result = f.builder.cmpxchg(
            _as_typed_pointer(field), INT64(expected), INT64(new), "acq_rel", "acquire"
        )
        previous.value = Int(f.builder, f.builder.extract_value(result, 0))
    return previous.value.equals(expected)


def _as_typed_pointer(slot: IntPointer) -> ir.Value:
    """llvmlite's atomic instructions read the pointee type."""
    return slot.builder.inttoptr(slot.builder.ptrtoint(slot.raw, INT64), INT64.as_pointer())
