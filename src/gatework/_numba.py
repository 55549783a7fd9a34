"""Numba kernels that release the GIL, are cached on disk and log their compilation."""

import atexit
import functools
import hashlib
import io
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event

logger = logging.getLogger("gatework")

# NaN marks a missing value, so the flags that assume there is none stay off.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
_dispatcher_by_subject: dict[str, Any] = {}  # of the kernels that have a disk cache
_process_by_subject: dict[str, subprocess.Popen[bytes]] = {}


def compile_helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. Keep it in their file: the cache tracks no other."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def compile_kernel(
    subject: str, can_reassociate: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function at its first call, unless an earlier process has cached it.

    `can_reassociate` lets the compiler reorder floating-point sums, which it needs to vectorize them.
    """
    options = _OPTIONS | ({"fastmath": {"contract", "reassoc", "nsz"}} if can_reassociate else {})

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            compiled = numba.njit(cache=True, **options)(function)
            compiled._cache._cache_file.__class__ = _ChecksummedCacheFile
            _dispatcher_by_subject[subject] = compiled
        except RuntimeError:  # Neither the package directory nor the user's cache can be written.
            compiled = numba.njit(**options)(function)

        @functools.wraps(function)
        def call_kernel(*arguments: Any) -> Any:
            if compiled.overloads:
                return compiled(*arguments)
            if process := _process_by_subject.get(subject):
                process.wait()
            with event.install_listener("numba:compile", _CompilationListener(compiled, subject)):
                return compiled(*arguments)

        return call_kernel

    return decorate


def compile_in_background(subject: str, run_kernel: Callable[[], object]) -> None:
    """Unless the kernel of `subject` is cached, fill its cache by calling `run_kernel` in a child process.

    The kernel's first call waits for the child. Numba holds the GIL, so a thread could not overlap.
    """
    compiled = _dispatcher_by_subject.get(subject)
    if not compiled or subject in _process_by_subject or os.cpu_count() == 1:
        return
    if compiled.overloads or compiled._cache._cache_file._load_index():
        return
    program = f"import {run_kernel.__module__} as module; module.{run_kernel.__name__}()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with suppress(OSError):  # If the child fails, the first call compiles.
        process = subprocess.Popen([sys.executable, "-P", "-c", program], env=environment, **streams)
        _process_by_subject[subject] = process
        atexit.register(process.wait)
        atexit.register(process.kill)  # runs first
        _log_compilation(subject)


class _ChecksummedCacheFile(caching.IndexDataCacheFile):
    """Makes a corrupt cache file a cache miss. Numba would unpickle it and run its machine code unchecked.

    Each file ends with the SHA-256 digest of the preceding bytes, which pickle ignores.
    """

    def _load_index(self) -> Any:
        return super()._load_index() if _has_valid_digest(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _has_valid_digest(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        yield (buffer := io.BytesIO())
        with suppress(OSError), super()._open_for_write(filepath) as file:  # The cache is optional.
            file.write(buffer.getvalue() + hashlib.sha256(buffer.getvalue()).digest())


def _has_valid_digest(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


class _CompilationListener(event.Listener):
    def __init__(self, compiled: Any, subject: str) -> None:
        self.compiled, self.subject = compiled, subject

    def on_start(self, compile_event: Any) -> None:
        if compile_event.data["dispatcher"] is self.compiled:
            _log_compilation(self.subject)

    def on_end(self, compile_event: Any) -> None:
        pass


@functools.cache
def _log_compilation(subject: str) -> None:
    logger.info("Compiling %s for this machine (a few seconds, the first time only).", subject)
