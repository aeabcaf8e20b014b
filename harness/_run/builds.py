"""Which build of torch an interpreter has, and where to find the CPU build, which spares a CPU run the CUDA libraries.

The Makefile's set-up uses this module in an empty .venv, so it needs only the standard library.
"""

import os
import runpy
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

BOOT = Path(__file__).resolve().parent.parent / "_worker" / "boot.py"
OLDEST = (2, 8)
DEFAULT_RELEASE = "2.13.0"
BORROWED = "borrowed.pth"  # in a .venv that uses the packages of the Python that made it
INDEX_VARIABLE = "CONFORM_TORCH_INDEX"
CPU_SIZE = "about 200 MB, 1 GB on disk"
CUDA_SIZE = "about 3 GB with the CUDA libraries, up to 7 GB on disk"


def has_torch_for(device: str) -> bool:
    """Whether this interpreter has a torch that conform can test on the device. It does not load it."""
    spec = find_spec("torch")
    about = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    build = runpy.run_path(str(about)) if about and about.exists() else {}
    recent = tuple(map(int, build.get("__version__", "0.0").split(".")[:2])) >= OLDEST
    if device in ("xla", "tpu"):
        return recent and find_spec("torch_xla") is not None
    # The version does not tell: on Arm, some CPU builds have no "+cpu".
    return recent and (device != "cuda" or bool(build.get("cuda") or build.get("hip")))


def is_borrowed() -> bool:
    return Path(sysconfig.get_path("purelib"), BORROWED).exists()


def torch_index() -> str:
    """The address above `cpu/` and `nightly/`. Empty if the user turned it off."""
    return os.environ.get(INDEX_VARIABLE, "https://download.pytorch.org/whl").strip().rstrip("/")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)  # stdout is for the interpreter's path


def fetch_cpu_wheel(pip: Sequence[str], release: str, folder: Path) -> Path | None:
    """Only torch itself is taken from PyTorch's index, so that it cannot stand in for any other package."""
    if sys.platform != "linux":
        return None  # elsewhere the default build is the CPU one
    sources: dict[str, list[str]] = {"pip's own sources": []}
    if index := torch_index():
        sources[INDEX_VARIABLE if INDEX_VARIABLE in os.environ else index] = [f"--index-url={index}/cpu"]
    say(f"Fetching the CPU build of torch {release} ({CPU_SIZE})")
    for flags in sources.values():
        download = ["download", "--no-deps", "--no-input", "--only-binary=:all:", "--retries=2", f"--dest={folder}"]
        if subprocess.run([*pip, *download, *flags, f"torch=={release}+cpu"], capture_output=True).returncode == 0:
            return next(folder.glob("torch-*.whl"))
    say(f"It could not be had from {' or '.join(sources)}" + ("" if index else f", and {INDEX_VARIABLE} is empty"))
    return None


def announce_default_build(release: str) -> None:
    say(f"Fetching the default build of torch {release} ({CUDA_SIZE if sys.platform == 'linux' else CPU_SIZE})")


def seal(python: str) -> int:
    """Marks a torch that we have just installed as stock. Gives an exit code."""
    return subprocess.run([python, "-I", str(BOOT), "seal"]).returncode
