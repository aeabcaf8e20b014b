import csv
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import harness
from conftest import ROOT
from harness._cli.bisect import first_bad
from harness._cli.main import main
from harness._cli.matrix import Matrix, jobs
from harness._report.build import build_report
from harness._report.diff import compare_runs
from harness._report.markdown import issue_draft
from harness._report.wording import markdown
from harness._run.environments import RELEASES
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Finding, Result, Run
from harness._userfile import read_toml

HOSTILE = '=1+1</script><img src=x onerror="document.title=1">\x01 | ``` [a](https://b)'


def make_run(folder, verdicts, state="new", **settings):
    """`verdicts` is by case. Every failing case belongs to the finding `bug`."""
    writer.create_folder(str(folder))
    for case, verdict in verdicts.items():
        finding = "bug" if verdict in ("error", "wrong") else None
        message, tried = "this torch has no op" if verdict == "missing" else HOSTILE, verdict != "not tried"
        verdict = "unsupported" if verdict in ("missing", "not tried") else verdict
        common = {"op": "op", "verdict": verdict, "case": f"op-{case}", "message": message, "world_size": 2}
        result = Result(
            mode="eager", dynamic="static", dtype="bool", seconds=0, finding=finding, spec={}, tried=tried, **common
        )
        writer.append(folder, writer.RESULTS, result)
        if finding:
            bug = Finding(
                id="bug",
                modes=["eager"],
                state=state,
                title=HOSTILE,
                repro="repro/bug.py",
                link="javascript:1",
                **common,
            )
            writer.append(folder, writer.FINDINGS, bug)
    environment = {"torch": "2.13.0", "device": "cpu", "backend": "gloo"}
    stored = StoredRun(folder, Run(seed=0, status="complete", environment=environment, settings=settings))
    build_report(stored)
    return stored


@pytest.mark.parametrize(
    ("old", "new", "sections"),
    [
        ({"a": "pass"}, {"a": "error"}, ["regressed"]),
        ({"a": "pass"}, {"b": "error"}, ["newly seen"]),
        ({"a": "unsupported"}, {"a": "error"}, ["newly seen"]),
        ({"a": "error"}, {"a": "pass"}, ["fixed"]),
        ({"a": "error"}, {"b": "pass"}, ["no longer covered"]),
        ({"a": "error"}, {"b": "error"}, ["unchanged"]),
        ({"a": "error", "b": "pass"}, {"a": "error", "b": "error"}, ["regressed"]),
        ({"a": "pass"}, {"a": "graph-break"}, ["newly breaking the graph"]),
        ({"a": "pass"}, {"a": "unsupported"}, ["regressed"]),
        ({"a": "graph-break"}, {"a": "unsupported"}, ["regressed"]),
        ({"a": "pass"}, {"a": "not tried"}, ["no longer covered"]),
        ({"a": "unsupported"}, {"a": "wrong"}, ["regressed"]),
        ({"a": "error"}, {"a": "wrong"}, ["regressed"]),
        ({"a": "missing"}, {"a": "wrong"}, ["regressed"]),
        ({"a": "missing", "b": "wrong"}, {"a": "wrong", "b": "wrong"}, ["unchanged"]),
        ({"a": "unsupported", "b": "wrong"}, {"a": "wrong", "b": "wrong"}, ["regressed"]),
        ({"a": "not tried"}, {"a": "wrong"}, ["newly seen"]),
        ({"a": "pass"}, {"b": "missing"}, ["regressed"]),
        ({"a": "pass"}, {"b": "unsupported"}, []),
    ],
)
def test_diff_needs_a_paired_case_as_evidence(old, new, sections, tmp_path):
    diff = compare_runs(make_run(tmp_path / "old", old, "known"), make_run(tmp_path / "new", new, "known"))
    assert [section for section, changes in diff.changes.items() if changes] == sections
    assert diff.exit_code == (sections == ["regressed"])


def test_a_diff_with_results_that_could_not_be_judged_is_not_green(tmp_path):
    old, new = make_run(tmp_path / "old", {"a": "pass"}), make_run(tmp_path / "new", {"a": "unknown"})
    assert compare_runs(old, new).exit_code == 2


def test_hostile_text_stays_text(tmp_path):
    folder = make_run(tmp_path / "run", {"a": "error"}).folder
    assert next(csv.DictReader((folder / "results.csv").read_text().splitlines()))["message"].startswith("'=")
    assert ElementTree.parse(folder / "junit.xml").getroot().get("failures") == "2"
    assert "<img" not in (folder / "summary.md").read_text()
    assert "````\n=1+1" in (folder / "issues" / "bug.md").read_text()


def test_a_cut_run_warns_and_a_newer_one_is_refused(tmp_path):
    folder = make_run(tmp_path / "run", {"a": "pass", "b": "pass"}).folder
    (folder / "results.jsonl").write_bytes((folder / "results.jsonl").read_bytes()[:-20])
    with pytest.warns(UserWarning, match="cut short"):
        assert list(harness.load(folder)["case"]) == ["op-a"]
    (folder / "run.json").write_text('{"format": 3}')
    with pytest.raises(harness.ConformError, match="upgrade"):
        harness.load(folder)


@pytest.mark.parametrize(("stock", "code"), [(True, 0), (False, 1)])
def test_chance_is_no_regression_between_two_runs_of_one_stock_release(stock, code, tmp_path):
    old, new = make_run(tmp_path / "old", {"a": "pass"}), make_run(tmp_path / "new", {"a": "wrong"}, "old")
    old.run.environment["stock"] = new.run.environment["stock"] = stock
    assert compare_runs(old, new).exit_code == code


@pytest.mark.parametrize(("count", "code"), [(2, 0), (3, 2)])
def test_shards_merge_and_a_missing_one_is_a_problem(count, code, tmp_path):
    shards = [str(make_run(tmp_path / str(i), {str(i): "pass"}, shard=[i, count]).folder) for i in (1, 2)]
    assert main(["report", *shards, "--out", str(tmp_path / "all")]) == 0
    run = json.loads((tmp_path / "all" / "run.json").read_text())
    assert (run["counts"]["pass"], run["exit_code"]) == (2, code)


def test_report_and_diff_do_not_import_torch(tmp_path):
    folder = str(make_run(tmp_path / "run", {"a": "error"}).folder)
    script = "import sys; from harness._cli.main import main; run = sys.argv[1]"
    script += "; assert main(['report', run]) == main(['diff', run, run]) == 0"
    subprocess.run([sys.executable, "-c", script + "; assert 'torch' not in sys.modules", folder], check=True)


@pytest.mark.parametrize(("answers", "suspects"), [("gggbb", "d"), ("gbbbb", "b"), ("g?gbb", "d"), ("gg?bb", "cd")])
def test_bisection(answers, suspects):
    shows = {
        release: {"g": False, "b": True, "?": None}[answer] for release, answer in zip("abcde", answers, strict=True)
    }
    assert first_bad("abcde", shows.get) == list(suspects)


def test_the_workflow_runs_every_row_of_the_shipped_matrix():
    workflow = (ROOT / ".github" / "workflows" / "nightly.yml").read_text()
    for job in jobs(read_toml(ROOT / "nightly.toml", Matrix)):
        assert job.name.removesuffix("-fix") in workflow or f'"{job.device}-*"' in workflow


def test_a_row_is_held_to_its_release_unless_it_names_a_baseline(tmp_path):
    (tmp_path / "m.toml").write_text(
        '[[row]]\ntorch = ["2.9.0", "nightly"]\nfix = true\n'
        '[[row]]\npython = "mine/bin/python"\nname = "mine"\nbaseline = "2.16.0"\n'
    )
    rows = {job.name: job for job in jobs(read_toml(tmp_path / "m.toml", Matrix), tmp_path)}
    held = {name: [flag for flag in job.flags if "baseline" in flag] for name, job in rows.items()}
    assert held == {"cpu-2.9.0-fix": ["--baseline=2.9.0"], "cpu-nightly-fix": [], "cpu-mine": ["--baseline=2.16.0"]}
    assert rows["cpu-mine"].python == str(tmp_path / "mine/bin/python")


def test_the_shipped_row_of_nightly_wheels_is_held_to_the_newest_release():
    rows = {job.name: job for job in jobs(read_toml(ROOT / "nightly.toml", Matrix))}
    assert f"--baseline={RELEASES[-1]}" in rows["cpu-nightly"].flags


def test_an_issue_draft_keeps_its_title_and_links(tmp_path):
    stored = make_run(tmp_path / "run", {"a": "error"}, preload="/somewhere/vendor.py")
    link = "https://docs.pytorch.org/docs/stable/distributed.html#torch.distributed.all_reduce"
    finding = stored.findings()[0].model_copy(update={"title": "dist._a[0] raises", "doc": link, "link": "https://b>c"})
    draft = issue_draft(stored, finding)
    assert "```\n[fuzzer] dist._a[0] raises\n```" in draft
    assert f"<{link}>" in draft
    assert "<https://b>" not in draft
    assert "- The preload vendor.py was in force." in draft


def test_only_an_underscore_that_could_end_an_emphasis_is_escaped():
    assert markdown("dist._all_reduce __init__ _a_") == r"dist._all_reduce \__init\_\_ _a\_"
