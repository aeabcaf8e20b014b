"""The largest things that a run says nothing about, as sentences."""

from collections.abc import Iterator

import pandas as pd

from harness._modes import MODES
from harness._report.coverage import Coverage
from harness._report.wording import first_few, plural

_MOST_GAPS, _MOST_NAMED = 10, 8
_Gap = tuple[float, str]  # the share that it leaves out, of whatever it counts


def largest_gaps(frame: pd.DataFrame, coverage: Coverage) -> list[_Gap]:
    gaps = [*_of_operations(frame), *_of_the_compiler(coverage), *_of_cases(coverage)]
    return sorted((gap for gap in gaps if gap[0]), key=lambda gap: -gap[0])[:_MOST_GAPS]


def _of_operations(frame: pd.DataFrame) -> Iterator[_Gap]:
    judged = frame[frame["verdict"].isin(["pass", "wrong"]) & frame["counts"].ne(False) & (frame["kind"] != "masked")]
    for family, noun in (("collective", "collectives"), ("dtensor", "operations drawn on DTensors")):
        ops = set(frame.loc[frame["family"] == family, "op"])
        for mode in sorted(frame["mode"].unique(), key=MODES.index) if ops else ():
            rows = judged[judged["mode"] == mode]
            missing = sorted(ops.difference(*(each.split() for each in rows["ops"].unique())))
            text = f"{len(missing)} of {len(ops)} {noun} had no case that could show a fault in {mode}"
            yield len(missing) / len(ops), f"{text}: {first_few(missing, _MOST_NAMED)}."


def _of_the_compiler(coverage: Coverage) -> Iterator[_Gap]:
    if not (traits := coverage.compiled).empty:
        total = int(traits["of"].sum())
        missing = total - int(traits["compiled"].sum())
        yield missing / max(1, total), f"{missing:,} of {total:,} options, dtypes and sizes never ran compiled."
    if not (passes := coverage.passes).empty:
        idle = list(passes.loc[passes["graphs changed"] == 0, "pass"])
        text = f"{len(idle)} of {len(passes)} passes tried changed no graph"
        yield len(idle) / len(passes), f"{text}: {first_few(idle, _MOST_NAMED)}."


def _of_cases(coverage: Coverage) -> Iterator[_Gap]:
    for title, stopped, not_run in coverage.blinded.itertuples(index=False):
        yield (
            (stopped + not_run) / coverage.drawn,
            f"A known fault stopped {plural(stopped + not_run, 'case')}: {title}",
        )
    for what, reasons in (
        ("could not be judged", coverage.unknown),
        ("could not run", coverage.unsupported),
        ("broke the graph", coverage.graph_breaks),
    ):
        for reason, count, _ in reasons.itertuples(index=False):
            yield count / coverage.drawn, f"{plural(count, 'case')} {what}: {reason}"
