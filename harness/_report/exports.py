"""results.csv for spreadsheets and junit.xml for CI."""

from collections.abc import Sequence
from xml.etree import ElementTree

import pandas as pd

from harness._report.wording import printable, verdict_sentence
from harness._store.records import Finding, Run


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") or text[:1] == "\t" else text


def results_csv(frame: pd.DataFrame) -> str:
    texts = [name for name in frame.columns if not pd.api.types.is_numeric_dtype(frame[name])]
    return frame.assign(**{name: frame[name].map(_inert, na_action="ignore") for name in texts}).to_csv(index=False)


def junit_xml(run: Run, frame: pd.DataFrame, findings: Sequence[Finding]) -> str:
    """A test for each finding, each operation and mode, and the run as a whole. Only new findings fail."""
    suite = ElementTree.Element("testsuite", name="conform", time=str(run.seconds))

    def add(group: str, name: str, outcome: str = "", message: str = "", seconds: float = 0.0) -> None:
        test = ElementTree.SubElement(
            suite, "testcase", classname=printable(group), name=printable(name), time=f"{seconds:.2f}"
        )
        if outcome:
            ElementTree.SubElement(test, outcome, message=printable(message)).text = printable(message)

    for finding in findings:
        outcome = {"new": "failure", "old": "skipped", "known": "skipped", "fixed": ""}[finding.state]
        add("findings", finding.id, outcome, f"{finding.state}: {finding.title}: {finding.message} ({finding.repro})")
    new = {finding.id for finding in findings if finding.state == "new"}
    for (op, mode), rows in frame.groupby(["op", "mode"]):
        hit, verdicts = sorted(new & set(rows["finding"])), set(rows["verdict"])
        outcome = "failure" if hit else "error" if "unknown" in verdicts else "" if "pass" in verdicts else "skipped"
        add(str(op), str(mode), outcome, ", ".join(hit or sorted(verdicts)), rows["seconds"].sum())
    incomplete = run.status != "complete" or run.problems
    add("run", "complete", "error" if incomplete else "", " ".join([verdict_sentence(run, findings), *run.problems]))
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=False) + "\n"
