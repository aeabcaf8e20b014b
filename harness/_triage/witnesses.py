"""The known faults that are there in this run. A witness decides that, once, when it is first asked."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from harness._families.registry import Families
from harness._families.subject import Subject
from harness._modes import MODES, uses_inductor
from harness._settings import Plan
from harness._triage.failure import Failure, tries_for
from harness._triage.known import Entry
from harness._triage.matching import describes
from harness._trials.executor import Executor


class KnownFaults:
    def __init__(self, plan: Plan, executor: Executor, families: Families, entries: Sequence[Entry]) -> None:
        self._plan, self._executor, self._families, self.entries = plan, executor, families, entries
        self.drafts: list[Entry] = []  # for this run's new findings, so that each is shrunk once
        self._trials: dict[tuple[str, str], tuple[Failure, float]] = {}
        self._standing: dict[str, bool] = {}

    @cached_property
    def in_force(self) -> list[Entry]:
        """A fault that an applied fix claims is no longer excused."""
        applied = self._executor.pool.applied_fixes()
        return [entry for entry in self.entries if self.in_range(entry) and entry.fix not in applied]

    def in_range(self, entry: Entry) -> bool:
        return entry.covers_place(self._plan) and entry.covers_release(self._plan.environment["torch"])

    def is_draft(self, entry: Entry) -> bool:
        return not any(entry is known for known in self.in_force)

    def failed_op(self, finding: str, failure: Failure) -> str:
        """Of a program of several collectives, the call that is blamed: the one that the finding is about, or else
        the one that made the first wrong value. A pass that raises or hangs may have none."""
        subject, ops = failure.subject, failure.subject.expected.ops
        if subject.operations == [subject.op] or subject.expected.sharded:
            return ""
        makers = [at for each in failure.judgement.mismatches[:1] for at in each.makers]
        for entry in (each for each in (*self.in_force, *self.drafts) if each.id == finding):
            covered = entry.covered_calls(subject.traits)
            if covered and (entry.ops != [subject.family] or any(each.startswith("op=") for each in entry.traits)):
                return ops[next((at for at in makers if at in covered), max(covered))]
        return ops[makers[0]] if makers else ops[0] if len(subject.operations) == 1 else ""

    def witness(self, entry: Entry) -> Subject:
        case, sizes = entry.witness, self._plan.world_sizes
        whole_world = self._plan.device == "tpu" and case.world_size not in sizes
        return self._families[entry.family].subject(replace(case, world_size=sizes[0]) if whole_world else case)

    def can_try(self, entry: Entry) -> bool:
        """A pass that does not run on this torch fails in its own way, and the entry may be about just that."""
        witness, existing = self.witness(entry), self._executor.options.existing
        lacks_pass = any(name not in existing for name, _ in witness.source.passes)
        seen_here = entry.was_seen_on(self._plan.environment["torch"])
        return not self._executor.cannot_run(witness) and (seen_here or not lacks_pass)

    def trial(self, entry: Entry, mode: str) -> tuple[Failure, float]:
        """How the witness fares in a mode, and the seconds that it took."""
        if (entry.id, mode) not in self._trials:
            subject, started, tries = self.witness(entry), time.monotonic(), tries_for(entry.hit_rate)
            # A hang or a crash that is expected needs no confirming.
            expected = entry.is_expected_on(self._plan.environment["torch"]) and entry.verdicts[0] in ("hang", "crash")
            judgement = self._executor.repeat(subject, mode, tries, rigour="once" if expected else "sure")
            doubtful = expected and judgement.verdict in ("hang", "crash", "unknown")
            if doubtful and not describes(entry, Failure(subject, mode, judgement)):
                judgement = self._executor.repeat(subject, mode, tries)
            self._trials[entry.id, mode] = Failure(subject, mode, judgement), time.monotonic() - started
        return self._trials[entry.id, mode]

    def stands(self, entry: Entry) -> bool:
        if self.is_draft(entry):
            return True
        if entry.id not in self._standing:
            self._standing[entry.id] = self._shows(entry)
        return self._standing[entry.id]

    def _shows(self, entry: Entry) -> bool:
        torch = self._plan.environment["torch"]
        if not self.can_try(entry):
            return entry.was_seen_on(torch) or not (entry.seen_on or entry.absent_on)
        # Inductor only if the run uses it: there may be no C++ compiler here.
        others = [mode for mode in self._executor.backend.modes if not uses_inductor(mode)]
        modes = sorted({*self._plan.modes, *others}, key=lambda m: (m not in self._plan.modes, MODES.index(m)))
        for mode in filter(entry.covers_mode, modes):
            failure, _ = self.trial(entry, mode)
            # Where the fault is known to be, a second one in its witness does not make it go away.
            if describes(entry, failure) or (failure.judgement.is_fault and entry.was_seen_on(torch)):
                return True
        return False
