"""Installs as the README says: the CPU build of torch first, then this package with its dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import ROOT, Finished
from harness._run.builds import DEFAULT_RELEASE, fetch_cpu_wheel

pytestmark = pytest.mark.slow


def succeed(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    succeed(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the working tree, which need not be committed or in a repository at all."""
    shutil.copytree(ROOT, folder / "repo", ignore=shutil.ignore_patterns(".*", "reports", "__pycache__"))
    for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --no-gpg-sign -m test"):
        succeed("git", *step.split(), cwd=folder / "repo")
    return f"git+file://{folder / 'repo'}"


@pytest.fixture(scope="module")
def cpu_torch(tmp_path_factory):
    found = fetch_cpu_wheel([sys.executable, "-m", "pip"], DEFAULT_RELEASE, tmp_path_factory.mktemp("torch"))
    if found is None:
        pytest.skip("needs the CPU build of torch, from pip's sources or CONFORM_TORCH_INDEX")
    yield found
    found.unlink()


@pytest.fixture
def fresh(tmp_path):
    succeed(sys.executable, "-m", "venv", tmp_path / "env")
    yield tmp_path / "env"
    shutil.rmtree(tmp_path / "env")  # a gigabyte, which pytest would keep


def test_make_needs_only_wheels_where_there_is_a_torch_and_no_network(cpu_torch, fresh, tmp_path):
    if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    inherited = ("PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX", "MAKE", "DEVICE", "ARGS", "TORCH")
    env = {k: v for k, v in os.environ.items() if not k.startswith(inherited)}
    env |= {"PATH": f"{fresh / 'bin'}:{env['PATH']}", "CONFORM_CACHE": str(tmp_path / "cache")}
    succeed(fresh / "bin/pip", "install", "--no-compile", cpu_torch, env=env)
    packages = succeed(fresh / "bin/pip", "freeze", env=env)
    succeed("git", "clone", git_url(tmp_path).removeprefix("git+"), clone := tmp_path / "clone")
    succeed("make", "wheels", cwd=clone, env=env)

    def make(name, *variables):
        flags = f"ARGS=-k dist.all_gather_into_tensor --modes eager --world-sizes 2 --out {name}"
        cut_off = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        done = subprocess.run(
            [*cut_off, "make", "conform", flags, *variables], cwd=clone, env=env, capture_output=True, text=True
        )
        return Finished(done.returncode, done.stdout, done.stderr, clone / name)

    alone = make("alone", "BASELINE=none")
    assert alone.code == 0, alone.out + alone.err
    assert Path(alone.run["environment"]["python"]).parent == fresh / "bin"
    assert not list(clone.glob(".venv/lib/*/site-packages/torch"))
    assert succeed(fresh / "bin/pip", "freeze", env=env) == packages
    uncontrolled = make("uncontrolled")
    assert uncontrolled.out.splitlines()[2].startswith("No control build can be fetched")
    assert uncontrolled.run["exit_code"] == 2


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_from_a_folder_with_its_own_pytest_setup(source, cpu_torch, fresh, tmp_path):
    # Nothing of the checkout may be in reach. The run compiles the few modules that it loads.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX"))}
    for requirement in (cpu_torch, source(tmp_path)):
        succeed(fresh / "bin/pip", "install", "--no-compile", requirement, env=env)
    project = tmp_path / "project"
    (project / "cases").mkdir(parents=True)
    for name in ("conftest.py", "cases/theirs.py"):
        (project / name).write_text("raise SystemExit('not ours')")
    (project / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    flags = ["-k", "dist.all_gather_into_tensor", "--modes", "eager", "--world-sizes", "2"]
    succeed(fresh / "bin/conform", "run", *flags, cwd=project, env=env)
    done = Finished(0, "", "", project / "reports/latest")
    assert "dist.all_gather_into_tensor-eager-error-form_stack" in done.findings
    assert done.run["environment"]["torch"] == f"{DEFAULT_RELEASE}+cpu"
    assert done.run["environment"]["python"].startswith(str(fresh / "bin/python"))
    (about,) = fresh.glob("lib/*/site-packages/collective_conform*")
    assert "pytest11" not in (about / "entry_points.txt").read_text()
    assert not list(about.parent.glob("nvidia*"))
