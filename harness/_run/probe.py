"""Asks the interpreter under test what it has, before anything is started."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

from harness._cache import cache_root
from harness._errors import ConformError
from harness._run.builds import BOOT

_RELEVANT = ("TORCH", "PYTORCH_", "NCCL_", "GLOO_", "XLA_", "PJRT_", "TPU_", "CUDA_", "OMP_", "CXX")
_CHANGES_TORCH = ("torch", "torch_xla", "sitecustomize.py", "sitecustomize")
_SENSITIVE = ("SECRET", "TOKEN", "KEY", "PASS", "CREDENTIAL", "AUTH", "COOKIE", "URL")


def active_interpreter() -> str:
    """The activated environment's if it has torch, else the one that runs conform."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = Path(os.environ.get(variable) or "/nonexistent")
        if any(prefix.glob("lib/python*/site-packages/torch")) or any(prefix.glob("lib/*/site-packages/torch-*")):
            return str(prefix / "bin" / "python")
    return sys.executable


def find_interpreter(name: str, flag: str = "--python") -> str:
    found = shutil.which(os.path.expanduser(name))  # noqa: PTH111
    if not found:
        raise ConformError(f"no Python interpreter at {name}; give {flag} the path of one that has torch")
    return str(Path(found).absolute())  # not resolved: a virtual environment's python is a link


def worker_environment(python: str, device: str, *, control: bool = False) -> dict[str, str]:
    """The user's variables, less those of an enclosing torchrun or pytest. A `control` keeps to its own torch."""
    inherited = ("TORCHELASTIC_", "PYTEST_", "PET_", "PYTHON_EXEC", *(["TPU_LIBRARY_PATH"] if control else []))
    variables = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    if control and (folders := variables.get("PYTHONPATH")):
        harmless = (f for f in folders.split(os.pathsep) if not any(Path(f, n).exists() for n in _CHANGES_TORCH))
        variables["PYTHONPATH"] = os.pathsep.join(harmless)
    if Path(python).is_relative_to(cache_root()):
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # uv installs none, and torch loads five times slower without
    if device in ("xla", "tpu"):
        # torch-xla links against libpython, which the loader misses in pyenv's and uv's builds.
        paths = [variables.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    return variables


def probe(
    python: str, device: str, backend: str | None, preload: tuple[str, str] | None, *, control: bool = False
) -> dict[str, Any]:
    request = json.dumps({"device": device, "backend": backend, "preload": preload})
    try:
        done = subprocess.run(
            [python, str(BOOT), "probe"],
            input=request,
            capture_output=True,
            text=True,
            errors="replace",
            env=worker_environment(python, device, control=control),
            timeout=300,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConformError(f"could not run {python} ({error}); give --python a working interpreter") from error
    try:
        facts: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        cause = (done.stderr.strip().splitlines() or ["no output"])[-1]
        raise ConformError(f"{python} could not load torch ({cause}); use Python 3.10+ with torch 2.8+") from None
    if "problem" in facts:
        raise ConformError(facts["problem"])
    return facts


def collect_env(python: str, facts: dict[str, Any]) -> str:
    """What PyTorch's maintainers ask for. It takes seconds, so it is kept for a day."""
    key = hashlib.sha256(f"{python} {facts['torch']} {facts['torch_commit']}".encode()).hexdigest()[:16]
    kept = cache_root() / "collect_env" / key
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if not kept.exists() or time.time() - kept.stat().st_mtime > 86_400:
            command = [python, "-m", "torch.utils.collect_env"]
            text = subprocess.run(command, capture_output=True, timeout=120, check=True).stdout
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(text)
        return kept.read_text(errors="replace")
    return ""


def relevant_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_RELEVANT) and not any(word in name.upper() for word in _SENSITIVE) and "://" not in value
    }
