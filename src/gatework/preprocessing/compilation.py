"""Numba where it is installed. Training always has it, and a serving environment need not."""

from collections.abc import Callable
from typing import Any

try:
    from gatework import _numba
except ModuleNotFoundError:
    _numba = None  # type: ignore[assignment]

Function = Callable[..., Any]


def compile_if_available(subject: str) -> Callable[[Function], Function]:
    """Return `compile_kernel(subject)`, or without Numba a decorator that leaves the function interpreted."""
    return _numba.compile_kernel(subject) if _numba else lambda function: function


def compile_helper_or_use(vectorized: Function) -> Callable[[Function], Function]:
    """Return `compile_helper`, or without Numba a decorator that substitutes the NumPy form of the loop."""
    return _numba.compile_helper if _numba else lambda _: vectorized
