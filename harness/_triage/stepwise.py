"""Triage by sharding rule: a failure on DTensors belongs to the step at which it went wrong, whatever called that."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

from harness._families.base import Family
from harness._families.dtensor.audit import Step, faulty_steps, recorded
from harness._families.dtensor.edits import in_float32
from harness._modes import EAGER
from harness._run.torchrun import Lost
from harness._settings import Plan
from harness._triage import identity, rules
from harness._triage.clock import Clock
from harness._triage.failure import Diagnosis, Failure
from harness._triage.known import Entry
from harness._triage.minimizer import Minimizer
from harness._triage.witnesses import KnownFaults
from harness._trials.executor import Executor


class StepTriage:
    def __init__(self, plan: Plan, executor: Executor, known: KnownFaults, clock: Clock) -> None:
        self._plan, self._executor, self._known, self._clock = plan, executor, known, clock

    def clearest(self, family: Family[Any], seen: Failure) -> Failure | None:
        """The failure in eager, and in float32 if it shows there: a coarser dtype blurs which step is wrong."""
        case, failure = seen.subject.case, seen
        if seen.mode != EAGER:
            failure = Failure(seen.subject, EAGER, self._executor.trial(seen.subject, EAGER))
            if failure.judgement.verdict != seen.judgement.verdict:
                return None
        coarse = failure.judgement.verdict == "wrong" and any(each.dtype.endswith("16") for each in case.operands)
        for finer in family.others(seen.subject, [in_float32(case)] * coarse):
            if (judgement := self._executor.trial(finer, EAGER)).verdict == "wrong":
                return Failure(finer, EAGER, judgement)
        return failure

    def stalled_by(self, failure: Failure) -> tuple[Entry, Failure] | None:
        """Ranks that hang or die tell of no step. So it takes an entry whose fix lets them finish, with the result."""
        subject, verdict = failure.subject, failure.judgement.verdict
        for entry in self._known.in_force if verdict in ("hang", "crash") else ():
            suspect = entry.step and verdict in entry.verdicts and entry.covers_calls(subject.traits)
            if suspect and entry.fix and entry.fix not in subject.patch.fixes and self._known.stands(entry):
                cured = replace(subject, patch=subject.patch | entry.patch)
                judgement = self._executor.trial(cured, failure.mode)
                if judgement.is_right or judgement.verdict in ("wrong", "error"):
                    return entry, Failure(cured, failure.mode, judgement)
        return None

    def owners(self, failure: Failure) -> list[tuple[Step, Entry | None]]:
        """Each step that goes wrong, with the entry or draft that covers it."""
        return [(step, self._owner(step, failure)) for step in self._audit(failure)]

    def with_fixes(self, entries: Sequence[Entry], failure: Failure) -> Failure | None:
        """A fix shows what else there is in the same step."""
        subject = failure.subject
        cured = replace(subject, patch=reduce(or_, (entry.patch for entry in entries), subject.patch))
        return Failure(cured, EAGER, self._executor.trial(cured, EAGER)) if cured.patch != subject.patch else None

    def diagnose(self, family: Family[Any], drawn: Step, seen: Failure) -> Diagnosis:
        """Shrinks the case while that rule does that harm, and leaves drafts for the later cases that meet it."""

        def same_step(failure: Failure) -> Step | None:
            new = (step for step, owner in self.owners(failure) if owner is None or self._known.is_draft(owner))
            return next((step for step in new if (step.rule, step.harm) == (drawn.rule, drawn.harm)), None)

        found = Minimizer(self._executor, family, (), lambda other: not same_step(other), self._clock).minimize(seen)
        failure, step = found.failure, same_step(found.failure) or drawn
        name = rules.finding_id(step)
        name += "-unexplained" * any(entry.id == name for entry in self._known.in_force)
        entry = rules.narrowed(identity.draft_entry(family, name, failure, [EAGER], self._plan), step, failure)
        self._known.drafts += [*rules.grouping(entry, step, failure), *rules.grouping(entry, drawn, seen)]
        minimal = found.reduced is not None and not self._clock.out_of_time()
        return Diagnosis(name, failure, {EAGER: failure.judgement}, found.hit_rate, minimal, entry, step=step)

    def _audit(self, failure: Failure) -> list[Step]:
        subject, verdict = failure.subject, failure.judgement.verdict
        if verdict in ("wrong", "error") and failure.mode == EAGER:
            with suppress(Lost):
                outcome = self._executor.run_patched(replace(subject, source=recorded(subject.source)))
                # An error is the fault of the step that raised it, unless another has handed that one nonsense.
                harmless = ("value", "copy") if verdict == "error" else ("raises",)
                return [step for step in faulty_steps(outcome, subject.world_size) if step.harm not in harmless]
        return []

    def _owner(self, step: Step, failure: Failure) -> Entry | None:
        entries = (*self._known.in_force, *self._known.drafts)
        suspects = (e for e in entries if e.step and e.fix not in failure.subject.patch.fixes)
        return next((e for e in suspects if rules.covers(e, step, failure) and self._known.stands(e)), None)
