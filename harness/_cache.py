"""Where environments and compile caches live: outside every checkout."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

COMPILE_CACHE_BYTES = 2 << 30
_IN_USE_SECONDS = 900  # a younger file may belong to a compile that is still going


def cache_root() -> Path:
    if chosen := os.environ.get("CONFORM_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "conform"


def compile_caches() -> Path:
    return cache_root() / "compile"


def remembered(name: str, make: Callable[[], str]) -> str:
    """Text that is slow to make, and always the same for this name."""
    path = cache_root() / "remembered" / name
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8")
    text, temporary = make(), path.with_name(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    return text


def prune_compile_caches(cap: int = COMPILE_CACHE_BYTES) -> None:
    """Remove the oldest files until a fifth of the cap is free, as room to grow until the next call."""
    files = []
    for folder, _, names in os.walk(compile_caches()):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):  # another run may be pruning too
                status = path.lstat()
                files.append((status.st_mtime, status.st_size, path))
    excess = sum(size for _, size, _ in files) - 0.8 * cap
    for written, size, path in sorted(files):
        if excess <= 0 or written > time.time() - _IN_USE_SECONDS:
            return
        with contextlib.suppress(OSError):
            path.unlink()
        excess -= size
