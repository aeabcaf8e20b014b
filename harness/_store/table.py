"""A run's results as a pandas table."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from harness._store.reader import StoredRun
from harness._store.records import Result

_FIELDS = [
    name for name in Result.model_fields if name not in ("spec", "passes", "fired", "placed", "breaks", "errors")
]


def to_frame(results: Iterable[Result]) -> pd.DataFrame:
    """The whole case would take ten times the memory, so it is summarised as `shapes` and `options`."""
    rows = [[*(getattr(result, name) for name in _FIELDS), *_summary(result)] for result in results]
    return pd.DataFrame(rows, columns=[*_FIELDS, "shapes", "options", "passes", "fired", "placed"])


def _summary(result: Result) -> tuple[str, ...]:
    calls, operands = result.spec.get("calls", []), result.spec.get("operands", [])
    shapes = " ".join(f"({','.join(map(str, each['shape']))})" for each in operands or calls)
    options = (f"{name}={value}" for part in (*calls, result.spec) for name, value in part.get("options", {}).items())
    passes = (f"{name}={variant}" for name, variant in result.spec.get("passes", {}).items())
    placements = (f"x{at}={','.join(each['placements'])}" for at, each in enumerate(operands))
    return shapes, *map(" ".join, ([*options, *passes, *placements], result.passes, result.fired, result.placed))


def load(run: str | Path) -> pd.DataFrame:
    """One row for each case and mode of a run folder. One that was cut short loads with a warning."""
    stored = StoredRun.open(run)
    frame = to_frame(stored.results())
    for warning in stored.warnings:
        warnings.warn(warning, stacklevel=2)
    return frame
