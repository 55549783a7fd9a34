"""Splits a stage into passes over one row, because a `row_sum` must be complete before it is used.

A stage without reductions is one pass. A value that a later pass needs again is recomputed if that is cheap,
and otherwise cached in a row buffer.
"""

from collections.abc import Iterable
from typing import NamedTuple

from gatework.engine.ir.graph import Graph
from gatework.engine.ir.program import Program, Stage

_CHEAP_OPERATIONS = ("add", "sub", "rsub", "mul", "neg")
# Recomputing more cheap operations than this costs more than a store and a load.
_MAX_RECOMPUTED_COUNT = 2
# These may overwrite a value that the stage reads, so they are stored in its last pass.
_IN_PLACE_KINDS = ("next", "slot")


class RowPass(NamedTuple):
    """Node indices, each list in topological order."""

    scalars: list[int]  # constant along the row, and so computed before the loop
    loaded: list[int]  # read from the row buffer
    computed: list[int]
    sums: list[int]  # the `row_sum` nodes that this pass accumulates
    results: Stage


class Schedule(NamedTuple):
    passes: list[RowPass]
    cached: list[int]  # Every pass that computes one of these nodes writes it to the row buffer.


def find_scalars(graph: Graph, roots: Iterable[int]) -> set[int]:
    """Return the ancestors of `roots` that are constant along a row. So is a "statistic" leaf."""
    scalars: set[int] = set()
    for index in graph.find_ancestors(roots):
        operation, args = graph.nodes[index]
        has_scalar_operands = scalars.issuperset(graph.get_operands(index))
        if (
            args[0][0] == "statistic"
            if operation == "leaf"
            else operation == "row_sum" or has_scalar_operands
        ):
            scalars.add(index)
    return scalars


def schedule_stage(graph: Graph, stage: Stage) -> Schedule:
    depths: dict[int, int] = {}  # the first pass in which each node is available
    scalars = find_scalars(graph, stage.values())
    for index in graph.find_ancestors(stage.values()):
        operation, operands = graph.nodes[index].operation, graph.get_operands(index)
        depths[index] = max((depths[operand] for operand in operands), default=0) + (operation == "row_sum")
    all_sums = [index for index in depths if graph.nodes[index].operation == "row_sum"]
    last, passes, cached, available = max(depths.values()), [], [], set[int]()

    def count_operations(index: int) -> int:
        operation = graph.nodes[index].operation
        if index in scalars or index in cached or operation == "leaf":
            return 0
        if operation not in _CHEAP_OPERATIONS:
            return _MAX_RECOMPUTED_COUNT + 1
        return 1 + sum(map(count_operations, set(graph.get_operands(index))))

    for depth in range(last + 1):
        sums = [index for index in all_sums if depths[index] == depth + 1]
        results = {
            k: v for k, v in stage.items() if depth == (last if k[0] in _IN_PLACE_KINDS else depths[v])
        }
        needed, loaded, computed = {*results.values(), *(graph.nodes[i].args[0] for i in sums)}, [], []
        for index in reversed(depths):
            if index not in needed or index in scalars:
                continue
            if index in available and index not in cached and count_operations(index) > _MAX_RECOMPUTED_COUNT:
                cached.append(index)
            if index in cached:
                loaded.append(index)
            else:
                computed.append(index)
                needed.update(graph.get_operands(index))
        available.update(computed)
        new_scalars = [index for index in sorted(scalars) if depths[index] == depth and index not in all_sums]
        passes.append(RowPass(new_scalars, loaded[::-1], computed[::-1], sums, results))
    return Schedule(passes, cached)


def split_by_width(program: Program, stage: Stage) -> list[Stage]:
    """Return the results that have H columns and those that have P, omitting an empty group."""
    groups = [{k: v for k, v in stage.items() if program.is_projected(k) == flag} for flag in (False, True)]
    return [group for group in groups if group]
