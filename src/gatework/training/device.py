"""Device selection and the thread count."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from gatework import _distributed_env, _experimental
from gatework.errors import SettingError

# Two CPU cores train on this many tokens or time steps in seconds, too few to amortize a GPU's start-up.
_MIN_GPU_POSITION_COUNT = 20_000
_ASYNCHRONOUS_DEVICE_TYPES = ("cuda",) if _experimental.IS_GPU_ENABLED else ()


@contextmanager
def limit_threads() -> Iterator[None]:
    """Use one intra-op thread. On small tensors, thread synchronization costs more than it saves."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def is_asynchronous(device: torch.device) -> bool:
    """Whether training steps on `device` avoid the copies and reads that would wait for its queued work."""
    return device.type in _ASYNCHRONOUS_DEVICE_TYPES


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Like `Tensor.to`, but a copy from the host to an asynchronous device does not wait for it."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if is_asynchronous(device) and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def resolve_device(name: str = "auto", position_count: int | None = None) -> torch.device:
    """Return the device `name`. "auto" selects CUDA, unless it is absent or `position_count` is small."""
    is_available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        is_small = position_count is not None and position_count < _MIN_GPU_POSITION_COUNT
        name = "cuda" if is_available["cuda"] and not is_small else "cpu"
    if name not in is_available:
        raise SettingError(f"Unknown device {name!r}. Choose from auto, {', '.join(is_available)}.")
    if not is_available[name]:
        raise SettingError(f"PyTorch finds no {name} device on this machine. Use `device='auto'`.")
    if name == "cpu" or _distributed_env.get_world_size() == 1:
        return torch.device(name)
    if name == "mps":
        raise SettingError(
            "PyTorch does not support mps under torchrun. Omit torchrun, or use `device='cpu'`."
        )
    if (process_count := _distributed_env.get_local_world_size()) > torch.cuda.device_count():
        raise SettingError(
            f"torchrun started {process_count} processes on a machine with {torch.cuda.device_count()} GPUs. "
            "Start fewer processes per node, or use `device='cpu'`."
        )
    return torch.device(name, _distributed_env.get_local_rank())


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run NumPy's and SciPy's OpenBLAS on one thread.

    Its own pool spins for about 0.1 s after each call, which stalls the OpenMP threads of a training loop.
    """
    with (
        ThreadpoolController()
        .select(internal_api="openblas")
        .select(threading_layer="pthreads")
        .limit(limits=1)
    ):
        yield
