"""A copy of torch, held to the stock one on real workers."""

import subprocess
import sys
from pathlib import Path

import pytest
from test_false_greens import fate, one

from conftest import conform, run_script, stored_run
from harness._run.probe import probe

OFF_BY_ONE = """
import torch.distributed as _dist
_stock = _dist.ProcessGroup.scatter
def _scatter(group, outputs, *rest):
    work = _stock(group, outputs, *rest)
    if not outputs[0].is_contiguous():
        work.wait()
        outputs[0].add_(1)
    return work
_dist.ProcessGroup.scatter = _scatter
"""
BENEATH, KNOWN = one("nn.scatter", layout="transposed"), one("dist.reduce", layout="stepped")
UNLISTED, CRASHES = one("dist.broadcast", layout="stepped"), one("dist.reduce_scatter_tensor", (), "int32")


def is_stock(python):
    return probe(str(python), "cpu", None, None)["stock"]


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edited") / "env"
    subprocess.run(["cp", "-as", sys.prefix, folder], check=True)
    (start,) = folder.glob("lib/*/site-packages/torch/__init__.py")
    text = start.read_text()
    start.unlink()
    start.write_text(text + OFF_BY_ONE)
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def gated(edited, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gated")
    shipped = (Path(__file__).parent.parent / "cases" / "known.toml").read_text()
    (folder / "known.toml").write_text(shipped.replace('"dist.reduce", "dist.broadcast"', '"dist.reduce"'))
    source = stored_run(folder / "cases", [(case, "eager") for case in (BENEATH, KNOWN, UNLISTED, CRASHES)])
    flags = ["--modes=eager", "--python", edited, "--baseline=2.13.0", "--known", folder / "known.toml"]
    return conform("run", "--cases-from", source, *flags, out=folder / "run")


def test_only_an_unchanged_environment_of_ours_is_stock(edited, tmp_path, monkeypatch):
    assert (is_stock(sys.executable), is_stock(edited)) == (True, False)
    (tmp_path / "sitecustomize.py").write_text("changes_torch = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert (is_stock(sys.executable), probe(sys.executable, "cpu", None, None, control=True)["stock"]) == (False, True)


def test_an_edited_torch_is_not_its_own_baseline(edited, tmp_path):
    done = conform("run", "--python", edited, "--baseline", edited, out=tmp_path / "run")
    assert (done.code, "is the build under test" in done.err) == (2, True)


def test_a_failure_is_new_known_or_old_by_its_run_on_the_baseline(gated):
    assert [fate(gated, case)[1] for case in (BENEATH, KNOWN, UNLISTED)] == ["new", "known", "old"]
    assert (gated.code, "(1 old, 1 known), held to 2.13.0." in gated.out) == (1, True), gated.out


def test_a_known_crash_runs_under_its_fix(gated):
    (result,) = [each for each in gated.results if each["op"] == "dist.reduce_scatter_tensor"]
    assert (result["verdict"], result["fix"]) == ("pass", "gloo_stacked")


@pytest.mark.slow
def test_the_backlog_is_green_has_its_repro_and_draft_and_is_carried(gated, tmp_path):
    (old,) = [each for each in gated.findings.values() if each["state"] == "old"]
    assert (gated.folder / "issues" / f"{old['id']}.md").exists()
    assert run_script(gated.folder / old["repro"]).returncode != 0
    flags = ["--modes=eager", "--world-sizes=2", "--baseline=2.13.0", "--known", gated.folder.parent / "known.toml"]
    done = conform("run", *flags, "-k", "carried or barrier", "--carry", gated.folder, out=tmp_path / "run")
    assert (done.code, done.findings[old["id"]]["state"], done.new) == (0, "old", {}), done.out + done.err


@pytest.mark.slow
def test_a_control_that_cannot_be_had_is_not_green(edited, tmp_path):
    source = stored_run(tmp_path / "cases", [(KNOWN, "eager")])
    (tmp_path / "broken.py").write_text("raise SystemExit('no such device')")
    flags = ["--modes=eager", "--python", edited, "--baseline-preload", tmp_path / "broken.py"]
    done = conform("run", "--cases-from", source, *flags, out=tmp_path / "run")
    assert (done.code, fate(done, KNOWN), "--baseline none" in done.err) == (2, ("unknown", None), True)
