"""What triage has learned of a fault that no entry describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness._judge.verdict import Judgement
from harness._known.entries import Entry
from harness._store.records import State, Switch
from harness._trials.failure import Failure


@dataclass(frozen=True)
class Diagnosis:
    """`failure` is its minimal one, in the first mode that shows it."""

    id: str
    state: State
    title: str
    failure: Failure
    by_mode: Mapping[str, Judgement]
    hit_rate: float = 1.0
    minimal: bool = False
    entry: Entry | None = None
    where: Sequence[str] = ()
    switches: Sequence[Switch] = ()
    control: str = ""
