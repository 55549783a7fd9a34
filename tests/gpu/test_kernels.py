"""The generated kernels on a GPU, against the float64 reference."""

from unittest import mock

import pytest
import torch

from gatework.engine.backends.triton import compiler, tuning
from gatework.engine.types import ScanInputs
from tests.engine.cases import (
    LAYOUTS,
    REFERENCE,
    assert_relative_error,
    make_random_case,
    run_forward_backward,
)
from tests.gpu.cases import (
    ALL_SPECS,
    FEATURE_SPECS,
    FUNCTIONS,
    REQUIRES_GPU,
    TRITON,
    check_operations,
    fill_new_tensors_with_nan,
    make_case_with_resets,
    select_config,
    use_tf32,
)

pytestmark = REQUIRES_GPU

# About ten times the unit roundoff of a product's operands, and more for float32's longer error chains.
PRECISIONS = {
    "ieee": (torch.float32, 2e-5),
    "tf32": (torch.float32, 5e-3),
    "float16": (torch.float16, 5e-3),
    "bfloat16": (torch.bfloat16, 4e-2),
}
# Where a derivative jumps, a rounded input can land on the other side, so only float32 is comparable.
SMOOTH_SPECS = [name for name in ALL_SPECS if name not in ("rnn_relu", "exponential_lstm")]


def check_case(case, precision):
    dtype, tolerance = PRECISIONS[precision]
    expected = run_forward_backward(REFERENCE, case, torch.float64, torch.Tensor.cuda)
    with use_tf32(precision == "tf32"), fill_new_tensors_with_nan():
        actual, repeated = (run_forward_backward(TRITON, case, dtype, torch.Tensor.cuda) for _ in range(2))
    assert_relative_error(actual, expected, tolerance)
    torch.testing.assert_close(repeated, actual, rtol=0, atol=0)


def make_varied_case(name, step_count, batch_size, hidden_size):
    seed = list(ALL_SPECS).index(name) + hidden_size
    options = (1 + seed % 2, LAYOUTS[seed % len(LAYOUTS)], seed, seed % 7 != 0)
    return make_random_case(ALL_SPECS[name], step_count, batch_size, 5, hidden_size, *options)


@pytest.mark.parametrize("hidden_size", [19, 131])
@pytest.mark.parametrize("name", ALL_SPECS)
def test_float32_matches_reference(name, hidden_size):
    check_case(make_varied_case(name, 9, 5, hidden_size), "ieee")


@pytest.mark.parametrize("batch_size, hidden_size", [(3, 20), (37, 101), (7, 300)])
@pytest.mark.parametrize("name", SMOOTH_SPECS)
def test_tf32_matches_reference(name, batch_size, hidden_size):
    check_case(make_varied_case(name, 12, batch_size, hidden_size), "tf32")


@pytest.mark.parametrize("hidden_size", [33, 260])
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["lstm", "gru", "all_options"])
def test_half_precision_matches_reference(name, precision, hidden_size):
    check_case(make_varied_case(name, 12, 6, hidden_size), precision)


@pytest.mark.parametrize(
    "step_count, batch_size, hidden_size",
    [(1, 1, 1), (2, 300_000, 2), (5, 1500, 200), (600, 32, 512), (6, 20, 650), (4, 3, 1024), (3, 70, 2100)],
)
def test_extreme_sizes_match_reference(step_count, batch_size, hidden_size):
    check_case(make_random_case(ALL_SPECS["lstm"], step_count, batch_size, 3, hidden_size), "tf32")


@pytest.mark.parametrize("config_index", [-2, -1], ids=["streaming", "per_step"])
@pytest.mark.parametrize(
    "name, precision", [("gru", "tf32"), ("all_options", "bfloat16"), ("three_levels", "tf32")]
)
def test_streaming_matches_reference(name, precision, config_index):
    with select_config(config_index):
        check_case(make_varied_case(name, 7, 35, 70), precision)


@pytest.mark.parametrize(
    "hidden_size, layout, precision",
    [(24, "packed", "ieee"), (48, "batch first", "tf32"), (300, "lengths", "tf32")],
)
@pytest.mark.parametrize("name", FEATURE_SPECS)
def test_resets_and_other_cell_features_match_reference(name, hidden_size, layout, precision):
    spec, layout, inputs = make_case_with_resets(name, 6, 5, hidden_size, 2, layout)
    check_case((spec, layout._replace(resets=layout.resets.cuda()), inputs), precision)


def test_a_grid_that_cannot_be_resident_falls_back_to_a_launch_per_step():
    limits = tuning.get_device_limits(torch.device("cuda"))._replace(multiprocessor_count=100_000)
    with (
        mock.patch.object(tuning, "get_device_limits", lambda _: limits),
        mock.patch.object(compiler, "load_kernel", wraps=compiler.load_kernel) as load_kernel,
    ):
        check_case(make_random_case(ALL_SPECS["lstm"], 2, 4000, 3, 512), "tf32")
    assert not load_kernel.call_args.args[1].is_cooperative


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_sequence_neither_hangs_nor_affects_others(value):
    spec, layout, inputs = make_random_case(ALL_SPECS["rnn_relu"], 9, 4, 3, 300)
    inputs.x[2, 1] = value
    with use_tf32(True):
        actual = run_forward_backward(TRITON, (spec, layout, inputs), torch.float32, torch.Tensor.cuda)
    expected = run_forward_backward(REFERENCE, (spec, layout, inputs), torch.float64, torch.Tensor.cuda)
    actual, expected = actual["result 0"].double(), expected["result 0"]
    assert actual[4:, 1].isnan().all()
    torch.testing.assert_close(actual[:, [0, 2, 3]], expected[:, [0, 2, 3]], rtol=0, atol=5e-3)


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    spec, layout, inputs = make_random_case(ALL_SPECS["rnn_tanh"], 130, 4, 1, 64, bias=False)
    small = ScanInputs.unflatten(spec, [None if t is None else t.cuda().half() for t in inputs.flatten()])
    large = small._replace(x=small.x.repeat(1, 2**16, 1))
    expected = TRITON.run_scan(spec, layout, small).sequences[0]
    actual = TRITON.run_scan(spec, layout._replace(batch_size=2**18), large).sequences[0]
    assert actual.numel() > 2**31
    torch.testing.assert_close(actual[:, -4:], expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("part", range(3))
def test_every_operation_matches_float64(part):
    check_operations(list(FUNCTIONS)[part::3], "cuda")
