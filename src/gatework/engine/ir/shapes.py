"""Shape inference for the tensors of a scan."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from gatework.engine.ir.program import Program, ValueId, trace_program
from gatework.engine.types import BatchLayout, Shape, StackSpec, Weights


class ScanSizes(NamedTuple):
    position_count: int  # rows of the input, padding included
    batch_size: int
    step_count: int
    input_size: int
    hidden_size: int
    output_size: int
    direction_count: int


class ScanShapes(NamedTuple):
    sizes: ScanSizes
    inputs: list[Shape | None]  # in the order of `ScanInputs.flatten`
    is_required: list[bool]
    results: list[Shape]  # the output sequences, then the final states


def get_width(program: Program, sizes: ScanSizes, value_id: ValueId) -> int:
    return sizes.output_size if program.is_projected(value_id) else sizes.hidden_size


def infer_shapes(program: Program, layout: BatchLayout, tensors: Any, use_cache: bool = True) -> ScanShapes:
    """Return the expected shapes for `ScanInputs.flatten()`. Symbolic sizes require `use_cache=False`."""
    spec = program.spec
    first_weight = 2 + len(spec.cell.states) * (2 if spec.traced else 1) + spec.get_noise_count()
    x, gate_rows = tensors[0].shape, tensors[first_weight].shape[0]
    weight_hr = tensors[first_weight + 4]
    weight_hh = (gate_rows, 0 if weight_hr is None else weight_hr.shape[0])
    directions = (len(tensors) - first_weight) // len(Weights._fields)
    compute = compute_shapes if use_cache else compute_shapes.__wrapped__
    return compute(program, layout[:2], x, weight_hh, directions, layout.batch_sizes is not None)


@lru_cache(maxsize=1024)
def compute_shapes(
    program: Program, batch_and_steps: Shape, x: Shape, weight_hh: Shape, directions: int, is_packed: bool
) -> ScanShapes:
    """`weight_hh` is (G H, P), as if every gate had dense recurrent weights."""
    spec, cell, (batch_size, step_count) = program.spec, program.spec.cell, batch_and_steps
    leading, input_size, hidden_size = tuple(x[:-1]), x[-1], weight_hh[0] // len(cell.gates)
    output_size = weight_hh[-1] if spec.projected else hidden_size
    position_count = leading[0] * leading[1] if len(leading) == 2 else leading[0]
    sizes = ScanSizes(
        position_count, batch_size, step_count, input_size, hidden_size, output_size, directions
    )
    is_single_step = len(leading) == 1 and not is_packed
    if len(leading) > 2 or directions > 2 or (is_single_step and directions > 1):
        raise RuntimeError(f"An input of shape {tuple(x)} cannot run in {directions} directions.")
    if "raw_input" in program.features:
        check_raw_input(input_size, hidden_size, directions)
    if cell.head_count > 1 and output_size % cell.head_count:
        raise RuntimeError(f"{output_size} units cannot be split into {cell.head_count} heads.")

    def get_sequence_shape(kind: str, index: int) -> Shape:
        return (*leading, directions * get_width(program, sizes, (kind, index)))

    rows, state_prefix = len(cell.gates) * hidden_size, (directions, batch_size)[is_single_step:]
    states = [(*state_prefix, get_width(program, sizes, ("state", k))) for k in range(len(cell.states))]
    probes = [get_sequence_shape("probe", k) for k in range(len(states)) if spec.traced]
    mask = (directions, batch_size, output_size) if spec.masked else None
    projection = (output_size, hidden_size) if spec.projected else None
    vectors = (len(cell.vectors) * hidden_size,) if cell.vectors else None
    recurrent_rows, has_recurrence = len(cell.recurrent_gates) * hidden_size, bool(cell.recurrent_gates)
    recurrent = (recurrent_rows, output_size // cell.head_count) if has_recurrence else None
    recurrent_bias = (recurrent_rows,) if has_recurrence else None
    weights = [(rows, input_size), recurrent, (rows,), recurrent_bias, projection, vectors]
    sequences = probes + [get_sequence_shape("noise", k) for k in range(spec.get_noise_count())]
    is_required = [True, spec.masked, *[False] * len(states), *[True] * len(sequences)]
    is_required += [True, has_recurrence, False, False, spec.projected, bool(cell.vectors)] * directions
    results = [get_sequence_shape("output", index) for index in range(program.output_count)] + states
    inputs = [tuple(x), mask, *states, *sequences, *weights * directions]
    return ScanShapes(sizes, inputs, is_required, results)


def compute_layer_shapes(
    stack: StackSpec, batch_and_steps: Shape, x: Shape
) -> Iterator[tuple[ScanShapes, list[Shape | None]]]:
    """Yield each layer's shapes, and those of one direction's `Weights`. A 2-dimensional `x` is packed."""
    spec, input_size, hidden_size, output_size, layer_count, directions, has_bias = stack
    program, weight_hh = trace_program(spec), (len(spec.cell.gates) * hidden_size, output_size)
    for layer in range(layer_count):
        input_shape = (*x[:-1], directions * output_size if layer else input_size)
        shapes = compute_shapes(program, batch_and_steps, input_shape, weight_hh, directions, len(x) == 2)
        fields = shapes.inputs[-len(Weights._fields) :]
        if not has_bias:
            fields[2:4] = None, None
        yield shapes, fields


def check_raw_input(input_size: int, hidden_size: int, directions: int) -> None:
    if input_size not in (hidden_size, directions * hidden_size):
        raise ValueError(
            f"`step.raw_input` requires hidden_size={hidden_size} input features, or that many for each "
            f"direction, got {input_size}. Project the input first, or use `step.input`."
        )
