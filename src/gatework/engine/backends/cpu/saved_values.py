"""Chooses the forward values that the backward pass loads instead of recomputing.

An activation overwrites a slot that the backward pass then no longer reads, and so needs no memory. Others
go to the "activation" columns of an extra array, whose "statistic" columns hold a float for each row, such
as the mean of a layer normalization.
"""

from functools import cache
from typing import NamedTuple

from gatework.engine.ir.graph import Graph, Node
from gatework.engine.ir.program import Program, Stage, ValueId
from gatework.engine.ir.schedule import find_scalars, schedule_stage, split_by_width

# Each costs at least 14 vector instructions.
_ACTIVATIONS = frozenset(
    "exp expm1 log log1p sin cos erfc sigmoid tanh silu softplus log_sigmoid_forward".split()  # noqa: SIM905
)


class PassStages(NamedTuple):
    graph: Graph
    stages: tuple[Stage, ...]
    cached_count: int  # values in the largest row buffer


class SavedValues(NamedTuple):
    forward: PassStages
    backward: PassStages
    activation_count: int
    statistic_count: int

    def get_pass(self, backward: bool) -> PassStages:
        return self.backward if backward else self.forward


@cache
def plan_saved_values(program: Program) -> SavedValues:
    levels = _find_candidates(program)
    saved = _assign_columns(program, levels)
    # Recomputing one activation, such as an LSTM's tanh(c), costs about as much as loading it.
    if len(extra := [index for index, (kind, _) in saved.items() if kind == "activation"]) == 1:
        saved = _assign_columns(
            program, {index: level for index, level in levels.items() if index not in extra}
        )
    forward = tuple(
        stage | {value_id: index for index, value_id in saved.items() if levels[index] == level}
        for level, stage in enumerate(program.forward)
    )
    kinds, graph = [kind for kind, _ in saved.values()], _replace_nodes(program.graph, saved)
    return SavedValues(
        PassStages(
            program.graph, forward, _count_cached_values(program, program.graph, forward + program.forward)
        ),
        PassStages(graph, program.backward, _count_cached_values(program, graph, program.backward)),
        kinds.count("activation"),
        kinds.count("statistic"),
    )


def _assign_columns(program: Program, levels: dict[int, int]) -> dict[int, ValueId]:
    """Return the location of each of the nodes in `levels` that the backward pass would read."""
    graph, roots = program.graph, [node for stage in program.backward for node in stage.values()]
    leaves = _replace_nodes(graph, {index: ("saved", index) for index in levels}).find_leaves(roots)
    # A slot may be overwritten by the last forward stage that reads it.
    last_reads = {
        leaf: level
        for level, stage in enumerate(program.forward)
        for leaf in graph.find_leaves(stage.values())
    }
    free_slots = [v for v in last_reads if v[0] == "slot" and v not in leaves and not program.is_projected(v)]
    scalars, saved = find_scalars(graph, levels), dict[int, ValueId]()
    for index in (index for index in levels if ("saved", index) in leaves):
        kind = "statistic" if index in scalars else "activation"
        slots = [
            slot for slot in free_slots if last_reads[slot] == levels[index] and slot not in saved.values()
        ]
        count = sum(value_id[0] == kind for value_id in saved.values())
        saved[index] = slots[0] if slots and kind == "activation" else (kind, count)
    return saved


def _find_candidates(program: Program) -> dict[int, int]:
    """Return the forward pass's activations and statistics, and the first stage that computes each."""
    graph, levels = program.graph, dict[int, int]()
    for level, stage in enumerate(program.forward):
        roots = [node for value_id, node in stage.items() if not program.is_projected(value_id)]
        scalars = find_scalars(graph, roots)
        for index in graph.find_ancestors(roots):
            is_activation = graph.nodes[index].operation in _ACTIVATIONS
            if graph.find_leaves([index]) if index in scalars else is_activation:
                levels.setdefault(index, level)
    return dict(sorted(levels.items()))


def _replace_nodes(graph: Graph, leaves: dict[int, ValueId]) -> Graph:
    result = Graph()
    result.nodes = [Node("leaf", (leaves[i],)) if i in leaves else node for i, node in enumerate(graph.nodes)]
    return result


def _count_cached_values(program: Program, graph: Graph, stages: tuple[Stage, ...]) -> int:
    groups = [group for stage in stages for group in split_by_width(program, stage)]
    return max(len(schedule_stage(graph, group).cached) for group in groups)
