"""The reference backend: the cell's equations in a Python loop, on any device and dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gatework.engine.backends.base import Backend, Path
from gatework.engine.ir.shapes import check_raw_input
from gatework.engine.types import BatchLayout, LayerStep, ScanInputs, ScanOutputs, ScanSpec, Weights


class ReferenceBackend(Backend):
    path = Path("reference", "no other backend supports the call")

    def run_scan(self, spec: ScanSpec, layout: BatchLayout, inputs: ScanInputs) -> ScanOutputs:
        x, directions, initial = inputs.x, len(inputs.weights), get_initial_state(spec, layout, inputs)
        if x.dim() == 2 and layout.batch_sizes is None:
            step_inputs = inputs._replace(mask=None if inputs.mask is None else inputs.mask[0])
            projection = linear(x, inputs.weights[0].weight_ih, inputs.weights[0].bias_ih)
            step = ReferenceStep(spec, step_inputs, projection)
            return ScanOutputs(*step.run_cell([s[0] for s in initial]))
        flat_x, outputs, final_states = x.flatten(0, -2), [], []
        for d, weights in enumerate(inputs.weights):
            order, positions, sizes = _compute_packing(layout, reverse=d == 1, device=x.device)
            probes, noise = (
                [t.flatten(0, -2).chunk(directions, -1)[d][positions] for t in tensors]
                for tensors in (inputs.probes, inputs.noise)
            )
            mask = None if inputs.mask is None else inputs.mask[d][order]
            packed = ScanInputs(
                flat_x[positions], [s[d][order] for s in initial], [weights], mask, probes, noise
            )
            resets = None if layout.resets is None else layout.resets.reshape(-1, 1)[positions]
            sequences, state = _run_time_loop(spec, sizes, packed, resets, (d, directions))
            zeros = [s.new_zeros(flat_x.shape[0], s.shape[-1]) for s in sequences]
            outputs.append([z.index_copy(0, positions, s) for z, s in zip(zeros, sequences, strict=True)])
            final_states.append([s[order.argsort()] for s in state])
        sequences = [torch.cat(s, -1).unflatten(0, x.shape[:-1]) for s in zip(*outputs, strict=True)]
        return ScanOutputs(sequences, [torch.stack(s) for s in zip(*final_states, strict=True)])


BACKEND = ReferenceBackend()


def get_initial_state(spec: ScanSpec, layout: BatchLayout, inputs: ScanInputs) -> list[Tensor]:
    """Return each state as (D, B, width), with zeros in place of None."""
    hidden_size, output_size = inputs.weights[0].get_widths(spec.cell)
    widths = [output_size] + [hidden_size] * (len(inputs.state) - 1)
    pairs = zip(inputs.state, [(len(inputs.weights), layout.batch_size, w) for w in widths], strict=True)
    return [inputs.x.new_zeros(shape) if s is None else s.reshape(shape) for s, shape in pairs]


def get_traced_names(spec: ScanSpec, weights: Weights) -> tuple[str, ...]:
    """Return the names of a traced scan's sequences, by running the equations on an empty batch."""
    cell, zeros = spec.cell, weights.weight_ih.new_zeros
    hidden_size, output_size = weights.get_widths(cell)
    empty = zeros(0, hidden_size)
    inputs = ScanInputs(empty, (), [weights], noise=[empty] * spec.get_noise_count())
    step = ReferenceStep(ScanSpec(cell, training=spec.training), inputs, zeros(0, len(weights.weight_ih)))
    step.run_cell([zeros(0, output_size), *[empty] * (len(cell.states) - 1)])
    return (*cell.states, *step.shown_values)


def _compute_packing(layout: BatchLayout, reverse: bool, device: Any) -> tuple[Tensor, Tensor, list[int]]:
    """Return the sequence indices by descending length, the input rows in packed order, the batch sizes."""
    batch_size, step_count = layout[:2]
    steps, order = torch.arange(step_count, device="cpu"), torch.arange(batch_size, device="cpu")
    starts, stride = (steps, step_count) if layout.batch_first else (steps * batch_size, 1)
    lengths = torch.full_like(order, step_count)
    if layout.batch_sizes is not None:
        starts = layout.batch_sizes.cumsum(0) - layout.batch_sizes
        lengths = (layout.batch_sizes[:, None] > order).sum(0)
    elif layout.lengths is not None:
        lengths, order = layout.lengths.sort(descending=True, stable=True)
    times = (lengths - 1 - steps[:, None]).clamp(min=0) if reverse else steps[:, None]
    positions = starts[times] + order * stride
    if layout.batch_sizes is None and layout.lengths is None:
        return order.to(device), positions.flatten().to(device), [batch_size] * step_count
    is_active = steps[:, None] < lengths
    return order.to(device), positions[is_active].to(device), is_active.sum(1).tolist()


def _run_time_loop(
    spec: ScanSpec, batch_sizes: list[int], packed: Any, resets: Any, direction: tuple[int, int]
) -> tuple[list[Tensor], list[Tensor]]:
    x, state, (weights,), mask = packed[:4]
    projections, steps = (
        linear(x, weights.weight_ih, weights.bias_ih).split(batch_sizes),
        x.split(batch_sizes),
    )
    probes, noise = ([t.split(batch_sizes) for t in tensors] for tensors in (packed.probes, packed.noise))
    # The reverse direction crosses an episode's boundary one step after its flag.
    step_resets = (
        [None] * len(steps) if resets is None else [None] * direction[0] + [*resets.split(batch_sizes)]
    )
    outputs, finished_states = [], []
    for t, batch_size in enumerate(batch_sizes):
        if batch_size < state[0].shape[0]:
            finished_states.append([s[batch_size:] for s in state])
            state, mask = [s[:batch_size] for s in state], None if mask is None else mask[:batch_size]
        if (is_reset := step_resets[t]) is not None:
            state = [s.masked_fill(is_reset[:batch_size], 0) for s in state]
        inputs = ScanInputs(steps[t], (), [weights], mask, [p[t] for p in probes], [n[t] for n in noise])
        output, state = ReferenceStep(spec, inputs, projections[t], direction).run_cell(state)
        outputs.append(output)
    final_state = [torch.cat(parts) for parts in zip(state, *reversed(finished_states), strict=True)]
    return [torch.cat(parts) for parts in zip(*outputs, strict=True)], final_state


class ReferenceStep(LayerStep):
    """One step of one direction. `direction` is its index, and the number of directions."""

    def __init__(
        self, spec: ScanSpec, inputs: Any, projection: Tensor, direction: tuple[int, int] = (0, 1)
    ) -> None:
        super().__init__(spec, inputs.mask, inputs.probes, inputs.noise)
        self._x, (self._weights,), self._direction = inputs.x, inputs.weights, direction
        self._input_projections = projection.chunk(len(spec.cell.gates), -1)
        self._products: list[tuple[Tensor, tuple[Tensor, ...]]] = []

    def input(self, name: str) -> Tensor:
        return self._input_projections[self.get_index("gates", name)]

    def vector(self, name: str) -> Tensor:
        return self._weights.weight_ch.chunk(len(self.spec.cell.vectors))[self.get_index("vectors", name)]

    def raw_input(self) -> Tensor:
        (index, count), hidden_size = self._direction, self._input_projections[0].shape[-1]
        check_raw_input(self._x.shape[-1], hidden_size, count)
        return (self._x if self._x.shape[-1] == hidden_size else self._x.chunk(count, -1)[index]).clone()

    def multiply_recurrent(self, name: str, operand: Tensor, add_input: bool) -> Tensor:
        index = self.get_index("recurrent_gates", name)
        product = self._get_products(operand)[index]
        return self.input(name) + product if add_input else product

    def project_output(self, h: Tensor) -> Tensor:
        return linear(h, self._weights.weight_hr)

    def _get_products(self, operand: Tensor) -> tuple[Tensor, ...]:
        for cached_operand, products in self._products:
            if cached_operand is operand:
                return products
        weight, bias, cell = self._weights.weight_hh, self._weights.bias_hh, self.spec.cell
        if cell.head_count == 1:
            product = linear(operand, weight, bias)
        else:
            size = weight.shape[1]
            blocks = weight.reshape(len(cell.recurrent_gates), cell.head_count, size, size)
            heads = operand.unflatten(1, (cell.head_count, size))
            product = torch.einsum("bki,gkoi->bgko", heads, blocks).flatten(1)
            product = product if bias is None else product + bias
        self._products.append((operand, product.chunk(len(cell.recurrent_gates), -1)))
        return self._products[-1][1]
