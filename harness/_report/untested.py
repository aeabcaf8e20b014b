"""What a run was asked to test, and has no verdict on."""

from collections.abc import Iterator, Sequence

import pandas as pd

from harness._store.records import Asked, Note, Run

_NOUNS = {"mode": "the mode ", "family": "the family ", "op": ""}


def untested(run: Run, frame: pd.DataFrame, notes: Sequence[Note]) -> dict[str, str]:
    """By name, each with the reason. `frame` is classified."""
    asked = [Asked.model_validate(note.data) for note in notes if note.kind == "asked"]
    return dict([*_without_a_case(asked, frame[frame["asked"].astype(bool)]), *_idle_passes(run, frame)])


def _without_a_case(asked: Sequence[Asked], frame: pd.DataFrame) -> Iterator[tuple[str, str]]:
    frame = frame.assign(op=[case.rpartition("-")[0] for case in frame["case"]])  # as drawn, not the call at fault
    for each in asked:
        own = frame[frame[each.key].isin(each.among)]
        if own["kind"].isin(["unsupported", "unknown", "masked"]).all():
            reasons = own["reason"].where(own["reason"] != "", own["message"])
            reasons = reasons.mask(own["kind"] == "masked", "an older fault masks them")
            why = f"none of its cases could be judged ({reasons.mode()[0]})" if len(own) else "no case of it ran"
            yield _NOUNS[each.key] + each.name, why


def _idle_passes(run: Run, frame: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """A graph that a known fault spoils says nothing of the passes that changed it."""
    fired, telling = (
        set(" ".join(rows["fired"]).split()) for rows in (frame, frame[frame["kind"].isin(["pass", "new"])])
    )
    for name in run.settings.get("passes") or ():
        if name not in fired:
            yield f"the pass {name}", "it changed no graph; see docs/passes.md for what it needs"
        elif name not in telling:
            yield f"the pass {name}", "each graph that it changed hit a known fault; give the run more --budget"
