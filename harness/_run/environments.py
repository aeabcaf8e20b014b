"""Builds an environment for a torch release, once, in the cache. A user's interpreter is never touched."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness._cache import cache_root
from harness._errors import ConformError
from harness._run import builds
from harness._run.builds import DEFAULT_RELEASE
from harness._run.probe import active_interpreter, probe

RELEASES = (
    *("2.8.0", "2.9.0", "2.9.1", "2.10.0", "2.11.0", "2.12.0", "2.12.1"),
    *("2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0"),
)
XLA_RELEASE = "2.9.0"  # the newest that torch-xla supports
# The Pythons that there are wheels for, each up to and including that series of torch.
_PYTHONS = {(2, 8): ">=3.10,<3.14", (2, 14): ">=3.10,<3.15", (2, 16): ">=3.11,<3.16"}
_LATER_PYTHONS = ">=3.11"
_XLA_PYTHONS = ">=3.10,<3.14"
_EXTRAS = ("numpy", "setuptools")


class Unavailable(ConformError):
    """This machine is not meant to run it. Nothing is broken."""


def check_release(release: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+|nightly", release):
        raise ConformError(
            f"{release!r} is not a torch release; write it in full, like {DEFAULT_RELEASE}, or as nightly"
        )
    return release


def interpreter_for(release: str | None, device: str) -> str:
    xla = device in ("xla", "tpu")
    release = check_release(release or (XLA_RELEASE if xla else DEFAULT_RELEASE))
    if xla and release == "nightly":
        raise ConformError(f"torch-xla needs a numbered release of torch; use {XLA_RELEASE}")
    if not xla and _own_torch_serves(release, device):
        return sys.executable
    if release == "nightly":
        return _nightly(os.environ.get("CONFORM_NIGHTLY_FLAVOUR", "cu130" if device == "cuda" else "cpu"))
    return _numbered(release, device)


def stock_interpreter(release: str, device: str) -> str:
    """An environment that has changed since we built it is left as it is, and a second one is built beside it."""
    usual = partial(interpreter_for, release, device)
    for build in (usual, partial(_numbered, release, device), partial(_numbered, release, device, "-stock")):
        if probe(python := build(), "cpu", None, None, control=True)["stock"]:
            return python
    raise ConformError(f"{Path(python).parent.parent} has changed since it was built; delete it")


def default_interpreter(device: str) -> str:
    """The active one, unless it cannot serve: it has no torch-xla, or only the CPU build that make put in .venv."""
    python = active_interpreter()
    prefix = Path(python).parent.parent
    if device == "xla" or (device == "tpu" and has_tpu()):
        own = builds.has_torch_for(device) if prefix == Path(sys.prefix) else any(prefix.glob("lib/*/*/torch_xla"))
        return python if own else interpreter_for(None, device)
    made_by_make = prefix == Path(sys.prefix) and Path(sys.prefix, "ready").exists()
    gives_way = device == "cuda" and made_by_make and has_gpu() and not builds.has_torch_for(device)
    return interpreter_for(None, device) if gives_way else python


def why_unfetchable(releases: Iterable[str], device: str) -> str:
    """Empty if each of these stock releases is here already, or if the package index answers."""
    sealed = Path(sys.prefix, "stock").exists()
    lacking = [r for r in releases if not (sealed and _own_torch_serves(r, device)) and not _cached(r, device)]
    if not lacking:
        return ""
    question = ["pip", "install", "--dry-run", "--no-deps", "--no-cache", "--reinstall", "--python", sys.executable]
    done = _uv(*question, "setuptools", UV_HTTP_RETRIES="0", UV_HTTP_TIMEOUT="10")
    return f"torch {', '.join(sorted(lacking))}: the package index does not answer" if done.returncode else ""


def _cached(release: str, device: str) -> bool:
    kinds = ("xla", "tpu") if device in ("xla", "tpu") else ("torch",)
    names = [f"{kind}-{release}{cpu}" for kind in kinds for cpu in (("",) if device == "cuda" else ("", "-cpu"))]
    return any((_folder(name + suffix) / "stock").exists() for name in names for suffix in ("", "-stock"))


def has_gpu() -> bool:
    """A GPU whose driver is broken counts, so that its rows fail and are not passed over."""
    return shutil.which("nvidia-smi") is not None


def has_tpu() -> bool:
    """From the device files of the TPU drivers. It asks no server."""
    vendors = (path.read_text().strip() for path in Path("/sys/bus/pci/devices").glob("*/vendor"))
    return "0x1ae0" in vendors and any((*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")))


def _own_torch_serves(release: str, device: str) -> bool:
    """A borrowed torch may be any maker's build of that version."""
    same = metadata.version("torch").partition("+")[0] == release
    return same and not builds.is_borrowed() and builds.has_torch_for(device)


def _numbered(release: str, device: str, suffix: str = "") -> str:
    name, cpu_name, others = f"torch-{release}", f"torch-{release}-cpu", []
    if device in ("xla", "tpu"):
        tpu = has_tpu()  # libtpu is large, and of no use without a chip
        name = cpu_name = f"{'tpu' if tpu else 'xla'}-{release}"
        others = [f"torch-xla{'[tpu]' if tpu else ''}=={release}"]
    name, cpu_name = name + suffix, cpu_name + suffix
    stamp = " ".join([f"torch=={release}", *others, ""])  # as in the environments that users already have
    with _lock(name):
        for candidate in [name] if device == "cuda" else [cpu_name, name]:
            if python := _complete(candidate, stamp):
                return python
        base = _base_python(release, xla=bool(others))
        if device != "cuda":
            pip = [sys.executable, "-m", "uv", "--quiet", "tool", "run", "--python", base, "pip"]
            with tempfile.TemporaryDirectory() as folder:
                if wheel := builds.fetch_cpu_wheel(pip, release, Path(folder)):
                    return _build(cpu_name, base, stamp, [str(wheel), *others, *_EXTRAS])
        builds.announce_default_build(release)
        # uv links files from its cache, where an edit to another environment's torch would have reached them.
        torch = f"torch=={release}"
        return _build(name, base, stamp, ["--no-cache", "--no-deps", torch], [torch, *others, *_EXTRAS])


def _nightly(flavour: str) -> str:
    if not (index := builds.torch_index()):
        raise Unavailable(
            f"nightly wheels are only on PyTorch's index, and an empty {builds.INDEX_VARIABLE} turns that off; "
            "unset it or name a mirror"
        )
    name, stamp = f"torch-nightly-{flavour}", str(date.today())
    with _lock(name):
        if python := _complete(name, stamp):
            return python
        base = _base_python("nightly", xla=False)
        size = builds.CPU_SIZE if flavour == "cpu" else builds.CUDA_SIZE
        builds.say(f"Fetching today's {flavour} build of torch ({size})")
        # In place of the usual index, whose newest release would otherwise pass for a nightly.
        torch = ["--prerelease=allow", f"--default-index={index}/nightly/{flavour}", "torch"]
        return _build(name, base, stamp, torch, list(_EXTRAS))


def _base_python(release: str, *, xla: bool) -> str:
    """Ours if the release has wheels for it, else one that uv finds on the machine or fetches."""
    fitting = (want for last, want in _PYTHONS.items() if release != "nightly" and Version(release).release[:2] <= last)
    wanted = _XLA_PYTHONS if xla else next(fitting, _LATER_PYTHONS)
    ours = "{}.{}".format(*sys.version_info)
    if ours in SpecifierSet(wanted):
        return sys.executable
    need = f"{'torch-xla' if xla else 'torch'} {release} needs Python {wanted}, and conform runs on {ours}"
    builds.say(f"{need}. Looking for one; uv fetches it if there is none (about 30 MB)")
    script = "import os, sys; print(os.path.realpath(sys.executable))"
    done = _uv("run", "--no-project", "--python", wanted, "python", "-c", script)
    if done.returncode:
        raise ConformError(f"{need}; none was found or could be fetched, so install one and put it on PATH")
    return done.stdout.strip()


def _folder(name: str) -> Path:
    return cache_root() / "envs" / name


@contextmanager
def _lock(name: str) -> Iterator[None]:
    try:
        _folder(name).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_folder(f"{name}.lock")):
            yield
    except OSError as error:
        raise ConformError(
            f"cannot build an environment in {cache_root()} ({error.strerror}); free some space or set CONFORM_CACHE"
        ) from error


def _complete(name: str, stamp: str) -> str | None:
    python, stamped = _folder(name) / "bin" / "python", _folder(name) / "complete"
    return str(python) if python.exists() and stamped.exists() and stamped.read_text() == stamp else None


def _build(name: str, base: str, stamp: str, *installs: list[str]) -> str:
    folder = _folder(name)
    python = str(folder / "bin" / "python")
    builds.say(f"Building {name} in {folder}")
    (folder / "complete").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)  # what is left may be of another Python or another build
    # Without bytecode, and where Python may not write any, each process takes 10 s more to load torch.
    install = ["pip", "install", "--compile-bytecode", "--python", python]
    for step in (["venv", "--python", base, str(folder)], *([*install, *packages] for packages in installs)):
        if (done := _uv(*step)).returncode:
            cause = " ".join(done.stderr.split())[:300]
            raise ConformError(f"could not build {name} ({cause}); check the release, the network and the disk")
    builds.seal(python)
    (folder / "complete").write_text(stamp)
    return python


def _uv(*arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "uv", "--quiet", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
