"""The pages in Chromium, on a night that has new, known, fixed, flaky and incomplete results."""

import shutil
from collections import Counter

import pytest
from playwright.sync_api import expect, sync_playwright
from test_reports import make_run

from conftest import ROOT, conform, dtensor_case, stored_run
from harness._cli.main import main
from harness._report import case_data
from harness._report.build import build_report
from harness._report.index import Night, Row, write_diff, write_index
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Column, Evidence, Finding, Result, Run

GATHER, BROADCAST, BARRIER = "dist.all_gather", "dist.broadcast", "dist.barrier"
VALUES = Evidence(rank=0, name="x", start=0, columns=[Column(label="expected", values=["1.0", "20.0", "30.0"])])
FINDINGS = {
    "gather": {"op": GATHER, "verdict": "error", "state": "known", "title": "A gather raises", "evidence": [VALUES]},
    "input": {"op": GATHER, "verdict": "wrong", "state": "known", "title": "An input must stay unchanged"},
    "race": {"op": BROADCAST, "verdict": "hang", "state": "new", "title": "Ranks wait", "hit_rate": 0.2},
    "bucket": {"op": "dataflow", "verdict": "wrong", "state": "new", "title": "A bucket is mixed up"},
    "mended": {"op": BARRIER, "verdict": "crash", "state": "fixed", "title": "A barrier aborts"},
}
FINDINGS["bucket"] |= {"family": "dataflow", "where": ["bucket_all_gathers"], "modes": ["inductor"]}
FIRED = {"family": "dataflow", "passes": ["bucket_all_gathers"], "fired": ["bucket_all_gathers"]}
CASES = [  # calls, mode, finding, and the rest
    ([GATHER, BARRIER], "eager", "gather", {"failed_op": GATHER}),
    ([BROADCAST, GATHER], "aot_eager", "gather", {"failed_op": GATHER}),
    ([GATHER], "eager", "input", {}),
    ([BROADCAST], "eager", "race", {}),
    ([GATHER, "dataflow"], "inductor", "bucket", FIRED),
    *[([BARRIER], mode, None, {}) for mode in ("eager", "aot_eager", "inductor")],
    *[([BROADCAST], "eager", None, {})] * 30,
]


def stored(folder, findings, status="complete", **settings):
    """The cases of the other findings pass."""
    writer.create_folder(str(folder))
    for at, (calls, mode, name, rest) in enumerate(CASES):
        name = name if name in findings else None
        own = {"case": f"{calls[-1]}-{at:012x}", "op": calls[-1], "ops": calls, "mode": mode, "finding": name}
        own |= {"verdict": FINDINGS[name]["verdict"] if name else "pass", **rest}
        own["failed_op"] = own.get("failed_op", "") if name else ""
        result = Result(dynamic="static", world_size=2, dtype="float32", seconds=0, spec={}, **own)
        writer.append(folder, writer.RESULTS, result)
    for name in findings:
        common = {"id": name, "modes": ["eager"], "message": "", "repro": f"repro/{name}.py", "world_size": 2}
        writer.append(folder, writer.FINDINGS, Finding(**common | FINDINGS[name]))
    environment = {"torch": "2.13.0", "device": "cpu", "backend": "gloo"}
    run = StoredRun(folder, Run(seed=0, status=status, environment=environment, settings=settings))
    build_report(run)
    return run


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    root = tmp_path_factory.mktemp("nights 50% #1")
    tonight, earlier = root / "tonight", stored(root / "yesterday" / "regressed", ["input"])
    tonight.mkdir()
    write_index(tonight, [], finished=False)
    regressed = stored(tonight / "regressed", ["input", "gather"])
    rows = [
        Row("green", stored(tonight / "green", ["input"])),
        Row("gpu", reason="no GPU"),
        Row("cut", stored(tonight / "cut", [], "interrupted")),
        Row("lost", reason="its job left no result", broken=True),
        Row("regressed", regressed, diff=write_diff(earlier, regressed, regressed.folder)),
        Row("mixed", stored(tonight / "mixed", FINDINGS, preload="/a/vendor.py", config=["torch.x=1"])),
    ]
    write_index(tonight, rows)
    return tonight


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


@pytest.fixture
def report(night):
    return (night / "mixed" / "report.html").as_uri()


def shows(page, findings, cases):
    expect(page.locator("#case-count")).to_contain_text(f"of {cases} matching")
    assert {each.get_attribute("id") for each in page.locator(".finding:visible").all()} == set(findings.split())
    totals = Counter()  # a program is in the row of each of its calls
    for cell in page.locator("#heat-map button").all():
        totals[cell.get_attribute("data-op")] += int(cell.get_attribute("aria-label").rpartition(" ")[2])
    assert max(totals.values(), default=0) <= cases <= totals.total()


@pytest.mark.parametrize(
    ("name", "value", "findings", "cases"),
    [
        ("state", "new", "race bucket", 2),
        ("state", "fixed", "mended", 0),
        ("verdict", "wrong", "input bucket", 2),
        ("family", "dataflow", "bucket", 1),
        ("op", GATHER, "gather input bucket", 4),
        ("mode", "aot_eager", "gather", 2),
        ("pass", "bucket_all_gathers", "bucket", 1),
        ("q", "hang", "race", 1),
        ("q", BROADCAST, "gather race", 32),
        ("q", f"{BARRIER}-{0:012x}", "gather", 1),
        ("q", "([", "", 0),
    ],
)
def test_each_filter_serves_all_three_and_survives_a_shared_link(page, report, name, value, findings, cases):
    page.goto(report)
    field = page.locator(f'#filters [name="{name}"]')
    field.fill(value) if name == "q" else field.select_option(value)
    shows(page, findings, cases)
    shared = page.url
    page.goto("about:blank")
    page.goto(shared)
    shows(page, findings, cases)
    expect(field).to_have_value(value)


def test_each_released_key_of_the_address_still_filters(page, report):
    for key in (ROOT / "tests" / "released" / "report-address.txt").read_text().split():
        page.goto(f"{report}?{key}=7777")
        shows(page, "", 0)


def test_back_undoes_one_step_at_a_time(page, report):
    page.goto(report)
    search = page.get_by_label("Search")
    search.press_sequentially("gather raises")
    shows(page, "gather", 2)
    page.locator(f'#heat-map [data-op="{GATHER}"][data-mode="eager"]').click()
    shows(page, "gather", 1)
    page.get_by_role("link", name="All runs").click()
    page.go_back()
    shows(page, "gather", 1)
    page.go_back()
    shows(page, "gather", 2)
    expect(search).to_have_value("gather raises")
    page.go_back()
    shows(page, " ".join(FINDINGS), len(CASES))
    expect(search).to_have_value("")


@pytest.mark.parametrize("ending", ["#50%", "#%E0%A4%A", "?q=%#nothing", "?op=<img>&regressed=made+up", "?mode=gone"])
def test_an_odd_address_does_not_throw(page, report, ending):
    page.goto(report + ending)
    expect(page.locator("#case-count")).to_contain_text("matching")
    expect(page.locator("h1")).to_contain_text("2 new findings")


@pytest.mark.parametrize(
    "path", ["https://example.org/index.html", "//example.org/index.html", "javascript:1//index.html"]
)
def test_the_way_back_stays_on_this_host(page, report, path):
    page.goto(f"{report}?index={path}")
    link = page.get_by_role("link", name="All runs")
    assert link.evaluate("a => [a.protocol, a.host]") == ["file:", ""]


def test_a_link_opens_its_finding_even_if_the_filters_hide_it(page, report):
    page.goto(f"{report}?state=new#gather")
    finding = page.locator("#gather")
    expect(finding.locator(".triggers li")).to_have_text(
        ["The preload vendor.py was in force.", "The option torch.x=1 was in force."]
    )
    expect(finding.locator("summary").first).to_be_in_viewport()
    assert finding.locator(".values").text_content().strip() == "1.0, 20.0, 30.0"
    finding.get_by_role("button", name="Copy: Replay").click()
    expect(finding.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").startswith("conform replay '")
    finding.get_by_role("link", name="Its cases").click()
    shows(page, "gather", 2)
    expect(page.locator("#case-table tbody tr").first).to_contain_text(f"{GATHER} (failed){BARRIER}")
    expect(page.locator("#case-table").get_by_role("link", name="A gather raises")).to_have_count(2)


def test_from_the_index_to_a_regression_and_back(page, night):
    page.goto(index := (night / "index.html").as_uri())
    rows = page.locator("#runs tbody tr")
    expect(rows.locator("th")).to_have_text(["regressed", "mixed", "lost", "cut", "gpu", "green"])
    colours = [row.evaluate("row => getComputedStyle(row).backgroundColor") for row in rows.all()]
    assert colours[0] == colours[2] == "rgb(253, 227, 227)" != colours[3] != colours[5]
    page.get_by_role("link", name="1 regressed").click()
    expect(page.locator("h1")).to_contain_text("1 regression from yesterday/regressed to tonight/regressed")
    page.get_by_role("link", name="A gather raises").click()
    expect(page.locator("h1")).to_have_text("Regressed since the earlier run: A gather raises")
    expect(page.locator("#gather")).to_have_attribute("open", "")
    page.get_by_role("link", name="The diff").click()
    expect(page.locator("#regressed")).to_contain_text("2 cases passed before")
    page.get_by_role("link", name="All runs").click()
    expect(page).to_have_url(index)


def test_a_flaky_finding_and_a_cut_run_say_so_at_a_glance(page, night, report):
    page.goto(report)
    expect(page.locator("#race > summary")).to_contain_text("flaky")
    page.goto((night / "cut" / "report.html").as_uri())
    expect(page.locator("h1.exit-2")).to_contain_text("did not finish")


def test_the_heat_map_marks_the_call_that_failed_and_is_one_tab_stop(page, report):
    page.goto(report)
    expect(page.locator(f'#heat-map [data-op="{BARRIER}"]')).to_have_class(["pass"] * 3)
    expect(page.locator(f'#heat-map [data-op="{BARRIER}"][data-mode="eager"]')).to_have_text("✓ 1/2")
    expect(page.locator('#heat-map button[tabindex="0"]')).to_have_count(1)
    page.locator('#heat-map button[tabindex="0"]').focus()
    for key, cell in (
        ("ArrowDown", f"{GATHER}, inductor"),
        ("ArrowDown", f"{BARRIER}, inductor"),
        ("ArrowLeft", f"{BARRIER}, aot_eager"),
    ):
        page.keyboard.press(key)
        assert page.locator(":focus").get_attribute("aria-label").startswith(cell)
    page.keyboard.press("Tab")
    expect(page.locator("#heat-map :focus")).to_have_count(0)


def test_a_long_program_that_passed_counts_for_each_of_its_calls(page, night):
    page.goto((night / "green" / "report.html").as_uri())
    page.locator(f'#heat-map [data-op="{GATHER}"][data-mode="inductor"].pass').click()
    shows(page, "", 1)


def test_the_heat_map_counts_the_cases_that_are_not_listed(page, tmp_path, monkeypatch):
    monkeypatch.setattr(case_data, "MOST_LISTED", 6)
    page.goto((stored(tmp_path / "run", FINDINGS).folder / "report.html").as_uri())
    expect(page.locator("#case-count")).to_contain_text("of 6 matching")
    expect(page.locator(f'#heat-map [data-op="{BROADCAST}"][data-mode="eager"]')).to_have_text("✕ 1/31")


def test_not_covered_leads_with_the_largest_gap_in_titles(page, report):
    page.goto(report)
    gaps = page.locator("#largest-gaps li")
    expect(gaps.first).to_contain_text("67% 2 of 3 collectives had no case that could show a fault in aot_eager")
    expect(gaps.filter(has_text="A known fault stopped 2 cases: A gather raises")).to_have_count(1)


def test_a_released_run_is_readable_on_a_phone(page, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "released" / "run", tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto((folder / "report.html").as_uri())
    expect(page.locator("#case-count")).to_contain_text("matching")
    for part in ("html", ".scroll:has(#heat-map)", ".scroll:has(#case-table)"):
        assert page.locator(part).evaluate("each => each.scrollWidth <= each.clientWidth"), part
    page.locator("#heat-map button").last.scroll_into_view_if_needed()
    expect(page.locator("#heat-map thead")).to_be_in_viewport()
    expect(page.get_by_label("Search")).to_be_in_viewport()


def test_a_long_program_that_fails_counts_for_the_call_that_it_blames_and_is_shown_for_the_others(page, tmp_path):
    run = stored(tmp_path / "run", ["bucket"])
    long = next(each for each in run.results() if each.finding)
    blaming = {"case": "dataflow-0", "ops": [GATHER, BROADCAST], "failed_op": BROADCAST}
    writer.append(run.folder, writer.RESULTS, long.model_copy(update=blaming))
    build_report(run)
    for op, cases, cell in ((GATHER, 2, "◇ 2"), (BROADCAST, 1, "✕ 1"), ("dataflow", 2, "✕ 2")):
        page.goto(f"{(run.folder / 'report.html').as_uri()}?op={op}&mode=inductor")
        shows(page, "bucket", cases)
        expect(page.locator("#heat-map button")).to_have_text(cell)


@pytest.mark.slow
def test_an_operation_is_looked_up_by_placement(page, dtensors, tmp_path):
    calls = {"nn.functional.mse_loss": "F.mse_loss(x0, x0 * 0)", "mean": "x0.mean()"}
    cases = [dtensor_case(code, (3,), "S0", op=op) for op, code in calls.items()]
    source = stored_run(tmp_path / "cases", [(dtensors.subject(case), "eager") for case in cases])
    done = conform("run", "--cases-from", source, "--modes", "eager", out=tmp_path / "run")
    page.goto((done.folder / "report.html").as_uri())
    rows = page.locator("#placement-table tbody tr:visible")
    uneven = page.locator("#placement-table thead th").all_inner_texts().index("uneven shards") - 1
    for typed, said in (("torch.mean", "✓ 1"), ("F.mse", "▲ 1")):
        page.get_by_label("Search").fill(typed)
        expect(rows).to_have_count(1)
        cells = rows.locator("td").all_inner_texts()
        assert (cells[uneven], "".join(cells)) == (said, said)
    rows.get_by_role("link").click()
    expect(page.locator("#dtensor-mean-loss-uneven")).to_have_attribute("open", "")
    page.get_by_role("button", name="Clear").click()
    expect(rows).to_have_count(2)
    page.locator('[data-op="dtensor.*"]').click()
    expect(page.locator("#case-count")).to_contain_text("of 2 matching")


def test_the_backlog_is_on_the_index_and_the_report_and_is_not_red(page, tmp_path):
    assert write_index(tmp_path, [Row("row", make_run(tmp_path / "row", {"a": "error"}, "old"))]).exit_code == 0
    page.goto((tmp_path / "index.html").as_uri())
    expect(page.locator("h1.exit-0")).to_contain_text("1 in the backlog")
    expect(page.locator("#backlog a")).to_have_text(["row", "repro", "draft"])
    page.locator("#backlog a").first.click()
    expect(page.get_by_role("heading", name="Backlog (1)")).to_be_visible()
    expect(page.locator("#heat-map button")).to_have_text("▷ 1")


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
