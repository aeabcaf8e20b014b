"""Whether this interpreter's torch is stock: installed by conform, in this place, and unchanged since.

The Makefile seals an environment that has nothing but torch, so this needs only the standard library.
"""

import hashlib
import os
import site
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("torch", "torchgen", "functorch", "torch_xla", "libtpu")


def fingerprint() -> str:
    return hashlib.sha256(b"\n".join(sorted(_facts()))).hexdigest()


def seal() -> None:
    _seal_file().write_text(fingerprint())


def sealed() -> str:
    """The fingerprint that it had when conform installed it, if conform did."""
    return _seal_file().read_text() if _seal_file().is_file() else ""


def _seal_file() -> Path:
    return Path(sys.prefix, "stock")


def _facts() -> Iterator[bytes]:
    """Python files go by their text, and libraries and headers by their size and time."""
    specs = filter(None, map(find_spec, _PACKAGES))
    for package in (folder for spec in specs for folder in spec.submodule_search_locations or ()):
        for folder, below, names in os.walk(os.path.realpath(package), followlinks=True):
            below[:] = [name for name in below if name != "__pycache__"]
            for path in (path for name in names if (path := Path(folder, name)).exists()):
                status = path.stat()
                state = _digest(path) if path.suffix == ".py" else f"{status.st_size} {int(status.st_mtime)}"
                yield os.fsencode(f"{path} {state}")
    # What runs unasked as Python or torch starts can change torch too.
    for name in ("sitecustomize", "usercustomize"):
        if file := getattr(sys.modules.get(name), "__file__", None):
            yield _digest(Path(file)).encode()
    for path in (path for folder in site.getsitepackages() for path in Path(folder).glob("*.pth")):
        yield from (line for line in path.read_bytes().splitlines() if line.startswith((b"import ", b"import\t")))
    yield from filter(None, [os.environb.get(b"TPU_LIBRARY_PATH")])  # torch-xla loads it in place of libtpu
    yield from (each.value.encode() for each in metadata.entry_points(group="torch.backends"))


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
