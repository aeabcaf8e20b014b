"""The records of triage."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness._families.dtensor.audit import Step
from harness._families.subject import Subject
from harness._judge.verdict import Judgement
from harness._store.records import Switch
from harness._triage.known import Entry
from harness._trials.executor import Rigour


@dataclass(frozen=True)
class Failure:
    subject: Subject
    mode: str
    judgement: Judgement

    @property
    def rigour(self) -> Rigour:
        """For trials that look for this failure in other cases or modes."""
        return "hasty" if self.judgement.verdict == "hang" else "once"


@dataclass(frozen=True)
class Diagnosis:
    """A new finding: its minimal failure, in the first mode that shows it."""

    id: str
    failure: Failure
    by_mode: Mapping[str, Judgement]
    hit_rate: float
    minimal: bool
    entry: Entry | None
    switches: Sequence[Switch] = ()
    step: Step | None = None


def tries_for(hit_rate: float) -> int:
    """Enough runs to miss the fault about once in a hundred times."""
    return 1 if hit_rate >= 1 else math.ceil(math.log(0.01) / math.log(1 - min(hit_rate, 0.5)))
