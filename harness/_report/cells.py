"""What a cell of a table says of the cases in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness._store.records import Finding

Kind = tuple[str, str, str]  # key, symbol and meaning

CELL_KINDS: tuple[Kind, ...] = (
    ("new", "✕", "new finding"),
    ("unknown", "?", "could not be judged"),
    ("old", "▷", "old fault, in the backlog"),
    ("known", "△", "known fault"),
    ("masked", "▽", "not tested: an older fault masks it"),
    ("pass", "✓", "passed"),
    ("graph-break", "≈", "right, with graph breaks"),
    ("unsupported", "∅", "unsupported"),
)
BEHIND_A_FAULT = ["old", "known", "masked"]
# For the calls of a failing program that are not blamed.
ELSEWHERE: Kind = ("elsewhere", "◇", "failed in another call, or in a pass")


@dataclass(frozen=True)
class Cell:
    kind: str
    symbol: str
    meaning: str
    count: int  # of that kind
    total: int


def classified(frame: pd.DataFrame, findings: Sequence[Finding]) -> pd.DataFrame:
    """With each result's `kind`, and with the call that failed as its `op`."""
    kinds = frame["verdict"].where(frame["verdict"].isin([kind for kind, _, _ in CELL_KINDS]), "new")
    states = frame["finding"].map({f.id: f.state for f in findings if f.state in ("known", "old")})
    kinds = kinds.mask(frame["finding"].notna(), states.astype(object).fillna("new"))
    excused = ~frame["finding"].isin([finding.id for finding in findings if finding.state == "new"])
    ops = frame["op"].mask(frame["failed_op"] != "", frame["failed_op"])
    # A folder of an earlier release does not say which call it was.
    op_of = {finding.id: finding.op for finding in findings}
    unsaid = frame[frame["finding"].isin(op_of) & (frame["failed_op"] == "") & (frame["family"] == "collective")]
    blamed = unsaid["finding"].astype(object).map(op_of)
    ops.update(blamed[[op in own.split() for op, own in zip(blamed, unsaid["ops"], strict=True)]])
    return frame.assign(op=ops, kind=kinds.mask(frame["masked"].astype(bool) & excused, "masked"))


def cells_by(frame: pd.DataFrame, columns: Sequence[str], kinds: Sequence[Kind]) -> dict[Any, Cell]:
    """Each shows the first of `kinds` that the frame's `kind` holds there."""
    counts = frame.groupby([*columns, "kind"]).size().unstack(fill_value=0)
    cells = {}
    for key, row in zip(counts.index, counts.to_dict("records"), strict=True):
        kind, symbol, meaning = next(each for each in kinds if row.get(each[0]))
        cells[key] = Cell(kind, symbol, meaning, row[kind], sum(row.values()))
    return cells
