"""Kernels for weights that do not fit on chip: they stream from memory, and the state lives in a workspace.

A scan is a sequence of phases, each some matrix products and the element-wise stage that follows them. One
launch runs phases `begin` to `end` with a grid barrier between them, or a single phase with none. Arrays that
one phase both reads and writes alternate between two copies by the parity of the step.

A reduction needs a whole row in one program. For a cell with one, products and stages are separate phases:
products keep the configured tile, and a stage's tile is one row.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gatework.engine.ir.program import ValueId

from .spec import (
    KernelConfig,
    KernelSpec,
    ProductGroup,
    divide_up,
    get_gradient_name,
    round_up_to_power_of_two,
)
from .writer import KernelSource, KernelWriter

# The barrier's counter has a cache line to itself.
_COUNTER_WORDS = 32


class _Phase(NamedTuple):
    level: int
    has_products: bool = True
    has_stage: bool = True


def write_kernel(spec: KernelSpec, config: KernelConfig, is_backward: bool) -> KernelSource:
    writer = (_BackwardWriter if is_backward else _ForwardWriter)(spec, config, is_backward)
    writer.emit_body()
    return writer.build_source()


def count_phases(spec: KernelSpec, is_backward: bool, step_count: int) -> int:
    """The steps' phases, one before them for the initial state, and one after for the final state."""
    return step_count * len(_list_phases(spec, is_backward)) + 2


def count_programs(spec: KernelSpec, config: KernelConfig, batch_size: int) -> int:
    """The largest tile count of a phase."""
    row_tile_count = batch_size * spec.direction_count if spec.has_reductions else 0
    return max(spec.count_tiles(batch_size, config.unit_block, config.row_block), row_tile_count)


def count_workspace_words(spec: KernelSpec, config: KernelConfig, is_backward: bool, batch_size: int) -> int:
    rows = divide_up(batch_size, config.row_block) * config.row_block * spec.direction_count
    return _COUNTER_WORDS + 2 * len(_list_arrays(spec, is_backward)) * rows * _count_padded_columns(
        spec, config
    )


def _count_padded_columns(spec: KernelSpec, config: KernelConfig) -> int:
    row_width = round_up_to_power_of_two(spec.hidden_size) if spec.has_reductions else 0
    block = max(config.unit_block, config.column_block, row_width)
    return divide_up(spec.hidden_size, block) * block


def _list_levels(spec: KernelSpec, is_backward: bool) -> list[int]:
    """The stage of each phase of a step."""
    if not is_backward:
        return [level for level, stage in enumerate(spec.program.forward) if stage or level]
    with_products = {group.level for group in spec.groups if group.operand[0] != "state"}
    return [n for n, stage in enumerate(spec.program.backward) if stage or n in with_products][::-1]


def _list_product_groups(spec: KernelSpec, is_backward: bool, level: int) -> list[ProductGroup]:
    """The products that precede stage `level`, without the backward products of the state."""
    if is_backward:
        return [group for group in spec.groups if group.level == level and group.operand[0] != "state"]
    return [group for group in spec.groups if group.level == level - 1]


def _list_phases(spec: KernelSpec, is_backward: bool) -> list[_Phase]:
    """The phases of one step."""
    levels, phases = _list_levels(spec, is_backward), list[_Phase]()
    if not spec.has_reductions:
        return [*map(_Phase, levels)]
    for level in levels:
        if _list_product_groups(spec, is_backward, level) or (is_backward and not phases):
            phases.append(_Phase(level, has_stage=False))
        phases.append(_Phase(level, has_products=False))
    return phases


def _list_arrays(spec: KernelSpec, is_backward: bool) -> list[tuple[ValueId, bool]]:
    """Each array's value, and whether it is the copy in the operands' dtype that products read."""
    states, slots = range(spec.state_count), [p.slot for group in spec.groups for p in group.products]
    if is_backward:
        names = [*(("d_state", k) for k in states), ("d_next", 0)]
        names += [get_gradient_name(operand) for operand in spec.saved_operands if operand[0] != "state"]
        return [(name, False) for name in names] + [(("d_slot", slot), True) for slot in slots]
    names = [*(("state", k) for k in states), *(("slot", slot) for slot in slots)]
    return [(name, False) for name in names] + [(name, True) for name in spec.saved_operands]


class _StreamingWriter(KernelWriter):
    @abstractmethod
    def compute_products(self, level: int) -> dict[ValueId, str]: ...

    @abstractmethod
    def emit_stage(self, level: int, is_last: bool) -> None: ...

    @abstractmethod
    def emit_initial_phase(self) -> None: ...

    @abstractmethod
    def emit_final_phase(self) -> None: ...

    def emit_body(self) -> None:
        spec, config = self.spec, self.config
        self.phases = _list_phases(spec, self.is_backward)
        self.arrays = _list_arrays(spec, self.is_backward)
        self.padded_columns = _count_padded_columns(spec, config)
        phase_count = len(self.phases)
        self.emit(
            f"row_blocks = tl.cdiv(batch_size, {config.row_block})",
            f"array_rows = row_blocks.to(tl.int64) * {config.row_block * spec.direction_count}",
            f"column = tl.arange(0, {config.column_block})",
        )
        with self.indent("for phase in range(begin, end):"):
            with self.indent("if phase > begin:"):
                self.emit("synchronize_grid(workspace_ptr, (phase - begin) * tl.num_programs(0))")
            self.emit(
                f"step = (phase + {phase_count - 1}) // {phase_count} - 1",
                "is_boundary = (phase == 0) | (step == step_count)",
                f"phase_index = tl.where(is_boundary, -1, (phase - 1) % {phase_count})",
            )
            row_phases = [index for index, phase in enumerate(self.phases) if not phase.has_products]
            is_tiled = " & ".join(f"(phase_index != {index})" for index in row_phases)
            with self.loop_over_tiles(f"tl.where({is_tiled}, row_blocks, 0)" if row_phases else "row_blocks"):
                with self.indent("if phase == 0:"):
                    self.emit_initial_phase()
                with self.indent("elif step == step_count:"):
                    self.emit_final_phase()
                for index, phase in enumerate(self.phases):
                    if phase.has_products:
                        with self.indent(f"elif phase_index == {index}:"):
                            self.emit_phase(phase)
            self.config = config._replace(unit_block=round_up_to_power_of_two(spec.hidden_size), row_block=1)
            for index in row_phases:
                with self.loop_over_tiles(f"tl.where(phase_index == {index}, batch_size, 0)"):
                    self.emit_phase(self.phases[index])

    @contextmanager
    def loop_over_tiles(self, row_blocks: str) -> Iterator[None]:
        config, directions, unit_blocks = self.config, self.spec.direction_count, self.unit_block_count
        tiles = f"range(tl.program_id(0), {row_blocks} * {unit_blocks * directions}, tl.num_programs(0))"
        with self.indent(f"for tile in {tiles}:"):
            self.emit(
                f"unit_start = tile % {unit_blocks} * {config.unit_block}",
                f"direction = tile // {unit_blocks} % {directions}",
                f"row_start = tile // {unit_blocks * directions} * {config.row_block}",
            )
            self.emit_tile()
            self.emit_position("step")
            self.emit(f"weight_unit = unit_start + tl.arange(0, {config.unit_block})[:, None]")
            self.emit(f"array_row = row.to(tl.int64) * {directions} + direction")
            yield

    def emit_phase(self, phase: _Phase) -> None:
        is_last = phase == self.phases[-1]
        if phase.has_products:
            for name, value in self.compute_products(phase.level).items():
                self.leaves[name] = value
                if not is_last:
                    self.write(name, value)
        if phase.has_stage:
            self.emit_stage(phase.level, is_last)

    def get_array(self, name: ValueId, step: str, is_operand: bool = False) -> str:
        """Pointers to the start of each batch row."""
        index = f"({2 * self.arrays.index((name, is_operand))} + (({step}) & 1))"
        dtype = str(self.spec.dtype).removeprefix("torch.") if is_operand else "float32"
        start = f"workspace_ptr + {_COUNTER_WORDS} + {index} * array_rows * {self.padded_columns}"
        return self.assign(f"({start}).to(tl.pointer_type(tl.{dtype})) + array_row * {self.padded_columns}")

    def read(self, name: ValueId, step: str = "step") -> str:
        return self.assign(f'tl.load({self.get_array(name, step)} + unit, cache_modifier=".cg")')

    def write(self, name: ValueId, value: str, step: str = "step") -> None:
        """Write whichever copies of a value the workspace has."""
        if (name, False) in self.arrays:
            self.emit(f"tl.store({self.get_array(name, step)} + unit, {value})")
        if (name, True) in self.arrays:
            operand = self.cast_operand(f"tl.where(unit < {self.spec.get_width(name)}, {value}, 0.0)")
            self.emit(f"tl.store({self.get_array(name, step, True)} + unit, {operand})")

    @contextmanager
    def loop_over_columns(self, count: int) -> Iterator[str]:
        with self.indent(f"for column_start in range(0, {count}, {self.config.column_block}):"):
            yield self.assign("column_start + column")

    def load_operand(self, array: str, column: str) -> str:
        return self.assign(f'tl.trans(tl.load({array} + {column}[None, :], cache_modifier=".cg"))')


class _ForwardWriter(_StreamingWriter):
    def get_leaf(self, name: ValueId) -> str:
        if name not in self.leaves:
            if (name, False) in self.arrays:
                self.leaves[name] = self.read(name)
            elif name[0] == "slot":
                self.leaves[name] = self.initialize_slot(name[1])
            elif name in self.spec.step_inputs:
                self.leaves[name] = self.assign(f"{self.load_step_value(name)}.to(tl.float32)")
            else:
                self.leaves[name] = self.load_constant_leaf(name)
        return self.leaves[name]

    def initialize_slot(self, slot: int) -> str:
        bias = self.load_slot_bias(slot)
        if slot >= self.spec.gate_count:
            return bias
        return self.assign(f"{bias} + {self.load_step_value(('slot', slot))}.to(tl.float32)")

    def emit_initial_phase(self) -> None:
        is_reset = self.load_resets("step + 1")
        for k in self.states:
            self.write(("state", k), self.apply_resets(self.load_boundary_state(k), is_reset), "0")

    def emit_final_phase(self) -> None:
        for k in self.states:
            self.store_boundary_state(k, self.read(("state", k)))

    def compute_products(self, level: int) -> dict[ValueId, str]:
        groups = _list_product_groups(self.spec, False, level)
        return {name: value for group in groups for name, value in self.multiply(group).items()}

    def emit_stage(self, level: int, is_last: bool) -> None:
        is_reset = self.load_resets("step + 1") if is_last else None
        for name, value in self.evaluate_stage(self.program.forward[level]).items():
            if name[0] == "next":
                state = ("state", name[1])
                update = self.assign(f"tl.where(active, {value}, {self.get_leaf(state)})")
                self.write(state, self.apply_resets(update, is_reset), "step + 1")
            else:
                self.write(name, value)
                self.store_step_value(name, value)
        for name in (*self.spec.saved_activations, *self.spec.saved_operands):
            if is_last and name[0] != "operand":
                self.store_step_value(name, self.get_leaf(name))

    def multiply(self, group: ProductGroup) -> dict[ValueId, str]:
        array = self.get_array(group.operand, "step", is_operand=True)
        initial = [self.initialize_slot(product.slot) for product in group.products]
        totals = [self.assign("tl.trans(zero)") for _ in group.products]
        with self.loop_over_columns(group.column_count) as column:
            operand = self.load_operand(array, column)
            for total, product in zip(totals, group.products, strict=True):
                weight = self.load_weight(group, str(product.gate), "weight_unit", f"{column}[None, :]")
                self.emit(f"{total} = {self.format_dot(weight, operand, total)}")
        terms = zip(group.products, initial, totals, strict=True)
        return {
            ("slot", product.slot): self.assign(f"{first} + isolate_layout(tl.trans({total}))")
            for product, first, total in terms
        }


class _BackwardWriter(_StreamingWriter):
    def get_leaf(self, name: ValueId) -> str:
        if name not in self.leaves:
            if (name, False) in self.arrays:
                self.leaves[name] = self.read(name)
            elif name[0] == "d_next":
                gradient = self.read(("d_state", name[1]), "step - 1")
                self.leaves[name] = self.apply_resets(gradient, self.load_resets("step - 1"))
            elif name[0] in ("mask", "vector"):
                self.leaves[name] = self.load_constant_leaf(name)
            else:
                self.leaves[name] = self.assign(f"{self.load_step_value(name)}.to(tl.float32)")
        return self.leaves[name]

    def emit_initial_phase(self) -> None:
        for k in self.states:
            self.write(("d_state", k), self.load_boundary_state(k), "1")

    def emit_final_phase(self) -> None:
        for k in self.states:
            self.store_boundary_state(
                k, self.get_leaf(("d_next", k)) if k else self.complete_output_gradient()
            )

    def complete_output_gradient(self) -> str:
        """The previous step's gradient of h, plus that of the products which read h directly."""
        terms = [
            self.multiply(group, "step - 1") for group in self.spec.groups if group.operand[0] == "state"
        ]
        gradient = self.assign(" + ".join([self.read(("d_state", 0), "step - 1"), *terms]))
        return self.apply_resets(gradient, self.load_resets("step - 1"))

    def compute_products(self, level: int) -> dict[ValueId, str]:
        results = {}
        if level == _list_levels(self.spec, True)[0]:
            results["d_next", 0] = self.complete_output_gradient()
        for group in _list_product_groups(self.spec, True, level):
            results[get_gradient_name(group.operand)] = self.multiply(group, "step")
        return results

    def emit_stage(self, level: int, is_last: bool) -> None:
        for name, value in self.evaluate_stage(self.program.backward[level]).items():
            fallback = self.get_leaf(("d_next", name[1])) if name[0] == "d_state" else "0.0"
            self.write(name, self.assign(f"tl.where(active, {value}, {fallback})"))
            self.store_step_value(name, value)

    def multiply(self, group: ProductGroup, step: str) -> str:
        arrays = [
            self.get_array(("d_slot", product.slot), step, is_operand=True) for product in group.products
        ]
        total = self.assign("tl.trans(zero)")
        with self.loop_over_columns(group.row_count) as column:
            for array, product in zip(arrays, group.products, strict=True):
                weight = self.load_weight(group, str(product.gate), f"{column}[None, :]", "weight_unit")
                self.emit(f"{total} = {self.format_dot(weight, self.load_operand(array, column), total)}")
        return self.assign(f"isolate_layout(tl.trans({total}))")
