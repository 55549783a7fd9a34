import subprocess
import sys

import pytest


def test_exit_is_silent_after_importing_triton():
    pytest.importorskip("triton")
    program = "from gatework.cli.allocator import tune_memory; tune_memory(); import triton"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
