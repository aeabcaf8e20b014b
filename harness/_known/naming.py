"""Gives a failure the name of an entry. Most entries describe Gloo on the CPU, so on another backend or device the
case may also run there."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from harness._errors import ConformError
from harness._families.registry import Families
from harness._families.subject import Patch, Subject
from harness._judge.same import same_place
from harness._judge.verdict import Judgement
from harness._known.control import run_on
from harness._known.entries import Entry
from harness._known.faults import KnownFaults
from harness._known.matcher import Matcher, selects
from harness._modes import ON_CPU
from harness._run.baseline import cpu_plan
from harness._settings import NO_BASELINE, Plan
from harness._trials.executor import Executor
from harness._trials.failure import Failure
from harness._trials.spare import SpareWorkers


class Namer:
    """By what the failure looks like on the workers that gave it."""

    def __init__(self, plan: Plan, executor: Executor, families: Families, known: KnownFaults) -> None:
        self._plan, self._executor, self._families, self._known = plan, executor, families, known
        self.matcher = Matcher(executor, families)

    def name(self, failure: Failure, among: Sequence[Entry]) -> Entry | None:
        subject, judgement = failure.subject, failure.judgement
        torch, offline = self._plan.environment["torch"], self._plan.baseline == NO_BASELINE
        entries = [entry for entry in among if entry.fix not in subject.patch.fixes]
        # With no control, a fix that also removes a crash or a wrong value would excuse it.
        by_words_alone = offline and judgement.verdict != "error"
        while entry := (self.matcher.described if by_words_alone else self.matcher.name)(failure, entries):
            if (entry.control_for(torch) and not offline) or self._known.stands(entry):
                break
            entries.remove(entry)
        if entry and (options := tuple(self._plan.config)):  # what a user's own option brings on is no listed fault
            plain = replace(subject, patch=subject.patch | Patch(unset=options))
            return entry if judgement.resembles(run_on(self._executor, self._families, plain, failure.mode)) else None
        return entry


class GlooOnCpu:
    """The build under test, with Gloo on the CPU."""

    def __init__(self, plan: Plan, families: Families, entries: Sequence[Entry], spare: SpareWorkers) -> None:
        self._plan, self._families, self._entries, self._spare = cpu_plan(plan), families, entries, spare
        self._usable = (plan.backend, plan.device) != (self._plan.backend, self._plan.device)

    @cached_property
    def _executor(self) -> Executor:
        return self._spare.start(self._plan, "Gloo on the CPU, to see which fault this is there")

    @cached_property
    def _namer(self) -> Namer:
        known = KnownFaults(self._plan, self._executor, self._families, self._entries)
        return Namer(self._plan, self._executor, self._families, known)

    def alike(self, subject: Subject, mode: str, judgement: Judgement) -> Failure | None:
        """The case there, if it fails in the same place."""
        if not self._usable:
            return None
        there = ON_CPU.get(mode, mode)
        try:
            theirs = run_on(self._executor, self._families, subject, there, "once")
        except ConformError:  # as for a torch without Gloo. The failure then has no name, and so is reported
            self._usable = False
            return None
        return Failure(subject, there, theirs) if same_place(judgement, theirs) else None

    def name(self, failure: Failure, among: Sequence[Entry], here: Matcher) -> Entry | None:
        """Only an entry that covers both backends can name it."""
        subject, entries = failure.subject, here.on_this_backend(among, failure.subject)
        suspects = [entry for entry in entries if entry.covers_place(self._plan)]
        if not any(selects(entry, subject, failure.mode, partly_eager=True) for entry in suspects):
            return None
        if not (theirs := self.alike(subject, failure.mode, failure.judgement)):
            return None
        if failure.judgement.verdict == "error":  # one call on DTensors takes many steps
            audits = (m.auditor.audit(f, patient=False) for m, f in ((here, failure), (self._namer.matcher, theirs)))
            ours, there = ({step.op for step in audit.steps} for audit in audits)
            if not ours <= there or (there and not ours):
                return None
        return self._namer.name(theirs, suspects)
