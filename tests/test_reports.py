import csv
import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright

import harness
from conftest import ROOT, conform, dtensor_case, stored_run
from harness._cli.bisect import first_bad
from harness._cli.main import main
from harness._cli.matrix import Matrix, jobs
from harness._report.build import build_report
from harness._report.diff import compare_runs
from harness._report.index import Night, Row, write_diff, write_index
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Finding, Result, Run
from harness._userfile import read_toml

HOSTILE = '=1+1</script><img src=x onerror="document.title=1">\x01 | ``` [a](https://b)'
STACKED = "dist.all_gather_into_tensor-compiled-error-form_stack"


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
    (folder / "run.json").write_text('{"format": 2}')
    with pytest.raises(harness.ConformError, match="upgrade"):
        harness.load(folder)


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


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def page(browser):
    page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    trouble = []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    yield page
    assert not trouble


def test_link_copy_and_filters(page, stacked_run):
    page.goto(f"{(stacked_run.folder / 'report.html').as_uri()}#{STACKED}")
    finding = page.locator(f'[id="{STACKED}"]')
    finding.get_by_role("button", name="Copy: Replay").click()
    expect(finding.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").startswith(f"conform replay {stacked_run.folder} {STACKED}")
    page.fill("#finding-search", "expand dimension")
    expect(page.locator(".finding:visible")).to_have_count(1)
    page.locator('[data-mode="aot_eager"][data-size="3"]').press("Enter")
    count = sum((r["mode"], r["world_size"]) == ("aot_eager", 3) for r in stacked_run.results)
    expect(page.locator("#case-count")).to_contain_text(f"of {count} matching")


def test_an_operation_is_looked_up_by_placement(page, dtensors, tmp_path):
    calls = {"nn.functional.mse_loss": "F.mse_loss(x0, x0 * 0)", "mean": "x0.mean()"}
    cases = [dtensor_case(code, (3,), "S0", op=op) for op, code in calls.items()]
    source = stored_run(tmp_path / "cases", [(dtensors.subject(case), "eager") for case in cases])
    done = conform("run", "--cases-from", source, "--modes", "eager", out=tmp_path / "run")
    page.goto((done.folder / "report.html").as_uri())
    rows = page.locator("#placement-table tbody tr:visible")
    uneven = page.locator("#placement-table thead th").all_inner_texts().index("uneven shards") - 1
    for typed, said in (("torch.mean", "✓ 1"), ("F.mse", "▲ 1")):
        page.fill("#placement-search", typed)
        expect(rows).to_have_count(1)
        cells = rows.locator("td").all_inner_texts()
        assert (cells[uneven], "".join(cells)) == (said, said)
    rows.get_by_role("link").click()
    expect(page.locator("#dtensor-mean-loss-uneven")).to_have_attribute("open", "")
    page.locator('[data-op="dtensor.*"]').click()
    expect(page.locator("#case-count")).to_contain_text("of 2 matching")


def test_markup_in_messages_is_inert_on_every_page(page, tmp_path):
    old, new = make_run(tmp_path / "old", {"a": "pass"}), make_run(tmp_path / "new", {"a": "error"})
    rows = [
        Row("old", old),
        Row("new", new, diff=write_diff(old, new, new.folder)),
        Row("gpu", reason="no GPU"),
    ]
    assert write_index(tmp_path, rows, [Night(name="earlier", new=0, known=0, exit_code=0)]).exit_code == 1
    page.goto((tmp_path / "index.html").as_uri())
    expect(page.locator("#runs")).to_contain_text("Not run: no GPU")
    for link in ("1 regressed", "=1+1", None):
        expect(page.locator("main")).to_contain_text("<img src=x")
        expect(page.locator('img, a[href^="javascript"]')).to_have_count(0)
        if link:
            page.get_by_role("link", name=link).click()
    expect(page.locator("#bug")).to_have_attribute("open", "")
    expect(page.locator("#case-table")).to_contain_text("<img src=x")
