"""Emits a scan during export: as ONNX's RNN, LSTM or GRU operator if one fits, and otherwise as `Scan`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gatework import cells
from gatework._torch_compat import record_scan
from gatework.engine.backends.base import Backend, BackendRequest, Path
from gatework.engine.backends.reference import ReferenceStep, get_initial_state
from gatework.engine.types import BatchLayout, ScanInputs, ScanOutputs, ScanSpec, Weights

# The operator, its gate order in Gatework's gate names, and its attributes.
_OPERATORS: dict[cells.Cell, tuple[str, str, dict[str, Any]]] = {
    cells.RNN_TANH: ("RNN", "h", {"activations": ["Tanh"]}),
    cells.RNN_RELU: ("RNN", "h", {"activations": ["Relu"]}),
    cells.LSTM: ("LSTM", "iofg", {}),
    cells.PEEPHOLE_LSTM: ("LSTM", "iofg", {}),
    cells.GRU: ("GRU", "zrn", {"linear_before_reset": 1}),
    cells.RESET_BEFORE_GRU: ("GRU", "zrn", {"linear_before_reset": 0}),
}
_PEEPHOLE_ORDER = "iof"


def check_expressible(spec: ScanSpec) -> None:
    equations = spec.cell.equations
    has_parameters = isinstance(equations, torch.nn.Module) and bool(equations.state_dict())
    unsupported_features = {
        "a cell whose equations are a Module with parameters": has_parameters,
        "zoneout or other random masks in training mode; call eval() first": spec.get_noise_count() > 0,
        "recurrent_dropout in training mode; call eval() first": spec.masked,
        "trace=True": spec.traced,
    }
    for feature, is_used in unsupported_features.items():
        if is_used:
            raise NotImplementedError(f"The ONNX export cannot express {feature}.")


class OnnxBackend(Backend):
    path = Path("pytorch", "the layer is being exported to ONNX")

    def get_unsupported_reason(self, request: BackendRequest) -> str | None:
        return "only torch.onnx.export selects it"

    def run_scan(self, spec: ScanSpec, layout: BatchLayout, inputs: ScanInputs) -> ScanOutputs:
        check_expressible(spec)
        if spec.cell not in _OPERATORS or spec.projected or layout.resets is not None:
            return _emit_scan_operators(spec, layout, inputs)
        cell, directions, (operator, gate_order, attributes) = (
            spec.cell,
            len(inputs.weights),
            _OPERATORS[spec.cell],
        )
        x = inputs.x.transpose(0, 1) if layout.batch_first else inputs.x
        size, has_bias = inputs.weights[0].weight_hh.shape[1], inputs.weights[0].bias_ih is not None

        def reorder(field: str, source: tuple[str, ...] = cell.gates, target: str = gate_order) -> Tensor:
            stacked = torch.stack([getattr(weights, field) for weights in inputs.weights])
            return torch.cat([stacked.narrow(1, source.index(name) * size, size) for name in target], 1)

        bias = torch.cat([reorder("bias_ih"), reorder("bias_hh")], 1) if has_bias else None
        lengths = None if layout.lengths is None else layout.lengths.to(torch.int32)
        operands = [x, reorder("weight_ih"), reorder("weight_hh"), bias, lengths, *inputs.state]
        if cell.vectors:
            operands.append(reorder("weight_ch", cell.vectors, _PEEPHOLE_ORDER))
        attributes = {k: v * directions if isinstance(v, list) else v for k, v in attributes.items()}
        attributes |= {"hidden_size": size, "direction": "bidirectional" if directions == 2 else "forward"}
        state_shape = (directions, layout.batch_size, size)
        shapes = [(layout.step_count, *state_shape), *[state_shape] * len(cell.states)]
        y, *final = torch.onnx.ops.symbolic_multi_out(
            operator, operands, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
        if layout.lengths is not None:
            # ONNX Runtime gives an empty sequence a final state of zero.
            mask = (layout.lengths == 0)[:, None]
            final = [s if i is None else i.where(mask, s) for i, s in zip(inputs.state, final, strict=True)]
        y = y.permute(2, 0, 1, 3) if layout.batch_first else y.transpose(1, 2)
        return ScanOutputs([y.flatten(2)], final)


BACKEND = OnnxBackend()


def _emit_scan_operators(spec: ScanSpec, layout: BatchLayout, inputs: ScanInputs) -> ScanOutputs:
    """Emit one `Scan` for each direction. The input projection precedes it, and padding keeps the state."""
    x, resets = inputs.x, layout.resets
    if layout.batch_first:
        x, resets = x.transpose(0, 1), None if resets is None else resets.T
    initial, flags, outputs, final_states = get_initial_state(spec, layout, inputs), {}, [], []
    if layout.lengths is not None:
        flags["is_active"] = (torch.arange(x.shape[0])[:, None] < layout.lengths).to(x.device)[..., None]
    if resets is not None:
        flags["resets"] = resets[..., None] & flags["is_active"] if flags else resets[..., None]
    for d, weights in enumerate(inputs.weights):
        sequences = {"x": x, "projection": linear(x, weights.weight_ih, weights.bias_ih), **flags}
        if d == 1:
            sequences = {name: sequence.flip(0) for name, sequence in sequences.items()}
        if d == 1 and resets is not None:
            # The reverse direction crosses an episode's boundary one step after its flag.
            steps = torch.arange(x.shape[0], device=x.device)
            previous = sequences["resets"].index_select(0, (steps - 1).clamp(min=0))
            sequences["resets"] = previous & (steps > 0)[:, None, None]
        state = [s[d].clone() for s in initial]
        *state, output = _emit_scan(spec, state, sequences, weights, (d, len(inputs.weights)))
        outputs.append(output.flip(0) if d else output)
        final_states.append(state)
    output = torch.cat(outputs, -1)
    final_state = [torch.stack(parts) for parts in zip(*final_states, strict=True)]
    return ScanOutputs([output.transpose(0, 1) if layout.batch_first else output], final_state)


def _emit_scan(
    spec: ScanSpec,
    initial: list[Tensor],
    sequences: dict[str, Tensor],
    weights: Weights,
    direction: tuple[int, int],
) -> list[Tensor]:
    """Return the final state, followed by the output."""
    constants = {
        name: w for name, w in weights._asdict().items() if w is not None and not name.endswith("_ih")
    }

    def run_step(*tensors: Tensor) -> list[Tensor]:
        state, values = (
            tensors[: len(initial)],
            dict(zip([*sequences, *constants], tensors[len(initial) :], strict=True)),
        )
        if "resets" in values:
            state = tuple(s.masked_fill(values["resets"], 0) for s in state)
        step_weights = Weights._make(values.get(name) for name in Weights._fields)
        step = ReferenceStep(
            spec, ScanInputs(values["x"], (), [step_weights]), values["projection"], direction
        )
        (output,), new_state = step.run_cell(state)
        if "is_active" in values:
            output = output.masked_fill(~values["is_active"], 0)
            new_state = [
                new.where(values["is_active"], old) for new, old in zip(new_state, state, strict=True)
            ]
        # The operator's results cannot alias each other or its arguments.
        return [value.clone() for value in (*new_state, output)]

    # Given tensors that require gradients, the exporter would also trace the loop's backward pass.
    groups = [[t.detach() for t in group] for group in (initial, sequences.values(), constants.values())]
    return list(record_scan(run_step, *groups))
