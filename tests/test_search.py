"""End to end, on real torchrun workers."""

import math
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from conftest import PLANTED, ROOT, Finished, conform, run_script
from harness._search.shares import cases_owed
from harness._triage.clock import Clock

COMPILED = "dist.all_gather_into_tensor-compiled-error-form_stack"
EAGER = "dist.all_gather_into_tensor-eager-error-form_stack"


def test_search_finds_and_shrinks_both_stacked_gather_faults(stacked_run):
    assert stacked_run.code == stacked_run.run["exit_code"] == 1
    assert stacked_run.out.startswith("seed 0")
    for name, words in ((COMPILED, "expand a dimension"), (EAGER, "invalid tensor size")):
        finding = stacked_run.new[name]
        assert words in finding["message"]
        assert finding["spec"]["world_size"] == 2
        assert math.prod(finding["spec"]["calls"][0]["shape"]) <= 2
    assert stacked_run.new[COMPILED]["first_layer"] == "dynamo"
    assert stacked_run.new[EAGER]["modes"] == ["eager"]


def test_a_fault_is_printed_before_it_is_shrunk(stacked_run):
    lines = stacked_run.out.splitlines()
    named = lines.index(f"       it is new: {stacked_run.new[EAGER]['title']}")
    seen = next(line for line in reversed(lines[:named]) if line.startswith("seen "))
    assert "in eager, now shrinking: " in seen
    assert "invalid tensor size" in seen


@pytest.mark.parametrize(
    ("spent", "on_this_one", "goes_on"), [(0, 200, True), (0, 301, False), (400, 9, True), (400, 11, False)]
)
def test_shrinking_gets_half_a_budget_and_then_a_few_seconds_for_each_fault(spent, on_this_one, goes_on, monkeypatch):
    clock = Clock(SimpleNamespace(started=time.time(), budget=600, limit=None))
    clock.triage_seconds = spent
    with clock.triage(), monkeypatch.context() as patch:
        later = time.monotonic() + on_this_one
        patch.setattr(time, "monotonic", lambda: later)
        assert clock.may_shrink() == goes_on


def test_repro_stands_alone_and_passes_once_the_fault_is_gone(stacked_run, tmp_path):
    script = tmp_path / "repro.py"
    shutil.copy(stacked_run.folder / stacked_run.new[COMPILED]["repro"], script)
    assert len(script.read_text().splitlines()) < 40
    failed = run_script(script)
    assert failed.returncode != 0
    assert "expand a dimension" in failed.stderr
    conform("fix", "--export", tmp_path / "vendored.py")
    script.write_text("import vendored; vendored.apply()\n" + script.read_text())
    assert run_script(script).returncode == 0


@pytest.mark.slow
def test_fixes_pass_the_same_cases_and_the_diff_says_so(stacked_run, tmp_path):
    fixed = conform("run", "--fix", "--strict", "--cases-from", stacked_run.folder, out=tmp_path / "run")
    assert (fixed.code, fixed.findings) == (0, {})
    assert {r["case"] for r in fixed.results} == {r["case"] for r in stacked_run.results}
    forward = conform("diff", stacked_run.folder, fixed.folder)
    assert forward.code == 0
    assert "fixed: " in next(line for line in forward.out.splitlines() if COMPILED in line)
    assert conform("diff", fixed.folder, stacked_run.folder, out=tmp_path / "back").code == 1


def test_replay_runs_one_finding(stacked_run, tmp_path):
    replayed = conform("replay", stacked_run.folder, COMPILED, out=tmp_path / "run")
    assert {r["case"] for r in replayed.results} == {stacked_run.new[COMPILED]["case"]}
    assert (replayed.code, replayed.findings[COMPILED]["state"]) == (0, "known")


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    ops = [
        "dist.all_gather[",
        "dist.gather[",
        "dist.scatter[",
        "dist.reduce[",
        "dist.broadcast[",
        "funcol.all_reduce[",
    ]
    flags = [
        "-k",
        " or ".join(f"{op}world2]" for op in ops),
        "--modes",
        "eager",
        "--timeout",
        "3",  # the largest case takes over a second on a slow machine
        "--world-sizes",
        "2",
    ]
    return conform("run", *flags, "--preload", PLANTED / "faults.py", out=tmp_path_factory.mktemp("planted") / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dist.all_gather-eager-wrong", "rank 0: out[0] is 11.0, expected 1.0"),
        ("dist.gather-eager-wrong", "must stay unchanged"),
        ("dist.scatter-eager-hang-dtype_float64", "no answer"),
        ("dist.reduce-eager-crash-reduce_min", "SIGABRT"),
        ("dist.broadcast-eager-error-dtype_int64", "planted"),
        ("funcol.all_reduce-eager-wrong-reduce_max", "is 1.0, expected 11.0"),
    ],
)
def test_planted_fault_gets_its_verdict(planted, name, words):
    assert words in planted.new[name]["message"]
    assert planted.run["status"] == "complete"


@pytest.mark.slow
def test_a_wrong_answer_shared_by_every_mode_is_still_wrong(planted):
    ladder = planted.new["funcol.all_reduce-eager-wrong-reduce_max"]["ladder"]
    assert {rung["mode"] for rung in ladder if rung["verdict"] == "wrong"} >= {"eager", "aot_eager"}


@pytest.mark.slow
def test_a_hang_keeps_each_ranks_stack(planted):
    assert "time.sleep(3600)" in planted.new["dist.scatter-eager-hang-dtype_float64"]["logs"]["1"]


@pytest.mark.slow
def test_repro_carries_the_preload(planted):
    failed = run_script(planted.folder / planted.new["dist.all_gather-eager-wrong"]["repro"])
    assert failed.returncode != 0
    assert "expected tensor" in failed.stderr


@pytest.mark.slow
def test_pytest_with_xdist_gives_the_same_cases_and_findings(tmp_path):
    flags = "--strict --modes eager --world-sizes 2"
    keyword = "permute_tensor or dist.all_gather_into_tensor"
    serial = conform("run", *flags.split(), "-k", keyword, out=tmp_path / "serial")
    arguments = ["cases/", "-n", "2", "-k", keyword, f"--conform={flags} --out {tmp_path / 'parallel'}"]
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=ROOT, capture_output=True, text=True)
    parallel = Finished(done.returncode, done.stdout, done.stderr, tmp_path / "parallel")
    assert parallel.code == 1
    assert parallel.new.keys() == serial.new.keys()
    assert {r["case"] for r in parallel.results} == {r["case"] for r in serial.results}
    assert parallel.out.count("Report: ") == 1


@pytest.mark.parametrize(("had", "owed"), [(0, 21), (200, 1), (400, 0)])
def test_a_world_size_that_fell_behind_is_owed_cases(had, owed):
    assert cases_owed({1: 400, 2: 200, 8: had}, 8, items_left=10) == owed


@pytest.mark.slow
def test_the_count_of_mutants_credits_those_that_the_run_met(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "mutants.py", "--families=collective", "--modes=eager"]
    command += ["--world-sizes=2", "-k", "dist.broadcast["]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=900).splitlines()
    fate = {line.split()[0]: line.split()[1] for line in lines}
    assert (fate["loses_negative_zero"], fate["nan_becomes_zero"]) == ("at", "MISSED:")
