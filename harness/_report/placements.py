"""The table in which a user looks up a DTensor operation by how its operands lie."""

from dataclasses import dataclass

import pandas as pd

from harness._report.cells import BEHIND_A_FAULT, CELL_KINDS, Cell, Kind, cells_by

KINDS: tuple[Kind, ...] = (
    *CELL_KINDS[:1],
    ("silent", "▲", "known to be silently wrong"),
    *CELL_KINDS[1:3],
    ("known", "△", "known to raise, hang or crash"),
    *CELL_KINDS[4:],
)
COLUMNS = {
    "replicate": "replicated",
    "even": "even shards",
    "uneven": "uneven shards",
    "empty": "empty shards",
    "twice": "sharded twice",
    **{f"partial_{reduction}": f"Partial {reduction}" for reduction in ("sum", "avg", "max", "min")},
    "2d": "2-D mesh",
    "chained": "after other calls",
    "backward": "with gradients",
}


@dataclass(frozen=True)
class Row:
    op: str
    cells: list[Cell | None]
    findings: list[str]


def placement_rows(frame: pd.DataFrame) -> list[Row]:
    """`frame` has a `kind` for each result."""
    kinds = frame["kind"].mask(frame["kind"].isin(BEHIND_A_FAULT) & (frame["verdict"] == "wrong"), "silent")
    spread = frame.assign(kind=kinds, placed=frame["placed"].astype(str).str.split()).explode("placed")
    cells = cells_by(spread, ["op", "placed"], KINDS)
    return [
        Row(str(op), [cells.get((op, column)) for column in COLUMNS], sorted(set(own.dropna())))
        for op, own in frame.groupby("op")["finding"]
    ]
