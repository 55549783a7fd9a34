"""The disk cache of the backends. An entry is valid only for the engine source that wrote it."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path


def hash_key(key: str) -> str:
    return hashlib.sha256(_hash_source() + key.encode()).hexdigest()[:32]


def read_entry(name: str) -> bytes | None:
    """A corrupt object file would crash the process, so each file starts with its checksum."""
    with suppress(OSError):
        stored = _get_path(name).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def write_entry(name: str, contents: bytes) -> None:
    """Without a writable cache directory, each process repeats the work."""
    path = _get_path(name)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, name)
            temporary_path.write_bytes(hashlib.sha256(contents).digest() + contents)
            temporary_path.replace(path)


def _get_path(name: str) -> Path:
    return Path(os.environ.get("GATEWORK_CACHE_DIR") or user_cache_path("gatework")) / name


@cache
def _hash_source() -> bytes:
    # A kernel's calling convention also depends on modules outside its backend, such as `ir.shapes`.
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(sources)).digest()
