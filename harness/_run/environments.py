"""Builds an environment for a torch release, once, in the cache. A user's interpreter is never touched."""

import os
import re
import subprocess
import sys
from datetime import date
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from harness._cache import cache_root
from harness._errors import ConformError

RELEASES = (
    *("2.8.0", "2.9.0", "2.9.1", "2.10.0", "2.11.0", "2.12.0", "2.12.1"),
    *("2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0"),
)
DEFAULT_RELEASE = "2.13.0"
XLA_RELEASE = "2.9.0"  # the newest that torch-xla supports
_NIGHTLY_INDEX = "https://download.pytorch.org/whl/nightly/"


def check_release(release: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+|nightly", release):
        raise ConformError(
            f"{release!r} is not a torch release; write it in full, like {DEFAULT_RELEASE}, or as nightly"
        )
    return release


def interpreter_for(release: str | None, device: str) -> str:
    xla = device in ("xla", "tpu")
    release = check_release(release or (XLA_RELEASE if xla else DEFAULT_RELEASE))
    if not xla and metadata.version("torch").partition("+")[0] == release:
        return sys.executable
    name, packages = f"torch-{release}", [f"torch=={release}"]
    if xla:
        # libtpu is large, and of no use without a chip.
        tpu = has_tpu()
        name = f"{'tpu' if tpu else 'xla'}-{release}"
        packages.append(f"torch-xla{'[tpu]' if tpu else ''}=={release}")
    elif release == "nightly":
        flavour = os.environ.get("CONFORM_NIGHTLY_FLAVOUR", "cu130" if device == "cuda" else "cpu")
        name = f"torch-nightly-{flavour}"
        packages = ["--upgrade", "--prerelease=allow", f"--index={_NIGHTLY_INDEX}{flavour}", "torch"]
    folder = cache_root() / "envs" / name
    python, stamp = folder / "bin" / "python", folder / "complete"
    wanted = " ".join([*packages, str(date.today()) if release == "nightly" else ""])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{name}.lock")):
        if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
            print(f"Building {name} in {folder} (several GB, once)", file=sys.stderr)
            _uv(name, "venv", "--allow-existing", "--python", sys.executable, str(folder))
            # Without bytecode, and where Python may not write any, each process takes 10 s more to load torch.
            _uv(name, "pip", "install", "--compile-bytecode", "--python", str(python), *packages, "numpy", "setuptools")
            stamp.write_text(wanted)
    return str(python)


def has_tpu() -> bool:
    """From the device files of the TPU drivers. It asks no server."""
    vendors = (path.read_text().strip() for path in Path("/sys/bus/pci/devices").glob("*/vendor"))
    return "0x1ae0" in vendors and any((*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")))


def _uv(name: str, *arguments: str) -> None:
    done = subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise ConformError(f"could not build {name} ({done.stderr.strip()[:300]}); check the release and the network")
