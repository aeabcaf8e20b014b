"""One page over several runs: a findings x runs grid, each run's diff, and the trend over nights."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel

from harness._modes import VERDICTS
from harness._report.diff import Diff, compare_runs, diff_markdown, diff_page
from harness._report.markdown import table
from harness._report.pages import TEMPLATES
from harness._report.wording import markdown, plural, verdict_sentence
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import FORMAT, Finding


@dataclass
class Row:
    """A run, or why there is none. `broken` tells a failure from a lack of hardware."""

    name: str
    stored: StoredRun | None = None
    reason: str = ""
    broken: bool = False
    diff: Diff | None = None


class Night(BaseModel):
    """night.json: one point of the trend."""

    format: int = FORMAT
    name: str
    new: int
    known: int
    exit_code: int


def link(target: Path, start: Path) -> str:
    return quote(os.path.relpath(target, start))


def write_diff(old: StoredRun, new: StoredRun, folder: Path) -> Diff:
    diff = compare_runs(old, new)
    writer.write(folder / "diff.md", diff_markdown(diff))
    writer.write(folder / "diff.html", diff_page(diff, *(link(s.folder / "report.html", folder) for s in (old, new))))
    return diff


def write_index(folder: Path, rows: Sequence[Row], history: Sequence[Night] = ()) -> Night:
    ran = [(row, row.stored) for row in rows if row.stored]
    found = {row.name: {finding.id: finding for finding in stored.findings()} for row, stored in ran}
    everything = [finding for findings in found.values() for finding in findings.values()]
    new, known = ({finding.id for finding in everything if finding.state == state} for state in ("new", "known"))
    grid: dict[str, Finding] = {}
    for finding in sorted(everything, key=lambda f: (f.id not in new, VERDICTS.index(f.verdict), f.id)):
        grid.setdefault(finding.id, finding)
    regressed = {change.title for row in rows if row.diff for change in row.diff.changes["regressed"]}
    incomplete = not ran or any(row.broken for row in rows) or any(stored.run.exit_code != 0 for _, stored in ran)
    night = Night(
        name=folder.name,
        new=len(new),
        known=len(known),
        exit_code=1 if new or regressed else 2 if incomplete else 0,
    )
    sentence = (
        f"{plural(len(new), 'new finding') if new else 'No new findings'} in {plural(len(ran), 'run')}"
        + (f", {plural(len(regressed), 'regression')}" if regressed else "")
        + (f"; {len(rows) - len(ran)} not run" if len(ran) < len(rows) else "")
        + ("; not all that was asked could run." if night.exit_code == 2 else ".")
    )
    outcomes = {
        r.name: verdict_sentence(r.stored.run, list(found[r.name].values())) if r.stored else f"Not run: {r.reason}"
        for r in rows
    }
    page = TEMPLATES.get_template("index.html").render(
        sentence=sentence,
        night=night,
        rows=rows,
        outcomes=outcomes,
        found=found,
        grid=grid,
        links={row.name: link(stored.folder, folder) for row, stored in ran},
        trend=[*history[-29:], night] if history else [],
    )
    lines = [(row.name, outcomes[row.name], row.diff.sentence if row.diff else "") for row in rows]
    parts = [f"## {markdown(sentence)}", table(["run", "outcome", "since the previous night"], lines)]
    if new:
        parts.append(
            table(
                ["verdict", "new finding", "id"],
                [(f.verdict, f.title, f.id) for f in grid.values() if f.id in new],
            )
        )
    writer.write(folder / "index.html", page)
    writer.write(folder / "summary.md", "\n\n".join(parts) + "\n")
    writer.write(folder / "night.json", night.model_dump_json(indent=2))
    return night
