"""Installs as the README says: the CPU build of torch first, then this package with its dependencies."""

import os
import shutil
import subprocess
import sys

import pytest

from conftest import ROOT, Finished
from harness._run.builds import fetch_cpu_wheel
from harness._run.environments import DEFAULT_RELEASE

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
