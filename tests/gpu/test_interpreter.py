"""The generated kernels in Triton's interpreter, against the float64 reference. No GPU is needed."""

from itertools import cycle, product
from unittest import mock

import pytest
import torch

pytest.importorskip("triton", "3.9")  # Earlier interpreters fail with NumPy 2.4.

from gatework.engine.backends.triton import compiler, tuning
from gatework.engine.backends.triton.elementwise import FORMATTERS
from gatework.engine.backends.triton.spec import KernelConfig
from gatework.engine.ir.ops import OPERATION_NAMES
from tests.engine.cases import (
    LAYOUTS,
    REFERENCE,
    assert_relative_error,
    make_random_case,
    run_forward_backward,
)
from tests.gpu.cases import (
    ALL_SPECS,
    FUNCTIONS,
    TRITON,
    check_operations,
    fill_new_tensors_with_nan,
    make_case_with_resets,
    select_config,
    use_tf32,
)
from tests.gpu.interpreter import interpret_kernels

HIDDEN_SIZE = 19
# Forward and backward configurations that divide 19 units and 3 rows unevenly.
CONFIGS = {
    "local": [KernelConfig(True, 32, 4, 32, 2, False), KernelConfig(True, 32, 4, 32, 2, False, 2)],
    "exchange": [KernelConfig(True, 16, 4, 32, 2, True, 2), KernelConfig(True, 16, 4, 16, 4, True)],
    "per_gate": [KernelConfig(True, 16, 2, 16, 1, True, stacks_gates=False, register_tile_count=1)] * 2,
    "streaming": [KernelConfig(False, 16, 4, 16, 4, True)] * 2,
    "per_step": [KernelConfig(False, 16, 4, 16, 4, False)] * 2,
}
PAIRS = [
    *zip(ALL_SPECS, cycle(["local", "exchange"])),
    ("all_options", "per_gate"),
    ("all_options", "streaming"),
    *product(["gru", "no_products", "three_levels"], ["per_step"]),
]


@pytest.fixture(autouse=True)
def use_interpreter():
    with interpret_kernels(tuning.DeviceLimits(4, 100_000)), fill_new_tensors_with_nan():
        yield


def force_configs(name):
    return mock.patch.object(
        tuning, "list_configs", lambda _, __, is_backward, ___: [CONFIGS[name][is_backward]]
    )


def check_case(case, dtype=torch.float32, tolerance=1e-5):
    expected = run_forward_backward(REFERENCE, case, torch.float64)
    assert_relative_error(run_forward_backward(TRITON, case, dtype), expected, tolerance)


@pytest.mark.parametrize("index", range(len(PAIRS)), ids=["-".join(pair) for pair in PAIRS])
def test_kernels_match_reference(index):
    (spec_name, config_name), directions = PAIRS[index], 2 if index % 3 == 1 else 1
    layout, has_bias = LAYOUTS[index % len(LAYOUTS)], index % 7 != 3
    with force_configs(config_name):
        check_case(
            make_random_case(ALL_SPECS[spec_name], 3, 3, 2, HIDDEN_SIZE, directions, layout, index, has_bias)
        )


@pytest.mark.parametrize(
    "name, config_name, layout",
    [
        ("zoneout_heads", "exchange", "packed"),
        ("zoneout_heads", "per_step", "lengths"),
        ("min_gru", "local", "batch first"),
    ],
)
def test_resets_masks_heads_and_pruned_weights_match_reference(name, config_name, layout):
    with force_configs(config_name):
        check_case(make_case_with_resets(name, 3, 3, 18, 2, layout))


@pytest.mark.parametrize("config_index, input_size", [(0, 12), (-1, 24)], ids=["resident", "per_step"])
def test_reductions_and_raw_input_match_reference(config_index, input_size):
    with select_config(config_index):
        check_case(
            make_case_with_resets("every_feature", 3, 1 - config_index, 12, 2, "time first", input_size)
        )


@pytest.mark.parametrize("name, layout", [("layer_norm", "packed"), ("reduced_levels", "lengths")])
def test_reductions_span_the_tiles_of_a_product(name, layout):
    with force_configs("streaming" if name == "layer_norm" else "per_step"):
        check_case(make_case_with_resets(name, 2, 2, HIDDEN_SIZE, 1, layout))


def test_exchange_buffers_are_reused_and_a_large_batch_takes_several_launches():
    with force_configs("per_gate"):
        check_case(make_random_case(ALL_SPECS["rnn_tanh"], 7, 5, 2, HIDDEN_SIZE))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-3), (torch.float16, 4e-3)])
def test_reduced_precision_with_the_selected_configuration(dtype, tolerance):
    with use_tf32(True):
        check_case(make_random_case(ALL_SPECS["lstm"], 3, 2, 2, 5), dtype, tolerance)


def test_nan_in_padding_reaches_no_result():
    spec, layout, inputs = make_random_case(ALL_SPECS["rnn_tanh"], 3, 2, 2, 1)
    inputs.x[1:, 0] = torch.nan
    check_case((spec, layout._replace(lengths=torch.tensor([1, 3])), inputs))


def test_a_refused_launch_falls_back_to_a_launch_per_step():
    load_kernel = compiler.load_kernel

    def refuse_unless_per_step(spec, config, *args):
        if config.is_resident or config.is_cooperative:
            raise compiler.ResourceError("too many blocks in cooperative launch")
        return load_kernel(spec, config, *args)

    with mock.patch.object(compiler, "load_kernel", refuse_unless_per_step):
        check_case(make_random_case(ALL_SPECS["rnn_relu"], 2, 1, 2, 3))


def test_every_operation_matches_float64():
    assert FORMATTERS.keys() == OPERATION_NAMES
    with mock.patch.object(tuning, "list_configs", lambda *_: [KernelConfig(True, 256, 1, 256, 4, False)]):
        check_operations(list(FUNCTIONS), "cpu")


@pytest.mark.parametrize(
    "layout_changes, input_changes, message",
    [
        ({"lengths": torch.tensor([1, 4])}, {}, "lengths must be 2 values from 0 to 3"),
        ({"lengths": torch.tensor([1])}, {}, "lengths must be 2 values"),
        ({"step_count": 4}, {}, "Expected 4 steps of 2 rows"),
        (
            {"batch_sizes": torch.tensor([2, 1, 2])},
            {"x": torch.zeros(5, 2)},
            "batch_sizes must be non-increasing",
        ),
        ({"batch_sizes": torch.tensor([2, 2, 2])}, {"x": torch.zeros(5, 2)}, "sum to the input's 5 rows"),
        ({}, {"state": [torch.zeros(1, 1, 4)]}, r"tensor of shape \(1, 2, 4\)"),
        ({}, {"state": [torch.zeros(1, 2, 4, dtype=torch.float16)]}, "got torch.float16"),
    ],
)
def test_inconsistent_arguments_are_rejected_before_a_launch(layout_changes, input_changes, message):
    spec, layout, inputs = make_random_case(ALL_SPECS["gru"], 3, 2, 2, 4)
    with pytest.raises((RuntimeError, ValueError), match=message):
        TRITON.run_scan(spec, layout._replace(**layout_changes), inputs._replace(**input_changes))
