"""The selected configurations compile for real GPUs and fit their limits. No GPU is needed."""

from itertools import product

import pytest

from gatework.engine.backends.triton import compiler, tuning
from gatework.engine.backends.triton.spec import KernelSpec
from gatework.engine.ir.program import trace_program
from tests.gpu.cases import ALL_SPECS, REDUCING_SPECS

# By compute capability: the A100, the RTX 3060 and the H100.
DEVICES = {
    80: tuning.DeviceLimits(108, 166_912),
    86: tuning.DeviceLimits(28, 101_376),
    90: tuning.DeviceLimits(132, 232_448),
}


def make_kernel_spec(name, hidden_size, precision, direction_count=1):
    spec = (ALL_SPECS | REDUCING_SPECS)[name]
    output_size = hidden_size // 2 + 1 if spec.projected else hidden_size
    return KernelSpec(trace_program(spec), hidden_size, output_size, direction_count, precision)


@pytest.mark.parametrize(
    "capability, name, hidden_size, precision, is_resident",
    [
        (90, "lstm", 64, "tf32", True),
        (90, "reset_before_gru", 200, "bfloat16", True),
        (80, "gru", 256, "tf32", True),
        (80, "rnn_tanh", 4000, "float16", False),
        (90, "reduced_levels", 300, "tf32", False),
    ],
)
@pytest.mark.parametrize("is_backward", [False, True])
def test_kernel_fits_shared_memory(capability, name, hidden_size, precision, is_resident, is_backward):
    pytest.importorskip("triton")
    spec, limits = make_kernel_spec(name, hidden_size, precision), DEVICES[capability]
    config = tuning.list_configs(spec, 32, is_backward, limits)[0]
    kernel = compiler.compile_kernel(spec, config, is_backward, capability)
    assert config.is_resident == is_resident
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    assert 0 < kernel.metadata.shared <= limits.shared_memory_bytes


@pytest.mark.parametrize("limits", DEVICES.values())
def test_selected_configurations_cannot_deadlock(limits):
    sizes = product(["gru", "all_options"], [1, 20, 129, 650, 5000], ["tf32", "ieee", "float16"], [1, 2])
    for arguments, batch_size, is_backward in product(sizes, [1, 33, 100_000], [False, True]):
        spec = make_kernel_spec(*arguments)
        *preferred, last = tuning.list_configs(spec, batch_size, is_backward, limits)
        assert not (last.is_cooperative or last.is_resident)
        for config in (config for config in preferred if config.is_resident):
            assert config.is_cooperative == (spec.hidden_size > config.unit_block)
            assert spec.count_tiles(1, config.unit_block, 1) <= limits.multiprocessor_count
            if config.is_cooperative and not is_backward:
                assert config.column_block * config.row_block >= 32 * config.warp_count
