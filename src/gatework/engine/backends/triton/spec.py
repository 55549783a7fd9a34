"""What a kernel is specialized on, and the memory layout that kernels and launcher agree on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from gatework.engine.ir.program import Program, ValueId

Precision = Literal["ieee", "tf32", "float16", "bfloat16"]


class GateProduct(NamedTuple):
    """One gate's share of a matrix product: slot += weight[gate] @ operand."""

    weight: str
    gate: int
    slot: int


class ProductGroup(NamedTuple):
    """The products that read one operand: `row_count` rows per gate, each of `column_count` columns."""

    operand: ValueId
    level: int
    products: tuple[GateProduct, ...]
    row_count: int
    column_count: int


@dataclass(frozen=True)
class KernelSpec:
    """One layer's compile-time constants. Batch size, step count and layout are run-time arguments."""

    program: Program
    hidden_size: int
    output_size: int
    direction_count: int
    precision: Precision
    has_resets: bool = False

    @cached_property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision) if "16" in self.precision else torch.float32

    @cached_property
    def gate_count(self) -> int:
        return len(self.program.spec.cell.gates)

    @cached_property
    def state_count(self) -> int:
        return len(self.program.spec.cell.states)

    @cached_property
    def has_reductions(self) -> bool:
        return "reductions" in self.program.features

    def count_tiles(self, batch_size: int, unit_block: int, row_block: int) -> int:
        return (
            divide_up(self.hidden_size, unit_block) * divide_up(batch_size, row_block) * self.direction_count
        )

    def get_width(self, name: ValueId) -> int:
        return self.output_size if self.program.is_projected(name) else self.hidden_size

    @cached_property
    def groups(self) -> tuple[ProductGroup, ...]:
        groups: dict[ValueId, ProductGroup] = {}
        for product in self.program.matmuls:
            weight = "weight_hr" if product.is_projection else "weight_hh"
            gates = [
                GateProduct(weight, product.gate + n, product.slot + n) for n in range(product.gate_count)
            ]
            earlier = groups[product.operand].products if product.operand in groups else ()
            widths = self.get_width(("slot", product.slot)), self.get_width(product.operand)
            groups[product.operand] = ProductGroup(
                product.operand, product.level, (*earlier, *gates), *widths
            )
        return tuple(groups.values())

    @cached_property
    def recurrent_slots(self) -> tuple[int | None, ...]:
        """For each block of `weight_hh`, the slot that receives its product, or None if it is unused."""
        slots = {p.gate: p.slot for group in self.groups for p in group.products if p.weight == "weight_hh"}
        return tuple(slots.get(gate) for gate in range(len(self.program.spec.cell.recurrent_gates)))

    @cached_property
    def saved_operands(self) -> tuple[ValueId, ...]:
        """Column blocks of the `operands` buffer, which has the weights' dtype and feeds their gradients."""
        return tuple(group.operand for group in self.groups)

    @cached_property
    def backward_leaves(self) -> tuple[ValueId, ...]:
        roots = [node for stage in self.program.backward for node in stage.values()]
        return tuple(self.program.graph.find_leaves(roots))

    @cached_property
    def saved_activations(self) -> tuple[ValueId, ...]:
        """Column blocks of the float32 `activations` buffer, from which the backward pass recomputes."""
        names = (name for name in self.backward_leaves if name[0] in ("slot", "state"))
        return tuple(name for name in names if name not in self.saved_operands)

    @cached_property
    def step_gradients(self) -> tuple[ValueId, ...]:
        """Column blocks of the `d_slots` buffer: a step's gradient of each slot, vector and raw input."""
        vector_count = len(self.program.spec.cell.vectors)
        slots = [("d_slot", n) for n in range(self.program.slot_count)]
        raw_input = [get_gradient_name(name) for name in self.step_inputs if name[0] == "raw_input"]
        return (*slots, *(("d_vector", n) for n in range(vector_count)), *raw_input)

    @cached_property
    def step_inputs(self) -> tuple[ValueId, ...]:
        """The tensors besides the input projection that have a row for each position, in argument order."""
        spec = self.program.spec
        counts = {"probe": spec.traced * self.state_count, "noise": spec.get_noise_count()}
        counts["raw_input"] = "raw_input" in self.program.features
        return tuple((kind, n) for kind, count in counts.items() for n in range(count))


class KernelConfig(NamedTuple):
    """How a kernel divides the work: each program owns a (row_block, unit_block) tile of every value.

    Attributes:
        is_resident: Weights stay on chip for the whole scan; otherwise they stream from memory at each step.
        column_block: Operand columns per `tl.dot`.
        is_cooperative: Programs wait for each other. A streaming kernel is otherwise launched once per phase.
        split_count: Warps among which a resident product divides its inner dimension (split-K).
        stacks_gates: The gates that share an operand form one resident weight tile, not one each.
        register_tile_count: Resident weight tiles that stay in registers; the rest stay in shared memory.
        stage_count: Depth of Triton's software pipeline.
    """

    is_resident: bool
    unit_block: int
    row_block: int
    column_block: int
    warp_count: int
    is_cooperative: bool
    split_count: int = 1
    stacks_gates: bool = True
    register_tile_count: int = 0
    stage_count: int = 1


def get_gradient_name(name: ValueId) -> ValueId:
    return (f"d_{name[0]}", name[1])


def divide_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
