"""A stack that runs as one autograd node, and the values that its forward pass saves."""

import copy
import math

import pytest
import torch

import gatework as gw
from gatework import cells
from gatework.engine.backends.cpu import training_plan
from gatework.engine.backends.cpu.memory_plan import ThreadPartition
from gatework.engine.backends.cpu.saved_values import plan_saved_values
from gatework.engine.ir.program import trace_program
from gatework.engine.types import ScanSpec
from tests.engine.cases import SPECS, check_against_reference, make_random_case
from tests.nn.parity import (
    assert_close_results,
    compute_weighted_sum,
    make_layer_pair,
    make_random_state,
    run_forward_backward,
)


@pytest.fixture(autouse=True)
def poison_workspace(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(training_plan, "acquire_workspace", lambda size: torch.full((size,), math.nan))
    monkeypatch.setattr(training_plan, "release_workspace", lambda *_: None)


def make_noncontiguous_copy(tensor):
    return tensor.detach().repeat_interleave(2, -1)[..., ::2]


@pytest.mark.parametrize("has_input_gradient", [False, True])
@pytest.mark.parametrize("lengths", [None, [5, 0, 3]])
def test_stack_matches_float64_with_frozen_weights(has_input_gradient, lengths):
    layer = gw.nn.LSTM(23, 9, num_layers=4, bidirectional=True)
    for name in ("weight_hh_l0_reverse", "weight_ih_l2", "bias_hh_l3"):
        getattr(layer, name).requires_grad_(False)
    x, state = torch.randn(5, 3, 23, requires_grad=has_input_gradient), make_random_state(layer, 3)
    assert "StackScan" in layer(x, state, lengths)[0].grad_fn.name()
    expected = run_forward_backward(
        copy.deepcopy(layer).double(), x.double(), tuple(s.double() for s in state), lengths
    )
    assert_close_results(run_forward_backward(layer, x, state, lengths), expected)


def test_large_stack_has_a_node_for_each_layer(monkeypatch):
    monkeypatch.setattr(training_plan, "_MAX_SIZE", 0)
    (layer, torch_layer), x = make_layer_pair("LSTM", 3, 7, 2, bidirectional=True), torch.randn(11, 2, 3)
    assert "StackScan" not in layer(x)[0].grad_fn.name()
    assert_close_results(run_forward_backward(layer, x), run_forward_backward(torch_layer, x))


def test_backward_validates_tensors_that_changed_after_forward():
    (layer, torch_layer), x = make_layer_pair("GRU", 4, 6, 2), torch.randn(5, 3, 4)
    expected = torch.autograd.grad(compute_weighted_sum(torch_layer(x)), [*torch_layer.parameters()])
    for _ in range(3):  # The second call creates the guards.
        run_forward_backward(layer, x)
    with torch.autograd.graph.saved_tensors_hooks(make_noncontiguous_copy, lambda tensor: tensor):
        hooked_loss = compute_weighted_sum(layer(x))
    loss = compute_weighted_sum(layer(x))
    layer.weight_hh_l1.data = make_noncontiguous_copy(layer.weight_hh_l1)
    for value in (hooked_loss, loss):
        assert_close_results(torch.autograd.grad(value, [*layer.parameters()], retain_graph=True), expected)
    layer.weight_hh_l1.data = torch.zeros(2, 2)
    with pytest.raises(RuntimeError, match="shape"):
        loss.backward()


def test_attribute_that_shadows_a_parameter_is_used():
    layers, x = make_layer_pair("GRU", 4, 6), torch.randn(5, 3, 4)
    for layer in layers:
        vars(layer)["weight_hh_l0"] = layer.weight_hh_l0 * 2
    assert_close_results(*(layer(x) for layer in layers))
    with torch.no_grad():
        assert_close_results(*(layer(x) for layer in layers))


@pytest.mark.parametrize("cell, slot_count", [(cells.RNN_TANH, 1), (cells.LSTM, 4), (cells.GRU, 3)])
def test_classic_cells_save_their_activations_in_slots(cell, slot_count):
    saved = plan_saved_values(trace_program(ScanSpec(cell)))
    assert sum(kind == "slot" for kind, _ in saved.forward.stages[-1]) == slot_count
    assert saved.activation_count == saved.statistic_count == 0


@pytest.mark.parametrize("spec", [SPECS["lstm"], SPECS["all_options"]], ids=["lstm", "all_options"])
def test_transposed_weight_gradients_of_partitions_and_chunks(spec):
    check_against_reference(make_random_case(spec, 9, 43, 137, 131), ThreadPartition(2, 2, 1))
