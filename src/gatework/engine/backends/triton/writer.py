"""The parts of a kernel's source that do not depend on where the weights live.

Every value is a float32 tile of (batch rows, units). Matrix products are computed transposed, as
weight @ operand.T: the tensor cores' narrow dimension is the last, and a program has few batch rows.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gatework.engine.ir.program import Stage, ValueId

from .elementwise import FORMATTERS
from .spec import KernelConfig, KernelSpec, ProductGroup, divide_up

_POINTER_TYPES = {"ieee": "*fp32", "tf32": "*fp32", "float16": "*fp16", "bfloat16": "*bf16"}
WEIGHT_NAMES = ("weight_hh", "bias_ih", "bias_hh", "weight_hr", "weight_ch")
# A row's position is time * step_stride + row * row_stride. For packed input step_stride is 0, and the
# schedule gives each time's first position. A launch covers the rows or phases from `begin`.
_SCALARS = ("step_count", "batch_size", "position_count", "step_stride", "row_stride", "begin", "end")


class KernelSource(NamedTuple):
    """A function named `name`, its parameters' Triton types, and those that are 16-byte aligned."""

    name: str
    text: str
    signature: dict[str, str]
    aligned: tuple[str, ...]


def format_name(name: ValueId) -> str:
    return f"{name[0]}{name[1]}"


class KernelWriter:
    """Accumulates source lines. `leaves` and `nodes` name the variables of the current step's values."""

    def __init__(self, spec: KernelSpec, config: KernelConfig, is_backward: bool) -> None:
        self.spec, self.config, self.program, self.is_backward = spec, config, spec.program, is_backward
        self.states = range(spec.state_count)
        self.leaves: dict[ValueId, str] = {}
        self.nodes: dict[int, str] = {}
        self._lines: list[str] = []
        self._depth = 1

    @property
    def unit_block_count(self) -> int:
        return divide_up(self.spec.hidden_size, self.config.unit_block)

    def emit(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    def assign(self, expression: str) -> str:
        variable = f"v{len(self._lines)}"
        self.emit(f"{variable} = {expression}")
        return variable

    @contextmanager
    def indent(self, header: str) -> Iterator[None]:
        """A block, whose variables are forgotten at its end."""
        leaves, nodes = dict(self.leaves), dict(self.nodes)
        self.emit(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.leaves, self.nodes = leaves, nodes

    def build_source(self) -> KernelSource:
        """The parameters follow the order of `launch.run_kernel`. An absent tensor is a null pointer."""
        outputs, probes = range(self.program.output_count), self.states if self.program.spec.traced else ()
        own = [
            "workspace",
            "schedule",
            "d_slots" if self.is_backward else "projected",
            "operands",
            "activations",
        ]
        buffer_arguments = ["resets", "mask0", *map(format_name, self.spec.step_inputs)]
        if self.is_backward:
            own += [f"d_initial{k}" for k in self.states] + [f"d_probe{k}" for k in probes]
            buffer_arguments += [f"d_output{n}" for n in outputs] + [f"d_final{k}" for k in self.states]
        else:
            own += [f"output{n}" for n in outputs] + [f"final{k}" for k in self.states]
            buffer_arguments += [f"initial{k}" for k in self.states]
        buffer_arguments += [f"{name}{d}" for d in range(self.spec.direction_count) for name in WEIGHT_NAMES]
        types = {"activations": "*fp32", "workspace": "*i32", "schedule": "*i64", "resets": "*i8"}
        signature = {
            f"{name}_ptr": types.get(name, _POINTER_TYPES[self.spec.precision])
            for name in own + buffer_arguments
        }
        signature |= dict.fromkeys(_SCALARS, "i32")
        aligned = own + [
            name for name in buffer_arguments if name.startswith("weight_h") and not self.config.is_resident
        ]
        name = "scan_backward" if self.is_backward else "scan_forward"
        text = "\n".join([f"def {name}({', '.join(signature)}):", *self._lines, ""])
        return KernelSource(name, text, signature, tuple(f"{name}_ptr" for name in aligned))

    def emit_tile(self) -> None:
        """Define the tile's indices, given `unit_start`, `row_start` and `direction`."""
        units, rows = self.config.unit_block, self.config.row_block
        self.emit(
            f"zero = tl.zeros(({rows}, {units}), tl.float32)",
            f"unit = unit_start + tl.arange(0, {units})[None, :]",
            f"row = row_start + tl.arange(0, {rows})[:, None]",
            "in_batch = row < batch_size",
            "is_packed = step_stride == 0",
            "length = tl.load(schedule_ptr + row, in_batch & is_present(schedule_ptr), step_count)",
            "length = tl.where(in_batch, length, 0).to(tl.int32)",
            "first_position = direction.to(tl.int64) * position_count",
        )
        for name in WEIGHT_NAMES:
            self.emit(f"{name} = {name}0_ptr")
            if self.spec.direction_count == 2:
                self.emit(f"{name} = tl.where(direction == 0, {name}0_ptr, {name}1_ptr)")

    def emit_position(self, step: str, suffix: str = "") -> None:
        """Define each row's `position` among the input's rows, and whether it is `active` or padding.

        The reverse direction starts at the last time, and holds a row's state until the row is active.
        """
        is_reversed = f"direction == {int(not self.is_backward)}"
        in_range = self.assign(f"({step} >= 0) & ({step} < step_count)")
        time = self.assign(f"tl.where({is_reversed}, step_count - 1 - ({step}), {step})")
        start = f"tl.load(schedule_ptr + batch_size + {time}, is_packed & {in_range}, 0)"
        self.emit(
            f"position{suffix} = {start} + {time}.to(tl.int64) * step_stride + row.to(tl.int64) * row_stride",
            f"active{suffix} = {in_range} & ({time} < length)",
            f"exists{suffix} = active{suffix} | ({in_range} & in_batch & (step_stride != 0))",
        )

    def load_resets(self, step: str) -> str | None:
        """Return which rows have their state zeroed before `step`, or None if the scan has no resets."""
        if not self.spec.has_resets:
            return None
        # The reverse direction reaches an episode's boundary one step after the flag.
        self.emit_position(f"{step} {'+' if self.is_backward else '-'} direction", "_flagged")
        self.emit_position(step, "_reset")
        return self.assign("tl.load(resets_ptr + position_flagged, active_flagged & active_reset, 0) != 0")

    def apply_resets(self, value: str, is_reset: str | None) -> str:
        return value if is_reset is None else self.assign(f"tl.where({is_reset}, 0.0, {value})")

    def load_weight(self, group: ProductGroup, gate: str, row: str, column: str, condition: str = "") -> str:
        """Load a tile of operand precision from a gate's matrix, which with heads is block-diagonal."""
        weight = group.products[0].weight
        head_count = self.program.spec.cell.head_count if weight == "weight_hh" else 1
        width, mask = (
            group.column_count // head_count,
            f"({row} < {group.row_count}) & ({column} < {group.column_count})",
        )
        if head_count > 1:
            mask += f" & ({row} // {group.row_count // head_count} == {column} // {width})"
            column = f"{column} % {width}"
        address = f"{weight} + ({gate} * {group.row_count} + {row}.to(tl.int64)) * {width} + {column}"
        return self.assign(self.cast_operand(f"tl.load({address}, {mask}{condition}, 0.0)"))

    def restrict(self, condition: str, width: int) -> str:
        """`condition`, and false for units past `width`."""
        is_whole = width == self.unit_block_count * self.config.unit_block
        return condition if is_whole else f"{condition} & (unit < {width})"

    def load(self, address: str, condition: str, name: ValueId) -> str:
        return self.assign(f"tl.load({address}, {self.restrict(condition, self.spec.get_width(name))}, 0.0)")

    def _get_block_address(self, buffer: str, blocks: int, block: int, suffix: str = "") -> str:
        width = self.spec.hidden_size
        row = f"(first_position + position{suffix})"
        return f"{buffer}_ptr + {row} * {blocks * width} + ({block * width} + unit)"

    def _get_step_address(self, name: ValueId, suffix: str = "") -> str:
        spec = self.spec
        buffers = {
            "operands": spec.saved_operands,
            "activations": spec.saved_activations,
            "d_slots": spec.step_gradients,
        }
        for buffer, names in buffers.items():
            if name in names:
                return self._get_block_address(buffer, len(names), names.index(name), suffix)
        row = f"(position{suffix} * {spec.direction_count} + direction)"
        return f"{format_name(name)}_ptr + {row} * {spec.get_width(name)} + unit"

    def _get_sequence_address(self, tensor: str, name: ValueId) -> str:
        return (
            f"{tensor}_ptr + (direction.to(tl.int64) * batch_size + row) * {self.spec.get_width(name)} + unit"
        )

    def load_step_value(self, name: ValueId, suffix: str = "") -> str:
        """Load in the stored dtype: a conversion here would wait for a load that is only a prefetch."""
        if name[0] == "slot" and not self.is_backward:
            address = self._get_block_address("projected", self.spec.gate_count, name[1], suffix)
            return self.load(address, f"active{suffix}", name)
        present = f" & is_present({format_name(name)}_ptr)" if name[0] == "d_output" else ""
        return self.load(self._get_step_address(name, suffix), f"active{suffix}{present}", name)

    def store_step_value(self, name: ValueId, value: str) -> None:
        """Store a value if the caller or the backward pass needs it. Padding gets zeros."""
        is_saved = name in self.spec.saved_operands or name in self.spec.saved_activations
        if is_saved or name in self.spec.step_gradients or name[0] in ("output", "d_probe"):
            condition = "exists & is_present(operands_ptr)" if is_saved else "exists"
            mask = self.restrict(condition, self.spec.get_width(name))
            self.emit(f"tl.store({self._get_step_address(name)}, tl.where(active, {value}, 0.0), {mask})")

    def load_boundary_state(self, k: int) -> str:
        """The initial state, or in the backward pass the gradient of the final state."""
        tensor, name = f"d_final{k}" if self.is_backward else f"initial{k}", ("state", k)
        value = self.load(
            self._get_sequence_address(tensor, name), f"in_batch & is_present({tensor}_ptr)", name
        )
        return self.assign(f"zero + {value}.to(tl.float32)")

    def store_boundary_state(self, k: int, value: str) -> None:
        tensor, name = f"d_initial{k}" if self.is_backward else f"final{k}", ("state", k)
        mask = self.restrict("in_batch", self.spec.get_width(name))
        self.emit(f"tl.store({self._get_sequence_address(tensor, name)}, {value}, {mask})")

    def load_constant_leaf(self, name: ValueId) -> str:
        """The recurrent dropout mask, or a learned vector."""
        address = f"weight_ch + {name[1] * self.spec.hidden_size} + unit + 0 * row"
        if name[0] == "mask":
            address = self._get_sequence_address("mask0", name)
        return self.assign(f"{self.load(address, 'in_batch', name)}.to(tl.float32)")

    def load_slot_bias(self, slot: int) -> str:
        blocks = [("bias_ih", slot)] if slot < self.spec.gate_count else []
        for group in self.spec.groups:
            blocks += [
                ("bias_hh", p.gate) for p in group.products if p.slot == slot and p.weight == "weight_hh"
            ]
        width = self.spec.hidden_size
        terms = [
            self.load(
                f"{bias} + {n * width} + unit + 0 * row", f"in_batch & is_present({bias})", ("slot", slot)
            )
            for bias, n in blocks
        ]
        return self.assign(" + ".join(["zero", *(f"{term}.to(tl.float32)" for term in terms)]))

    def clear_padding(self, value: str, width: int) -> str:
        """Lanes past `width` or a row's length may hold NaN, which a matrix product would spread."""
        return self.assign(f"tl.where({self.restrict('active', width)}, {value}, 0.0)")

    def cast_operand(self, value: str) -> str:
        precision = self.spec.precision
        if precision == "ieee":
            return value
        return f"round_to_tf32({value})" if precision == "tf32" else f"{value}.to(tl.{precision})"

    def format_dot(self, left: str, right: str, accumulator: str) -> str:
        precision = "ieee" if self.spec.precision == "ieee" else "tf32"
        return f'tl.dot({left}, {right}, {accumulator}, input_precision="{precision}")'

    def get_leaf(self, name: ValueId) -> str:
        return self.leaves[name]

    def evaluate_stage(self, stage: Stage) -> dict[ValueId, str]:
        self.evaluate_nodes(self.program.graph.find_ancestors(stage.values()))
        return {name: self.nodes[node] for name, node in stage.items()}

    def evaluate_nodes(self, numbers: list[int]) -> None:
        for number in numbers:
            if number not in self.nodes:
                self.nodes[number] = self._evaluate_node(number)

    def _evaluate_node(self, number: int) -> str:
        operation, args = self.program.graph.nodes[number]
        if operation == "leaf":
            return self.get_leaf(args[0])
        if operation == "constant":
            literal = repr(args[0]) if math.isfinite(args[0]) else f'float("{args[0]}")'
            return self.assign(f"tl.full(zero.shape, {literal}, tl.float32)")
        if operation == "hidden_size":
            return self.assign(f"zero + {self.spec.hidden_size}")
        if operation == "row_sum":  # The tile holds whole rows.
            terms = f"tl.where(unit < {self.spec.hidden_size}, {self.nodes[args[0]]}, 0.0)"
            return self.assign(f"zero + tl.sum({terms}, 1, keep_dims=True)")
        if operation == "pow":
            return self.assign(FORMATTERS["pow"](self.nodes[args[0]], args[1]))
        return self.assign(FORMATTERS[operation](*(None if arg is None else self.nodes[arg] for arg in args)))
