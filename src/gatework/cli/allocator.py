"""Process-wide garbage collector and malloc settings. Only the CLI changes them, never the library."""

import atexit
import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_memory() -> None:
    # Otherwise the collector traverses all of PyTorch's objects repeatedly during import, and at exit.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise freed gradients are unmapped after each step, and the next step page-faults on them.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _skip_final_collection() -> None:
    # Triton's bindings print a page of leak warnings if its objects are not collected.
    if "triton" not in sys.modules:
        gc.freeze()
