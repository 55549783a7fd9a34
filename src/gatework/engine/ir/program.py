"""Traces a scan's step into a program: fused element-wise stages, with matmuls between them.

The cell runs on placeholder tensors. Each matmul's result is a leaf of the graph, called a slot, and each
matmul's operand is a root. Autograd then differentiates that one element-wise function. A matmul's level is
one more than that of the slots that its operand depends on, which orders the stages of both passes.
The backward stages are functions of the slots and states; a backend may save their activations instead.
"""

import inspect
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from gatework.engine.ir.decompositions import DecompositionMode
from gatework.engine.ir.graph import Graph, Tracer, TracingError
from gatework.engine.types import LayerStep, ScanSpec

# A value's kind and index. The gradient of ("slot", 2) is ("d_slot", 2).
ValueId = tuple[str, int]
# The values to store, and the graph node of each.
Stage = dict[ValueId, int]


@dataclass(frozen=True)
class MatmulOp:
    """slots[slot : slot + gate_count] = operand @ weight[gate : gate + gate_count].T, in blocks of H.

    `gate` indexes `cell.recurrent_gates`. Slot g is initialized to the input projection of `cell.gates[g]`,
    and a matmul into it accumulates. Other matmuls have separate slots after those. The output projection,
    which uses `weight_hr`, has the last.
    """

    operand: ValueId
    gate: int
    slot: int
    gate_count: int = 1
    level: int = 0
    is_projection: bool = False
    accumulates: bool = False


@dataclass(frozen=True, eq=False)
class Program:
    """The forward and backward pass of one step."""

    spec: ScanSpec
    graph: Graph
    slot_count: int
    operand_count: int
    output_count: int
    projected_values: frozenset[ValueId]  # These have P columns; all others have H.
    matmuls: tuple[MatmulOp, ...]
    forward: tuple[Stage, ...]  # Stage n precedes the matmuls of level n; the last computes the new state.
    backward: tuple[Stage, ...]  # Stage n follows the matmuls of level n. They run from last to first.
    is_mode_dependent: bool  # The equations read `step.training` or a mask.

    @cached_property
    def leaves(self) -> frozenset[ValueId]:
        """Every value that the equations request, including those that only a trace shows."""
        return frozenset(node.args[0] for node in self.graph.nodes if node.operation == "leaf")

    @cached_property
    def features(self) -> frozenset[str]:
        """The keys of `ops.FEATURES` that a backend must support to run this program."""
        cell = self.spec.cell
        is_used = {
            "reductions": any(node.operation in ("row_sum", "hidden_size") for node in self.graph.nodes),
            "noise": self.spec.get_noise_count(),
            "raw_input": ("raw_input", 0) in self.leaves,
            "pruned_weights": cell.recurrent_gates != cell.gates,
            "heads": cell.head_count > 1,
        }
        return frozenset(name for name in is_used if is_used[name])

    @cached_property
    def has_input_projection(self) -> bool:
        """False if the equations read the input only through `step.raw_input`."""
        return any(("slot", gate) in self.leaves for gate in range(len(self.spec.cell.gates)))

    def is_projected(self, value_id: ValueId) -> bool:
        return (value_id[0].removeprefix("d_"), value_id[1]) in self.projected_values

    def count_diagonal_blocks(self, matmul: MatmulOp) -> int:
        """With heads, a recurrent matmul is a separate product for each gate and head."""
        head_count = self.spec.cell.head_count
        return 1 if matmul.is_projection or head_count == 1 else matmul.gate_count * head_count

    def serialize(self) -> dict[str, Any]:
        """Return all that generated code depends on. Exported graphs store its hash: keep the format."""
        cell = self.spec.cell
        extensions = {"layout": [len(cell.recurrent_gates), cell.head_count, self.spec.get_noise_count()]}
        return (extensions if self.features else {}) | {
            "gate_count": len(cell.gates),
            "options": [self.spec.projected, self.spec.masked, self.spec.traced],
            "nodes": [[node.operation, node.args] for node in self.graph.nodes],
            "projected_values": sorted(self.projected_values),
            "matmuls": [
                [m.operand, m.gate, m.slot, m.gate_count, m.level, m.is_projection] for m in self.matmuls
            ],
            "stages": [sorted(stage.items()) for stage in (*self.forward, *self.backward)],
        }

    @cached_property
    def fingerprint(self) -> str:
        return sha256(json.dumps(self.serialize(), sort_keys=True).encode()).hexdigest()

    def compute_v1_fingerprint(self) -> str:
        """Return the hash in graphs that Gatework 0.1.0 exported."""
        data = self.serialize()
        nodes = ", ".join("Node(operation={!r}, args={})".format(*node) for node in data["nodes"])
        template = "Product(operand={}, gate={}, slot={}, count={}, level={}, projection={})"
        matmuls = ", ".join(template.format(*m) for m in data["matmuls"]) + "," * (len(self.matmuls) == 1)
        head = f"({data['gate_count']}, [{nodes}], {data['projected_values']}, ({matmuls})"
        return sha256(f"{head}, {self.forward}, {self.backward}, {(*data['options'],)})".encode()).hexdigest()


def trace_program(spec: ScanSpec) -> Program:
    """Return the cached program of `spec`, or raise `TracingError`."""
    result = _try_trace_program(spec)
    if isinstance(result, TracingError):
        raise TracingError(*result.args)
    return result


@cache
def _try_trace_program(spec: ScanSpec) -> Program | TracingError:
    if spec.cell_id is not None:
        return _try_trace_program(spec._replace(cell_id=None))
    if _references_module(spec.cell.equations, set()):
        return TracingError("a Module, whose parameters and mode can change")
    # A new thread does not inherit the caller's no_grad, vmap, autocast and tracing modes.
    with ThreadPoolExecutor(1) as executor:
        try:
            program, other = (executor.submit(_trace_step, spec, size).result() for size in (3, 5))
        except TracingError as error:
            return error
    is_stable = program.fingerprint == other.fingerprint
    return program if is_stable else TracingError("constants that are random or depend on tensor sizes")


def _references_module(value: Any, visited: set[int]) -> bool:
    """Whether calling `value` can reach a Module, whose training mode a trace would freeze."""
    if isinstance(value, torch.nn.Module):
        return type(value).__module__ != torch.nn.Tanh.__module__ or isinstance(value, torch.nn.RReLU)
    if id(value) in visited or inspect.ismodule(value) or inspect.isclass(value):
        return False
    visited.add(id(value))
    children = [*getattr(value, "__dict__", {}).values()]
    if isinstance(value, partial):
        children += [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        children += [value.__self__, value.__func__]
    elif inspect.isfunction(value):
        children += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        children += [value.__globals__.get(name) for name in value.__code__.co_names]
        for variable in value.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                children.append(variable.cell_contents)
    elif isinstance(value, (list, tuple, dict)):
        children += value.values() if isinstance(value, dict) else value
    return any(_references_module(child, visited) for child in children)


class _TracingStep(LayerStep):
    def __init__(self, spec: ScanSpec, tracer: Tracer, size: int) -> None:
        self.tracer, self.slot_count, self.hidden_shape = tracer, len(spec.cell.gates), tracer.hidden_shape
        self.output_shape = (size, size + 1) if spec.projected else self.hidden_shape
        self.leaves: dict[ValueId, Tensor] = {}
        self.matmuls: list[MatmulOp] = []
        self.operands: list[Tensor] = []
        self._is_accumulated: dict[int, bool] = {}
        shapes = [self.output_shape] + [self.hidden_shape] * (len(spec.cell.states) - 1)
        self.state = [self._get_leaf(("state", k), shape) for k, shape in enumerate(shapes)]
        probes = [self._get_leaf(("probe", k), shape) for k, shape in enumerate(shapes) if spec.traced]
        noise = [self._get_leaf(("noise", k), self.hidden_shape) for k in range(spec.get_noise_count())]
        super().__init__(spec, self._get_leaf(("mask", 0), shapes[0]) if spec.masked else None, probes, noise)

    def input(self, name: str) -> Tensor:
        return self._get_gate_slot(name, is_accumulated=False)

    def vector(self, name: str) -> Tensor:
        return self._get_leaf(("vector", self.get_index("vectors", name)), self.hidden_shape)

    def raw_input(self) -> Tensor:
        return self._get_leaf(("raw_input", 0), self.hidden_shape).clone()

    def multiply_recurrent(self, name: str, operand: Tensor, add_input: bool) -> Tensor:
        gate = self.get_index("recurrent_gates", name)
        if any(matmul.gate == gate for matmul in self.matmuls):
            raise TracingError(f"the recurrent weights of gate {name!r} twice in a step")
        _check_shape(operand, self.output_shape)
        slot = self.get_index("gates", name) if add_input else self.slot_count
        self.matmuls.append(MatmulOp(self._add_operand(operand), gate, slot, accumulates=add_input))
        return self._get_gate_slot(name, True) if add_input else self._add_slot(self.hidden_shape)

    def project_output(self, h: Tensor) -> Tensor:
        _check_shape(h, self.hidden_shape)
        self.matmuls.append(MatmulOp(self._add_operand(h), 0, self.slot_count, is_projection=True))
        return self._add_slot(self.output_shape)

    def _get_leaf(self, value_id: ValueId, shape: tuple[int, int]) -> Tensor:
        if value_id not in self.leaves:
            self.leaves[value_id] = self.tracer.create_leaf(value_id, shape)
        return self.leaves[value_id]

    def _get_gate_slot(self, name: str, is_accumulated: bool) -> Tensor:
        gate = self.get_index("gates", name)
        if self._is_accumulated.setdefault(gate, is_accumulated) != is_accumulated:
            raise TracingError(f"both step.gate and step.input for gate {name!r}")
        return self._get_leaf(("slot", gate), self.hidden_shape).clone()  # The cell may modify it in place.

    def _add_slot(self, shape: tuple[int, int]) -> Tensor:
        self.slot_count += 1
        return self._get_leaf(("slot", self.slot_count - 1), shape).clone()

    def _add_operand(self, operand: Tensor) -> ValueId:
        if operand is self.state[0]:
            return ("state", 0)
        if not any(other is operand for other in self.operands):
            self.operands.append(operand)
        return ("operand", [other is operand for other in self.operands].index(True))


def _check_shape(value: Tensor, *expected_shapes: Sequence[int]) -> None:
    if value.shape not in expected_shapes:
        raise TracingError("a state, operand or output of the wrong shape")


class _GradientSeed(torch.autograd.Function):
    """Starts a backward pass from given gradients. Passing them to `grad` instead would import SymPy."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *values: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        return None, *ctx.gradients


def _trace_step(spec: ScanSpec, size: int) -> Program:
    with Tracer((size, size + 3)) as tracer:
        step = _TracingStep(spec, tracer, size)
        with DecompositionMode():
            outputs, new_state = step.run_cell(step.state)
        groups = {"operand": step.operands, "next": new_state, "output": outputs}
        roots = {(kind, i): value for kind, values in groups.items() for i, value in enumerate(values)}
        for new, old in zip(new_state, step.state, strict=True):
            _check_shape(new, old.shape)
        for output in outputs:
            _check_shape(output, step.hidden_shape, step.output_shape)
        forward = {value_id: tracer.get_node(value) for value_id, value in roots.items()}
        sources = {key: value for key, value in step.leaves.items() if key[0] not in ("mask", "noise")}
        seeds = [tracer.create_leaf((f"d_{kind}", i), (size, v.shape[1])) for (kind, i), v in roots.items()]
        loss = _GradientSeed.apply(seeds, *roots.values())
        grads = torch.autograd.grad(loss, list(sources.values()), allow_unused=True)
    gradients = {value_id: grad for value_id, grad in zip(sources, grads, strict=True) if grad is not None}
    counts = {"slot": step.slot_count, "vector": len(spec.cell.vectors), "state": len(new_state)}
    counts["probe"] = len(new_state) if spec.traced else 0
    counts["raw_input"] = int(("raw_input", 0) in step.leaves)
    value_ids = [(kind, i) for kind, count in counts.items() for i in range(count)]
    backward = {(f"d_{kind}", i): tracer.get_node(gradients.get((kind, i), 0)) for kind, i in value_ids}

    graph, operand_count = tracer.graph, len(step.operands)
    matmuls = _merge_matmuls(_assign_levels(graph, step.matmuls, forward))
    projected = frozenset(key for key, v in (step.leaves | roots).items() if v.shape != step.hidden_shape)
    projected_nodes = [
        v for (kind, i), v in (forward | backward).items() if (kind.removeprefix("d_"), i) in projected
    ]
    if any(
        graph.nodes[i].operation in ("row_sum", "hidden_size") for i in graph.find_ancestors(projected_nodes)
    ):
        raise TracingError("a reduction in a value that has `proj_size` columns")
    forward_stages, backward_stages = _split_stages(graph, matmuls, forward, backward)
    structure = step.slot_count, operand_count, len(outputs), projected, matmuls
    return Program(spec, graph, *structure, forward_stages, backward_stages, step.is_mode_dependent)


def _assign_levels(graph: Graph, matmuls: Sequence[MatmulOp], forward: Stage) -> list[MatmulOp]:
    result: list[MatmulOp] = []
    for matmul in matmuls:
        dependencies = graph.find_leaves([forward[matmul.operand]]) if matmul.operand in forward else []
        level = max((m.level + 1 for m in result if ("slot", m.slot) in dependencies), default=0)
        result.append(replace(matmul, level=level))
    return result


def _merge_matmuls(matmuls: Sequence[MatmulOp]) -> tuple[MatmulOp, ...]:
    """Merge adjacent gates that have the same operand into one wider matmul."""
    merged: list[MatmulOp] = []
    for matmul in sorted(matmuls, key=lambda m: (m.level, m.is_projection, m.gate)):
        count = merged[-1].gate_count if merged else 0
        extended = replace(matmul, gate=matmul.gate - count, slot=matmul.slot - count, gate_count=count)
        if merged and merged[-1] == extended:
            merged[-1] = replace(extended, gate_count=count + 1)
        else:
            merged.append(matmul)
    return tuple(merged)


def _split_stages(graph: Graph, matmuls: Sequence[MatmulOp], forward: Stage, backward: Stage) -> tuple:
    levels = {matmul.operand: matmul.level for matmul in matmuls}
    last = max(levels.values(), default=-1) + 1
    forward_stages: list[Stage] = [{} for _ in range(last + 1)]
    backward_stages: list[Stage] = [{} for _ in range(last + 1)]
    for value_id, node in forward.items():
        forward_stages[levels.get(value_id, last)][value_id] = node
    for value_id, node in backward.items():
        dependencies = [levels["operand", i] for kind, i in graph.find_leaves([node]) if kind == "d_operand"]
        backward_stages[min(dependencies, default=last)][value_id] = node
    return tuple(forward_stages), tuple(backward_stages)
