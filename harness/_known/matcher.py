"""Finds the entry that describes a failure. That only gives it a name: `decision` says whether it is excused."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import reduce
from operator import or_

from harness._families.dtensor.audit import Step
from harness._families.registry import FAMILIES, Families
from harness._families.subject import Patch, Subject
from harness._judge.same import same_way
from harness._judge.verdict import Judgement
from harness._known.entries import Entry
from harness._known.steps import Audit, Auditor
from harness._modes import EAGER, uses_inductor
from harness._patterns import all_hold
from harness._training.account import departures
from harness._trials.executor import Executor
from harness._trials.failure import Failure


def selects(entry: Entry, subject: Subject, mode: str, *, partly_eager: bool) -> bool:
    """Whether a case may meet the entry's fault. This much can be told before it runs."""
    in_mode = entry.covers_mode(mode) or (partly_eager and entry.covers_mode(EAGER))
    in_family = entry.family in (subject.family, *FAMILIES[subject.family].built_from)
    return in_mode and in_family and entry.covers_calls(subject.traits or [{f"op={subject.op}"}])


def looks_like(entry: Entry, judgement: Judgement) -> bool:
    """By its verdict, its words and the kinds of value that are wrong."""
    worded = judgement.verdict in ("wrong", "hang", "accepted") or judgement.says(entry.error)
    kinds = not (entry.symptoms and judgement.symptoms) or not judgement.symptoms.isdisjoint(entry.symptoms)
    return judgement.verdict in entry.bare_verdicts and worded and kinds


def describes(entry: Entry, failure: Failure, step: Step | None = None) -> bool:
    """With a `step`, whether it describes that one among the steps that went wrong."""
    subject, judgement = failure.subject, failure.judgement
    if bool(step) != bool(entry.step) or not selects(entry, subject, failure.mode, partly_eager=judgement.partly_eager):
        return False
    if step:
        named = any(fnmatchcase(name, glob) for name in (step.op, step.rule) for glob in entry.where)
        # A step may be wrong in silence, and leave it to a later one to raise.
        own = judgement if step.harm in ("raises", "stalls") or judgement.verdict == "wrong" else Judgement("wrong")
        return named and all_hold(entry.step, step.traits) and looks_like(entry, own)
    return looks_like(entry, judgement) and (judgement.verdict != "wrong" or _is_behind_wrong_values(entry, failure))


def _is_behind_wrong_values(entry: Entry, failure: Failure) -> bool:
    subject, judgement = failure.subject, failure.judgement
    if judgement.measures:
        return {each["name"] for each in departures(judgement.measures)} == set(entry.where)
    if _is_about_passes(entry, subject):  # only a run under Inductor says which of them fired
        fired = judgement.outcome.fired.keys()
        idle = {f"pass={name}" for name, _ in subject.source.passes if name not in fired}
        acted = fired >= set(entry.where) and entry.covers_calls([traits - idle for traits in subject.traits])
        return acted or not uses_inductor(failure.mode)
    covered = entry.covered_calls(subject.traits)
    first = judgement.mismatches[:1]
    return len(entry.witness.calls) > 1 or all(not covered.isdisjoint(each.makers) for each in first)


def _is_about_passes(entry: Entry, subject: Subject) -> bool:
    return subject.source.long and entry.family == subject.family


class Matcher:
    """Its trials run on one build, which must be the one that gave the failure."""

    def __init__(self, executor: Executor, families: Families) -> None:
        self._executor, self._families = executor, families
        self.auditor = Auditor(executor, families)

    def on_this_backend(self, entries: Sequence[Entry], subject: Subject) -> list[Entry]:
        backend = self._executor.backend.at(subject.world_size)
        return [entry for entry in entries if entry.covers_backend(backend.name, backend.device)]

    def name(self, failure: Failure, entries: Sequence[Entry]) -> Entry | None:
        """By description, or else by the fix with which the case is right."""
        return self.described(failure, entries) or self._by_consequence(failure, entries)

    def described(self, failure: Failure, entries: Sequence[Entry]) -> Entry | None:
        owners = self.owners(failure, entries)[1]
        return owners[0] if all(owners) else None

    def owners(self, failure: Failure, entries: Sequence[Entry]) -> tuple[Audit, list[Entry | None]]:
        """The entry for each step of DTensor's that goes wrong. If there is no such step, the one for the case."""
        subject = failure.subject
        entries = sorted(self.on_this_backend(entries, subject), key=lambda entry: entry.witness != subject.case)
        # A worker that is killed during an audit hides the step, and so the entry that has it.
        for patient in (False, True):
            audit = self.auditor.audit(failure, patient=patient)
            owners = [next(self.describing(entries, audit.failure, step), None) for step in audit.steps]
            if owners and all(owners):
                break
        return audit, owners or [next(self.describing(entries, failure, None), None)]

    def describing(self, entries: Sequence[Entry], failure: Failure, step: Step | None) -> Iterator[Entry]:
        """A long program has the traits of many entries by chance, so a pass's setting must also change its failure."""
        subject = failure.subject
        for entry in (entry for entry in entries if describes(entry, failure, step)):
            doubtful = entry.patch and _is_about_passes(entry, subject) and entry.witness != subject.case
            if not (doubtful and same_way(failure.judgement, self._under(entry.patch, failure), subject.expected)):
                yield entry

    def _by_consequence(self, failure: Failure, entries: Sequence[Entry]) -> Entry | None:
        """A fault can break what surrounds its call in ways that no entry foresees: a later step raises, an eager peer
        crashes, or a buffer beside it is overwritten. Switching off a pass stops too much to tell anything."""
        subject, judgement = failure.subject, failure.judgement
        owners = [owner for owner in self.owners(failure, entries)[1] if owner and owner.patch]
        if owners and self._under(reduce(or_, (owner.patch for owner in owners)), failure).is_right:
            return owners[0]  # a step that only rounded in another way was taken for a second fault
        ops = {op.rpartition(".")[0] for op in subject.covers}
        suspects = [
            entry
            for entry in self.on_this_backend(entries, subject)
            if selects(entry, subject, failure.mode, partly_eager=judgement.partly_eager or bool(entry.step))
            and not (_is_about_passes(entry, subject) or judgement.measures)
            and not (entry.step and ops.isdisjoint(entry.where))
        ]
        for patch in dict.fromkeys(entry.patch for entry in suspects if entry.patch):
            if self._under(patch, failure).is_right:
                return next(entry for entry in suspects if entry.patch == patch)
        return self._by_bare_call(failure, [entry for entry in suspects if not entry.patch])

    def _by_bare_call(self, failure: Failure, entries: Sequence[Entry]) -> Entry | None:
        """A result of the wrong shape makes whatever uses it raise. With no fix to try, the call runs alone."""
        family = self._families[failure.subject.family]
        alone = family.bare_calls(failure.subject.case) if entries and failure.judgement.verdict == "error" else ()
        for subject in family.others(failure.subject, alone):
            judgement = self._executor.trial(subject, failure.mode)
            if judgement.verdict == "error" or any(mismatch.misshapen for mismatch in judgement.mismatches):
                bare = Failure(subject, failure.mode, judgement)
                if entry := next(self.describing(entries, bare, None), None):
                    return entry
        return None

    def _under(self, patch: Patch, failure: Failure) -> Judgement:
        subject = replace(failure.subject, patch=failure.subject.patch | patch)
        return self._executor.trial(subject, failure.mode, rigour="once" if subject.source.long else "sure")
