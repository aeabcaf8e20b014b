"""Compares two runs. Only the same case in the same mode is evidence that something changed."""

from dataclasses import dataclass, field

import pandas as pd

from harness._report.markdown import table
from harness._report.pages import TEMPLATES
from harness._report.wording import markdown, plural, run_label
from harness._store.reader import StoredRun
from harness._store.records import Finding
from harness._store.table import to_frame

_RIGHT = ["pass", "graph-break"]
_ABSENT = "this torch has no "
_NOISE = ("workers", "python", "torch_path", "torch_files", "torch_fingerprint", "label")
_WORSE_THAN_A_REFUSAL = ["wrong", "accepted", "hang", "crash"]

SECTIONS = {
    "regressed": "Cases that were right before fail or are refused now, or that raised before and are wrong now.",
    "newly seen": "The old run never tried these, or could not tell.",
    "newly breaking the graph": "Still right, but no longer traced whole.",
    "no longer covered": "The new run says nothing about these.",
    "fixed": "Cases that failed before are right now.",
    "unchanged": "Both runs have these.",
}


@dataclass(frozen=True)
class Change:
    title: str
    evidence: str
    finding: Finding | None = None
    in_new: bool = True  # which run's report describes it
    op: str = ""  # whose cases show it, if no finding does


@dataclass
class Diff:
    old: StoredRun
    new: StoredRun
    paired: int = 0
    total: int = 0
    changes: dict[str, list[Change]] = field(default_factory=lambda: {section: [] for section in SECTIONS})
    environment: list[tuple[str, str, str]] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        cut = [(name, s) for name, s in (("old", self.old), ("new", self.new)) if s.run.status != "complete"]
        unknown = self.new.run.counts.get("unknown")
        return [
            *(f"The {name} run is not complete ({stored.run.status})." for name, stored in cut),
            *([f"The new run could not judge {plural(unknown, 'result')}."] if unknown else []),
            *(warning for stored in (self.old, self.new) for warning in stored.warnings if "damaged" in warning),
        ]

    @property
    def exit_code(self) -> int:
        return 1 if self.changes["regressed"] else 2 if self.warnings else 0

    @property
    def sentence(self) -> str:
        counts = [
            f"{len(found)} {section}" for section, found in self.changes.items() if found and section != "regressed"
        ]
        regressions = (
            plural(len(self.changes["regressed"]), "regression") if self.changes["regressed"] else "No regressions"
        )
        (old, new), before, after = self.names, run_label(self.old.run), run_label(self.new.run)
        runs = f"{old} to {new}, both {after}" if before == after else f"{old} ({before}) to {new} ({after})"
        return f"{regressions} from {runs}" + (f"; {', '.join(counts)}." if counts else ".")

    @property
    def names(self) -> tuple[str, str]:
        """As much of the ends of their paths as tells them apart: a row has one name on every night."""
        old, new = self.old.folder.parts, self.new.folder.parts
        depth = next((at for at in range(1, max(len(old), len(new))) if old[-at:] != new[-at:]), 1)
        return "/".join(old[-depth:]), "/".join(new[-depth:])

    @property
    def pairing(self) -> str:
        hint = " Use --cases-from to give both runs the same cases." if self.paired < 0.9 * self.total else ""
        return f"{self.paired:,} of the new run's {self.total:,} results were paired with the old run's.{hint}"


def compare_runs(old: StoredRun, new: StoredRun) -> Diff:
    before, after = _worst_by_case(old), _worst_by_case(new)
    pairs = before.merge(after, on=["case", "op", "mode", "fix"], suffixes=("_old", "_new"))
    diff = Diff(old, new, len(pairs), len(after), environment=_environment_changes(old, new))
    had = {finding.id: finding for finding in old.findings() if finding.state != "fixed"}
    has = {finding.id: finding for finding in new.findings() if finding.state != "fixed"}
    cured = {finding.id for finding in new.findings() if finding.state == "fixed"}
    same_build = _build(old) is not None and _build(old) == _build(new)
    evidence: str
    for name, finding in has.items():
        rows = pairs[pairs["finding_new"] == name]
        # A graph break is "right" only next to a failure, not next to another graph break.
        broke = rows[
            rows["verdict_old"].isin(_RIGHT) & rows["finding_old"].isna() & (rows["verdict_old"] != rows["verdict_new"])
        ]
        refused = (rows["verdict_old"] == "unsupported") & rows["tried_old"]
        if name in had:  # a function that the old torch lacked may share a fault that it had
            refused &= ~rows["message_old"].astype(str).str.startswith(_ABSENT)
        worse = rows[
            (refused & rows["verdict_new"].isin(_WORSE_THAN_A_REFUSAL))
            | ((rows["verdict_old"] == "error") & (rows["verdict_new"] == "wrong"))
        ]
        by_chance = name in had and min(finding.hit_rate, had[name].hit_rate) < 1
        if same_build and finding.state != "new":
            section, evidence = "unchanged" if name in had else "newly seen", finding.state
        elif len(broke) and not by_chance:
            section, evidence = ("regressed", f"{plural(len(broke), 'case')} passed before, such as {_example(broke)}")
        elif len(worse):
            section, evidence = "regressed", f"{plural(len(worse), 'case')} raised before, such as {_example(worse)}"
        elif name in had or (len(rows) and (rows["verdict_old"] == rows["verdict_new"]).all()):
            section, evidence = "unchanged", finding.state
        else:
            section, evidence = "newly seen", finding.state
        diff.changes[section].append(Change(finding.title, evidence, finding))
    for name, finding in had.items():
        if name in has:
            continue
        rows = pairs[pairs["finding_old"] == name]
        right = rows[rows["verdict_new"].isin(_RIGHT) & rows["finding_new"].isna()]
        minimal = rows[rows["case"] == finding.case]
        failing = (minimal if len(minimal) else rows)["finding_new"].dropna()
        if len(failing):
            section, evidence = "unchanged", f"its case now fails as {failing.iloc[0]}"
        elif len(right):
            section, evidence = "fixed", f"{plural(len(right), 'case')} now right, such as {_example(right)}"
        elif name in cured:
            section, evidence = "fixed", "its example case no longer fails"
        else:
            section, evidence = "no longer covered", "none of its cases was judged again"
        diff.changes[section].append(Change(finding.title, evidence, finding, in_new=False))
    _add_coverage_changes(diff, before, after, pairs)
    return diff


def _build(stored: StoredRun) -> object:
    """What two runs must share for any difference between them to be chance. None unless it is a stock release."""
    environment, settings = stored.run.environment, stored.run.settings
    if not environment.get("stock") or any(map(settings.get, ("preload", "fix", "config", "cases"))):
        return None
    return [environment.get(key) for key in ("torch", "label", "variables")]


def _worst_by_case(stored: StoredRun) -> pd.DataFrame:
    frame = to_frame(stored.results())[["case", "op", "mode", "verdict", "finding", "message", "tried", "fix"]]
    frame = frame.astype({"tried": bool})
    return frame.sort_values("finding", na_position="last", kind="stable").drop_duplicates(["case", "mode", "fix"])


def _example(rows: pd.DataFrame) -> str:
    return f"{rows['case'].iloc[0]} in {rows['mode'].iloc[0]}"


def _add_coverage_changes(diff: Diff, before: pd.DataFrame, after: pd.DataFrame, pairs: pd.DataFrame) -> None:
    passed = pairs[pairs["verdict_old"] == "pass"]
    right = pairs[pairs["verdict_old"].isin(_RIGHT) & pairs["finding_old"].isna()]
    stopped = right[right["verdict_new"].isin(["unsupported", "unknown"]) & right["finding_new"].isna()]
    is_refusal = (stopped["verdict_new"] == "unsupported") & stopped["tried_new"]
    for section, title, found in (
        ("regressed", "{} refuses calls that passed", stopped[is_refusal]),
        ("newly breaking the graph", "{}", passed[passed["verdict_new"] == "graph-break"]),
        ("no longer covered", "{}", stopped[~is_refusal]),
    ):
        for op, rows in found.groupby("op"):
            evidence = f"{plural(len(rows), 'case')}, such as {_example(rows)}: {rows['message_new'].iloc[0]}"
            diff.changes[section].append(Change(title.format(op), evidence, op=str(op)))
    # A function that is gone needs no pair as evidence, and gets too few cases to be sure of one.
    working = set(before.loc[before["verdict"].isin(_RIGHT), "op"]) - set(stopped.loc[is_refusal, "op"])
    for op, rows in after[after["op"].isin(working)].groupby("op"):
        if (rows["message"] == f"{_ABSENT}{op}").any() and (rows["verdict"] == "unsupported").all():
            diff.changes["regressed"].append(Change(f"{op} is gone", rows["message"].iloc[0], op=str(op)))
    tried = set(zip(after["op"], after["mode"], strict=True))
    for name, modes in before[before["verdict"] == "pass"].groupby("op")["mode"].unique().items():
        if lost := [mode for mode in modes if (name, mode) not in tried]:
            diff.changes["no longer covered"].append(Change(str(name), f"no case ran in {', '.join(lost)}"))


def _environment_changes(old: StoredRun, new: StoredRun) -> list[tuple[str, str, str]]:
    def flat(stored: StoredRun) -> dict[str, object]:
        facts = {"seed": stored.run.seed, **stored.run.settings, **stored.run.environment}
        facts["fixes"] = ", ".join(facts.get("fixes", {}).get("applied", []))
        variables = facts.pop("variables", {})
        return {key: value for key, value in {**facts, **variables}.items() if key not in _NOISE}

    before, after = flat(old), flat(new)
    keys = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    return [(key, str(before.get(key, "")), str(after.get(key, ""))) for key in keys]


def diff_markdown(diff: Diff) -> str:
    parts = [f"## {markdown(diff.sentence)}", diff.pairing, *(f"> {markdown(warning)}" for warning in diff.warnings)]
    for section, changes in diff.changes.items():
        if changes:
            rows = [(c.title, c.finding.id if c.finding else "", c.evidence) for c in changes]
            parts += [f"### {section.capitalize()}", table(["what", "id", "evidence"], rows)]
    if diff.environment:
        parts += ["### How the runs differ", table(["", "old", "new"], diff.environment)]
    return "\n\n".join(parts) + "\n"


def diff_page(diff: Diff, old_report: str, new_report: str, *, in_night: bool) -> str:
    return TEMPLATES.get_template("diff.html").render(
        diff=diff, sections=SECTIONS, reports=[old_report, new_report], in_night=in_night
    )
