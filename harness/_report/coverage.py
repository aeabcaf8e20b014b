"""What a run covered, and what it did not and why."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from harness._report.cells import BEHIND_A_FAULT
from harness._report.placements import Row, placement_rows
from harness._report.wording import first_few
from harness._store.records import Finding, Note, Reach

_MOST_NAMED = 45  # operations, for one reason


@dataclass(frozen=True)
class Coverage:
    placements: list[Row]
    unsupported: pd.DataFrame
    graph_breaks: pd.DataFrame
    unknown: pd.DataFrame
    blinded: pd.DataFrame
    drawn: int  # cases, with those left to a witness
    compiled: pd.DataFrame  # by operation: how many of its traits have run compiled, and which have not
    passes: pd.DataFrame
    masked: int  # cases
    not_run: int

    @property
    def blinded_share(self) -> float:
        return float(self.blinded.sum(numeric_only=True).sum() / max(1, self.drawn))


def measure(frame: pd.DataFrame, skipped: pd.DataFrame, findings: Sequence[Finding], notes: Sequence[Note]) -> Coverage:
    """`frame` is classified."""
    kinds, titles = frame["kind"], {finding.id: finding.title for finding in findings}
    is_known = kinds.isin(BEHIND_A_FAULT)
    drawn = len(frame) + len(skipped)
    sizes = {"stopped at it": frame[is_known].groupby("finding").size(), "not run": skipped.groupby("finding").size()}
    blinded = pd.DataFrame(sizes).fillna(0).astype(int)
    blinded = blinded.loc[blinded.sum(axis=1).sort_values(ascending=False, kind="stable").index].rename(index=titles)
    return Coverage(
        placements=placement_rows(frame[frame["placed"] != ""]),
        unsupported=_reasons(frame[kinds == "unsupported"]),
        graph_breaks=_reasons(frame[kinds == "graph-break"]),
        unknown=_reasons(frame[kinds == "unknown"]),
        blinded=blinded.rename_axis("known fault").reset_index(),
        drawn=drawn,
        compiled=_compiled([Reach.model_validate(note.data) for note in notes if note.kind == "coverage"]),
        passes=pass_table(frame, kinds),
        masked=int((kinds == "masked").sum()),
        not_run=len(skipped),
    )


def pass_table(frame: pd.DataFrame, kinds: "pd.Series[str]") -> pd.DataFrame:
    """A pass is tested only by the graphs that it changed, so the verdicts are theirs."""
    graphs = frame[(frame["passes"] != "") & frame["reused"].eq("")]
    verdicts = graphs["verdict"].mask(kinds.isin(BEHIND_A_FAULT), kinds)
    tried, fired = (graphs[column].astype(str).str.split().explode().dropna() for column in ("passes", "fired"))
    rows = []
    for name in sorted({*tried, *fired}):
        changed = fired.index[fired == name]
        counts = verdicts[changed].value_counts().items()
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts) or "not tested"
        rows.append((name, len(changed.union(tried.index[tried == name])), len(changed), summary))
    return pd.DataFrame(rows, columns=["pass", "graphs tried", "graphs changed", "verdicts"])


def _compiled(reaches: Sequence[Reach]) -> pd.DataFrame:
    """Items, processes and shards each tell of their own part."""
    rows = []
    for op in sorted({reach.op for reach in reaches}):
        own = [reach for reach in reaches if reach.op == op]
        goals = {goal for reach in own for goal in reach.goals}
        rest = goals.difference(*(traits for reach in own for traits in reach.covered.values()))
        why = {trait: f" ({obstacle})" for reach in own for trait, obstacle in reach.obstacles.items()}
        rows.append((op, len(goals - rest), len(goals), ", ".join(t + why.get(t, "") for t in sorted(rest))))
    return pd.DataFrame(rows, columns=["operation", "compiled", "of", "the rest"])


def _reasons(frame: pd.DataFrame) -> pd.DataFrame:
    said = frame["message"].astype(str).str.replace(r" \(.*", "", regex=True).str.slice(0, 160)
    allowed = frame["reason"].astype(str)
    reasons = said.where(allowed.eq("") | allowed.eq(frame["message"]), allowed + ": " + said).rename("reason")
    reasons = reasons.mask((frame["placed"] != "") & allowed.ne(""), allowed)  # DTensor's messages name the op
    grouped = frame.groupby(reasons).agg(cases=("op", "size"), operations=("op", _named))
    return grouped.sort_values("cases", ascending=False).head(40).reset_index()


def _named(ops: "pd.Series[str]") -> str:
    return first_few(sorted(set(ops)), _MOST_NAMED)
