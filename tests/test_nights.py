"""Stored nights: what a killed one shows, and what pruning leaves. The runs themselves are faked."""

import json
import subprocess
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_reports import make_run

from harness._cli import matrix
from harness._cli.main import main
from harness._report import nights

ROWS = '[[row]]\ntorch = ["2.8.0", "2.9.0"]\n'


@pytest.fixture
def night(tmp_path, monkeypatch):
    """Runs the next day's night. `fates` gives a row's verdict, or the way that it dies."""
    days = (datetime(2030, 1, 1) + timedelta(day) for day in range(99))
    monkeypatch.setattr(matrix, "datetime", SimpleNamespace(now=lambda _: next(days)))
    monkeypatch.setattr(matrix, "interpreter_for", lambda *_: "python")

    def run(*flags, head="", **fates):
        carried = []

        def conform_run(command, **_):
            given = dict(flag.split("=", 1) for flag in command if "=" in flag)
            out, fate = Path(given["--out"]), fates.get("old" if "2.8.0" in given["--out"] else "new", "pass")
            carried.append(" ".join(flag.removeprefix("--carry=") for flag in command if flag.startswith("--carry=")))
            if fate == "night killed":
                raise KeyboardInterrupt
            verdict, state = {"run killed": ("pass", "known"), "killed after a find": ("wrong", "new")}.get(
                fate, (fate, "known")
            )
            stored = make_run(out, {"a": verdict}, state)
            if "killed" in fate:
                (out / "run.json").write_text(stored.run.model_dump_json(exclude={"status", "exit_code"}))
                (out / "report.html").unlink()
            return subprocess.CompletedProcess(command, 0, stderr="")

        monkeypatch.setattr(matrix, "subprocess", SimpleNamespace(run=conform_run, PIPE=None))
        (tmp_path / "m.toml").write_text(f"{head}\n{ROWS}")
        code = main(["matrix", str(tmp_path / "m.toml"), "--out", str(tmp_path / "nights"), *flags])
        folder = (tmp_path / "nights/latest").resolve()
        return SimpleNamespace(code=code, folder=folder, carried=carried)

    return run


def summary(folder):
    return (folder / "summary.md").read_text()


def has_runs(*done):
    return [any(each.folder.glob("cpu-*")) for each in done]


def test_latest_is_the_killed_night_and_the_trend_leaves_it_out(night):
    good, killed = night(), night(old="night killed")
    assert killed.folder != good.folder
    assert summary(killed.folder).count("Broken:") == 2
    assert json.loads((killed.folder / "night.json").read_text())["exit_code"] == 2
    after = night()
    assert after.carried == [str(good.folder / name) for name in ("cpu-2.8.0", "cpu-2.9.0")]
    page = (after.folder / "index.html").read_text()
    assert (good.folder.name in page, killed.folder.name in page) == (True, False)


def test_a_night_says_for_which_rows_it_has_no_history(night):
    first, second, third = night("--only", "*2.9.0"), night(), night()
    assert "History is missing for cpu-2.9.0:" in summary(first.folder)
    assert "History is missing for cpu-2.8.0:" in summary(second.folder)
    assert "History" not in summary(third.folder)


def test_what_a_killed_run_found_is_carried_and_not_pruned(night):
    good, killed = night(head="keep = 1"), night(head="keep = 1", old="killed after a find")
    night("--only", "*2.9.0", head="keep = 1")
    assert night(head="keep = 1").carried[0] == f"{killed.folder}/cpu-2.8.0 {good.folder}/cpu-2.8.0"


def test_a_night_that_is_run_again_is_compared_with_the_night_before(night):
    good = night("--job=1", head="keep = 1")
    first, second, third = (night("--job=2", head="keep = 1", new="error") for _ in range(3))
    assert ["1 regression" in summary(each.folder) for each in (first, second, third)] == [True] * 3
    assert third.carried[1] == f"{second.folder}/cpu-2.9.0 {good.folder}/cpu-2.9.0"
    assert first.folder.name not in (third.folder / "index.html").read_text()
    assert "regression" not in summary(night("--job=3", new="error").folder).splitlines()[0]


def test_a_killed_run_is_broken_and_has_a_report(night):
    done = night(old="run killed")
    assert (done.code, summary(done.folder).count("Broken:")) == (2, 1)
    assert (done.folder / "cpu-2.8.0/report.html").exists()


def test_pruning_keeps_the_newest_nights_the_trend_and_a_users_files(night):
    first = night(head="keep = 2")
    (first.folder / "notes.txt").touch()
    second, third = night(head="keep = 2"), night(head="keep = 2")
    assert has_runs(first, second, third) == [False, True, True]
    assert (first.folder / "notes.txt").exists()
    assert first.folder.name in (night(head="keep = 2").folder / "index.html").read_text()


def test_pruning_keeps_the_newest_complete_run_of_each_row(night):
    good = night(head="keep = 1")
    bad = [night(head="keep = 1", old="run killed"), night("--only", "*2.9.0", head="keep = 1")]
    last = night(head="keep = 1")
    assert has_runs(good, *bad) == [True, False, True]
    assert last.carried[0] == str(good.folder / "cpu-2.8.0")


def test_pruning_spares_nights_made_without_keep_and_those_renamed_or_running(night):
    stored, renamed, running, plain = night(), *(night(head="keep = 9") for _ in range(3))
    (stored.folder / "night.json").write_text(
        f'{{"name": "{stored.folder.name}", "new": 0, "known": 0, "exit_code": 0}}'
    )
    renamed.folder = renamed.folder.rename(f"{renamed.folder}-good")
    without = night()
    night()
    with nights.lock(running.folder):
        last = night(head="keep = 1")
    assert has_runs(stored, renamed, running, without, plain) == [True, True, True, True, False]
    assert stored.folder.name in (last.folder / "index.html").read_text()


@pytest.mark.parametrize("value", ["0", "true", '"all"'])
def test_a_bad_keep_is_refused(value, night, capsys):
    assert night(head=f"keep = {value}").code == 2
    assert "m.toml: keep:" in capsys.readouterr().err


def test_a_collected_index_keeps_regressions_and_refuses_two_nights(night, tmp_path, capsys):
    night()
    tonight = night(new="error")
    collect = ["matrix", str(tmp_path / "m.toml"), "--collect"]
    assert main([*collect, str(tonight.folder), "--out", str(tmp_path / "index")]) == tonight.code == 1
    assert summary(tmp_path / "index") == summary(tonight.folder)
    assert main([*collect, str(tonight.folder.parent), "--out", str(tmp_path / "other")]) == 2
    assert "twice" in capsys.readouterr().err
