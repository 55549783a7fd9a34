import importlib
import logging
import os
import subprocess
import sys

import pytest
from numba.core import event

from gatework._numba import compile_in_background, compile_kernel

PROGRAM = """
import logging
from gatework._numba import compile_kernel

logging.basicConfig(level=logging.INFO, format="%(message)s")

@compile_kernel("a square")
def square(number):
    return number * number

print(square(7))
"""


@pytest.fixture
def run_read_only(tmp_path):
    """A file where a cache folder would go stops even root from making it."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()

    def run(home):
        environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
        environment.pop("NUMBA_CACHE_DIR", None)
        done = subprocess.run(
            [sys.executable, tmp_path / "program.py"], env=environment, capture_output=True, text=True
        )
        assert done.stdout == "49\n", done.stderr
        return done.stderr

    return run


def test_a_read_only_install_compiles_once_and_says_so(run_read_only, tmp_path):
    assert run_read_only(tmp_path / "home").startswith("Compiling a square")
    assert run_read_only(tmp_path / "home") == ""


def test_it_works_with_nowhere_to_write(run_read_only, tmp_path):
    assert run_read_only(tmp_path / "__pycache__" / "home").startswith("Compiling a square")


def add_one(number):
    return number + 1


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_corrupt_cache_file_is_recompiled_once(tmp_path, monkeypatch, caplog, suffix):
    def is_compiled(subject):
        with caplog.at_level(logging.INFO, "gatework"):
            assert compile_kernel(f"{suffix} {subject}")(add_one)(1) == 2
        return f"Compiling {suffix} {subject}" in caplog.text

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert is_compiled("cold")
    (path,) = tmp_path.rglob(f"*.{suffix}")
    content = path.read_bytes()
    middle = len(content) // 2
    flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    for subject, corrupt in {"empty": b"", "truncated": content[:middle], "flipped": flipped}.items():
        path.write_bytes(corrupt)
        assert is_compiled(subject) and not is_compiled(f"repaired {subject}")


BACKGROUND_MODULE = """
from gatework._numba import compile_kernel

@compile_kernel("a cube")
def cube(number):
    return number**3

def run_cube():
    cube(1)
"""


@pytest.mark.skipif(os.cpu_count() == 1, reason="needs a second core")
def test_a_kernel_that_is_compiled_in_the_background_loads_from_the_cache(tmp_path, monkeypatch):
    (tmp_path / "background_kernel.py").write_text(BACKGROUND_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("background_kernel")

    compile_in_background("a cube", module.run_cube)

    with event.install_recorder("numba:compile") as compilations:
        assert module.cube(3) == 27
    assert not compilations.buffer
