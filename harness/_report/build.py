"""Builds every derived file of a run folder from its journals."""

import json

import pandas as pd

from harness._modes import MODES, VERDICTS
from harness._report.cells import classified
from harness._report.coverage import measure
from harness._report.exports import junit_xml, results_csv
from harness._report.markdown import issue_draft, summary
from harness._report.pages import report_page
from harness._report.untested import untested
from harness._report.wording import UNTRIAGED
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Finding
from harness._store.table import to_frame


def build_report(stored: StoredRun) -> None:
    results, findings = to_frame(stored.results()), stored.findings()
    frame = classified(results, findings)
    _settle(stored, frame, findings)
    folder = stored.folder
    writer.write(folder / "run.json", stored.run.model_dump_json(indent=2))
    published = [finding.model_dump(mode="json", exclude={"script"}) for finding in findings]
    writer.write(folder / "findings.json", json.dumps(published, indent=2))
    drafts = {}
    for finding in findings:
        if finding.script:
            writer.write(folder / finding.repro, finding.script)
        if finding.state != "fixed" and finding.upstream:
            drafts[finding.id] = f"issues/{finding.id}.md"
            writer.write(folder / drafts[finding.id], issue_draft(stored, finding))
    writer.write(folder / "results.csv", results_csv(results))
    coverage = measure(frame, to_frame(stored.skipped()), findings, stored.notes())
    writer.write(folder / "junit.xml", junit_xml(stored.run, frame, findings))
    writer.write(folder / "summary.md", summary(stored, findings, coverage))
    writer.write(folder / "report.html", report_page(stored, frame, findings, coverage, drafts))


def _settle(stored: StoredRun, frame: pd.DataFrame, findings: list[Finding]) -> None:
    """Bring run.json and the findings up to date with what the journals hold."""
    run, notes = stored.run, stored.notes()
    counts = frame["verdict"].value_counts()
    run.counts = {verdict: int(counts.get(verdict, 0)) for verdict in VERDICTS}
    modes = frame.groupby("finding")["mode"].unique()
    # A new finding's minimal case was tried in every mode; a known one's witness only until it failed.
    for finding in (finding for finding in findings if finding.state in ("known", "old")):
        finding.modes = sorted({*finding.modes, *modes.get(finding.id, [])}, key=MODES.index)
    run.problems = list(dict.fromkeys([*run.problems, *(n.text for n in notes if n.kind == "problem")]))
    run.notices = list(dict.fromkeys([*run.notices, *(n.text for n in notes if n.kind == "notice")]))
    run.unmatched = sorted({note.text for note in notes if note.kind == "unmatched"} - set(modes.index))
    if joined := [note.data for note in notes if note.kind == "workers"]:
        workers = max(joined, key=len)
        run.environment["fixes"] = workers[0]["fixes"]
        run.environment["backend_class"] = workers[0]["backend_class"]
        run.environment["workers"] = [{k: v for k, v in each.items() if k != "fixes"} for each in workers]
    # A fault that was judged, but interrupted before it had a finding, still counts.
    untriaged = frame["finding"].isna() & frame["verdict"].isin(["wrong", "error", "accepted", "hang", "crash"])
    if untriaged.any():
        run.problems = list(dict.fromkeys([*run.problems, UNTRIAGED]))
    if run.status == "complete" and not run.settings.get("shard"):  # another shard may have tested them
        lacking = untested(run, frame, notes)
        run.untested = list(lacking)
        run.problems = list(
            dict.fromkeys([*run.problems, *(f"{n} was not tested: {why}" for n, why in lacking.items())])
        )
    if run.status == "complete" and not any(run.counts[v] for v in VERDICTS if v != "unsupported"):
        run.problems = run.problems or ["no case could run here; see the reasons under Not covered"]
    incomplete = run.status != "complete" or run.problems or run.counts["unknown"]
    if run.status != "running":
        run.exit_code = 1 if any(finding.state == "new" for finding in findings) else 2 if incomplete else 0
