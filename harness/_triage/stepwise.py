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
from harness._families.subject import Subject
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
from harness._worker.outcome import Outcome

_MOST_STEPS = 60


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

    def owners(self, failure: Failure, *, patient: bool = False) -> list[tuple[Step, Entry | None]]:
        """Each step that goes wrong, with the entry or draft that covers it.

        Unless it is `patient`, it does not wait for other ranks once one has raised, and may miss what came before.
        """
        return [(step, self._owner(step, failure)) for step in self._audit(failure, patient)]

    def upstream(self, failure: Failure) -> Entry | None:
        """A faulty step can pass the audit, and still make a later one raise or hang; nor can the audit read every
        operand. So this is the entry that names one of the case's ATen ops, and with whose fix the case is right."""
        subject = failure.subject
        for entry in self._known.in_force:
            named = entry.step and any(op.rpartition(".")[0] in entry.where for op in subject.covers)
            if named and entry.fix and self._known.stands(entry):
                cured = self.with_fixes([entry], failure)
                if cured and cured.judgement.is_right:
                    return entry
        return None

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
        minimal = found.reduced is not None and self._clock.may_shrink()
        return Diagnosis(name, failure, {EAGER: failure.judgement}, found.hit_rate, minimal, entry, step=step)

    def _audit(self, failure: Failure, patient: bool) -> list[Step]:
        subject, verdict = failure.subject, failure.judgement.verdict
        with suppress(Lost):
            if failure.mode == EAGER and verdict in ("hang", "crash"):
                return self._stalling(subject)
            if failure.mode == EAGER and verdict in ("wrong", "error"):
                outcome = self._record(subject, most=None, raises=not patient)
                steps = faulty_steps(outcome, subject.world_size)
                if patient and outcome.stuck:  # what came before the error takes every rank's parts
                    steps = [step for step in self._stalling(subject) if step.harm != "stalls"] or steps
                # An error is the fault of the step that raised it, unless another has handed that one nonsense.
                return [s for s in steps if s.harm not in (("value", "copy") if verdict == "error" else ("raises",))]
        return []

    def _stalling(self, subject: Subject) -> list[Step]:
        """Ranks that hang or die send nothing. So they are stopped ever later, until a step leaves them with
        nonsense or does not end."""
        stopped_at: list[Step] = []
        for most in range(_MOST_STEPS):
            outcome = self._record(subject, most=most, raises=False)
            if outcome.stuck or outcome.deaths:
                return [step.stalling() for step in stopped_at]
            steps = faulty_steps(outcome, subject.world_size)
            if nonsense := [step for step in steps if step.harm in ("misfit", "disagree")]:
                return nonsense
            if not (stopped_at := [step for step in steps if step.harm == "raises"]):
                break
        return []

    def _record(self, subject: Subject, *, most: int | None, raises: bool) -> Outcome:
        return self._executor.run_patched(replace(subject, source=recorded(subject.source, most=most, raises=raises)))

    def _owner(self, step: Step, failure: Failure) -> Entry | None:
        entries = (*self._known.in_force, *self._known.drafts)
        suspects = (e for e in entries if e.step and e.fix not in failure.subject.patch.fixes)
        return next((e for e in suspects if rules.covers(e, step, failure) and self._known.stands(e)), None)
