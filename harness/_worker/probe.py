"""Reports what an interpreter has: a JSON request on stdin, a JSON answer on the last line of stdout."""

import hashlib
import json
import os
import platform
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness._backends import make_backend
from harness._backends.base import Unusable
from harness._worker import stock


def run_preload(source: str, path: str) -> None:
    import types

    module = sys.modules["conform_preload"] = types.ModuleType("conform_preload")
    module.__file__ = path
    exec(compile(source, path, "exec"), vars(module))


def _native_code(torch_folder: Path) -> str:
    """Changes with any header or library that built kernels depend on, as in a checkout that is being edited."""
    files = [
        (name, status.st_size, status.st_mtime_ns)
        for part in ("include", "lib", "csrc/inductor", "_inductor/codegen")
        for folder, _, names in os.walk(torch_folder / part, followlinks=True)
        for name in names
        if name.endswith((".h", ".cpp", ".so")) and (path := Path(folder, name)).exists() and (status := path.stat())
    ]
    return hashlib.sha256(repr(sorted(files)).encode()).hexdigest()[:16]


def _facts(request: dict[str, Any]) -> dict[str, Any]:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise Unusable(f"{sys.executable} has no torch; install it there, or choose another with --python")
    # Importing torch takes seconds, and a CPU run needs no more than this file says.
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    if request["preload"] and request["device"] != "cpu":
        run_preload(*request["preload"])
    backend = make_backend(request["device"], request["backend"])
    return {
        "torch": build["__version__"],
        "torch_commit": build.get("git_version", ""),
        "torch_path": str(Path(spec.origin).parent),
        "torch_files": _native_code(Path(spec.origin).parent),
        "torch_fingerprint": (fingerprint := stock.fingerprint()),
        "stock": fingerprint == stock.sealed(),
        "python_version": platform.python_version(),
        "platform": platform.platform(),
        "device_name": backend.device,
        **backend.inspect(),
        "device_type": backend.device_type,
    }


def main() -> None:
    try:
        answer = _facts(json.load(sys.stdin))
    except Unusable as error:
        answer = {"problem": str(error)}
    print("\n" + json.dumps(answer))
