"""Finds PyTorch's CPU build, which spares a CPU run the CUDA libraries.

The Makefile runs this module in an empty .venv, so it needs only the standard library.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

BOOT = Path(__file__).resolve().parent.parent / "_worker" / "boot.py"
INDEX_VARIABLE = "CONFORM_TORCH_INDEX"
CPU_SIZE = "about 200 MB, 1 GB on disk"
CUDA_SIZE = "about 3 GB with the CUDA libraries, up to 7 GB on disk"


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


def install_here(release: str) -> int:
    """Into the environment that runs this. A build of that release that is already there stays, and is not stock."""
    if any(found.version.partition("+")[0] == release for found in metadata.distributions(name="torch")):
        return 0
    pip = [sys.executable, "-m", "pip"]
    with tempfile.TemporaryDirectory() as folder:
        wheel = fetch_cpu_wheel(pip, release, Path(folder))
        if wheel is None:
            announce_default_build(release)
        failed = subprocess.run([*pip, "install", "--quiet", str(wheel or f"torch=={release}")]).returncode
    return failed or seal(sys.executable)


def seal(python: str) -> int:
    """Marks a torch that we have just installed as stock. Gives an exit code."""
    return subprocess.run([python, "-I", str(BOOT), "seal"]).returncode


if __name__ == "__main__":
    sys.exit(install_here(sys.argv[1]))
