"""Reads torchrun's environment variables. Without torchrun, the rank is 0 and the world size is 1."""

import os


def get_world_size() -> int:
    return _read_variable("WORLD_SIZE", 1)


def is_main_process() -> bool:
    """Only the main process writes files and prints."""
    return _read_variable("RANK", 0) == 0


def get_local_world_size() -> int:
    return _read_variable("LOCAL_WORLD_SIZE", 1)


def get_local_rank() -> int:
    return _read_variable("LOCAL_RANK", 0)


def _read_variable(name: str, default: int) -> int:
    return int(os.environ.get(name, default)) if "MASTER_ADDR" in os.environ else default
