"""Other target processors, and the cache of compiled code."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding as llvm

from gatework.engine.backends.cpu.codegen import cross_entropy, gemm, jit
from gatework.engine.backends.cpu.codegen.backward import emit_backward
from gatework.engine.backends.cpu.codegen.builder import define
from gatework.engine.backends.cpu.codegen.target import make_target
from gatework.engine.backends.cpu.codegen.values import IntPointer
from gatework.engine.ir.program import trace_program
from tests.engine.cases import SPECS

CHECK_KERNELS = """
from gatework.engine.backends.cpu.codegen.target import get_host_target
from gatework.engine.backends.cpu.memory_plan import ThreadPartition
from tests.engine.cases import SPECS, check_against_reference, make_random_case
from tests.nn.test_loss import check_loss

for name in ("all_options", "gru", "reset_before_gru"):
    for sizes in [(1, 2, 3, 5), (7, 13, 9, 33), (3, 30, 18, 20)]:
        check_against_reference(make_random_case(SPECS[name], *sizes, 2, "lengths"))
    check_against_reference(make_random_case(SPECS[name], 3, 7, 70, 131), ThreadPartition(1, 1, 2))
check_loss(37, 21, 1003)
print(get_host_target().lanes)
"""
SINGLE_CALL_SCRIPT = """
import logging, sys, torch, gatework as gw
logging.basicConfig(level="INFO")
torch.manual_seed(0)
print(gw.nn.RNN(3, 4)(torch.ones(2, 3))[0].sum().item(), {"pandas", "torch._dynamo"} & set(sys.modules))
"""


def run_python(code, **environment):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are x86 instruction sets")
@pytest.mark.parametrize("features, lanes", [("+avx,+avx2,+fma", 8), ("", 4)])
def test_avx2_and_sse_kernels_match_the_reference(features, lanes):
    if lanes == 8 and not llvm.get_host_cpu_features()["avx2"]:
        pytest.skip("this processor has no AVX2")
    assert run_python(
        CHECK_KERNELS, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features
    ).stdout.strip() == str(lanes)


@pytest.mark.parametrize(
    "triple, cpu, features, elf_machine",
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 183),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f", 62),
    ],
)
def test_the_kernels_compile_for_arm_and_avx512(triple, cpu, features, elf_machine):
    def emit(module, target):
        def scan(f, arguments):
            with f.flush_denormals():
                emit_backward(trace_program(SPECS["all_options"]), f, arguments)

        define(module, target, "scan", [IntPointer], scan)
        define(module, target, "softmax", [IntPointer], cross_entropy.emit_forward)
        gemm.emit_library(module, target)

    code = jit.emit_object_code(emit, make_target(triple, cpu, features, 1 << 20))
    assert (code[:4], code[18]) == (b"\x7fELF", elf_machine)


MISSING_PARALLEL_FOR = """
import torch, gatework._torch_compat as compat
compat.PARALLEL_FOR = "missing_symbol"
import gatework as gw
layer, x = gw.nn.GRU(3, 4), torch.randn(9, 3)
with torch.no_grad():
    actual = [layer(x), gw.nn.Stream(layer).run(x)]
gw.nn.linear_cross_entropy(x, x, torch.arange(9))
print(layer.path(x), gw.nn.GRU(3, 4, reset_after=False).path(x).name)
torch.testing.assert_close(actual, [gw.restore_torch_layers(layer)(x)] * 2)
"""


def test_layers_fall_back_when_pytorch_does_not_export_its_parallel_loop():
    expected = "pytorch: this PyTorch build does not export missing_symbol reference\n"
    assert run_python(MISSING_PARALLEL_FOR).stdout == expected


def test_compilation_is_logged_once_and_tolerates_a_corrupt_or_unwritable_cache(tmp_path):
    first = run_python(SINGLE_CALL_SCRIPT, GATEWORK_CACHE_DIR=str(tmp_path))
    assert first.stderr.count("Compiling") == 2
    assert first.stdout.endswith("set()\n")

    # A directory at the file's path can be neither read nor replaced, even by root.
    smallest = min(tmp_path.glob("*.o"), key=lambda path: path.stat().st_size)
    for corrupt in (lambda: smallest.write_bytes(b"damaged"), lambda: (smallest.unlink(), smallest.mkdir())):
        corrupt()
        rerun = run_python(SINGLE_CALL_SCRIPT, GATEWORK_CACHE_DIR=str(tmp_path))
        assert (rerun.stdout, rerun.stderr.count("Compiling")) == (first.stdout, 1)
    assert len(list(tmp_path.iterdir())) == 2
