"""Random scans, and the check that the CPU backend matches the float64 reference."""

import math
from contextlib import contextmanager
from unittest import mock

import torch

from examples.own_cells import MGU, SLSTM
from gatework import cells
from gatework.engine.backends.cpu import launch
from gatework.engine.backends.cpu.buffer_pool import pool
from gatework.engine.backends.cpu.memory_plan import GUARD_SIZE
from gatework.engine.dispatch import get_backend
from gatework.engine.types import BatchLayout, ScanInputs, ScanSpec, Weights

CPU, REFERENCE = get_backend("cpu"), get_backend("reference")
SPECS = {cell.name: ScanSpec(cell) for cell in (*cells.CLASSIC_CELLS, MGU, SLSTM)} | {
    "projected": ScanSpec(cells.LSTM, projected=True),
    "masked": ScanSpec(cells.RESET_BEFORE_GRU, masked=True),
    "all_options": ScanSpec(cells.PEEPHOLE_LSTM, projected=True, masked=True, traced=True),
}
LAYOUTS = ("time first", "batch first", "lengths", "lengths, batch first", "packed")
MARGIN = 64


def make_random_case(
    spec,
    step_count,
    batch_size,
    input_size,
    hidden_size,
    directions=1,
    layout="time first",
    seed=0,
    bias=True,
):
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(*shape, scale=1.0):
        return (torch.rand(shape, generator=generator) * 2 - 1) * scale

    batch = BatchLayout(batch_size, step_count, "batch first" in layout)
    leading = (batch_size, step_count) if batch.batch_first else (step_count, batch_size)
    lengths = torch.randint(step_count + 1, (batch_size,), generator=generator)
    if "lengths" in layout:
        batch = batch._replace(lengths=lengths)
    if layout == "packed":
        lengths[0] = step_count
        batch = batch._replace(batch_sizes=(lengths.clamp(min=1) > torch.arange(step_count)[:, None]).sum(1))
        leading = (int(batch.batch_sizes.sum()),)

    cell, scale = spec.cell, hidden_size**-0.5
    rows, output_size = (
        len(cell.gates) * hidden_size,
        max(hidden_size * 2 // 3, 1) if spec.projected else hidden_size,
    )
    widths = [output_size] + [hidden_size] * (len(cell.states) - 1)
    recurrent_rows = len(cell.recurrent_gates) * hidden_size
    weights = [
        Weights(
            sample_uniform(rows, input_size, scale=input_size**-0.5),
            sample_uniform(recurrent_rows, output_size // cell.head_count, scale=scale)
            if recurrent_rows
            else None,
            *[sample_uniform(count) if bias and count else None for count in (rows, recurrent_rows)],
            sample_uniform(output_size, hidden_size, scale=scale) if spec.projected else None,
            sample_uniform(len(cell.vectors) * hidden_size) if cell.vectors else None,
        )
        for _ in range(directions)
    ]
    state = [sample_uniform(directions, batch_size, width) if bias else None for width in widths]
    mask = (sample_uniform(directions, batch_size, output_size) > -0.5) / 0.75 if spec.masked else None
    probes = [sample_uniform(*leading, directions * width, scale=0.1) for width in widths if spec.traced]
    noise = [sample_uniform(*leading, directions * hidden_size).abs() for _ in range(spec.get_noise_count())]
    return spec, batch, ScanInputs(sample_uniform(*leading, input_size), state, weights, mask, probes, noise)


def run_forward_backward(backend, case, dtype, allocate_copy=torch.clone):
    """Return the outputs, final state and every gradient, by name. Upstream gradients are seeded."""
    spec, batch, inputs = case
    tensors = [None if t is None else allocate_copy(t.to(dtype)) for t in inputs.flatten()]
    inputs = ScanInputs.unflatten(spec, tensors)
    constants = [id(t) for t in (None, inputs.mask, *inputs.noise)]
    sources = {f"gradient {n}": t.requires_grad_() for n, t in enumerate(tensors) if id(t) not in constants}
    sequences, state = backend.run_scan(spec, batch, inputs)
    results, generator = [*sequences, *state], torch.Generator().manual_seed(1)
    upstream = [allocate_copy(torch.randn(r.shape, generator=generator).to(dtype)) for r in results]
    gradients = torch.autograd.grad(results, list(sources.values()), upstream, materialize_grads=True)
    return {f"result {n}": r.detach() for n, r in enumerate(results)} | dict(
        zip(sources, gradients, strict=True)
    )


@contextmanager
def guard_memory():
    """Give the kernels NaN-filled buffers between NaN margins, and check that no margin or gap is written."""
    allocations, call = [], launch._call_kernel

    def allocate(shape):
        allocations.append(torch.full((math.prod(shape) + 2 * MARGIN,), math.nan))
        return torch.from_numpy(allocations[-1].numpy()[MARGIN:-MARGIN].reshape(shape))

    def call_and_check_guards(scan_launch, plan, is_backward, saved, tensors):
        call(scan_launch, plan, is_backward, saved, tensors)
        buffers = (saved, allocations[-1][MARGIN:-MARGIN])
        for buffer, guards in zip(buffers, plan.guard_offsets, strict=True):
            assert buffer is None or all(
                buffer[offset : offset + GUARD_SIZE].isnan().all() for offset in guards
            )

    with (
        mock.patch.object(pool, "allocate", allocate),
        mock.patch.object(launch, "_call_kernel", call_and_check_guards),
    ):
        yield lambda tensor: allocate(tensor.shape).copy_(tensor)
    assert all(buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all() for buffer in allocations)


def assert_relative_error(actual, expected, tolerance=1e-4):
    """Each tensor's error is measured against its own largest value."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        limit = tolerance * value.abs().max().item() + 1e-30
        torch.testing.assert_close(
            actual[name],
            value,
            rtol=0,
            atol=limit,
            check_dtype=False,
            msg=lambda m, name=name: f"{name}: {m}",
        )


def check_against_reference(case, partition=None):
    expected = run_forward_backward(REFERENCE, case, torch.float64)
    choose = launch.choose_partition if partition is None else lambda *_: partition
    with guard_memory() as allocate_copy, mock.patch.object(launch, "choose_partition", choose):
        actual = run_forward_backward(CPU, case, torch.float32, allocate_copy)
        with torch.no_grad():
            sequences, state = CPU.run_scan(*case)
    assert_relative_error(actual, expected)
    for n, result in enumerate([*sequences, *state]):
        assert torch.equal(result, actual[f"result {n}"])
