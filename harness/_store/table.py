"""A run's results as a pandas table."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from harness._store.reader import StoredRun
from harness._store.records import Result

_LATER = (
    "failed_op",
    "ops",
    "asked",
    "masked",
    "fix",
)  # after the columns of earlier releases, for sheets that go by position
_LISTS = ("passes", "fired", "placed")
_FIELDS = [name for name in Result.model_fields if name not in ("spec", "breaks", "errors", *_LISTS, *_LATER)]


def to_frame(results: Iterable[Result]) -> pd.DataFrame:
    """The whole case would take ten times the memory, so it is summarised as `shapes` and `options`."""
    rows = [[*(getattr(result, name) for name in _FIELDS), *_summary(result)] for result in results]
    return pd.DataFrame(rows, columns=[*_FIELDS, "shapes", "options", *_LISTS, *_LATER])


def _summary(result: Result) -> tuple[object, ...]:
    calls, operands = result.spec.get("calls", []), result.spec.get("operands", [])
    shapes = " ".join(f"({','.join(map(str, each['shape']))})" for each in operands or calls)
    options = (f"{name}={value}" for part in (*calls, result.spec) for name, value in part.get("options", {}).items())
    passes = (f"{name}={variant}" for name, variant in result.spec.get("passes", {}).items())
    placements = (f"x{at}={','.join(each['placements'])}" for at, each in enumerate(operands))
    lists = [*options, *passes, *placements], result.passes, result.fired, result.placed
    ops = result.ops or dict.fromkeys(call["op"] for call in calls if "op" in call) or [result.op]
    return shapes, *map(" ".join, lists), result.failed_op, " ".join(ops), result.asked, result.masked, result.fix


def load(run: str | Path) -> pd.DataFrame:
    """One row for each case and mode of a run folder. One that was cut short loads with a warning."""
    stored = StoredRun.open(run)
    frame = to_frame(stored.results())
    for warning in stored.warnings:
        warnings.warn(warning, stacklevel=2)
    return frame
