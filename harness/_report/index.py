"""One page over several runs: a findings x runs grid, each run's diff, and the trend over nights."""

import os
from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel

from harness._modes import VERDICTS
from harness._report.diff import Diff, compare_runs, diff_markdown, diff_page
from harness._report.markdown import table
from harness._report.pages import TEMPLATES, is_in_night
from harness._report.wording import first_few, markdown, plural, verdict_sentence
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import FORMAT, Finding

_STANDINGS = ("failing", "broken", "incomplete", "not run", "passing")


class Since(BaseModel):
    """What an index shows of a diff."""

    sentence: str
    regressed: list[str]
    newly_seen: int
    fixed: int


@dataclass
class Row:
    """A run, or why there is none. `broken` tells a failure from a lack of hardware."""

    name: str
    stored: StoredRun | None = None
    reason: str = ""
    broken: bool = False
    diff: InitVar[Diff | None] = None
    since: Since | None = None

    def __post_init__(self, diff: Diff | None) -> None:
        if diff:
            self.since = Since(
                sentence=diff.sentence,
                regressed=[change.title for change in diff.changes["regressed"]],
                newly_seen=len(diff.changes["newly seen"]),
                fixed=len(diff.changes["fixed"]),
            )

    @property
    def standing(self) -> str:
        code = self.stored.run.exit_code if self.stored else None
        if code == 1 or (self.since and self.since.regressed):
            return "failing"
        return "broken" if self.broken else "not run" if not self.stored else "passing" if code == 0 else "incomplete"


class RowRecord(BaseModel):
    """A row in night.json. Its run, if it has one, is in the folder of that name."""

    name: str
    reason: str = ""
    broken: bool = False
    since: Since | None = None


class Night(BaseModel):
    """night.json: one point of the trend."""

    format: int = FORMAT
    name: str
    job: str = ""  # nights of one job are attempts at the same night
    new: int
    known: int
    old: int = 0
    exit_code: int
    finished: bool = True
    prunable: bool = False  # made by a matrix file with `keep`
    rows: list[RowRecord] = []


def link(target: Path, start: Path) -> str:
    return quote(os.path.relpath(target, start))


def write_diff(old: StoredRun, new: StoredRun, folder: Path) -> Diff:
    diff = compare_runs(old, new)
    writer.write(folder / "diff.md", diff_markdown(diff))
    reports = (link(stored.folder / "report.html", folder) for stored in (old, new))
    writer.write(folder / "diff.html", diff_page(diff, *reports, in_night=is_in_night(folder)))
    return diff


def write_index(
    folder: Path,
    rows: Sequence[Row],
    history: Sequence[Night] | None = None,
    *,
    name: str = "",
    job: str = "",
    finished: bool = True,
    prunable: bool = False,
) -> Night:
    """`history` is None for runs that are no night of a matrix."""
    records = [RowRecord(name=row.name, reason=row.reason, broken=row.broken, since=row.since) for row in rows]
    rows = sorted(rows, key=lambda row: _STANDINGS.index(row.standing))
    ran = [(row, row.stored) for row in rows if row.stored]
    found = {row.name: {finding.id: finding for finding in stored.findings()} for row, stored in ran}
    everything = [finding for findings in found.values() for finding in findings.values()]
    new, old, known = ({f.id for f in everything if f.state == state} for state in ("new", "old", "known"))
    grid: dict[str, Finding] = {}
    for finding in sorted(
        everything, key=lambda f: (f.id not in new, f.id not in old, VERDICTS.index(f.verdict), f.id)
    ):
        grid.setdefault(finding.id, finding)
    regressed = {title for row in rows if row.since for title in row.since.regressed}
    broken = sum(row.broken for row in rows)
    not_run = sum(not (row.stored or row.broken) for row in rows)
    first_nights = [] if history is None else [row.name for row, _ in ran if not row.since]
    incomplete = not ran or broken or any(stored.run.exit_code != 0 for _, stored in ran)
    night = Night(
        name=name or folder.name,
        job=job,
        new=len(new),
        known=len(known),
        old=len(old),
        exit_code=1 if new or regressed else 2 if incomplete else 0,
        finished=finished,
        prunable=prunable,
        rows=records,
    )
    sentence = (
        ("" if finished else "This night was cut short or is still going. ")
        + f"{plural(len(new), 'new finding') if new else 'No new findings'} in {plural(len(ran), 'run')}"
        + (f", {plural(len(regressed), 'regression')}" if regressed else "")
        + (f"; {len(old)} in the backlog" if old else "")
        + (f"; {broken} broken" if broken else "")
        + (f"; {not_run} not run" if not_run else "")
        + ("; not all that was asked could run." if night.exit_code == 2 else ".")
        + (
            f" History is missing for {first_few(first_nights, 4)}: no earlier finding was replayed."
            if first_nights
            else ""
        )
    )
    outcomes = {row.name: _outcome(row, list(found.get(row.name, {}).values())) for row in rows}
    page = TEMPLATES.get_template("index.html").render(
        sentence=sentence,
        night=night,
        rows=rows,
        outcomes=outcomes,
        found=found,
        grid=grid,
        backlog=[finding for finding in grid.values() if finding.id in old],
        links={row.name: link(stored.folder, folder) for row, stored in ran},
        trend=[*history[-29:], night] if history and finished else [],
    )
    lines = [(row.name, outcomes[row.name], row.since.sentence if row.since else "") for row in rows]
    parts = [f"## {markdown(sentence)}", table(["run", "outcome", "since the previous night"], lines)]
    if new:
        parts.append(
            table(["verdict", "new finding", "id"], [(f.verdict, f.title, f.id) for f in grid.values() if f.id in new])
        )
    writer.write(folder / "index.html", page)
    writer.write(folder / "summary.md", "\n\n".join(parts) + "\n")
    writer.write(folder / writer.NIGHT, night.model_dump_json(indent=2))
    return night


def _outcome(row: Row, findings: Sequence[Finding]) -> str:
    if row.stored is None:
        return f"{'Broken' if row.broken else 'Not run'}: {row.reason}"
    return ("Broken: " if row.broken else "") + verdict_sentence(row.stored.run, findings)
