"""Hangs and crashes that do not come back on fresh workers. One says little; several in an operation are a fault."""

import re
import signal
from collections import Counter
from dataclasses import dataclass

from harness._families.subject import Subject
from harness._judge.verdict import Judgement

_RECURRING = {"hang": 2, "crash": 3}  # as many as confirm a fault of one case
_GAVE_A_REASON = re.compile(r"terminate called|Check failed|Assertion|corrupt|free\(\)|malloc")


@dataclass(frozen=True)
class Lapse:
    subject: Subject
    mode: str
    judgement: Judgement
    op: str = ""  # in which they keep coming, if they do
    count: int = 0
    runs: int = 0


class Lapses:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.unreported: list[Lapse] = []
        self._runs: Counter[str] = Counter()
        self._seen: Counter[tuple[str, str]] = Counter()  # by operation and verdict
        self._certain: Counter[tuple[str, str]] = Counter()

    def count_run(self, subject: Subject) -> None:
        self._runs.update(subject.operations)

    def under_watch(self, subject: Subject) -> bool:
        """After one stall an operation gets the full timeout at once, to tell a deadlock from a busy machine."""
        return any(self._seen[op, "hang"] and not self._recurs(op, "hang") for op in subject.operations)

    def add(self, subject: Subject, mode: str, judgement: Judgement) -> None:
        verdict, ops = judgement.verdict, subject.operations
        if verdict not in _RECURRING or _may_be_from_outside(judgement):
            return self.unreported.append(Lapse(subject, mode, judgement))
        for op in [op for op in ops if self._recurs(op, verdict)] or ops:
            self._seen[op, verdict] += 1
            self._certain[op, verdict] += verdict == "crash" or judgement.outcome.waited >= self._timeout
        op = next((op for op in reversed(ops) if self._recurs(op, verdict)), "")
        return self.unreported.append(Lapse(subject, mode, judgement, op, self._seen[op, verdict], self._runs[op]))

    def _recurs(self, op: str, verdict: str) -> bool:
        return self._certain[op, verdict] >= _RECURRING[verdict]


def _may_be_from_outside(judgement: Judgement) -> bool:
    """Watchdogs abort a process too, and then it has said nothing."""
    aborted = -signal.SIGABRT in judgement.outcome.deaths.values()
    return judgement.outcome.hit_from_outside or (aborted and not _GAVE_A_REASON.search(judgement.detail))
