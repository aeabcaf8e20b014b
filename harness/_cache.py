"""Where environments and compile caches live: outside every checkout."""

import os
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("CONFORM_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "conform"
