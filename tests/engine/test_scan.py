import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gatework.engine.backends.cpu import launch
from gatework.engine.backends.cpu.codegen.target import count_processors
from gatework.engine.backends.cpu.memory_plan import ThreadPartition
from gatework.engine.ir.program import trace_program
from gatework.engine.ir.shapes import ScanSizes
from gatework.engine.types import BatchLayout
from tests.engine.cases import (
    CPU,
    LAYOUTS,
    REFERENCE,
    SPECS,
    check_against_reference,
    make_random_case,
    run_forward_backward,
)

for_each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@for_each_spec
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.tuples(st.integers(1, 12), st.integers(1, 29), st.integers(1, 40), st.integers(2, 70)),
    directions=st.integers(1, 2),
    layout=st.sampled_from(LAYOUTS),
    bias=st.booleans(),
    parts=st.integers(1, 5),
    seed=st.integers(0, 999),
)
def test_matches_the_float64_reference(spec, sizes, directions, layout, bias, parts, seed):
    case = make_random_case(spec, *sizes, directions, layout, seed, bias)
    check_against_reference(case, ThreadPartition(min(parts, sizes[1]), 2, 1) if parts > 1 else None)


@for_each_spec
@pytest.mark.parametrize(
    "sizes, layout, partition",
    [
        ((1, 1, 1, 1), "time first", None),
        ((300, 1, 3, 17), "time first", None),
        ((2, 150, 5, 20), "packed", None),
        ((2, 2, 401, 390), "lengths, batch first", ThreadPartition(1, 1, 3)),
        ((12, 37, 130, 129), "lengths", ThreadPartition(1, 1, 3)),
    ],
)
def test_matches_at_chunk_and_block_boundaries_and_with_intra_op_threads(spec, sizes, layout, partition):
    check_against_reference(make_random_case(spec, *sizes, directions=2, layout=layout), partition)


@for_each_spec
def test_empty_sequences_preserve_the_initial_state(spec):
    _, batch, inputs = make_random_case(spec, 3, 4, 2, 5, directions=2)
    check_against_reference((spec, batch._replace(lengths=torch.zeros(4, dtype=torch.int64)), inputs))


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_results_are_bitwise_reproducible_for_a_thread_count(threads):
    case, previous = make_random_case(SPECS["lstm"], 20, 45, 30, 70, 2, "lengths"), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_against_reference(case)
        first, *others = (run_forward_backward(CPU, case, torch.float32) for _ in range(4))
    finally:
        torch.set_num_threads(previous)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@for_each_spec
def test_nan_propagation_matches_the_reference(spec):
    case = make_random_case(spec, 6, 3, 4, 20)
    case[2].x[2, 1, 0] = math.nan
    gw_layer, expected = (backend.run_scan(*case).sequences[0] for backend in (CPU, REFERENCE))
    assert torch.equal(gw_layer.isnan(), expected.isnan())
    assert gw_layer[2:, 1].isnan().all()


def test_padding_is_never_read():
    spec, batch, inputs = make_random_case(SPECS["gru"], 9, 6, 4, 20, 2, "lengths")
    inputs.x[torch.arange(9)[:, None] >= batch.lengths] = math.nan
    check_against_reference((spec, batch, inputs))


def test_denormal_mode_is_restored_after_a_call():
    case = make_random_case(SPECS["rnn_tanh"], 50, 64, 8, 64)

    def count_denormals_after_first_scan():
        CPU.run_scan(*case)
        return (torch.full((100_000,), 1e-30) * 1e-10).view(torch.int32).count_nonzero()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(count_denormals_after_first_scan).result() == 100_000


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda w: w._replace(weight_ih=w.weight_ih[:, :-1]),
        lambda w: w._replace(weight_hh=w.weight_hh[:-1]),
        lambda w: w._replace(weight_hh=w.weight_hh[:, :-1]),
        lambda w: w._replace(bias_hh=w.bias_hh[:-1]),
        lambda w: w._replace(bias_ih=w.bias_ih.half()),
        lambda w: w._replace(weight_ch=None),
        lambda w: w._replace(weight_ch=w.weight_ch.to("meta")),
    ],
)
def test_invalid_weights_raise_before_launch(corrupt):
    spec, batch, inputs = make_random_case(SPECS["peephole_lstm"], 3, 2, 4, 5)
    with pytest.raises(RuntimeError, match="shape"):
        CPU.run_scan(spec, batch, inputs._replace(weights=[corrupt(inputs.weights[0])]))


@pytest.mark.parametrize(
    "batch",
    [
        BatchLayout(2, 4),
        BatchLayout(2, 3, lengths=torch.tensor([4, 1])),
        BatchLayout(2, 3, lengths=torch.tensor([-1, 1])),
        BatchLayout(2, 3, lengths=torch.tensor([1])),
        BatchLayout(2, 3, batch_sizes=torch.tensor([2, 1, 3])),
        BatchLayout(2, 3, batch_sizes=torch.tensor([2, 2, 1])),
    ],
)
def test_out_of_bounds_layout_raises_before_launch(batch):
    spec, _, inputs = make_random_case(SPECS["lstm"], 3, 2, 4, 5)
    with pytest.raises(ValueError):
        CPU.run_scan(spec, batch, inputs)


@pytest.mark.parametrize("partition", [ThreadPartition(1, 1, 3), ThreadPartition(4, 4, 1)])
def test_a_team_gives_the_same_bits_with_fewer_and_more_threads_than_slots(partition, monkeypatch):
    monkeypatch.setattr(launch, "choose_partition", lambda *_: partition)
    case, previous, results = make_random_case(SPECS["lstm"], 9, 8, 30, 200), torch.get_num_threads(), []
    try:
        for thread_count in (1, 2, 2, 13, 13):
            torch.set_num_threads(thread_count)
            results.append(run_forward_backward(CPU, case, torch.float32))
    finally:
        torch.set_num_threads(previous)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_a_scan_uses_at_most_one_thread_for_each_processor():
    program, sizes = trace_program(SPECS["lstm"]), ScanSizes(100_000, 1000, 100, 32, 32, 32, 1)
    partition = launch.choose_partition(program, sizes, 4 * os.cpu_count())
    assert partition.worker_count * partition.intra_op_threads <= os.cpu_count()


def test_openmp_binding_does_not_reduce_the_processor_count(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr(os, "environ", {})
    assert count_processors.__wrapped__() == 1
    monkeypatch.setattr(os, "environ", {"OMP_PROC_BIND": "true"})
    assert count_processors.__wrapped__() == os.cpu_count()
