import shutil
import subprocess
import sys
import sysconfig

import pytest

from conftest import ROOT, Finished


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


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_from_a_folder_with_its_own_pytest_setup(source, tmp_path):
    succeed(sys.executable, "-m", "venv", tmp_path / "env")
    succeed(tmp_path / "env/bin/pip", "install", "--no-deps", source(tmp_path))
    # Borrow the dependencies, but not the editable install: nested .pth files are not read.
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    project = tmp_path / "project"
    (project / "cases").mkdir(parents=True)
    for name in ("conftest.py", "cases/theirs.py"):
        (project / name).write_text("raise SystemExit('not ours')")
    (project / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    flags = ["-k", "dist.all_gather_into_tensor", "--modes", "eager", "--world-sizes", "2"]
    succeed(tmp_path / "env/bin/conform", "run", *flags, cwd=project)
    assert (
        "dist.all_gather_into_tensor-eager-error-form_stack" in Finished(0, "", "", project / "reports/latest").findings
    )
    assert "pytest11" not in next((tmp_path / "env").rglob("collective_conform*/entry_points.txt")).read_text()
