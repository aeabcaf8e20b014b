"""What a cell of a table says of the cases in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

Kind = tuple[str, str, str]  # key, symbol and meaning

CELL_KINDS: tuple[Kind, ...] = (
    ("new", "✕", "new finding"),
    ("unknown", "?", "could not be judged"),
    ("known", "△", "known fault"),
    ("pass", "✓", "passed"),
    ("graph-break", "≈", "right, with graph breaks"),
    ("unsupported", "∅", "unsupported"),
)


@dataclass(frozen=True)
class Cell:
    kind: str
    symbol: str
    meaning: str
    count: int  # of that kind
    total: int


def cells_by(frame: pd.DataFrame, columns: Sequence[str], kinds: Sequence[Kind] = CELL_KINDS) -> dict[Any, Cell]:
    """Each shows the first of `kinds` that the frame's `kind` holds there."""
    counts = frame.groupby([*columns, "kind"]).size().unstack(fill_value=0)
    cells = {}
    for key, row in zip(counts.index, counts.to_dict("records"), strict=True):
        kind, symbol, meaning = next(each for each in kinds if row.get(each[0]))
        cells[key] = Cell(kind, symbol, meaning, row[kind], sum(row.values()))
    return cells
