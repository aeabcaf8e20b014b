import subprocess
import sys
import sysconfig

import pytest

from conftest import ROOT, Finished


@pytest.mark.slow
def test_the_wheel_runs_from_a_folder_with_its_own_pytest_setup(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run(
        [tmp_path / "env/bin/pip", "install", "--no-deps", *tmp_path.glob("*.whl")],
        check=True,
        capture_output=True,
    )
    # Borrow the dependencies, but not the editable install: nested .pth files are not read.
    (next((tmp_path / "env").glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    project = tmp_path / "project"
    (project / "cases").mkdir(parents=True)
    for name in ("conftest.py", "cases/theirs.py"):
        (project / name).write_text("raise SystemExit('not ours')")
    (project / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    flags = ["-k", "dist.all_gather_into_tensor", "--modes", "eager", "--world-sizes", "2"]
    done = subprocess.run([tmp_path / "env/bin/conform", "run", *flags], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (
        "dist.all_gather_into_tensor-eager-error-form_stack" in Finished(0, "", "", project / "reports/latest").findings
    )
