"""Which torch is fetched, and from where. Every index is a folder of tiny wheels."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from conftest import ROOT
from harness._errors import ConformError
from harness._known.control import control_notices
from harness._known.entries import load_known
from harness._run import environments
from harness._run.environments import Unavailable, interpreter_for
from harness._settings import Options, Plan

OTHER = "2.12.1"


def publish(index, name, version, files=None):
    folder = index / name
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\npip = pip._internal.cli.main:main\n" * (name == "pip"),
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, content in {**(files or {}), **{f"{stem}.dist-info/{k}": v for k, v in about.items()}}.items():
            wheel.writestr(path, content)
    (folder / "index.html").write_text("".join(f'<a href="{p.name}">{p.name}</a>' for p in folder.glob("*.whl")))


def torch_in(python):
    (about,) = Path(python).parent.parent.glob("lib/*/site-packages/torch-*.dist-info")
    return about.name.removeprefix("torch-").removesuffix(".dist-info")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    """No setting of this machine's pip, uv or make, and no index but those in tmp_path."""
    ours = ("PIP_", "UV_", "MAKE", "CONFORM_")
    chosen = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHON", "TORCH", "DEVICE", "ARGS", "BOOTSTRAP")
    for name in [name for name in os.environ if name.startswith(ours) or name in chosen]:
        monkeypatch.delenv(name)
    usual = (tmp_path / "usual").as_uri()
    for name, value in {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": usual,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "UV_NO_CONFIG": "1",
        "UV_DEFAULT_INDEX": usual,
        "UV_CACHE_DIR": tmp_path / "uv",
        "UV_TOOL_DIR": tmp_path / "tools",
        "UV_PYTHON_DOWNLOADS": "never",
        "CONFORM_CACHE": tmp_path / "cache",
        "CONFORM_TORCH_INDEX": (tmp_path / "pytorch").as_uri(),
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def usual(isolated, tmp_path):
    index = tmp_path / "usual"
    pip = {
        str(file): file.read_binary()
        for file in metadata.files("pip")
        if file.parts[0] == "pip" and file.suffix != ".pyc"
    }
    publish(index, "pip", metadata.version("pip"), pip)
    for name in ("torch", "torch-xla", "numpy", "setuptools"):
        publish(index, name, OTHER)
    return index


@pytest.mark.slow
@pytest.mark.parametrize("source", ["usual", "pytorch/cpu"])
def test_a_cpu_run_gets_the_cpu_build_and_a_cuda_run_does_not(source, usual, tmp_path, monkeypatch, capsys):
    publish(tmp_path / source, "torch", f"{OTHER}+cpu")
    publish(tmp_path / "pytorch/cpu", "numpy", "99")
    python = interpreter_for(OTHER, "cpu")
    assert torch_in(python) == f"{OTHER}+cpu"
    assert list(Path(python).parent.parent.glob(f"lib/*/site-packages/numpy-{OTHER}*"))
    assert f"CPU build of torch {OTHER} (about 200 MB" in capsys.readouterr().err
    if source != "usual":
        assert torch_in(interpreter_for(OTHER, "cuda")) == OTHER
        assert "about 3 GB" in capsys.readouterr().err
        assert interpreter_for(OTHER, "cpu") == python
        monkeypatch.setattr(environments, "has_tpu", lambda: False)
        assert torch_in(interpreter_for(OTHER, "xla")) == f"{OTHER}+cpu"


@pytest.mark.slow
def test_with_the_index_off_the_default_build_is_announced_and_shared(usual, tmp_path, monkeypatch, capsys):
    publish(tmp_path / "pytorch/cpu", "torch", f"{OTHER}+cpu")
    monkeypatch.setenv("CONFORM_TORCH_INDEX", "")
    python = interpreter_for(OTHER, "cpu")
    assert torch_in(python) == OTHER
    assert f"default build of torch {OTHER} (about 3 GB" in capsys.readouterr().err
    assert (interpreter_for(OTHER, "cuda"), capsys.readouterr().err) == (python, "")


@pytest.mark.slow
@pytest.mark.parametrize(("index", "build"), [("pytorch/cpu", f"{OTHER}+cpu"), ("elsewhere", OTHER)])
def test_the_makefiles_installer_needs_only_pip(index, build, usual, tmp_path):
    publish(tmp_path / index, "torch", f"{OTHER}+cpu")
    python = tmp_path / "env/bin/python"
    subprocess.run([sys.executable, "-m", "uv", "-q", "venv", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run([sys.executable, "-m", "uv", "-q", "pip", "install", "--python", python, "pip"], check=True)
    install = f"from harness._run.bootstrap import *; install_torch(Path(sys.prefix), {OTHER!r})"
    done = subprocess.run([python, "-c", install], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, torch_in(python), "3 GB" in done.stderr) == (0, build, build == OTHER)


@pytest.mark.slow
def test_an_edited_environment_is_kept_and_is_not_the_control(usual, monkeypatch):
    publish(usual, "torch", OTHER, {"torch/__init__.py": "", "torch/version.py": f"__version__ = {OTHER!r}"})
    monkeypatch.setenv("CONFORM_TORCH_INDEX", "")
    python = interpreter_for(OTHER, "cpu")
    assert environments.stock_interpreter(OTHER, "cpu") == python
    (start,) = Path(python).parent.parent.glob("lib/*/site-packages/torch/__init__.py")
    start.write_text("edited = True")  # in place, as an editor would
    control = environments.stock_interpreter(OTHER, "cpu")
    (fresh,) = Path(control).parent.parent.glob("lib/*/site-packages/torch/__init__.py")
    assert (start.read_text(), fresh.read_text(), interpreter_for(OTHER, "cpu")) == ("edited = True", "", python)


def test_a_nightly_comes_only_from_the_nightly_index(usual, tmp_path, monkeypatch):
    with pytest.raises(ConformError, match="could not build torch-nightly-cpu"):
        interpreter_for("nightly", "cpu")
    publish(tmp_path / "pytorch/nightly/cpu", "torch", "3.0.0.dev1+cpu")
    assert torch_in(interpreter_for("nightly", "cpu")) == "3.0.0.dev1+cpu"
    monkeypatch.setenv("CONFORM_TORCH_INDEX", "")
    with pytest.raises(Unavailable, match="CONFORM_TORCH_INDEX"):
        interpreter_for("nightly", "cpu")


@pytest.mark.parametrize(
    ("name", "stamp", "device"),
    [("torch-2.8.0", "torch==2.8.0 ", "cpu"), ("xla-2.8.0", "torch==2.8.0 torch-xla==2.8.0 ", "xla")],
)
def test_an_environment_of_an_earlier_conform_is_kept(name, stamp, device, isolated, tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "has_tpu", lambda: False)
    python = script(tmp_path / "cache/envs" / name / "bin/python", "")
    (python.parent.parent / "complete").write_text(stamp)
    assert interpreter_for("2.8.0", device) == str(python)


@pytest.mark.parametrize("cuda", [None, "13.0"])
def test_our_own_torch_serves_cuda_only_if_it_is_built_for_it(cuda, usual, tmp_path, monkeypatch):
    publish(
        tmp_path / "own",
        "torch",
        OTHER,
        {"torch/__init__.py": "", "torch/version.py": f"__version__, cuda = {OTHER!r}, {cuda!r}"},
    )
    shutil.unpack_archive(next(tmp_path.glob("own/torch/*.whl")), tmp_path / "site", "zip")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "torch")
    assert interpreter_for(OTHER, "cpu") == sys.executable
    built = tmp_path / f"cache/envs/torch-{OTHER}/bin/python"
    assert interpreter_for(OTHER, "cuda") == (sys.executable if cuda else str(built))


def test_only_the_makefiles_venv_gives_way_to_a_cuda_build(isolated, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "executable", own := str(tmp_path / "bin/python"))
    monkeypatch.setattr(environments, "has_gpu", lambda: True)
    monkeypatch.setattr(environments, "interpreter_for", lambda *_: "built")
    assert environments.default_interpreter("cuda") == own
    (tmp_path / "ready").touch()
    assert [environments.default_interpreter(device) for device in ("cpu", "cuda")] == [own, "built"]


def test_a_release_that_needs_another_python_says_so(isolated, monkeypatch):
    monkeypatch.setattr(environments, "_LATER_PYTHONS", ">=3.99")
    with pytest.raises(ConformError, match=r"torch 9.0.0 needs Python >=3.99, and conform runs on 3\.\d+; none was"):
        interpreter_for("9.0.0", "cpu")


@pytest.fixture
def make(isolated, tmp_path):
    """The Makefile, with a conform that prints its arguments and an nvidia-smi that finds no GPU."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    script(tmp_path / "bin/nvidia-smi", 'test -n "$GPU"')

    def run(*arguments, ready=True, **variables):
        if ready:
            script(tmp_path / ".venv/bin/conform", 'if [ "$1" = env ]; then echo "built-by-$*"; else echo "$*"; fi')
            script(tmp_path / ".venv/bin/python", "true")
            (tmp_path / ".venv/ready").touch()
        env = {**os.environ, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", **variables}
        return subprocess.run(["make", *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("goal", ["conform", "conform TORCH=2.16.0", "upgrade FROM=2.9.0 TO=2.13.0", "test"])
def test_cuda_without_a_gpu_is_refused_before_set_up(goal, make, tmp_path):
    done = make(*goal.split(), "DEVICE=cuda", "BOOTSTRAP=false", ready=False)
    assert done.returncode == 2
    assert done.stderr.startswith("DEVICE=cuda needs an NVIDIA GPU")
    assert "Set-up" not in done.stderr


def test_make_chooses_the_interpreter_for_cuda(make, tmp_path):
    built = "run --python built-by-env --device cuda --device cuda"
    assert make("DEVICE=cuda", GPU="1").stdout.startswith(built)
    assert make("DEVICE=cuda", GPU="1", VIRTUAL_ENV=str(tmp_path / ".venv")).stdout.startswith(built)
    assert make("DEVICE=cuda", "PYTHON=mine").stdout.startswith("run --python mine ")


@pytest.mark.parametrize(("device", "module"), [("cuda", "torch"), ("xla", "torch_xla")])
@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_an_active_environment_needs_no_pip_to_be_chosen(device, module, variable, make, tmp_path):
    prefix = tmp_path / "my env"
    python = script(prefix / "bin/python", f'PYTHONPATH="{prefix}" exec "{sys.executable}" -S "$@"')
    assert "--python built-by-env" in make(f"DEVICE={device}", GPU="1", **{variable: str(prefix)}).stdout
    (prefix / f"{module}.py").touch()
    assert f"--python {python} " in make(f"DEVICE={device}", **{variable: str(prefix)}).stdout


@pytest.mark.parametrize(
    ("build", "chosen"),
    [("'2.11.0', '13.0'", [True, True]), ("'2.11.0', None", [True, False]), ("'2.7.1', '12.6'", [False, False])],
)
def test_make_tests_the_torch_that_the_machines_python_has(build, chosen, make, tmp_path):
    (torch := tmp_path / "site/torch").mkdir(parents=True)
    (torch / "__init__.py").touch()
    (torch / "version.py").write_text(f"__version__, cuda = {build}")
    script(tmp_path / "bin/python3", f'PYTHONPATH="{torch.parent}:{ROOT}" exec "{sys.executable}" -S "$@"')
    runs = [make(f"DEVICE={device}", GPU="1").stdout for device in ("cpu", "cuda")]
    assert [f"--python {sys.executable} " in each for each in runs] == chosen


@pytest.mark.parametrize(
    ("cached", "answers", "told"), [(False, False, True), (True, False, False), (False, True, False)]
)
def test_a_control_that_cannot_be_fetched_is_noticed_at_once(cached, answers, told, isolated, tmp_path):
    if answers:
        publish(tmp_path / "usual", "setuptools", OTHER)
    if cached:
        script(tmp_path / f"cache/envs/torch-{OTHER}-cpu/stock", "")
    facts = {"torch": f"{OTHER}+cu130", "stock": False}
    plan = Plan(Options(), "", "cpu", "gloo", [2], [], 0, 1, None, None, 1, 1, "", None, None, facts, [], 0)
    entries = [entry for entry in load_known(ROOT / "cases/known.toml") if OTHER in entry.seen_on]
    assert any("No control build can be fetched" in each for each in control_notices(plan, entries)) == told
    assert not control_notices(replace(plan, baseline="none"), entries)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/usr/bin/python3").exists(), reason="needs the system's Python")
def test_set_up_borrows_from_the_systems_python_whatever_pips_settings(usual, tmp_path):
    """Debian's has a layout of its own. The project here is a wheel's worth of metadata, with no build."""
    (torch := tmp_path / "site/torch").mkdir(parents=True)
    (torch / "__init__.py").touch()
    (torch / "version.py").write_text("__version__ = '2.11.0'")
    shutil.unpack_archive(next(usual.glob("pip/*.whl")), torch.parent, "zip")
    publish(tmp_path / "own", "collective-conform", "1")
    publish(usual, "uv", "1")
    (tmp_path / "backend.py").write_text(
        "import glob, os, shutil\n"
        "def build_editable(folder, *_, **__):\n"
        "    return os.path.basename(shutil.copy(*glob.glob('own/*/*.whl'), folder))\n"
    )
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    env = os.environ | {"PYTHONPATH": f"{torch.parent}:{ROOT}", "PIP_PREFIX": str(tmp_path / "theirs"), "PIP_USER": "1"}
    done = subprocess.run(
        ["/usr/bin/python3", "-m", "harness._run.bootstrap", "driver", "none"],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
    )
    installed = {path.name.partition("-")[0] for path in tmp_path.glob(".venv/lib/*/site-packages/*")}
    assert installed == {"borrowed.pth", "collective_conform", "uv"}, done.stderr
    assert not (tmp_path / "theirs").exists()


def test_make_gates_a_build_with_one_command(make):
    assert make("conform", "PYTHON=mine", "BASELINE=2.16.0").stdout.split()[-2:] == ["--baseline", "2.16.0"]


def test_with_no_active_environment_nothing_in_bin_is_asked(make):
    traced = make("DEVICE=xla", "SHELL=sh -x")
    assert "--python built-by-env --device xla" in traced.stdout
    assert "+ .venv/bin/conform env" in traced.stderr
    assert "+ /bin/" not in traced.stderr


@pytest.mark.parametrize(("bootstrap", "found"), [("./old", "Python 3.6.8"), ("./absent", "missing")])
def test_an_unfit_bootstrap_is_named(bootstrap, found, make, tmp_path):
    script(tmp_path / "old", 'test "$1" = -V && echo Python 3.6.8')
    (tmp_path / "reports/nightly").mkdir(parents=True)
    (tmp_path / "reports/nightly/latest").symlink_to(tmp_path)
    done = make("nightly", f"BOOTSTRAP={bootstrap}", ready=False)
    assert f"needs Python 3.10 to 3.14, and {bootstrap} is {found};" in done.stderr
    assert not (tmp_path / ".venv").exists()
    assert not (tmp_path / "reports/nightly/latest").exists()
