"""The Makefile's set-up. It runs before anything is installed, so it needs only the standard library.

driver WHEELS          makes .venv. A torch that this interpreter has is borrowed, and nothing is installed beside it
tools RECORD           installs the development tools and the stock torch that the tests expect, and writes where
wheels WHEELS FLAG...  downloads all that `driver` may lack, torch aside, with these flags for `pip download`
python DEVICE          prints this interpreter, if it has a torch for the device and is not .venv's
"""

import os
import site
import subprocess
import sys
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from harness._run import builds

_VENV = Path(".venv").absolute()
_TO_BUILD = ("hatchling", "editables")  # this package, in place
_FOR_OLDER_PYTHONS = ("exceptiongroup",)  # pip reads a package's markers for the Python that runs it
# A container's settings for its own packages, which would send ours elsewhere or pin them to what we do not have.
_PIPS_SETTINGS = ("PIP_CONSTRAINT", "PIP_PREFIX", "PIP_TARGET", "PIP_ROOT", "PIP_USER")


def driver(wheels: str) -> None:
    if not _VENV.exists():
        venv.create(_VENV, symlinks=True)
    if not (_site(_VENV).is_dir() and Path(_python(_VENV)).exists()):
        sys.exit(f".venv was not made by {sys.executable}; delete it, or name its Python with BOOTSTRAP")
    borrowed = _site(_VENV) / builds.BORROWED
    if builds.has_torch_for("cpu") and not (_in_venv() or (_site(_VENV) / "torch").is_dir()):
        builds.say(f"It uses the torch and the other packages of {sys.executable}, and changes none of them")
        # --system-site-packages would pass over an interpreter that is a virtual environment itself.
        folders = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
        borrowed.write_text("".join(f"import site; site.addsitedir({folder!a})\n" for folder in folders))
    _ensure_pip(_VENV)
    if not borrowed.exists():
        install_torch(_VENV, builds.DEFAULT_RELEASE)
    builds.say("Installing the packages that conform lacks (at most 100 MB)")
    _install(wheels, "--no-deps", "--editable", ".")
    if borrowed.exists():
        _install(wheels, "--ignore-installed", "uv")  # a borrowed one may not find its own program
    _install(wheels, *_requirements(_VENV))


def tools(record: str) -> None:
    """A borrowed torch stays as it is, so the tools then get an environment of their own."""
    environment = _VENV / "dev" if builds.is_borrowed() else _VENV
    if not environment.exists():
        seeded = [sys.executable, "-m", "uv", "--quiet", "venv", "--seed", "--python", sys.executable, str(environment)]
        _must(subprocess.run(seeded).returncode, "make an environment for the tools")
    install_torch(environment, builds.DEFAULT_RELEASE)
    builds.say("Fetching the development tools (about 100 MB)")
    _must(_pip(environment, "install", f"torch=={builds.DEFAULT_RELEASE}", "--editable", ".[dev]"), "fetch the tools")
    Path(record).write_text(str(Path(_python(environment)).parent.relative_to(_VENV.parent)))


def wheels(folder: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        venv.create(scratch := Path(name), symlinks=True)
        _ensure_pip(scratch)
        _must(_pip(scratch, "install", "--no-deps", "."), "build conform")
        packages = [*_requirements(scratch), *_TO_BUILD, *_FOR_OLDER_PYTHONS]
        _must(_pip(scratch, "download", "--only-binary=:all:", f"--dest={folder}", *flags, *packages), "fetch them")
    builds.say(f"Copy {folder} into the clone on the other machine. That needs torch, and no network.")


def python(device: str) -> None:
    if _in_venv() or not builds.has_torch_for(device):
        sys.exit(1)
    print(sys.executable)


def install_torch(environment: Path, release: str) -> None:
    """A build of that release that is already there stays, and is not stock."""
    found = metadata.distributions(name="torch", path=[str(_site(environment))])
    if any(each.version.partition("+")[0] == release for each in found):
        return
    with tempfile.TemporaryDirectory() as folder:
        wheel = builds.fetch_cpu_wheel([_python(environment), "-m", "pip"], release, Path(folder))
        if wheel is None:
            builds.announce_default_build(release)
        _must(_pip(environment, "install", str(wheel or f"torch=={release}")), "fetch torch")
    _must(builds.seal(_python(environment)), "read the torch that it installed")


def _install(wheels: str, *arguments: str) -> None:
    """The folder may be meant for another Python, and then the index serves."""
    offline = Path(wheels).is_dir() and not _pip(_VENV, "install", "--no-index", f"--find-links={wheels}", *arguments)
    version = "{}.{}".format(*sys.version_info)
    remedy = f'with no network, bring the folder that `make wheels ARGS="--python-version {version}"` fills elsewhere'
    _must(0 if offline else _pip(_VENV, "install", *arguments), f"install conform; {remedy}")


def _requirements(environment: Path) -> list[str]:
    """Without torch, or pip would replace a build whose version or dependencies it does not like."""
    (own,) = metadata.distributions(name="collective-conform", path=[str(_site(environment))])
    return [each for each in own.requires or () if "extra ==" not in each and not each.startswith("torch")]


def _ensure_pip(environment: Path) -> None:
    """A borrowed one will do: many containers have pip, and no ensurepip."""
    if subprocess.run([_python(environment), "-m", "pip", "--version"], capture_output=True).returncode:
        failed = subprocess.run([_python(environment), "-m", "ensurepip", "--default-pip"], capture_output=True)
        _must(failed.returncode, "get pip; on Debian or Ubuntu, install python3-venv")


def _pip(environment: Path, command: str, *arguments: str) -> int:
    pip = [_python(environment), "-m", "pip", "--disable-pip-version-check"]
    return subprocess.run([*pip, command, "--quiet", *arguments]).returncode


def _must(code: int, what: str) -> None:
    if code:
        sys.exit(f"Set-up could not {what}")


def _in_venv() -> bool:
    return Path(sys.prefix).resolve() == _VENV.resolve()


def _python(environment: Path) -> str:
    return str(environment / "bin" / "python")


def _site(environment: Path) -> Path:
    return environment / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"


if __name__ == "__main__":
    for setting in _PIPS_SETTINGS:
        os.environ.pop(setting, None)
    globals()[sys.argv[1]](*sys.argv[2:])
