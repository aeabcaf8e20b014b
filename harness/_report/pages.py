"""Self-contained HTML. Jinja escapes every value, and the script only ever sets text."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import pandas as pd
from markupsafe import Markup

from harness._report import placements
from harness._report.case_data import MOST_LISTED, filter_choices, packed
from harness._report.cells import CELL_KINDS, ELSEWHERE
from harness._report.coverage import Coverage
from harness._report.gaps import largest_gaps
from harness._report.steps import grid
from harness._report.wording import BASES, HEADINGS, conditions, plural, printable, run_label, verdict_sentence
from harness._settings import shipped_plan
from harness._store import writer
from harness._store.reader import StoredRun
from harness._store.records import Finding

_OF_FILES = ("script", "training")


def _as_table(frame: pd.DataFrame) -> Markup:
    with pd.option_context("display.max_colwidth", None):
        return Markup(printable(frame.to_html(index=False, border=0, escape=True, justify="left")))


TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
TEMPLATES.filters |= {"table": _as_table, "plural": plural, "label": run_label}
TEMPLATES.tests["web"] = lambda link: link.startswith(("https://", "http://"))


def report_page(
    stored: StoredRun, frame: pd.DataFrame, findings: Sequence[Finding], coverage: Coverage, drafts: Mapping[str, str]
) -> str:
    repros = {f.id: path.read_text(encoding="utf-8") for f in findings if (path := stored.folder / f.repro).exists()}
    of_files = frame["family"].isin(_OF_FILES).any()
    return TEMPLATES.get_template("report.html").render(
        run=stored.run,
        warnings=stored.warnings,
        sentence=verdict_sentence(stored.run, findings),
        findings=findings,
        hits=frame["finding"].value_counts().to_dict(),
        coverage=coverage,
        kinds=(*CELL_KINDS, ELSEWHERE),
        placed=placements,
        grid=grid,
        new={finding.id for finding in findings if finding.state == "new"},
        files=[result for result in stored.results() if result.family in _OF_FILES] if of_files else [],
        bases=BASES,
        headings=HEADINGS,
        choices=filter_choices(frame, findings),
        gaps=largest_gaps(frame, coverage),
        conditions=conditions(stored.run),
        in_night=is_in_night(stored.folder),
        repros=repros,
        drafts=drafts,
        replay=lambda name: _replay_command(stored, next(f for f in findings if f.id == name)),
        cases=packed(frame, findings),
        left_out=max(0, len(frame) - MOST_LISTED),
    )


def is_in_night(folder: Path) -> bool:
    return (folder.parent / writer.NIGHT).exists()


def _replay_command(stored: StoredRun, finding: Finding) -> str:
    settings = stored.run.settings
    flags = [f"--{flag}" for flag in ("fix", "strict") if settings.get(flag)]
    for flag in filter(settings.get, ("preload", "baseline", "baseline_preload", "cases", "known")):
        flags += [f"--{flag.replace('_', '-')}", settings[flag]]
    if finding.family in _OF_FILES and not shipped_plan(file := str(finding.spec.get("file", ""))):
        flags += ["--file", file]
    flags += [part for setting in settings.get("config") or () for part in ("--config", setting)]
    python = ["--python", stored.run.environment["python"]] if "python" in stored.run.environment else []
    return shlex.join(["conform", "replay", str(stored.folder), finding.id, *python, *flags])
